"""The choice of kernels, and the check that guards it."""

import contextlib
import json
import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.choosing import choose
from tests.support.devices import DEVICES
from tests.support.interpreter import interpreted, on_device
from tests.support.jobs import assert_same_training, flags, make_state, observe
from tests.support.ranks import on_ranks
from tests.support.runs import command, job, train
from titanlite import load_config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.ops import checks, swiglu
from titanlite.ops.adam import adam_update
from titanlite.ops.attention import flash
from titanlite.ops.backends import Kernels, Target, candidates, pytorch_kernels, triton_obstacle
from titanlite.ops.checks import Checker, Sizes
from titanlite.parallel.layout import Layout
from titanlite.train import kernels as selection

pytest.importorskip("triton")

TRITON = ["--kernels.experts=triton", "--kernels.loss=triton"]
CUDA = torch.device("cuda")


def plant(kernel_name, fault):
    """Let one kernel run as usual, and then call `fault` on its arguments."""
    from titanlite.ops.triton import choose, loss, matmul, row_kernels, sort, sums

    modules = choose, loss, matmul, row_kernels, sort, sums
    module = next(module for module in modules if hasattr(module, kernel_name))
    kernel = getattr(module, kernel_name)

    class Wrong:
        def __getitem__(self, grid):
            def run(*arguments, **constants):
                kernel[grid](*arguments, **constants)
                fault(dict(zip(kernel.arg_names, arguments, strict=False)))

            return run

    return mock.patch.object(module, kernel_name, Wrong())


def _cannot_build(_):
    raise RuntimeError("out of resource: shared memory")


def _spoil_sum_from_other_ranks(arguments):
    if arguments["present"] is not None:
        arguments["out"][-1] += 1


FAULTS = {
    "forward": ("combine_kernel", lambda a: a["out"][-30:].zero_(), "the output"),
    "nan": ("up_kernel", lambda a: a["weighted"][1].fill_(torch.nan), "the output is off by nan"),
    "scores": ("back_kernel", lambda a: a["grad_scores"].mul_(2), "the gradient of scores"),
    "idle_expert": ("weight_kernel", lambda a: a["out"][0].fill_(1000), "the gradient of w13"),
    "bias": ("bias_kernel", lambda a: a["out"].neg_(), "the gradient of b13"),
    "build": ("up_kernel", _cannot_build, "RuntimeError: out of resource"),
    "loss": ("cross_entropy_kernel", lambda a: a["grad"].mul_(0.9), "the gradient of x"),
    "later_chunks": ("count_kernel", lambda a: a["counts"][:, 1:].zero_(), "sorted wrongly"),
    "from_other_ranks": ("combine_kernel", _spoil_sum_from_other_ranks, "from other ranks"),
    "choice": ("choose_kernel", lambda a: a["ids"][-1].add_(1), "the wrong experts"),
    "bias_sums": ("activate_backward_kernel", lambda a: a["bias_sums"].neg_(), "of b13"),
    "gather": ("gather_kernel", lambda a: a["out"][5].zero_(), "the output"),
    "activate": ("activate_kernel", lambda a: a["weighted"].mul_(1.1), "the output"),
    "slopes": ("activate_backward_kernel", lambda a: a["grad_pre"].neg_(), "the gradient of x"),
}


