"""Runs each stack in a process of its own, so that its peak memory and its patches are its own."""

import contextlib
import importlib
import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import counting
from benchmarks.processes import peak_rss
from benchmarks.stacks import StackError, adapter, package
from benchmarks.timing import seconds
from benchmarks.workloads import Layer, Setup, WholeModel
from titanlite.runtime.device import manual_gc

WARM_UP_STEPS = 2  # The first compiles and makes the moments. The second is a step like any other.


def alive_together(names: Sequence[str], device: torch.device) -> list[list[str]]:
    """Return the groups of workers that take steps in turn. A card has room for only one."""
    return [[name] for name in names] if device.type == "cuda" else [list(names)]


@contextlib.contextmanager
def lone_rank(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class Bench:
    """This lives in the worker's process. Each public method is a request."""

    def __init__(self, stack: str, work: WholeModel | Layer, setup: Setup, compiled: bool) -> None:
        torch.manual_seed(0)
        module = importlib.import_module(adapter(stack))
        build = module.model if isinstance(work, WholeModel) else module.experts
        options = {} if stack == package(stack) else {"whole": True}
        self.subject = build(work, setup, compiled, **options)
        self.work, self.device, self.compiled = work, setup.device, compiled
        self.peak = self.resident = 0

    def warm_up(self) -> dict[str, Any]:
        losses: list[float | None] = []
        with manual_gc():
            times = [
                seconds(lambda: losses.append(self.subject.step()), self.device)
                for _ in range(WARM_UP_STEPS)
            ]
        return {"warm_up_s": times, "first_loss": losses[0]}

    def time(self) -> float:
        with manual_gc():
            if self.device.type != "cuda":
                return seconds(self.subject.step, self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
            # Autograd's thread may still hold the last step's gradients, so the least counts.
            allocated = torch.cuda.memory_allocated(self.device)
            self.resident = min(self.resident or allocated, allocated)
            elapsed = seconds(self.subject.step, self.device)
            self.peak = max(self.peak, torch.cuda.max_memory_allocated(self.device))
            return elapsed

    def count(self) -> dict[str, Any]:
        step, weights = self.subject.step, self.subject.model.parameters
        found: dict[str, Any] = {
            "peak_bytes": self.peak if self.device.type == "cuda" else peak_rss(),
            "resident_bytes": self.resident or None,
            "parameters": sum(weight.numel() for weight in weights()),
            "trained": sum(weight.numel() for weight in weights() if weight.requires_grad),
        }
        with manual_gc():
            kept = counting.saved(step, weights)
            seen = None if self.compiled else counting.traffic(step, self.device)
        found["saved_bytes"] = counting.total(kept)
        if isinstance(self.work, WholeModel):
            output = self.work.shape.vocab_size, self.work.shape.dim
            found["saved_gradient_bytes"] = counting.total(a for a in kept if a.shape == output)
        if seen is not None:
            updates = [n for op, n in seen.moved.items() if op.startswith(counting.UPDATES)]
            found |= {
                "moved_bytes": seen.moved.total(),
                "update_bytes": sum(updates),
                "moved_by_operator": dict((+seen.moved).most_common()),
                "operator_calls": seen.calls,
                "host_reads": seen.host_reads,
            }
        return found

    def cost(self) -> dict[str, Any]:
        from tests.dry_gpu.counts import step_cost  # It needs a CUDA build of PyTorch.

        parameters = sum(weight.numel() for weight in self.subject.model.parameters())
        with manual_gc():
            return step_cost(self.subject.step) | {"parameters": parameters}


def _serve(
    pipe: Connection, stack: str, work: WholeModel | Layer, setup: Setup, compiled: bool
) -> None:
    try:
        with lone_rank(setup.device):
            bench = Bench(stack, work, setup, compiled)
            while True:
                pipe.send(getattr(bench, pipe.recv())())
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send(
                error if isinstance(error, StackError) else StackError(traceback.format_exc())
            )


class Worker:
    """The caller holds this handle. The worker's process is idle between requests."""

    def __init__(self, stack: str, work: WholeModel | Layer, setup: Setup, compiled: bool) -> None:
        # A tiny run is mostly imports, so its workers share them, and their memory means nothing.
        # On a GPU they cannot, because those imports start CUDA, which does not survive a fork.
        shared = setup.tiny and setup.device.type == "cpu"
        context: Any = multiprocessing.get_context("forkserver" if shared else "spawn")
        if shared:
            context.set_forkserver_preload(["benchmarks.suite", "transformers.modeling_utils"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, stack, work, setup, compiled))
        self.process.start()
        theirs.close()

    def ask(self, request: str) -> Any:
        with contextlib.suppress(OSError):  # If it has failed, the reason is in the pipe.
            self.pipe.send(request)
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            raise StackError(f"its process ended with code {self.process.exitcode}") from None
        if isinstance(answer, StackError):
            raise answer
        return answer

    def close(self) -> None:
        self.pipe.close()  # This tells an idle worker to leave.
        self.process.join(timeout=10)
        self.process.terminate()
        self.process.join()
