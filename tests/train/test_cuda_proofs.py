import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from tests.support.jobs import FAMILIES, MOE_FAMILIES, flags, random_batch, relative_gap
from tests.support.models import one_rank, parity_shape, random_model, random_tokens
from tests.support.proofs import (
    OneDevice,
    StrictGroupedMm,
    Trace,
    Violation,
    all_proofs,
    no_host_reads,
)
from titanlite import load_config
from titanlite.models import resolve
from titanlite.nn.context import Context
from titanlite.nn.decoder import Decoder
from titanlite.ops import grouped
from titanlite.ops.attention import attention_backward, attention_forward
from titanlite.ops.experts import experts_backward, experts_forward
from titanlite.ops.kernels import choose_kernels
from titanlite.ops.loss import loss_and_gradients
from titanlite.parallel.layout import plan_layout
from titanlite.parallel.world import World
from titanlite.train.step import forward_backward
from titanlite.train.trainee import build_trainee

aten = torch.ops.aten
# A CPU-only build cannot index a fake cuda tensor. There meta stands in: it takes the same branches.
FAKE_GPU = "cuda" if torch.backends.cuda.is_built() else "meta"
EVERYTHING = (
    "--model.args.mask_documents=true",
    "--moe.aux_loss_coeff=0.1",
    "--moe.z_loss_coeff=0.1",
    "--training.workspace_mib=0.01",
    "--activation_checkpoint.mode=full",
)


def trace_step(words, device="meta", proof=all_proofs):
    """Run a step in bf16 with no data: on the meta device, or on a CPU's fake tensors."""
    config = load_config(None, [*words, "--training.dtype=bfloat16"])
    with one_rank():
        layout = plan_layout(config, resolve(config.model)[1], 1)
        world = World(layout, torch.device("cpu"))
        world.device = torch.device(device)
        batch = random_batch(config, world, 1)
        trainee = build_trainee(config, world, initialise=False)
        fake = FakeTensorMode(allow_non_fake_inputs=True)
        with fake if device == "cpu" else contextlib.nullcontext(), proof():
            return forward_backward(trainee, batch, {"stop": 0.0})