def _check(device, fault):
    kernel, spoil, _ = FAULTS[fault]
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    checker = Checker(Sizes(dim=32, hidden=16, vocab_size=100), torch.device(device), dtype)
    with plant(kernel, spoil):
        op = "loss" if fault == "loss" else "experts"
        backend = (
            "grouped_triton" if fault in ("gather", "activate", "slopes", "bias_sums") else "triton"
        )
        return checker.problem(op, Kernels(2**24, "", backend, "triton"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_what_a_planted_kernel_gets_wrong(fault, device):
    assert FAULTS[fault][2] in on_device(device, _check, fault)


def _random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def _build_with_a_fault_on_rank_1():
    config = load_config(None, flags("gpt_oss", *TRITON))
    fault = plant(*FAULTS["bias"][:2]) if dist.get_rank() == 1 else contextlib.nullcontext()
    before = _random_state()
    with (
        fault,
        mock.patch.object(logging.getLogger("titanlite.train.kernel_choice"), "warning") as warn,
    ):
        kernels = make_state(config).job.kernels
    warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    return kernels, warnings, _random_state() == before


@pytest.mark.slow
def test_a_fault_on_one_rank_makes_all_fall_back_and_say_why():
    results = interpreted(on_ranks, 2, _build_with_a_fault_on_rank_1)
    for kernels, (warning,), random_state_is_untouched in results:
        assert (kernels.experts, kernels.loss) == ("grouped_mm", "triton")
        for words in ("triton", "rank 1", "the gradient of b13", "fall back to grouped_mm"):
            assert words in warning
        assert random_state_is_untouched


def _train_with_a_fault(folder):
    few = ["--training.global_batch_size=1", "--training.local_batch_size=1"]
    with plant(*FAULTS["forward"][:2]):
        return train(folder, *TRITON, *few)


def test_a_run_warns_and_records_the_kernels_that_it_really_used(tmp_path):
    said = interpreted(_train_with_a_fault, tmp_path / "run")
    assert "the output is off" in " ".join((said.out + said.err).split())
    kernels = json.loads((tmp_path / "run/run.json").read_text())["kernels"]
    assert (kernels["experts"], kernels["loss"]) == ("grouped_mm", "triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can run here")
def test_forcing_triton_where_it_cannot_run_is_an_error(tmp_path):
    said = command("train", *job(tmp_path / "run", "--kernels.experts=triton"))
    assert said.status == 2
    assert "kernels.experts" in said.err
    assert "TRITON_INTERPRET" in said.err


@pytest.mark.parametrize(
    ("capability", "dtype", "experts", "row"),
    [
        ((8, 0), torch.bfloat16, "triton", "sm_80"),
        ((8, 6), torch.bfloat16, "triton", "sm_89"),
        ((9, 0), torch.bfloat16, "grouped_triton", "sm_90"),
        ((9, 0), torch.float32, "triton", "sm_90"),
        ((10, 3), torch.bfloat16, "grouped_triton", "sm_100"),
        ((12, 0), torch.bfloat16, "triton", "sm_89"),
    ],
)
def test_each_card_gets_its_default_and_its_tiles(capability, dtype, experts, row):
    from titanlite.ops.triton.launch import architecture

    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        assert candidates("experts", Target(capability, dtype))[0] == experts
        assert architecture(CUDA) == row


def test_an_old_card_or_a_missing_compiler_rules_triton_out(monkeypatch):
    with mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)):
        assert "sm_80" in triton_obstacle(CUDA)
    monkeypatch.setenv("CC", "no-such-compiler")
    with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):
        assert "no-such-compiler" in triton_obstacle(CUDA)


def select(capability, failing, *words):
    return choose(capability, *words, failing=failing)[0].kernels


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize(
    ("op", "names", "reference"),
    [
        ("attention", ["flash", "triton"], "matmul"),
        ("experts", ["grouped_triton", "grouped_mm", "triton"], "reference"),
        ("loss", ["torch", "triton"], "reference"),
    ],
)
def test_a_reference_runs_only_on_request(capability, op, names, reference):
    failing = [f"{op}: {name}" for name in names]
    with pytest.raises(UserError, match=f'kernels.{op} = "{reference}"'):
        select(capability, failing)
    kernels = select(capability, failing, f"--kernels.{op}={reference}")
    assert getattr(kernels, op) == reference


@pytest.mark.parametrize(
    ("capability", "failing", "words", "chosen"),
    [
        ((9, 0), [], [], "cudnn triton"),
        ((10, 0), [], [], "cudnn triton"),
        ((12, 0), [], [], "flash flash"),
        ((9, 0), ["attention: cudnn", "masked_attention: triton"], [], "triton flash"),
        ((9, 0), [], ["--kernels.attention=flash"], "flash flash"),
        ((9, 0), [], ["--kernels.attention=cudnn"], "cudnn triton"),
        ((9, 0), [], ["--debug.deterministic"], "flash flash"),
        ((9, 0), [], ["--debug.deterministic", "--kernels.attention=triton"], "triton triton"),
        ((9, 0), [], ["--model.args.head_dim=160"], "flash flash"),
    ],
)
def test_plain_and_masked_layers_each_get_a_kernel_that_can_run(capability, failing, words, chosen):
    kernels = select(capability, failing, "--debug.no-deterministic", *words)
    assert f"{kernels.attention} {kernels.masked_attention}" == chosen


def test_flash_attention_is_refused_on_a_cpu():
    config = load_config(None, flags("llama3", "--kernels.attention=flash"))
    with pytest.raises(UserError, match="needs bfloat16 on a GPU"):
        selection.preferred_kernels(
            config, resolve(config)[1], Target(None, torch.float32), Layout(), False
        )


