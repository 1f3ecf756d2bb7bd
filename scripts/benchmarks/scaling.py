"""The `scaling` part: how a step's cost follows its tokens, its layers and its experts."""

from typing import Any

from benchmarks import counting, stack_titanlite, timing
from benchmarks.worker import lone_rank
from benchmarks.workloads import Job, Setup

RANGES = {"tokens": (1, 10), "layers": (2, 20), "experts": (8, 256)}


def _job(setup: Setup, varied: str, value: int) -> Job:
    """A GPT-OSS with a small vocabulary, so that nearly all of its work is in the blocks."""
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
    return Job("gpt_oss", "tiny", args, sizes["tokens"], seq_len)


def measure(setup: Setup, varied: str) -> dict[str, Any]:
    jobs = [_job(setup, varied, value) for value in RANGES[varied]]
    with lone_rank(setup.device):
        subjects = [stack_titanlite.model(job, setup, compiled=False) for job in jobs]
        runs = {"small": subjects[0].step, "large": subjects[1].step}
        seconds = timing.compare(runs, setup.device, setup.rounds)
        seen = [counting.traffic(subject.step, setup.device) for subject in subjects]
        kept = [counting.saved(subject.step, subject.model.parameters) for subject in subjects]
    return {
        "values": [job.tokens for job in jobs] if varied == "tokens" else RANGES[varied],
        "seconds": seconds,
        "operator_calls": [traffic.calls for traffic in seen],
        "moved_bytes": [traffic.moved.total() for traffic in seen],
        "saved_bytes": [counting.total(allocations) for allocations in kept],
    }
