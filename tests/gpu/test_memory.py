"""What the CUDA allocator holds at the real models' widths."""

import itertools

import pytest
import torch

from benchmarks.parts import frozen
from benchmarks.parts.activations import bytes_per_row
from tests.support.first_rank import first_rank, overloaded, peak_of
from tests.support.layouts import options
from tests.support.shipped import EIGHT_CARDS, LADDER, ROOT, plan_of, recompute
from titanlite import load_config
from titanlite.models import resolve
from titanlite.ops.quant.formats import native_recipes
from titanlite.plan import trace

pytestmark = pytest.mark.dry_gpu


def shallow(name, *more):
    """Enough layers for activations to make the peak, with a vocabulary that does not."""
    sizes = ["--model.args.n_layers=4", "--model.args.vocab_size=1024", "--compile.no-enable"]
    return load_config(ROOT / f"train_configs/{name}.toml", [*sizes, *more])


def measured_peak(config, ranks):
    with first_rank(config, ranks) as (_, step):
        return peak_of(step)


@pytest.mark.parametrize("name", EIGHT_CARDS)
def test_each_recompute_mode_needs_less_than_the_one_before(name):
    peaks = [measured_peak(shallow(name, *recompute(mode)), 8) for mode in LADDER]
    assert all(more > less for more, less in itertools.pairwise(peaks)), peaks


def test_the_triton_kernels_are_planned_as_they_run():
    triton, pytorch = (
        shallow("gpt_oss_20b", *recompute("full"), f"--kernels.experts={name}")
        for name in ("triton", "grouped_mm")
    )
    planned = plan_of(triton, 8).peak_tensor_bytes
    assert planned == pytest.approx(measured_peak(triton, 8), rel=0.02)
    assert planned < 0.98 * plan_of(pytorch, 8).peak_tensor_bytes


def test_no_load_needs_more_than_the_planned_bound_which_the_worst_one_reaches():
    config, peaks = shallow("deepseek_v3_16b"), []
    with first_rank(config, 8) as (state, step):
        for load in (1.49, 2.99, 8):
            with overloaded(state, load):
                peaks.append(peak_of(step))
        trace._fill_dispatch(state.dispatch)
        fullest = peak_of(step)
    plan = plan_of(config, 8)
    assert plan.replay_peak_tensor_bytes == pytest.approx(fullest, rel=0.05)
    assert max(*peaks, plan.peak_tensor_bytes) < fullest


@pytest.mark.parametrize("recipe", frozen.RECIPES)
def test_freezing_a_layer_of_width_22528_saves_an_8_bit_copy_of_the_gradient(recipe):
    if recipe not in native_recipes(torch.device("cuda"), grouped=False):
        pytest.skip("this card lacks the format")
    trained, kept = (frozen.peak_bytes(recipe, trains, True) for trains in (True, False))
    assert trained - kept >= frozen.TOKENS * 22528


@pytest.mark.parametrize(
    ("family", "flavor", "mode", "degrees", "within"),
    [
        ("llama3", "8B", "", [(8, 1), (1, 8)], 0.01),
        ("gpt_oss", "20b", "experts", [(4, 2)], 0.01),
        # Every tensor rank keeps latent attention's bottleneck for all of the tokens.
        ("deepseek_v3", "16B", "", [(2, 4)], 0.05),
    ],
)
def test_saved_activations_fall_in_proportion_to_the_degrees(family, flavor, mode, degrees, within):
    job = [f"--model.name={family}", f"--model.flavor={flavor}", *options(mode)]
    job += ["--model.args.n_layers=2", "--model.args.vocab_size=512", "--training.seq_len=1024"]
    whole = bytes_per_row(job, 1, 1)
    assert whole > 2**20
    # Context parallelism keeps attention's output twice: split by heads, and split by tokens.
    shape = resolve(load_config(None, job))[1]
    outputs = 2 * 1024 * shape.n_heads * shape.v_width * torch.bfloat16.itemsize
    for tensor, context in degrees:
        expected = (whole + outputs * (context > 1)) / (tensor * context)
        assert bytes_per_row(job, tensor, context) == pytest.approx(expected, rel=within)
