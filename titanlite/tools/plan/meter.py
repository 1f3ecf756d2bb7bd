"""A dispatch mode that runs code on fake tensors, and counts its memory, FLOPs and traffic.

It leans on private parts of PyTorch (2.11 to 2.14): fake tensors, and the bodies of custom ops.
"""

import collections
import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.distributed.tensor import DTensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from titanlite.tools.plan import counts

aten = torch.ops.aten
KINDS = ("weights", "gradients", "optimizer", "activations", "gathered weights", "workspace")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
INDICES = (torch.int32, torch.int64, torch.bool)


@dataclass
class Usage:
    peak: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """The peak, by kind."""
    work: collections.Counter[Any] = field(default_factory=collections.Counter)
    """See `counts`."""
    peak_without_gradients: int = 0
    set_apart: int = 0
    """Memory that FSDP's stream keeps for the reduced gradients, and that is idle at the peak."""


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


@functools.cache
def _is_composite(func: Any) -> bool:
    """Some ops, such as SiLU's backward, have a slow formula beside the kernel that really runs."""
    has = func.has_kernel_for_dispatch_key
    return func.namespace == "aten" and has(COMPOSITE) and not has(torch._C.DispatchKey.CPU)


class Meter(TorchDispatchMode):
    """Small tensors of indices stay real, because meshes and pipeline schedules read theirs."""

    def __init__(self, pairs: int) -> None:
        """`pairs` is how many token-expert pairs a rank computes in one call, on average."""
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.pairs = pairs
        self.usage = Usage()
        self.kind: str | None = None
        self.counting = True
        self.storages: dict[int, list[Any]] = {}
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

    def relabel(self, tensor: Tensor, kind: str) -> None:
        entry = self.storages[id(tensor.untyped_storage())]
        self.sizes[entry[2]] -= entry[1]
        self.sizes[kind] += entry[1]
        entry[2] = kind

    def release(self, tensor: Tensor) -> None:
        """Stop counting a tensor that something still refers to."""
        entry = self.storages[id(tensor.untyped_storage())]
        self.sizes[entry[2]] -= entry[1]
        entry[1] = 0

    def in_use(self) -> int:
        # FSDP frees and regrows storage in place, which no dispatch mode sees.
        for key in list(self.resizable):
            if (entry := self.storages.get(key)) and (storage := entry[0]()) is not None:
                self.sizes[entry[2]] += storage.nbytes() - entry[1]
                entry[1] = storage.nbytes()
        return self.sizes.total()

    def touch(self, workspace: int = 0) -> None:
        """Note the memory in use, with that much more for a moment."""
        now, usage = self.in_use() + workspace, self.usage
        usage.peak_without_gradients = max(
            usage.peak_without_gradients, now - self.sizes["gradients"]
        )
        if now > self.usage.peak:
            self.usage.peak = now
            self.usage.parts = {k: self.sizes[k] + workspace * (k == "workspace") for k in KINDS}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if torch._C._get_dispatch_mode(FAKE_MODE):  # A DTensor works out a shape, on whole tensors.
            return func(*args, **kwargs)
        if self.counting:
            self.usage.work.update(counts.flops(func, args, self.pairs))
        self.usage.work.update(counts.traffic(func, args))
        if func.namespace == "titanlite":
            counting, self.counting = self.counting, False
            # Its fake kernel would hide its workspace. Its body may call compiled code, which needs
            # the dispatch keys that the body would have had.
            with self, enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd():
                out = OPDEFS[func.name()]._init_fn(*args, **kwargs)
            self.counting = counting
            return out
        if _is_composite(func):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func.is_view and isinstance(args[0], FakeTensor):
            return self._view(func, args, kwargs)
        out = self._run(func, args, kwargs)
        # Looking is slow, and a tiny tensor cannot move the peak.
        if sum(map(self._track, _tensors(out))) > self.usage.peak // 4096:
            self.touch()
        return out

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most calls are views, and the meta kernels make them far faster than the fake mode."""
        with in_kernel_invocation_manager(self.fake):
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
        if func.namespace == "aten" and torch.Tag.inplace_view not in func.tags:
            # Writing into a tensor allocates nothing, and there are no values to write.
            if func.overloadpacket.__name__.endswith("_") and len(func._schema.returns) <= 1:
                return args[0] if func._schema.returns else None
            if "out" in kwargs and func._schema.is_mutable:
                return kwargs["out"] if func._schema.returns else None
        # Most calls repeat an earlier one, and making its result again is far quicker than asking.
        repeatable = func.namespace == "aten" and not func.is_view and not func._schema.is_mutable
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
            and id(out.untyped_storage()) not in self.storages
        ):
            self.results[key] = out.shape, out.stride(), out.dtype
        return out

    def _infer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.fake:
            if func is aten._grouped_mm.default:  # Its fake kernel knows only bf16.
                a, b = args[:2]
                return a.new_empty((*([len(args[2])] if b.dim() == 2 else []), len(a), b.shape[-1]))
            if func is aten.mm.dtype:  # Nor does 2.11's know this form.
                return args[0].new_empty((len(args[0]), args[1].shape[1]), dtype=args[2])
            return func(*args, **kwargs)

    def _track(self, tensor: Tensor) -> int:
        """Returns the bytes that are new."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.storages or (tensor.is_meta and not isinstance(tensor, FakeTensor)):
            return 0
        kind = self.kind or _kind_by_caller()
        self.storages[key] = [
            weakref.ref(storage, lambda _: self._free(key)),
            storage.nbytes(),
            kind,
        ]
        self.sizes[kind] += storage.nbytes()
        if kind == "gathered weights":
            self.resizable.add(key)
        return storage.nbytes()

    def _free(self, key: int) -> None:
        _, size, kind = self.storages.pop(key)
        self.sizes[kind] -= size
        self.resizable.discard(key)


def _kind_by_caller() -> str:
    frame: Any = sys._getframe(3)
    in_backward = torch._C._current_graph_task_id() != -1
    in_fsdp = False
    while frame is not None:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if "/fsdp/" in file:
            if name == "post_backward":
                return "gradients"
            in_fsdp = True
        elif in_fsdp and "/torch/" not in file:
            break
        elif (
            file.endswith(("ops/loss.py", "train/measure.py", "train/optimizer.py"))
            and not in_backward
        ):
            return "workspace"
        elif file.endswith(("nn/decoder.py", "parallel/apply.py")):
            break
        frame = frame.f_back
    return "gathered weights" if in_fsdp else "gradients" if in_backward else "activations"


@contextlib.contextmanager
def fake_ranks(rank: int, ranks: int) -> Iterator[None]:
    """A process group in which every collective returns at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
