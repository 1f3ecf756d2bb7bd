"""Adds to the trace what stream_order.py needs: each kernel's buffers, and the allocator's blocks."""

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.cuda import _gpu_trace  # Private in 2.11 to 2.14, as is the call that turns it on.
from torch.utils.checkpoint import set_checkpoint_early_stop

from tests.dry_gpu import trace
from tests.dry_gpu.kernels import Observer, TritonLaunch, observing, tensors_in, written_by
from tests.dry_gpu.stream_order import HOST

TOUCH_NOTHING = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided"}
TOUCH_NOTHING |= {"record_stream", "resize_", "set_", "_unsafe_view", "is_pinned"}
TAKE_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full")


def _note(access: str, tensors: list[Tensor], name: str, on_card: bool = True) -> None:
    """A tensor is taken to cover all bytes from its first element to its last."""
    stream = torch.cuda.current_stream().cuda_stream if on_card else HOST
    for tensor in tensors:
        if tensor.numel() and (tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned())):
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize
            trace.note(f"{access} {stream} {tensor.data_ptr()} {span} {name}")


class Accesses(Observer):
    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if operator.is_view or name in TOUCH_NOTHING or not torch.cuda.is_initialized():
            return operator(*args, **kwargs)
        given = tensors_in(args, kwargs)
        target = kwargs.get("device") or torch.device("cpu")
        on_card = target.type == "cuda" or any(tensor.is_cuda for tensor in given)
        # Before the call, so that a wait inside it, as in a blocking copy, covers these accesses.
        if not name.endswith(TAKE_ONLY_A_SHAPE):
            _note("read", given, name, on_card)
        _note("write", written_by(operator, args, kwargs), name, on_card)
        result = operator(*args, **kwargs)
        copies_across = name == "_to_copy" and args[0].device != result.device
        has_waited = copies_across and not kwargs.get("non_blocking")
        if not operator._schema.is_mutable and not has_waited:
            _note("write", tensors_in(result), name, on_card)
        return result

    def triton(self, launch: TritonLaunch) -> None:
        # Inductor's names say which are only read. A kernel of ours is taken to write them all.
        inputs = {name: t for name, t in launch.arguments.items() if name.startswith("in_ptr")}
        others = {name: t for name, t in launch.arguments.items() if name not in inputs}
        _note("read", tensors_in(inputs), launch.name)
        _note("write", tensors_in(others), launch.name)


def _note_allocation(address: int) -> None:
    trace.note(f"allocate {address} {torch.cuda.current_stream().cuda_stream}")


@contextlib.contextmanager
def recording(path: Path) -> Iterator[None]:
    """For the rest of the process: PyTorch cannot turn its allocator's callbacks off again."""
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(_note_allocation)
    _gpu_trace.register_callback_for_memory_deallocation(lambda at: trace.note(f"free {at}"))
    trace.write_to(path)
    atexit.register(trace.write_to, None)
    # A recomputation stops early by an exception, which a callback for a freed tensor would lose.
    with observing(Accesses()), set_checkpoint_early_stop(False):
        yield
