"""Counts bytes saved for backward, bytes moved, calls and host reads. No count depends on speed."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from titanlite.parallel.shards import local

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm", "_scaled_mm"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "set_", "resize_", "record_stream"}
# These take only a shape from their first argument, or overwrite it.
FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_"}
GATHERS = {"index", "index_select", "gather", "embedding"}
BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
SCATTERS = {
    "scatter_",
    "scatter_add_",
    "index_add_",
    "index_copy_",
    "index_put_",
    "_index_put_impl_",
}
# The result of these, or its size, has to reach the host.
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
UPDATES = ("_fused_adam", "_foreach_norm", "_foreach_mul")
CUSTOM = {"titanlite", "torchtitan", "transformers"}


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    floating: bool
    size: int


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _size(tree: Any) -> int:
    """Return the bytes of the distinct elements. An expanded dimension counts once."""
    total = 0
    for tensor in _tensors(tree):
        size = tensor.itemsize
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)
        total += size
    return total


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage()._cdata  # A meta tensor has this, but no address.


def _describe(tensor: Tensor) -> Allocation:
    size = local(tensor).untyped_storage().nbytes()
    return Allocation(tuple(tensor.shape), tensor.is_floating_point(), size)


def bytes_moved(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Return the bytes that one call reads and writes, if it touches each element once."""
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    if op.is_view or torch.Tag.inplace_view in op.tags or name in ALLOCATIONS | UNMARKED_VIEWS:
        return 0
    if name in GATHERS:
        return 2 * _size(result) + _size(args[1:])
    if name in BAGS:
        return args[1].numel() * _size(args[0][:1]) + _size(args[1:]) + _size(result[0])
    if name == "nll_loss_forward":  # It picks one entry of each row.
        return args[1].numel() * args[0].itemsize + _size(args[1:]) + _size(result)
    if name == "nll_loss_backward":  # The log-probabilities only lend their shape.
        return _size([args[0], args[2:], result])
    if name in SCATTERS:
        touched = _tensors(args)[-1].numel() * args[0].itemsize
        return _size(args[1:]) + touched * (2 if "add" in name or args[-1] is True else 1)
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    read, written = [], []
    for position, argument in enumerate(arguments):
        value = given.get(argument.name)
        # Fused Adam declares that it writes the gradients, but does so only if it scales them.
        is_spared = argument.name == "grads" and given.get("grad_scale") is None
        if argument.alias_info and argument.alias_info.is_write and not is_spared:
            written.append(value)
        if not argument.is_out and not (position == 0 and name in FILLS | OVERWRITES):
            read.append(value)
    distinct = {id(tensor): tensor for tensor in _tensors(read)}
    return _size(list(distinct.values())) + _size(written or result)


class Traffic(TorchDispatchMode):
    """Watches every operator, those inside custom ops included. It cannot see into compiled code.

    The dispatcher's names used here are private in 2.11 to 2.14.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.moved: Counter[str] = Counter()
        """It holds each operator's bytes, and leaves out matmuls and attention."""
        self.calls = self.host_reads = 0
        self.allocations: list[Allocation] = []
        self._inside = ""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Flex attention is compiled even in an eager model.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back as operators on the local tensors.
        backend = DispatchKey.CUDA if self.device.type == "cuda" else DispatchKey.CPU
        if op.namespace in CUSTOM:
            outer, self._inside = self._inside, f"{op.overloadpacket.__name__}: "
            with self:
                result = op.redispatch(DispatchKeySet(backend), *args, **kwargs)
            self._inside = outer
            return result
        if op.namespace != "aten":
            return op(*args, **kwargs)
        # Inside a custom op, calls such as `contiguous` arrive whole, and may or may not copy.
        composite = DispatchKey.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(composite) and not op.has_kernel_for_dispatch_key(
            backend
        ):
            with self:
                return op._op_dk(composite, *args, **kwargs)
        result = op(*args, **kwargs)
        self._record(op, args, kwargs, result)
        return result

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__
        inputs, outputs = _tensors([args, kwargs]), _tensors(result)
        self.calls += 1
        known = {_storage(tensor) for tensor in inputs}
        self.allocations += [_describe(t) for t in outputs if _storage(t) not in known]
        if any(tensor.device.type == self.device.type for tensor in inputs):
            unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
            copied = self.device.type == "cuda" and any(tensor.is_cpu for tensor in outputs)
            self.host_reads += name in WAITS or unsized or (copied and "copy" in name)
        if name not in MATMULS and "attention" not in name:
            self.moved[self._inside + name] += bytes_moved(op, args, kwargs, result)


class _CopiesToHost(TorchFunctionMode):
    """On a CPU these calls reach no operator, but on a GPU each would wait."""

    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.traffic.host_reads += func in (Tensor.cpu, Tensor.tolist)
        return func(*args, **(kwargs or {}))


def traffic(run: Callable[[], object], device: torch.device) -> Traffic:
    seen = Traffic(device)
    with _CopiesToHost(seen) if device.type == "cpu" else contextlib.nullcontext(), seen:
        run()
    return seen


class _Held:
    def __init__(self, tensor: Tensor, counted: bool) -> None:
        self.tensor, self.counted = tensor.detach(), counted


def saved(run: Callable[[], object], weights: Callable[[], Iterable[Tensor]]) -> list[Allocation]:
    """Return the distinct storages, other than `weights()`, that autograd holds after forward.

    A chunked loss runs a backward of its own for each chunk. What those have freed is not counted.
    """
    held: weakref.WeakSet[_Held] = weakref.WeakSet()
    found: list[Allocation] | None = None

    def snapshot() -> list[Allocation]:
        return list({_storage(h.tensor): _describe(h.tensor) for h in held if h.counted}.values())

    def pack(tensor: Tensor) -> _Held:
        nonlocal found
        found = None
        # The weights are listed each time, because FSDP swaps a module's parameters while it runs.
        holder = _Held(tensor, _storage(tensor) not in map(_storage, weights()))
        held.add(holder)
        return holder

    def unpack(holder: _Held) -> Tensor:
        nonlocal found
        if found is None:
            found = snapshot()
        return holder.tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        _graph = run()  # If there was no backward, this keeps the saved tensors alive.
    return snapshot() if found is None else found


def total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)