def test_the_update_takes_bf16_gradients_unless_it_fails_or_cannot_apply():
    assert select((9, 0), []).update == "triton"
    assert select((9, 0), ["update: triton"]).update == "torch"
    assert select((9, 0), [], "--training.local_batch_size=2").update == "torch"
    foreach = "--optimizer.implementation=foreach"
    assert select((9, 0), [], foreach).update == "torch"
    with pytest.raises(UserError, match=r"would do nothing: optimizer\.implementation"):
        select((9, 0), [], foreach, "--kernels.update=triton")


def test_the_check_fails_an_update_that_forgets_to_clip():
    checker, kernels = checker_on("cpu")
    assert checker.problem("update", kernels) is None

    def unclipped(tensors, step, implementation, backend):
        step = step._replace(gradient_scale=1.0) if implementation == "fused" else step
        adam_update(tensors, step, implementation, backend)

    with mock.patch.object(checks, "adam_update", unclipped):
        assert "is off by" in checker.problem("update", kernels)


def test_a_kernel_that_is_wrong_only_when_compiled_runs_uncompiled():
    failing = ["experts: grouped_triton", "experts: compiled grouped_mm"]
    kernels = select((9, 0), failing, "--compile.enable", "--lora.rank=4")
    assert (kernels.experts, kernels.experts_compiler) == ("grouped_mm", "")
    assert kernels.loss_compiler == "inductor"


def test_8_bit_experts_whose_kernels_fail_fall_back_to_pytorchs_quantising():
    words = "--model.converters=quantize.grouped_mm.float8", "--model.args.moe_inter_dim=32"
    assert select((9, 0), [], *words).experts == "grouped_triton"
    assert select((9, 0), ["rowwise: grouped_triton"], *words).experts == "grouped_mm"
    with pytest.raises(UserError, match="rowwise for experts fails its check"):
        select((9, 0), ["rowwise: grouped_triton", "rowwise: grouped_mm"], *words)


def test_the_references_can_be_asked_for_and_train_alike():
    references = ["--kernels.experts=reference", "--kernels.loss=reference"]
    actual = observe(
        1, flags("gpt_oss", *references, "--kernels.attention=matmul"), 2, _uses_references
    )
    assert_same_training(actual, observe(1, flags("gpt_oss"), 2))


def _uses_references(state):
    kernels = state.job.kernels
    assert (kernels.attention, kernels.experts, kernels.loss) == (
        "matmul",
        "reference",
        "reference",
    )


def checker_on(device, **sizes):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    checker = Checker(Sizes(dim=64, hidden=32, **sizes), torch.device(device), dtype)
    return checker, pytorch_kernels(checker.device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("limit", [1.0, 7.0, 30.0])
def test_the_check_passes_correct_experts_and_fails_those_that_forget_the_clamp(limit, device):
    checker, kernels = checker_on(device, limit=limit)
    assert checker.problem("experts", kernels) is None
    backward = swiglu.weighted_activation_backward

    def unmasked(grad, pre, scores, limit, *results):
        return backward(grad, pre.clamp(max=limit), scores, limit, *results)

    with mock.patch.object(swiglu, "weighted_activation_backward", unmasked):
        assert "the gradient of" in checker.problem("experts", kernels)


def test_the_reference_passes_a_gradient_at_the_clamps_bound_on_any_pytorch():
    gate, up = (torch.tensor([7.0, 7.5], requires_grad=True) for _ in range(2))
    swiglu.reference_swiglu(gate, up, 7.0).sum().backward()
    # The sigmoid is 1 to within 1e-5 here, which leaves gate * (up + 1).
    assert gate.grad.tolist() == pytest.approx([8, 0], abs=1e-3)
    assert up.grad.tolist() == pytest.approx([7, 0], abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("forgotten", [{"window": 0}, {"documents": None}])
def test_the_check_fails_an_attention_backward_that_forgets_its_mask(forgotten, device):
    checker, kernels = checker_on(device)
    assert checker.problem("masked_attention", kernels) is None
    backward = flash.backward

    def forgetful(*args):
        return backward(*args[:-2], args[-2]._replace(**forgotten), args[-1])

    with mock.patch.object(flash, "backward", forgetful):
        assert "the gradient of" in checker.problem("masked_attention", kernels)
