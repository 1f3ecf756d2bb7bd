"""Compares `titanlite plan` with real steps: peak tensor memory, and bytes sent.

Run it from the repository's root: python scripts/check_plan.py [CASE ...]

On a CPU every case runs on gloo ranks, and the peak comes from the allocator's own events. On a
GPU the cases of one rank run, at larger shapes. It exits with 1 if a peak is off by more than 5%,
or if the bytes differ at all.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.jobs import random_batch
from tests.support.memory import live_tensor_bytes
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.models import resolve
from titanlite.ops.devices import use_gpu
from titanlite.parallel.layout import plan_layout
from titanlite.parallel.world import Place, World, process_group
from titanlite.tools.plan.cards import CARDS, Card
from titanlite.tools.plan.estimate import CPU, estimate
from titanlite.train.device import manual_gc
from titanlite.train.step import train_step
from titanlite.train.trainee import build_trainee

TOLERANCE = 0.05
SELECTIVE = "activation_checkpoint.mode=selective activation_checkpoint.selective_ac_option="
SETTINGS = {
    "full": "activation_checkpoint.mode=full",
    "op": SELECTIVE + "op",
    "every2": SELECTIVE + "2",
    "experts": SELECTIVE + "experts",
    "lora": "lora.rank=8",
    "accumulate": "training.local_batch_size=2",
    "short": "training.seq_len=16",  # Weights and their gradients then make the peak.
    "tied": "model.args.tie_embeddings=true",
    "replicate": "parallelism.data_parallel_replicate_degree=2",
    "tensor": "parallelism.tensor_parallel_degree=2",
    "context": "parallelism.context_parallel_degree=2",
    "expert": "parallelism.expert_parallel_degree=2",
    "pipeline": "parallelism.pipeline_parallel_degree=2 parallelism.pipeline_parallel_schedule=1F1B",
    "interleaved": "parallelism.pipeline_parallel_degree=2 "
    "parallelism.pipeline_parallel_schedule=Interleaved1F1B",
}
# A family, a number of ranks, and settings. Ranks that no setting uses shard the weights.
CASES = [
    "llama3-1",
    "llama3-1-full-lora",
    "deepseek_v3-1-op",
    "gpt_oss-1-experts-accumulate",
    "qwen3-1-short",
    "llama3-2-every2",
    "llama3-2-full-short-accumulate",
    "llama3-2-tensor",
    "llama3-2-pipeline-tied",
    "gpt_oss-2-context-op",
    "deepseek_v3-2-expert-full",
    "qwen3-2-expert-lora",
    "qwen3-2-interleaved-full",
    "llama3-4-replicate",
    "deepseek_v3-4-pipeline-tensor-expert-op",
]


class Comparison(NamedTuple):
    planned_peak: int
    measured_peak: int
    planned_sent: int
    counted_sent: int

    @property
    def error(self) -> float:
        return self.planned_peak / self.measured_peak - 1

    @property
    def holds(self) -> bool:
        return abs(self.error) <= TOLERANCE and self.planned_sent == self.counted_sent


def case_flags(case: str, on_gpu: bool) -> list[str]:
    family, ranks, *settings = case.split("-")
    scale = 8 if on_gpu else 1
    sizes = {"dim": 128 * scale, "n_layers": 4, "vocab_size": 1024 * scale}
    sizes |= {"hidden_dim": 384 * scale} if family in ("llama3", "deepseek_v3") else {}
    sizes |= {} if family == "llama3" else {"moe_inter_dim": 128 * scale}
    words = [
        f"model.name={family}",
        *(f"model.args.{key}={size}" for key, size in sizes.items()),
        f"training.seq_len={256 * scale}",
        "training.global_batch_size=4",
        "training.local_batch_size=4",
        "activation_checkpoint.mode=none",
        "parallelism.expert_dispatch=static",
        "validation.enable=false",
        "compile.enable=false",
        "kernels.experts=grouped_mm",
        "kernels.loss=torch",
        # Static buffers must not overflow, or the step would be replayed.
        *(["debug.moe_force_load_balance=true"] if family != "llama3" and int(ranks) > 1 else []),
        *(word for setting in settings for word in SETTINGS[setting].split()),
    ]
    return [f"--{word}" for word in words]


class Sent(TorchDispatchMode):
    """Counts what is handed to the process groups, below the calls that the planner reads."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if op.namespace in ("titanlite", "_c10d_functional"):
            with self:
                return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if op.namespace == "c10d":
            self.total += _leaving(op.overloadpacket.__name__, args)
        return op(*args, **kwargs)


