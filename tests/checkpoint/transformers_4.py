"""Exports of every class, read by transformers 4.57. docs/huggingface.md has the command."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.checkpoint.test_export import DENSE, V2, trained
from tests.checkpoint.test_metadata import GENERATION, SAID, published, train_from
from tests.support.read_exports import NEW_TOKENS, PROMPT
from tests.support.runs import command
from titanlite import load_model
from titanlite.tools.generate import Generator, Sampling

RIGHT = [
    ("llama3", ""),
    ("llama3", "rope_scaling=none tie_embeddings=true"),
    ("llama3", "rope_scaling=yarn attention_bias=true"),
    ("deepseek_v3", ""),
    ("deepseek_v3", "rope_scaling=none tie_embeddings=true"),
    ("deepseek_v3", f"{V2} rope_scaling=none q_lora_rank=0"),
    ("deepseek_v3", f"{V2} mscale=0"),
    ("gpt_oss", ""),
    ("gpt_oss", "rope_scaling=none sliding_window=0 tie_embeddings=true"),
    ("gpt_oss", "attention_bias=false layer_types=full,sliding norm_eps=1e-3"),
    ("qwen3", DENSE),
    ("qwen3", ""),
    ("qwen3", "feed_forwards=dense,moe hidden_dim=48 tie_embeddings=true"),
]
WRONG = [("deepseek_v3", V2), ("gpt_oss", "swiglu_limit=0.5")]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case: its run, what `export` said, and what transformers 4.57 found."""
    folder = tmp_path_factory.mktemp("exports")
    runs = {case: trained(folder / str(n), *case) for n, case in enumerate(RIGHT + WRONG)}
    runs["imported"] = folder / "imported"
    train_from(published(folder / "theirs"), runs["imported"])
    said = {case: command("export", run, run / "hf") for case, run in runs.items()}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.read_exports", *(r / "hf" for r in runs.values())],
        env=os.environ | {"PYTHONPATH": os.environ["OLD_TRANSFORMERS"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["version"].startswith("4.57.")
    return {case: (run, said[case].err, found[str(run / "hf")]) for case, run in runs.items()}


@torch.no_grad()
def gap(run, theirs):
    ours = load_model(run)(torch.tensor([theirs["ids"]]))[0]
    return (ours - torch.tensor(theirs["logits"])).abs().max().item()


@pytest.mark.parametrize("case", RIGHT, ids=" ".join)
def test_ids_logits_and_greedy_tokens_are_ours(exports, case):
    run, warnings, theirs = exports[case]
    ids = list(PROMPT.encode())
    assert (theirs["ids"], theirs["decoded"]) == (ids, PROMPT)
    print(f"The logits differ by {gap(run, theirs):.1e}.")
    assert gap(run, theirs) < 1e-4 and "4.57" not in warnings
    generator = Generator(load_model(run), len(ids) + NEW_TOKENS)
    assert theirs["new"] == list(generator.tokens(ids, NEW_TOKENS, Sampling(0), 272))


@pytest.mark.parametrize("case", WRONG, ids=" ".join)
def test_export_warns_of_what_it_computes_wrongly(exports, case):
    run, warnings, theirs = exports[case]
    print(f"The logits differ by {gap(run, theirs):.1e}.")
    assert gap(run, theirs) > 1e-2 and "transformers 4.57" in warnings


def test_it_reads_what_an_imported_model_said_of_itself(exports):
    theirs = exports["imported"][2]
    assert theirs["length"] == SAID["max_position_embeddings"]
    assert (theirs["stops"], theirs["chat"]) == (GENERATION["eos_token_id"], "«hi»\n")
