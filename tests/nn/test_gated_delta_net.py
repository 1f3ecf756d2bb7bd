"""Gated DeltaNet as a mixer. tests/models/test_open_models.py holds its maths to transformers'."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.hugging_face import TOKENS, random_model
from tests.support.jobs import FAMILIES, flags, relative_gap
from tests.support.models import model_of, randomize
from tests.support.runs import train
from tests.support.saves import assert_same_run, saving, succeed
from tests.support.shipped import plan_of
from titanlite import load_config, load_model
from titanlite.data.loader import to_microbatch
from titanlite.errors import UserError
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.ops.backends import pytorch_kernels
from titanlite.ops.delta_rule import fla
from titanlite.tools.generate import Generator, Sampling
from titanlite.train.job import resolve_job
from titanlite.train.kernels import slow_delta_rule_warning

CPU, A100, H100 = torch.device("cpu"), (8, 0), (9, 0)
EOS = 271


def packed(model, documents):
    """Return the logits of one row that has these documents, masked from each other."""
    row = torch.cat([*documents, torch.tensor([0])])[None].numpy()
    tokens, _, positions, offsets = to_microbatch(row, EOS)
    kernels = pytorch_kernels(CPU, torch.float32)
    return model(tokens, None, ForwardContext(kernels, positions, documents=offsets))[0]


def test_packed_documents_are_transformers_on_each_alone_and_no_bit_crosses(tmp_path):
    (theirs := random_model("qwen3_5_text")).save_pretrained(tmp_path)
    ours = load_model(tmp_path)
    documents = [F.pad(each, (0, 1), value=EOS) for each in TOKENS[0].split([62, 0, 1, 74])]
    found = packed(ours, documents)
    wanted = torch.cat([theirs(each[None]).logits[0] for each in documents])
    assert relative_gap(found, wanted) < 1e-5

    documents[0][:-1] = TOKENS[1, :62]
    assert torch.equal(packed(ours, documents)[63:], found[63:])
    ours.requires_grad_()
    packed(ours, documents)[63:].square().sum().backward()
    only_in_first = list(set(documents[0].tolist()) - set(torch.cat(documents[1:]).tolist()))
    assert only_in_first and not ours.tok_embeddings.weight.grad[only_in_first].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_any_family_can_mix_it_in_and_its_cache_gives_the_uncached_text(family):
    args = {"dim": 32, "mixers": ["gated_delta_net", "attention"], "sliding_window": 0}
    model = randomize(Decoder(model_of(name=family, flavor="tiny", args=args)[1]), seed=0)
    generator = Generator(model, 150)
    for prompt in (TOKENS[0].tolist(), TOKENS[1, :2].tolist()):  # The second finds a used state.
        text = prompt + list(generator.tokens(prompt, 6, Sampling(0), 272))
        uncached = model(torch.tensor([text[:-1]]))[0, -6:].argmax(-1)
        assert text[-6:] == uncached.tolist()


def test_a_compiled_generator_gives_the_same_text_from_a_state_of_constant_size():
    args = {"dim": 32, "mixers": ["gated_delta_net"], "n_layers": 1}
    model = randomize(Decoder(model_of(name="llama3", flavor="tiny", args=args)[1]), seed=0)
    short, long = Generator(model, 20), Generator(model, 100_000, "aot_eager")
    assert [t.shape for t in short.cache[0]] == [t.shape for t in long.cache[0]]
    texts = [list(each.tokens([5, 6, 7], 8, Sampling(0), 272)) for each in (short, long)]
    assert texts[0] == texts[1]


def test_it_starts_with_the_papers_rates_and_time_steps():
    model = Decoder(model_of(name="qwen3_5", flavor="tiny", args={"linear_value_heads": 64})[1])
    initialize(model, 0, CPU)
    mixer = model.blocks[0].attention
    rates, steps = mixer.A_log.exp(), F.softplus(mixer.dt_bias)
    assert 1 <= rates.min() < 3 and 14 < rates.max() <= 16
    assert 0.001 <= steps.min() < 0.002 and 0.05 < steps.max() <= 0.1


def test_memory_grows_with_the_rows_length_and_not_with_its_square():
    def peak(seq_len):
        more = "--model.args.mixers=gated_delta_net", f"--training.seq_len={seq_len}"
        return plan_of(load_config(None, flags("llama3", *more)), 1, "cpu").peak_tensor_bytes

    assert 3 < peak(4096) / peak(1024) < 4.1


def test_fewer_layers_take_the_start_of_a_flavors_pattern():
    model = model_of(name="qwen3_5", flavor="35B-A3B", args={"n_layers": 2})[1]
    assert model.mixers == ["gated_delta_net"] * 2


def test_a_hybrid_resumes_bit_for_bit(tmp_path):
    words = "--model.args.mixers=attention,gated_delta_net", "--optimizer.name=Muon"
    succeed(saving(tmp_path / "whole", *words, steps=4))
    for steps in (2, 4):
        succeed(saving(tmp_path / "parts", *words, steps=steps))
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"linear_key_heads": 2}, "linear_key_heads does nothing with mixers"),
        ({"mixers": ["gated_delta_net"], "linear_value_heads": 6}, "4 should divide .* = 6"),
        ({"mixers": ["gated_delta_net", "attention"], "sliding_window": 4}, "sliding_window does"),
    ],
)
def test_a_key_that_cannot_work_is_named(args, message):
    with pytest.raises(UserError, match=message):
        model_of(name="llama3", flavor="tiny", args=args)


def test_attentions_keys_are_named_as_idle_in_a_model_without_it(tmp_path):
    words = "--model.args.mixers=gated_delta_net", "--model.args.rope_theta=10"
    assert "rope_theta" in train(tmp_path / "run", *words, family="llama3").err


@pytest.mark.parametrize(
    ("triton", "card", "more", "backend", "said"),
    [
        ("3.10.0", H100, "--debug.no-deterministic", "fla", None),
        ("3.6.0", A100, "--debug.no-deterministic", "fla", None),
        ("3.6.0", H100, "--debug.no-deterministic", "torch", "need Triton 3.7.1"),
        (None, H100, "--debug.no-deterministic", "torch", "pip install 'fla-core"),
        ("3.10.0", H100, "--debug.deterministic", "torch", "debug.deterministic"),
    ],
)
def test_a_gpu_takes_the_kernels_or_says_why_not(triton, card, more, backend, said):
    with (
        mock.patch.object(fla, "is_installed", lambda: triton is not None),
        mock.patch.object(pytest.importorskip("triton"), "__version__", triton or "3.10.0"),
    ):
        job = resolve_job(load_config(None, flags("qwen3_5", more)), 1, card)
        warning = slow_delta_rule_warning(job.config, job.model, job.target)
        assert job.kernels.delta_rule == backend
        if said is None:
            assert warning is None
            return
        assert said in warning and "launches" in warning
        with pytest.raises(UserError, match=said):
            resolve_job(
                load_config(None, flags("qwen3_5", more, "--kernels.delta_rule=fla")), 1, card
            )