@pytest.mark.parametrize("more", [(), EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_on_the_gpus_path_passes_every_proof_and_only_its_report_reads(family, more):
    measured = trace_step(flags(family, *more))
    with pytest.raises(Violation, match="waits for the host"), no_host_reads():
        measured.read()


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_step_on_fake_tensors_never_reads_the_host(family):
    trace_step(flags(family), "cpu", no_host_reads)


@pytest.mark.parametrize(("family", "flavor"), [("gpt_oss", "20b"), ("deepseek_v3", "16B")])
def test_real_flavors_trace_at_their_real_size(family, flavor):
    sizes = ["--training.seq_len=4096", "--training.local_batch_size=2"]
    trace_step([f"--model.name={family}", f"--model.flavor={flavor}", *sizes])


def on_cuda(*shapes, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype, device=FAKE_GPU) for shape in shapes]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss"])
def test_forward_runs_on_fake_cuda_tensors(case, packed):
    with torch.device("meta"):
        model = Decoder(parity_shape(case)[1])
    kernels = choose_kernels(torch.device("cuda"), torch.bfloat16, None)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    with FakeTensorMode(), torch.no_grad(), Trace() as trace, all_proofs():
        state = dict(zip(shapes, on_cuda(*shapes.values()), strict=True))
        (tokens,), (ends,) = on_cuda((2, 16), dtype=torch.int64), on_cuda(5, dtype=torch.int32)
        context = Context(kernels, tokens, ends) if packed else Context(kernels)
        loss = torch.func.functional_call(model, state, (tokens, tokens, context))
    assert (loss.device.type, loss.dtype) == (FAKE_GPU, torch.float32)
    assert {aten._flash_attention_forward, aten._grouped_mm} <= {op for op, _ in trace.calls}


@pytest.mark.parametrize("ragged", [False, True])
def test_custom_backwards_run_on_fake_cuda_tensors(ragged):
    with FakeTensorMode(), all_proofs():
        *qkv, sinks = on_cuda((2, 16, 4, 24), (2, 16, 2, 24), (2, 16, 2, 16), 4)
        options = (on_cuda(5, dtype=torch.int32)[0] if ragged else None, 4, 0.3, "flash")
        out, lse = attention_forward(*qkv, sinks, *options)
        found = attention_backward(out, *qkv, out, lse, *options)

        x, w13, w2, b13, b2 = on_cuda((20, 32), (4, 48, 32), (4, 32, 24), (4, 48), (4, 32))
        ids, labels = on_cuda((20, 2), 20, dtype=torch.int64)
        (scores,), (weight,) = on_cuda((20, 2), dtype=torch.float32), on_cuda((50, 32))
        capacity = 30 if ragged else None
        out, *kept = experts_forward(x, ids, scores, w13, w2, b13, b2, 7.0, capacity, 1500)
        saved = (x, ids, scores, w13, w2, b2, *kept)
        found += experts_backward(out, *saved, 7.0, ragged, 1500, [True] * 6)

        kernels = choose_kernels(x.device, x.dtype, 0.002)
        found += loss_and_gradients(x, weight, labels, kernels, True, True)[1:]
        expected = (*qkv, x, scores, w13, w2, b13, b2, x, weight.float())
        for gradient, like in zip(found, expected, strict=True):
            assert gradient.device == like.device
            assert (gradient.shape, gradient.dtype) == (like.shape, like.dtype)


def gradients(case):
    model, tokens = random_model(case), random_tokens(1, 3)  # So few that most experts are idle.
    model(tokens, tokens).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss"])
def test_cudas_unwritten_results_change_no_gradient(case):
    with StrictGroupedMm() as strict:
        actual = gradients(case)
    assert strict.checked and relative_gap(actual, gradients(case)) < 1e-6


def test_the_nan_proof_catches_an_empty_group(monkeypatch):
    sort = grouped.sort_pairs
    monkeypatch.setattr(grouped, "sort_pairs", lambda *args: sort(*args[:4], training=False))
    with StrictGroupedMm():
        assert gradients("gpt_oss").isnan().any()


def product(rows, ends, change):
    return F.grouped_mm(change(rows), rows, offs=ends)


FAULTS = {
    "item": ("reads the host", lambda rows, ends: ends[0].item()),
    "if": ("reads the host", lambda rows, ends: bool(ends[0])),
    "tolist": ("waits for the host", lambda rows, ends: ends.tolist()),
    "bincount": ("reads the host", lambda rows, ends: ends.bincount()),
    "unique": ("reads the host", lambda rows, ends: ends.unique()),
    "mask": ("reads the host", lambda rows, ends: ends[ends > 0]),
    "one_hot": ("reads the host", lambda rows, ends: F.one_hot(ends.long())),
    "repeat": ("reads the host", lambda rows, ends: ends.repeat_interleave(ends)),
    "upload": ("waits for the host", lambda rows, ends: torch.tensor([1], device=ends.device)),
    "stray": ("stray tensor", lambda rows, ends: rows.index_select(0, torch.arange(2))),
    "ragged": ("stride 1", lambda *both: product(*both, lambda rows: rows.T.contiguous())),
    "pointer": ("not aligned", lambda *both: product(*both, lambda rows: rows[:, 4:12].T)),
    "expanded": ("strides", lambda *both: product(*both, lambda r: r[0, 0].expand_as(r.T))),
    "int64": ("int32", lambda rows, ends: product(rows, ends.long(), torch.t)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_proofs_catch_a_fault_planted_inside_a_custom_ops_backward(fault, monkeypatch):
    message, planted = FAULTS[fault]
    monkeypatch.setattr(grouped, "sum_by_expert", planted)
    with pytest.raises(Violation, match=message):
        trace_step(flags("gpt_oss", "--model.args.n_layers=1"))


def test_the_proofs_catch_faults_on_fake_tensors_too(monkeypatch):
    monkeypatch.setattr(grouped, "sum_by_expert", FAULTS["item"][1])
    with pytest.raises(Violation, match="reads the host"):
        trace_step(flags("gpt_oss", "--model.args.n_layers=1"), "cpu", no_host_reads)
    with pytest.raises(Violation, match="stray tensor"), FakeTensorMode(), OneDevice():
        FAULTS["stray"][1](*on_cuda((4, 8), 2))
