"""Measures how a step's cost follows its tokens, its layers and its experts."""

import functools

from benchmarks import counting, timing
from benchmarks.results import Cases, Result
from benchmarks.stacks.titanlite import model
from benchmarks.stacks.worker import lone_rank
from benchmarks.workloads import Selection, Setup, WholeModel

RANGES = {"tokens": (1, 10), "layers": (2, 20), "experts": (8, 256)}


def cases(setup: Setup, selection: Selection) -> Cases:
    for varied in RANGES:
        yield varied, functools.partial(measure, setup, varied)


def _work(setup: Setup, varied: str, value: int) -> WholeModel:
    """Return a GPT-OSS with a small vocabulary, so that nearly all of its work is in the blocks."""
    sizes = {"tokens": 1, "layers": 2, "experts": 8} | {varied: value}
    dim, seq_len = (32, 16) if setup.tiny else (256, 1024)
    if setup.device.type == "cuda" and not setup.tiny:
        dim, seq_len = 1024, 8192
    args = {
        "dim": dim,
        "head_dim": dim // 4,
        "moe_inter_dim": dim // 2,
        "n_layers": sizes["layers"],
        "num_experts": sizes["experts"],
    }
    return WholeModel("gpt_oss", "tiny", args, sizes["tokens"], seq_len)


def measure(setup: Setup, varied: str) -> Result:
    works = [_work(setup, varied, value) for value in RANGES[varied]]
    with lone_rank(setup.device):
        subjects = [model(work, setup, compiled=False) for work in works]
        runs = {"small": subjects[0].step, "large": subjects[1].step}
        seconds = timing.compare(runs, setup.device, setup.rounds)
        seen = [counting.traffic(subject.step, setup.device) for subject in subjects]
        kept = [counting.saved(subject.step, subject.model.parameters) for subject in subjects]
    return {
        "values": [work.tokens for work in works] if varied == "tokens" else RANGES[varied],
        "seconds": seconds,
        "operator_calls": [traffic.calls for traffic in seen],
        "moved_bytes": [traffic.moved.total() for traffic in seen],
        "saved_bytes": [counting.total(allocations) for allocations in kept],
    }
