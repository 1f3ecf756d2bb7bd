"""A dispatch mode that runs code on fake tensors, and counts its memory, FLOPs and traffic."""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite import torch_private
from titanlite.plan import counts
from titanlite.torch_private import FakeTensor, aten

KINDS = ("weights", "gradients", "optimizer", "activations", "gathered weights", "workspace")
INDICES = (torch.int32, torch.int64, torch.bool)


@dataclass
class Usage:
    peak: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """The peak, by kind."""
    work: collections.Counter[Any] = field(default_factory=collections.Counter)
    """FLOPs and traffic, under the keys that counts.py gives them."""
    peak_without_gradients: int = 0
    set_apart: int = 0
    """Memory that FSDP's stream keeps for the reduced gradients, and that is idle at the peak."""
    at_bound: "Usage | None" = None
    """The same step with expert dispatch as full as any routing can make it."""
    between_steps: int = 0
    """The bytes that outlive a step: weights and state."""
    update: int = 0
    """What the update needs besides those and the gradients."""
    rounds: int = 1
    round_work: collections.Counter[Any] = field(default_factory=collections.Counter)
    """What each of the step's `rounds` of microbatches adds to `work`, after the first."""
    update_flops: int = 0
    """The update's part of `work`."""
    state_per_weight: float = 0.0
    """The bytes of the optimizer's and the callbacks' state for each byte of trained weights."""


@dataclass
class _Allocation:
    storage: weakref.ref[torch.UntypedStorage]
    size: int
    kind: str


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


