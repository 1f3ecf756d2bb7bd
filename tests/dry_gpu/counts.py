"""What a step asks of the dry GPU: launches, waits, memory, FLOPs and bytes. Counts, not timings.

Every kernel but matmuls and attention is charged its operands and results, once each. So a kernel
that skips padding still pays for it, and a Triton kernel that works in place pays once, unless it
is Adam's.
"""

import atexit
import contextlib
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from tests.dry_gpu import trace
from tests.dry_gpu.kernels import Observer, TritonLaunch, observing, tensors_in

GIB = 2**30
MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
MATMULS |= {"_grouped_mm", "_scaled_mm", "_scaled_grouped_mm"}
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "resize_"}
FREE |= {"_unsafe_view", "record_stream", "set_", "detach", "_reinterpret_tensor"}
GATHERS = {"index_select", "index", "gather", "embedding"}
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_"}
HEAVY = re.compile(
    r"GemmUniversal|cudnn|flash_(fwd|bwd)|(up|down|back|weight|gemm|attention)\w*_kernel$"
)
ATTENTION = {
    "cudnn": "cuDNN",
    "pytorch_flash": "FlashAttention-2",
    "attention_forward_kernel": "Triton",
    "flex_attention": "flex",
    "fmha": "memory-efficient",
}
OPERATORS_SHOWN = 14


def size(*trees: Any) -> int:
    """The bytes of the tensors on the card. An expanded dimension counts once."""
    total = 0
    for tensor in tensors_in(trees):
        if tensor.is_cuda:
            each = tensor.itemsize
            for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
                each *= length if stride else min(length, 1)
            total += each
    return total


def bytes_moved(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if name in GATHERS:
        return 2 * size(result)
    if "embedding_bag" in name:
        return args[1].numel() * size(args[0][:1]) + size(result[0])
    if name.startswith("_fused_adam"):
        weights, gradients, means, squares = args[:4]
        # It writes back the gradients that it has scaled.
        passes = 1 if kwargs.get("grad_scale") is None else 2
        return 2 * size(weights, means, squares) + passes * size(gradients)
    if name.endswith(("_like", "new_zeros", "new_ones")):
        return size(result)
    if name in OVERWRITES or "out" in kwargs:
        return size(args, kwargs)
    in_place = name.startswith("_foreach") and name.endswith("_")
    return size(args, kwargs, args[0] if in_place else result)


class Traffic(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()
        self.matmul_flops = self.matmul_bytes = 0

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        if name in MATMULS:
            left, right = args[1:3] if "add" in name else args[:2]
            self.matmul_flops += 2 * left.numel() * right.shape[-1]
            self.matmul_bytes += size(args, result)
        elif not (operator.is_view or name in FREE or "attention" in name):
            self.moved[name] += bytes_moved(name, args, kwargs, result)
        return result

    def triton(self, launch: TritonLaunch) -> None:
        if not launch.uses_tensor_cores:
            in_place = list(launch.arguments.values())[:3] if launch.name == "adam_kernel" else ()
            name = f"triton:{launch.name.rstrip('0123456789_')[:48]}"
            self.moved[name] += size(launch.arguments, in_place)


def uncovered_share(lines: list[str]) -> float | None:
    """The share of the bytes of sends that are awaited with no matmul or attention launched since."""
    posted: Counter[str] = Counter()  # By stream.
    in_flight: dict[str, tuple[int, int]] = {}  # By event: its bytes, and `heavy` at the time.
    heavy = uncovered = total = 0
    for line in lines:
        match line.split():
            case ["gemm"]:
                heavy += 1
            case ["launch", _, kernel] if HEAVY.search(kernel):
                heavy += 1
            case ["nccl", "send" | "all_to_all", sent, _, stream]:
                posted[stream] += int(sent)
            case ["record", event, stream] if stream in posted:
                in_flight[event] = posted.pop(stream), heavy
            case ["await", event, "0"] if event in in_flight:
                awaited, heavy_before = in_flight.pop(event)
                total += awaited
                uncovered += awaited if heavy == heavy_before else 0
    return round(uncovered / total, 2) if total else None


def summary(lines: list[str], traffic: Traffic) -> dict[str, Any]:
    kinds = Counter(line.split()[0] for line in lines)
    sent: Counter[str] = Counter()
    for _, call, each, ranks, _ in (line.split() for line in lines if line.startswith("nccl ")):
        sent[call] += int(each) * {"recv": 0, "send": 1}.get(call, int(ranks) - 1)
    kernels = " ".join({line for line in lines if line.startswith("launch ")})
    most_moved = traffic.moved.most_common(OPERATORS_SHOWN)
    return {
        "launches": kinds["launch"] + kinds["gemm"],
        "graph_replays": kinds["replay"],
        "waits": kinds["sync"],
        "matmul_tflop": round(traffic.matmul_flops / 1e12, 2),
        "moved_gib": round(traffic.moved.total() / GIB, 1),
        "sent_gib": {call: round(total / GIB, 1) for call, total in (+sent).items()},
        "uncovered_share_of_sends": uncovered_share(lines),
        "attention": sorted(name for part, name in ATTENTION.items() if part in kernels),
        "moved_by": {name: round(total / GIB, 1) for name, total in most_moved},
    }


def _events_so_far() -> Counter[str]:
    return Counter(
        waits_to_free_memory=torch.cuda.memory_stats().get("num_alloc_retries", 0),
        graphs_compiled=counters["stats"]["unique_graphs"],
    )


def _events_since(before: Counter[str]) -> dict[str, int]:
    return {name: count - before[name] for name, count in _events_so_far().items()}


def step_cost(step: Callable[[], object]) -> dict[str, Any]:
    """Warm `step` up, and count one call."""
    step()
    step()
    torch.cuda.reset_peak_memory_stats()
    before = _events_so_far()
    lines = trace.of(step)
    found = _events_since(before) | {
        "allocated_gib": round(torch.cuda.max_memory_allocated() / GIB, 2),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 2),
    }
    with observing(traffic := Traffic()):
        step()
    return summary(lines, traffic) | found


class _StepTraffic(Traffic):
    """Takes a step to have ended when the run's metrics.jsonl has grown."""

    def __init__(self, run: Path, trace_file: Any) -> None:
        super().__init__()
        self.run, self.trace_file = run, trace_file
        self.metrics_bytes = self._metrics_bytes()
        self.events: Counter[str] = Counter()

    def _metrics_bytes(self) -> int:
        metrics = self.run / "metrics.jsonl"
        return metrics.stat().st_size if metrics.exists() else 0

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.close_step()
        return super().operator(operator, args, kwargs)

    def close_step(self) -> None:
        before, self.metrics_bytes = self.metrics_bytes, self._metrics_bytes()
        if self.metrics_bytes <= before or not self.moved:
            return
        trace.write_to(self.trace_file.name)
        found = summary(self.trace_file.read().splitlines(), self) | _events_since(self.events)
        with (self.run / "dry_steps.jsonl").open("a") as out:
            print(json.dumps(found), file=out)
        self.moved, self.matmul_flops, self.events = Counter(), 0, _events_so_far()


@contextlib.contextmanager
def following(run: Path) -> Iterator[None]:
    """Add a line to the run's dry_steps.jsonl for each step. The first includes the start-up."""
    with tempfile.NamedTemporaryFile("r") as file, observing(traffic := _StepTraffic(run, file)):
        trace.write_to(file.name)
        atexit.register(traffic.close_step)
        yield
