"""A step's passes as a CUDA graph, with the tensors that it reads and writes."""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from titanlite import torch_private
from titanlite.data.loader import Batch, Microbatch
from titanlite.errors import RunFailure, gist
from titanlite.metrics.device_stats import DeviceStats
from titanlite.nn.router import Router
from titanlite.runtime.cuda_graph import Recorder
from titanlite.train.passes import rebalance, run_passes, seed_step
from titanlite.train.state import TrainState


class Recording:
    """All ranks make one in the same step, since it holds their collectives."""

    def __init__(
        self,
        state: TrainState,
        recorder: Recorder,
        batch: Batch,
        notes: Mapping[str, float],
        offsets: int,
    ) -> None:
        """It has room for that many `offsets` of documents in a microbatch."""
        self.state, self.offsets, device = state, offsets, state.world.device
        self.inputs = [
            Microbatch._make(
                None if t is None else t.to(device, copy=True) for t in self._padded(part)
            )
            for part in batch.microbatches
        ]
        self.notes = state.collector.upload(notes)
        on_device = batch._replace(microbatches=self.inputs)
        try:
            self.passes, stats = recorder.record(
                lambda: run_passes(state, on_device, self.notes, exact_dispatch=False)
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # The model is left in the middle of a pass.
            raise RunFailure(
                f"the step cannot be recorded as a CUDA graph: {gist(error)}. A plug-in may read a "
                "tensor on the host, or copy one from it. Run with --compile.no-cuda-graphs."
            ) from None
        self.stats = stats
        self.gradients = [(each, each.grad) for each in state.optimizer.parameters.values()]
        state.optimizer.zero_grad()
        self.rebalance: Callable[[], None] = functools.partial(rebalance, state, stats)
        routers = state.model.routers.values()
        # It is several launches a layer. A plug-in's own may do anything, and is left in Python.
        if routers and all(type(r) is Router and r.balancing.bias_update_rate for r in routers):
            self.rebalance = recorder.record(self.rebalance)[0]

    def replay(self, batch: Batch, notes: Mapping[str, float]) -> DeviceStats:
        """Do what `forward_backward` does. If documents find no room, the result is wrong."""
        state = self.state
        seed_step(state, batch.step)  # An optimizer may draw random numbers.
        for places, part in zip(self.inputs, batch.microbatches, strict=True):
            for place, tensor in zip(places, self._padded(part), strict=True):
                if place is not None and tensor is not None:
                    place.copy_(tensor, non_blocking=True)
        self.notes.values.copy_(state.collector.upload(notes).values)
        self.passes()
        state.world.replays += 1
        for weight, gradient in self.gradients:
            assert gradient is not None
            torch_private.set_gradient_of_any_dtype(weight, gradient)
        return self.stats

    def _padded(self, part: Microbatch) -> Microbatch:
        """Documents of no length fill the room."""
        if part.documents is None:
            return part
        spare = self.offsets - len(part.documents)
        documents = F.pad(part.documents, (0, spare), value=part.tokens.numel())
        documents[-1] = part.tokens.numel()
        on_gpu = self.state.world.device.type == "cuda"
        return part._replace(documents=documents.pin_memory() if on_gpu else documents)
