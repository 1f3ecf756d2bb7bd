"""Records CUDA work, to launch it all again in one call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

Result = TypeVar("Result")


class Recorder:
    """Its graphs share one pool of memory, so they must be replayed in the order of their making."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graphs: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Run on the recording's stream, so that libraries set up for it what they need."""
        outer = torch.cuda.current_stream()
        self.stream.wait_stream(outer)
        torch.cuda.empty_cache()  # Each stream has a cache of its own, and one may fill the card.
        with torch.cuda.stream(self.stream):
            yield
        outer.wait_stream(self.stream)

    def has_drawn_random_numbers(self) -> bool:
        """Since the card's generator was last seeded."""
        return torch.cuda.default_generators[self.stream.device.index].get_offset() > 0

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Nothing is computed yet. Each call of the returned function fills the result's tensors."""
        graph, pool = torch.cuda.CUDAGraph(), self.graphs[0].pool() if self.graphs else None
        # Other threads go on pinning batches and watching NCCL.
        with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
            result = work()
        self.graphs.append(graph)
        return graph.replay, result

    def release(self) -> None:
        """Free the graphs and their pool. Drop their results first."""
        torch.cuda.synchronize()
        for graph in self.graphs:
            graph.reset()
        self.graphs.clear()
        torch.cuda.empty_cache()
