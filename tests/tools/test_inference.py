import json
import math
import shlex
import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.support.hugging_face import TOKENS, exported, from_folder, random_model
from tests.support.runs import TEXT, command, job, train
from titanlite import load_model
from titanlite.data.tokenizer import load_tokenizer
from titanlite.tools.generate import Generator, Sampling, stream_text

BYTES = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference") / "run"
    train(folder, "--checkpoint.enable", "--checkpoint.interval=2", "--optimizer.lr=0.02")
    exported(folder, folder.parent / "hf")
    return folder


def generated(model, *options, prompt="12 squared"):
    said = command("generate", model, "--prompt", prompt, "--max-new-tokens=20", *options)
    assert said.status == 0, said.err
    return said.out


@pytest.mark.parametrize(("options", "seq_len"), [([], 16), (["--seq-len=50"], 50)])
def test_eval_is_the_mean_loss_over_every_token_but_the_first(run, tmp_path, options, seq_len):
    documents = ["é, 日本: " + TEXT[:70], TEXT[:41]]
    file = tmp_path / "text.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    ids = torch.tensor([token for text in documents for token in (*text.encode(), 256)])
    theirs = from_folder(run.parent / "hf")
    nats = sum(
        F.cross_entropy(theirs(row[None]).logits[0], labels, reduction="sum").item()
        for row, labels in zip(ids[:-1].split(seq_len), ids[1:].split(seq_len), strict=True)
    )
    expected = {
        "loss": nats / (len(ids) - 1),
        "perplexity": math.exp(nats / (len(ids) - 1)),
        "bits_per_byte": nats / math.log(2) / (len(ids) - 3),  # Less two ends and the first byte.
        "tokens": len(ids) - 1,
        "seq_len": seq_len,
    }
    words = "eval", run, file, "--dtype=float32", *options
    result = json.loads(command(*words, "--json").out)
    assert result == pytest.approx(expected, rel=1e-5)
    assert f"bits per byte: {result['bits_per_byte']:.4f}" in command(*words).out


def test_every_kind_of_model_is_the_same_model(run):
    expected = generated(run, "--seed=1")
    for model in (run / "checkpoint", run / "checkpoint/step-3", run.parent / "hf"):
        assert torch.equal(load_model(model)(TOKENS), load_model(run)(TOKENS))
        assert generated(model, "--seed=1") == expected
    assert not torch.equal(load_model(run / "checkpoint/step-2")(TOKENS), load_model(run)(TOKENS))


def test_load_model_casts_weights_but_not_the_balancing_bias(run):
    model = load_model(run, dtype=torch.bfloat16)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert {b.dtype for b in model.buffers()} == {torch.float32}
    assert model(TOKENS[:, :5]).shape == (2, 5, 272)


@pytest.mark.parametrize("words", [["export", "out"], ["eval", "x"], ["generate", "--prompt=a"]])
def test_a_wrong_model_is_a_users_mistake(run, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    damaged = shutil.copytree(run / "checkpoint/step-3", tmp_path / "damaged")
    next(damaged.glob("*.distcp")).write_bytes(b"")
    wrong = {
        tmp_path / "nowhere": "is not a folder",
        run / "config.toml": "is not a folder",
        run.parent: "--checkpoint.enable",
        damaged: "is damaged",
    }
    for model, named in wrong.items():
        said = command(words[0], model, *words[1:])
        assert said.status == 2 and named in said.err


def test_a_prompt_that_the_model_has_no_ids_for_is_refused(tmp_path):
    random_model("llama", vocab_size=100).save_pretrained(tmp_path)
    BYTES.save(tmp_path)
    said = command("generate", tmp_path, "--prompt=z")
    assert said.status == 2 and "122" in said.err and "100" in said.err


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1e-300), [0, 1, 0, 0]),
        (Sampling(1), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1, top_k=2), [0, 4, 0, 3]),
        (Sampling(1, top_k=99, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1, top_p=0.01), [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_stated_distribution(sampling, expected):
    logits, random = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    counts = Counter(sampling.pick(logits, random) for _ in range(1500))
    assert set(counts) == {token for token, weight in enumerate(expected) if weight}
    shares = [weight / sum(expected) for weight in expected]
    assert [counts[token] / 1500 for token in range(4)] == pytest.approx(shares, abs=0.04)


def test_a_seed_repeats_a_sample(run):
    samples = [generated(run, f"--seed={seed}") for seed in (1, 1, 2, -1, 2**70)]
    assert samples[0] == samples[1] and len(set(samples)) == 4
    assert generated(run) != generated(run)
    assert generated(run, "--top-k=1") == generated(run, "--temperature=0")


@pytest.mark.parametrize("prompt", ["", "日本", "not UTF-8: \udcff"])
def test_any_prompt_is_continued(run, prompt):
    assert generated(run, "--seed=1", prompt=prompt).strip()


def test_ids_that_only_pad_the_vocabulary_are_never_picked(run):
    assert max(Generator(load_model(run), 41).tokens([1], 40, Sampling(50, seed=0), 9)) == 8


def test_text_streams_in_whole_characters_until_the_end_of_the_document():
    tokens = iter([*"aé日🙂".encode(), 0xFF, ord("b"), BYTES.eos, ord("c")])
    pieces = stream_text(BYTES, list("日本".encode()), tokens)
    assert [piece for piece in pieces if piece] == ["a", "é", "日", "🙂", "\ufffdb"]
    tokens = iter(b"ab")
    assert next(stream_text(BYTES, [1], tokens)) == "a" and next(tokens) == ord("b")


def test_the_default_job_ends_with_a_sample_and_commands_that_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "YOUR_TEXT.txt").write_text(TEXT[:99])
    words = [w for w in job(tmp_path / "a run") if "sample" not in w and "checkpoint" not in w]
    sample, commands = command("train", *words).out.split("A sample:")[1].split("Try next:\n")
    assert sample.startswith("\n\n    def __init__(self") and len(sample) > 30
    lines = [shlex.split(line) for line in commands.splitlines()]
    for name, line in zip(["generate", "eval", "export"], lines, strict=True):
        assert command(*line[line.index(name) :]).status == 0