class Meter(torch_private.TorchDispatchMode):
    """Small tensors of indices stay real, because meshes and pipeline schedules read theirs."""

    def __init__(self, pairs: int, purposes: Mapping[str, str]) -> None:
        """`pairs` is how many token-expert pairs a rank computes in one call, on average.

        `counts.traffic` explains `purposes`.
        """
        super().__init__()
        self.fake = torch_private.FakeTensorMode(allow_non_fake_inputs=True)
        self.pairs, self.purposes = pairs, purposes
        self.usage = Usage()
        self.kind: str | None = None
        self.counting = True
        self.allocations: dict[int, _Allocation] = {}
        self.results: dict[Any, Any] = {}
        self.resizable: set[int] = set()
        self.sizes: collections.Counter[str] = collections.Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would compile nothing.

    @contextlib.contextmanager
    def allocating(self, kind: str) -> Iterator[None]:
        before, self.kind = self.kind, kind
        try:
            yield
        finally:
            self.kind = before

    def labelled(self, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, changed so that what it allocates counts as `kind`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.allocating(kind):
                return function(*args, **kwargs)

        return run

    def relabel(self, tensor: Tensor, kind: str) -> None:
        if allocation := self.allocations.get(id(tensor.untyped_storage())):
            self.sizes[allocation.kind] -= allocation.size
            self.sizes[kind] += allocation.size
            allocation.kind = kind

    def release(self, tensor: Tensor) -> None:
        """Stop counting a tensor that something still refers to."""
        self.count_as(tensor, 0)

    def count_as(self, tensor: Tensor, size: int) -> None:
        if allocation := self.allocations.get(id(tensor.untyped_storage())):
            self._resize(allocation, size)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        self.sizes[allocation.kind] += size - allocation.size
        allocation.size = size

    def in_use(self) -> int:
        # FSDP frees and regrows storage in place, which no dispatch mode sees.
        for key in list(self.resizable):
            allocation = self.allocations.get(key)
            if allocation and (storage := allocation.storage()) is not None:
                self._resize(allocation, storage.nbytes())
        return self.sizes.total()

    def touch(self, workspace: int = 0) -> None:
        """Note the memory in use, with that much more for a moment."""
        now, usage = self.in_use() + workspace, self.usage
        usage.peak_without_gradients = max(
            usage.peak_without_gradients, now - self.sizes["gradients"]
        )
        if now > self.usage.peak:
            self.usage.peak = now
            self.usage.parts = {kind: self.sizes[kind] for kind in KINDS}
            self.usage.parts["workspace"] += workspace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if torch_private.is_in_fake_mode():  # A DTensor works out a shape, on whole tensors.
            return func(*args, **kwargs)
        if self.counting:
            self.usage.work.update(counts.flops(func, args, kwargs, self.pairs))
        self.usage.work.update(counts.traffic(func, args, self.purposes))
        if func.namespace == "titanlite":
            counting = self.counting
            self.counting = counting and counts.is_counted_inside(func)
            # Its fake kernel would hide its workspace.
            with self, torch_private.body_of(func) as body:
                out = body(*args, **kwargs)
            self.counting = counting
            return out
        if torch_private.is_composite(func):
            with self:
                return torch_private.run_composite(func, *args, **kwargs)
        if func is torch_private.item_op and isinstance(args[0], FakeTensor):
            return torch.ones((), dtype=args[0].dtype).item()  # A plug-in reads a value.
        if func.is_view and isinstance(args[0], FakeTensor):
            return self._view(func, args, kwargs)
        out = self._run(func, args, kwargs)
        # Looking is slow, and a tiny tensor cannot move the peak.
        if sum(map(self._track, _tensors(out))) > self.usage.peak // 4096:
            self.touch()
        return out

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most calls are views, and the meta kernels make them far faster than the fake mode."""
        with torch_private.as_meta_tensors(self.fake):
            out = func(*args, **kwargs)
        if isinstance(out, Tensor):
            return FakeTensor(self.fake, out, args[0].device)
        return [FakeTensor(self.fake, part, args[0].device) for part in out]

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not any(
            isinstance(tensor, FakeTensor) for tensor in _tensors((args, tuple(kwargs.values())))
        ):
            if func is torch.ops.c10d.recv_.default:
                args[0][0].fill_(1)  # A pipeline's ranks vote that their shapes are given.
            on_device = kwargs.get("device") is not None and kwargs["device"].type != "meta"
            if (
                not on_device
                or kwargs.get("dtype") in INDICES
                or func.overloadpacket is aten.arange
            ):
                return func(*args, **kwargs)
        schema = torch_private.schema_of(func)
        if func.namespace == "aten" and torch.Tag.inplace_view not in func.tags:
            # Writing into a tensor allocates nothing, and there are no values to write.
            if func.overloadpacket.__name__.endswith("_") and len(schema.returns) <= 1:
                return args[0] if schema.returns else None
            if "out" in kwargs and schema.is_mutable:
                return kwargs["out"] if schema.returns else None
        # Most calls repeat an earlier one, and making its result again is far quicker than asking.
        repeatable = func.namespace == "aten" and not func.is_view and not schema.is_mutable
        key = (func, _describe(args), _describe(tuple(kwargs.items()))) if repeatable else None
        if (known := self.results.get(key)) is not None:
            data = torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
            return FakeTensor(self.fake, data, torch.device("cpu"))
        out = self._infer(func, args, kwargs)
        gc.collect(0)  # Fake tensors leave reference cycles that real ones do not.
        if (
            key is not None
            and isinstance(out, FakeTensor)
            and out.device.type == "cpu"
            and id(out.untyped_storage()) not in self.allocations
        ):
            self.results[key] = out.shape, out.stride(), out.dtype
        return out

    def _infer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.fake:
            if func is torch_private.grouped_mm_op:  # Its fake kernel knows only bf16.
                a, b = args[:2]
                return a.new_empty((*([len(args[2])] if b.dim() == 2 else []), len(a), b.shape[-1]))
            if func is aten.mm.dtype:  # Nor does 2.11's know this form.
                return args[0].new_empty((len(args[0]), args[1].shape[1]), dtype=args[2])
            return func(*args, **kwargs)

    def _track(self, tensor: Tensor) -> int:
        """Start counting the tensor's storage. Return the bytes that are new."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.allocations or (tensor.is_meta and not isinstance(tensor, FakeTensor)):
            return 0
        kind = self.kind or ("gradients" if torch_private.is_in_backward() else "activations")
        self.allocations[key] = _Allocation(
            weakref.ref(storage, lambda _: self._free(key)), 0, kind
        )
        self._resize(self.allocations[key], storage.nbytes())
        if kind == "gathered weights":
            self.resizable.add(key)
        return storage.nbytes()

    def _free(self, key: int) -> None:
        self._resize(self.allocations.pop(key), 0)
        self.resizable.discard(key)
