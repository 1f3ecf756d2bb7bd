"""The shipped configs at their full size. `pytest -s` prints the figures of docs/performance.md."""

import itertools
import json

import pytest
import torch

from tests.support.dry_jobs import assert_tuned, on_dry_gpu
from tests.support.first_rank import first_rank, overloaded, peak_of
from tests.support.jobs import metrics
from tests.support.shipped import CONFIGS, EIGHT_CARDS, LADDER, ROOT, hardware, plan_of, recompute
from titanlite import load_config
from titanlite.models import resolve

pytestmark = [pytest.mark.dry_gpu, pytest.mark.full_size]

GIB = 2**30
OPEN_MODELS = ["olmoe_1b_7b", "moonlight_16b", "qwen3_30b_a3b", "qwen3_5_35b_a3b"]
LOCAL_TEXT = ["--training.dataset=python_stdlib", "--model.hf_assets_path=bytes"]


def path_of(name):
    return ROOT / f"train_configs/{name}.toml"


@pytest.mark.parametrize("name", [*EIGHT_CARDS, *OPEN_MODELS])
def test_a_shipped_job_trains_on_eight_cards_as_tuned_and_as_planned(name, tmp_path):
    # The last step would save hundreds of gigabytes of zeros.
    short = ["--training.steps=4", "--checkpoint.no-enable", "--checkpoint.async_mode=disabled"]
    words = [path_of(name), *LOCAL_TEXT, *short, f"--job.dump_folder={tmp_path}"]
    said = on_dry_gpu(f"--cards 8 --count {tmp_path}", "./run_train.sh", *words)
    last, plan = metrics(tmp_path)[-1], plan_of(load_config(path_of(name)), 8)
    counts = json.loads((tmp_path / "dry_steps.jsonl").read_text().splitlines()[-1])
    print(
        f"\n{name}, torch {torch.__version__}: planned {plan.peak_tensor_bytes / GIB:.2f} GiB, peak "
        f"{last['peak_memory_gib']:.2f}, reserved {last['reserved_memory_gib']:.2f}; {counts}"
    )
    assert_tuned(tmp_path, said)
    assert plan.peak_tensor_bytes / GIB == pytest.approx(last["peak_memory_gib"], rel=0.05)
    assert last["reserved_memory_gib"] < 0.92 * plan.card.memory_gib


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        (
            "llama3_8b",
            4,
            "model.args.n_layers=8 parallelism.tensor_parallel_degree=2 "
            "parallelism.context_parallel_degree=2 training.local_batch_size=4",
        ),
        (
            "deepseek_v3_16b",
            4,
            "model.args.n_layers=6 parallelism.data_parallel_replicate_degree=2 "
            "parallelism.expert_parallel_degree=2 kernels.experts=triton training.global_batch_size=16",
        ),
    ],
    ids=["tensor and context", "replicated experts on Triton"],
)
def test_other_compiled_layouts_peak_as_planned(name, ranks, changes):
    config = load_config(path_of(name), [f"--{c}" for c in f"{changes} compile.enable".split()])
    with first_rank(config, ranks) as (_, step):
        measured = peak_of(step) / GIB
    planned = plan_of(config, ranks).peak_tensor_bytes / GIB
    print(f"\n{name} with {changes}: planned {planned:.2f} GiB, peak {measured:.2f}")
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("name", ["deepseek_v3_16b", "gpt_oss_20b"])
@pytest.mark.parametrize("load", [1.49, 3, 8])
def test_any_load_stays_within_the_planned_bound_and_never_waits_for_the_allocator(name, load):
    config = load_config(path_of(name), ["--compile.no-enable"])
    with first_rank(config, hardware(path_of(name))[0]) as (state, step):
        step()
        torch.cuda.reset_accumulated_memory_stats()
        with overloaded(state, load):
            peak = peak_of(step)
    bound = plan_of(config, *hardware(path_of(name))).replay_peak_tensor_bytes
    print(f"\n{name} at {load}: peak {peak / GIB:.2f} GiB, bound {bound / GIB:.2f}")
    assert peak < 1.02 * bound
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
@pytest.mark.parametrize("name", EIGHT_CARDS)
def test_each_recompute_mode_is_planned_with_less_than_the_one_before(name, compiled):
    peaks = {}
    for mode in [*LADDER, "2"]:
        config = load_config(path_of(name), [*recompute(mode), f"--compile.enable={compiled}"])
        peaks[mode] = round(plan_of(config, 8).peak_tensor_bytes / GIB, 2)
    print(f"\n{name}, compiled {compiled}: {peaks}")
    assert all(peaks[more] > peaks[less] for more, less in itertools.pairwise(LADDER))
    assert peaks["none"] > peaks["2"] > peaks["full"]


def with_less_recompute(config):
    """The modes just below this one in FLOPs: the next larger n, and the ladder's step before."""
    mode, option = (
        config.activation_checkpoint.mode,
        config.activation_checkpoint.selective_ac_option,
    )
    if mode == "selective" and option.isdecimal():
        layers = resolve(config)[1].n_layers
        fewer_blocks = layers // int(option) - 1
        return [str(layers // (fewer_blocks + 1) + 1) if fewer_blocks else "none"]
    step = LADDER.index(option if mode == "selective" else mode)
    return [LADDER[step - 1], "2"] if step else []


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_no_less_recompute_would_fit_and_be_faster(path):
    shipped = plan_of(load_config(path), *hardware(path))
    assert shipped.always_fits
    for mode in with_less_recompute(load_config(path)):
        other = plan_of(load_config(path, recompute(mode)), *hardware(path))
        assert not other.always_fits or other.overlapped_seconds > shipped.overlapped_seconds, mode
