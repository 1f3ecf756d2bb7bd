"""Compares `titanlite plan` with real steps: peak tensor memory, and bytes sent.

On a CPU every case runs on gloo ranks, and the peak comes from the allocator's own events. On a
GPU the cases of one rank run, at larger shapes. It exits with 1 if a peak is off by more than 5%,
or if the bytes differ at all. docs/planning.md has the table.
"""

import argparse
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.markdown import Row, print_rows
from tests.support.jobs import random_batch
from tests.support.memory import live_tensor_bytes
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.ops.devices import capability_of, use_gpu
from titanlite.parallel.mesh import World
from titanlite.plan.cards import CARDS, Card
from titanlite.plan.estimate import estimate, job_on
from titanlite.runtime.device import manual_gc
from titanlite.runtime.process_group import RankInfo, process_group
from titanlite.train.job import resolve_job
from titanlite.train.state import build_state
from titanlite.train.step import train_step

TOLERANCE = 0.05
CPU = Card("cpu", memory_gib=16, tflops=1, node_gb_s=1, network_gb_s=1, capability=None)
SELECTIVE = "activation_checkpoint.mode=selective activation_checkpoint.selective_ac_option="
SETTINGS = {
    "full": "activation_checkpoint.mode=full",
    "op": SELECTIVE + "op",
    "every2": SELECTIVE + "2",
    "experts": SELECTIVE + "experts",
    "lora": "lora.rank=8",
    "accumulate": "training.local_batch_size=2",
    "short": "training.seq_len=16",  # Weights and their gradients then make the peak.
    "invariant": "debug.layout_invariant=true training.local_batch_size=1",
    "tied": "model.args.tie_embeddings=true",
    "replicate": "parallelism.data_parallel_replicate_degree=2",
    "tensor": "parallelism.tensor_parallel_degree=2",
    "context": "parallelism.context_parallel_degree=2",
    "expert": "parallelism.expert_parallel_degree=2",
    "pipeline": "parallelism.pipeline_parallel_degree=2 parallelism.pipeline_parallel_schedule=1F1B",
    "interleaved": "parallelism.pipeline_parallel_degree=2 "
    "parallelism.pipeline_parallel_schedule=Interleaved1F1B",
}
# A case names a family, a number of ranks, and settings. The spare ranks shard the weights.
CASES = [
    "llama3-1",
    "llama3-1-full-lora",
    "deepseek_v3-1-op",
    "gpt_oss-1-experts-accumulate",
    "qwen3-1-short",
    "qwen3_5-1-short",
    "llama3-2-every2",
    "qwen3_5-2-context-op-short",
    "llama3-2-full-short-accumulate",
    "llama3-2-tensor",
    "llama3-2-pipeline-tied",
    "gpt_oss-2-context-op",
    "deepseek_v3-2-expert-full",
    "qwen3-2-expert-lora",
    "qwen3-2-interleaved-full",
    "llama3-4-replicate",
    "deepseek_v3-4-pipeline-tensor-expert-op",
    "gpt_oss-2-invariant-expert",
    "llama3-4-invariant-replicate-tensor-short",
    "qwen3-2-invariant-pipeline-tied-full",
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


def ranks_of(case: str) -> int:
    return int(case.split("-")[1])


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
    """Return how far a step takes the allocator above where it started."""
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
    """Return this rank's peak tensor memory and bytes sent, in a step after the first."""
    config, on_gpu = load_config(None, words), device.type == "cuda"
    job = resolve_job(config, dist.get_world_size(), capability_of(device))
    if on_gpu:  # cuBLAS keeps a workspace for forward's thread and one for backward's.
        matrix = torch.ones(64, 64, device=device, requires_grad=True)
        (matrix @ matrix).sum().backward()
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else live_tensor_bytes()
    state = build_state(job, World(job.layout, device))
    batch = random_batch(config, state.world, 1)

    def step() -> None:
        stats = train_step(state, batch, 1e-5, {})
        assert not (stats.skipped or stats.replayed)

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
    words, ranks = case_flags(case, on_gpu), ranks_of(case)
    config = load_config(None, words)
    card = CARDS["h100"] if on_gpu else CPU
    plan = estimate(job_on(card, config, ranks), card)
    if on_gpu:
        with process_group(RankInfo(), config.comm):
            measured = [measure(words, RankInfo().device)]
    else:
        measured = on_ranks(ranks, measure, words, torch.device("cpu"))
    return Comparison(
        plan.peak_tensor_bytes,
        max(peak for peak, _ in measured),
        sum(plan.sent_within_node.values()) + sum(plan.sent_across_nodes.values()),
        measured[plan.busiest_rank][1],
    )


def _row(case: str, found: Comparison) -> Row:
    return {
        "Case": case,
        "Planned MiB": f"{found.planned_peak / 2**20:.1f}",
        "Measured MiB": f"{found.measured_peak / 2**20:.1f}",
        "Error": f"{found.error:+.1%}",
        "Planned bytes": f"{found.planned_sent:,}",
        "Counted bytes": f"{found.counted_sent:,}",
        "Result": "ok" if found.holds else "FAIL",
    }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--one-rank", action="store_true", help="only those cases, as on a GPU")
    args, on_gpu = parser.parse_args(words), use_gpu()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}. See --help.")
    cases = [c for c in args.cases or CASES if ranks_of(c) == 1 or not (on_gpu or args.one_rank)]
    if not cases:
        parser.error("none of these cases is for one rank.")
    found: list[Comparison] = []

    def rows() -> Iterator[Row]:
        for case in cases:
            found.append(compare(case, on_gpu))
            yield _row(case, found[-1])

    print_rows(rows())
    return int(not all(each.holds for each in found))