def _leaving(name: str, args: Any) -> int:
    def size(value: Any) -> int:
        return sum(map(size, value)) if isinstance(value, list) else value.nbytes

    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    if "gather" in name or "scatter" in name:
        return abs(size(args[0]) - size(args[1]))
    if name == "alltoall_base_":
        return size(args[1]) - size(args[1][: args[4][group.rank()]])
    if name == "allreduce_":
        return 2 * size(args[0]) * (group.size() - 1) // group.size()
    return {"send": size(args[0]), "recv_": 0}[name]


def _growth_on_cpu(step: Callable[[], object]) -> int:
    """How far above its start a step takes the allocator."""
    for _ in range(20):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            step()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        now = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            now += event.nbytes()
            peak = max(peak, now)
        # Now and then one of gloo's threads frees a tensor, which the profiler does not see.
        missed = torch.tensor(float(now > peak / 200))
        dist.all_reduce(missed)
        if not missed:
            return peak
    raise RuntimeError("no step freed all that it allocated")


def measure(words: list[str], device: torch.device) -> tuple[int, int]:
    """This rank's peak tensor memory and bytes sent, in a step after the first."""
    config, on_gpu = load_config(None, words), device.type == "cuda"
    layout = plan_layout(config, resolve(config.model)[1], dist.get_world_size())
    if on_gpu:  # cuBLAS keeps a workspace for forward's thread and one for backward's.
        matrix = torch.ones(64, 64, device=device, requires_grad=True)
        (matrix @ matrix).sum().backward()
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else live_tensor_bytes()
    trainee = build_trainee(config, World(layout, device))
    batch = random_batch(config, trainee.world, 1)

    def step() -> None:
        report = train_step(trainee, batch, 1e-5, {})
        assert not (report.skipped or report.replayed)

    step()
    gc.collect()
    with manual_gc():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            step()
            return torch.cuda.max_memory_allocated() - before, 0
        peak = live_tensor_bytes() - before + _growth_on_cpu(step)
    with Sent() as sent:
        step()
    return peak, sent.total


def compare(case: str, on_gpu: bool = False) -> Comparison:
    words, ranks = case_flags(case, on_gpu), int(case.split("-")[1])
    config = load_config(None, words)
    card = CARDS["h100"] if on_gpu else Card(CPU, 16, 1, 1, 1)
    plan = estimate(config, plan_layout(config, resolve(config.model)[1], ranks), card)
    if on_gpu:
        with process_group(Place(), config.comm):
            measured = [measure(words, Place().device)]
    else:
        measured = on_ranks(ranks, measure, words, torch.device("cpu"))
    return Comparison(
        plan.peak_tensor_bytes,
        max(peak for peak, _ in measured),
        sum(plan.sent_within_node.values()) + sum(plan.sent_across_nodes.values()),
        measured[plan.busiest_rank][1],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--one-rank", action="store_true", help="only those cases, as on a GPU")
    args, on_gpu = parser.parse_args(), use_gpu()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}. See --help.")
    cases = [c for c in args.cases or CASES if "-1-" in f"{c}-" or not (on_gpu or args.one_rank)]
    if not cases:
        parser.error("none of these cases is for one rank.")
    print("| Case | Planned MiB | Measured MiB | Error | Planned bytes | Counted bytes | Result |")
    print("|---|--:|--:|--:|--:|--:|---|")
    failed = False
    for case in cases:
        found = compare(case, on_gpu)
        failed |= not found.holds
        print(
            f"| {case} | {found.planned_peak / 2**20:.1f} | {found.measured_peak / 2**20:.1f} "
            f"| {found.error:+.1%} | {found.planned_sent:,} | {found.counted_sent:,} "
            f"| {'ok' if found.holds else 'FAIL'} |",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
