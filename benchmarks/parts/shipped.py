"""Counts a step of the shipped jobs for eight cards, on one of their ranks on the dry GPU."""

import functools
from pathlib import Path

from benchmarks.parts.counts import ALWAYS_CLIP
from benchmarks.results import Cases, Result
from benchmarks.workloads import Selection, Setup
from titanlite import load_config
from titanlite.nn.config import DELTA_NET
from titanlite.ops.delta_rule.gated import forward_flops
from titanlite.plan.cards import CARDS
from titanlite.plan.estimate import estimate_with_room_used, job_on
from titanlite.train.job import Job

RANKS = 8
PINNED_FACTOR = 1.3
"""Loads read as zero here. This is the padding that `python -m benchmarks routing` finds."""
CONFIGS = {"deepseek_v3": "deepseek_v3_16b", "gpt_oss": "gpt_oss_20b", "llama3": "llama3_8b"}
OTHER_JOBS = [
    *("olmoe_1b_7b", "moonlight_16b", "qwen3_30b_a3b", "qwen3_5_35b_a3b"),
    "qwen3_5_35b_a3b kernels.delta_rule=torch",
]
"""These run with one microbatch, unless --families narrows the part."""
FOLDER = Path(__file__).parents[2] / "train_configs"
TINY = ["--model.args.n_layers=2", "--training.seq_len=256", "--compile.no-enable"]


def cases(setup: Setup, selection: Selection) -> Cases:
    for family in selection.families:
        for microbatches in (1, 2 if setup.tiny else 16):
            name = CONFIGS[family]
            yield f"{name}, {microbatches}", functools.partial(measure, name, microbatches, setup)
    for name in OTHER_JOBS if set(selection.families) == set(CONFIGS) else ():
        yield f"{name}, 1", functools.partial(measure, name, 1, setup)


def measure(name: str, microbatches: int, setup: Setup) -> Result:
    """`name` is a config's, and then any settings."""
    from tests.dry_gpu.counts import step_cost
    from tests.support.first_rank import first_rank

    stem, *settings = name.split()
    path = FOLDER / f"{stem}.toml"
    rows = RANKS * microbatches * load_config(path).training.local_batch_size
    flags = [ALWAYS_CLIP, f"--training.global_batch_size={rows}", *(f"--{s}" for s in settings)]
    if load_config(path).parallelism.expert_parallel_degree > 1:
        flags.append(f"--parallelism.expert_capacity_factor={PINNED_FACTOR}")
    config = load_config(path, flags + (TINY if setup.tiny else ["--compile.enable"]))
    job, keeps = job_on(CARDS["h100"], config, RANKS), []
    if job.could_keep:
        keeps = estimate_with_room_used(job, CARDS["h100"]).keeps
    with first_rank(config, RANKS, keeps) as (_, step):
        cost = step_cost(step)
    about = {"config": name, "microbatches": microbatches, "keeps": keeps}
    return about | cost | {"attention_tflop": _attention_flops(job) / 1e12}


def _attention_flops(job: Job) -> int:
    """Forward and backward, of the keys that a query sees. A row counts as one document."""
    model, seq = job.model, job.config.training.seq_len
    attending = [layer for layer in range(model.n_layers) if model.mixer_of(layer) != DELTA_NET]
    reaches = [min(model.window(layer) or seq, seq) for layer in attending]
    pairs = sum(seq * reach - reach * (reach - 1) // 2 for reach in reaches)
    rows = job.batching.rows // RANKS
    _, heads, *widths, _ = model.linear_sizes
    linear = 3 * forward_flops(heads, *widths) * seq * (model.n_layers - len(attending))
    return rows * (6 * model.n_heads * (model.qk_width + model.v_width) * pairs + linear)
