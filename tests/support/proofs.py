"""Dispatch modes that show, with no GPU, that code would be right on one. They can be stacked."""

import contextlib
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)


class Violation(AssertionError):
    pass


def require(holds, message):
    if not holds:
        raise Violation(message)


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Descending(TorchDispatchMode):
    """Calls `run` for each kernel, those inside our custom ops and under DTensors included."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if func.namespace == "titanlite":
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        # Below autograd, as in a custom op's body, composite ops such as `item` arrive whole.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(composite):
            with self:
                return func._op_dk(composite, *args, **kwargs)
        return self.run(func, args, kwargs)

    def run(self, func, args, kwargs):
        return func(*args, **kwargs)


class Trace(Descending):
    """Records each kernel with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def run(self, func, args, kwargs):
        out = func(*args, **kwargs)
        self.calls.append((func.overloadpacket, [t.shape for t in tensors_in(out)]))
        return out


class _NoHostReads(Descending):
    READS = frozenset(
        {aten._local_scalar_dense, aten.equal, aten.bincount, aten.nonzero, aten.masked_select}
        | {aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.histc}
    )
    INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)

    def run(self, func, args, kwargs):
        op = func.overloadpacket
        require(op not in self.READS, f"{func} reads the host")
        if func is aten.repeat_interleave.Tensor:
            require(kwargs.get("output_size") is not None, f"{func} reads the host for its size")
        if op in self.INDEXING:
            masks = [i for i in args[1] if i is not None and i.dtype == torch.bool]
            require(not masks, f"{func} reads the host to count a mask")
        if op in COPIES:
            if op is aten.copy_:
                target, source, non_blocking = args[0].device, args[1].device, any(args[2:])
            else:
                source, non_blocking = args[0].device, kwargs.get("non_blocking")
                target = kwargs.get("device") or source
            waits = source.type != target.type and not non_blocking
            require(not waits, f"a blocking copy from {source} to {target} waits for the host")
        return func(*args, **kwargs)


@contextlib.contextmanager
def no_host_reads():
    """Reject whatever makes the host wait for a GPU. Copies show only on a device, such as meta."""

    def watched(name):
        original = getattr(torch, name)

        def build(data, *args, device=None, **kwargs):
            out = original(data, *args, **kwargs)
            return out if device is None else out.to(device)

        return mock.patch.object(torch, name, build)

    # These copy from Python's memory out of a dispatch mode's sight.
    def new_tensor(like, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device)

    with (
        watched("tensor"),
        watched("as_tensor"),
        mock.patch.object(torch.Tensor, "new_tensor", new_tensor),
        _NoHostReads(),
    ):
        yield


class OneDevice(Descending):
    """Reject a kernel whose tensors are on two devices. Many meta kernels would let that pass."""

    def run(self, func, args, kwargs):
        if func.overloadpacket not in COPIES:
            tensors = [t for t in tensors_in(args, kwargs) if t.dim() or t.device.type != "cpu"]
            devices = {t.device.type for t in tensors}
            require(len(devices) <= 1, f"{func} has a stray tensor: {sorted(devices)}")
        if func in (aten.addmm.dtype, aten.addmm.dtype_out):
            # Its meta kernel takes `out_dtype` for `beta` (2.11 to 2.13).
            total, a, b, dtype = args
            product = torch.mm(a, b, out_dtype=dtype)
            require((total.shape, total.dtype) == (product.shape, dtype), f"{func} mismatches")
            return kwargs.get("out", product)
        return func(*args, **kwargs)


class StrictGroupedMm(Descending):
    """Enforce CUDA's rules for `grouped_mm`, and put NaN wherever CUDA may write nothing.

    Layouts are judged as bf16, so that an fp32 run, which can be checked closely, stands for one.
    """

    def __init__(self):
        super().__init__()
        self.checked = 0

    def run(self, func, args, kwargs):
        if func.overloadpacket is not aten._grouped_mm:
            return func(*args, **kwargs)
        self.checked += 1
        a, b, ends, *extras = args
        require(all(v is None for v in (*extras, *kwargs.values())), "no bias and no out_dtype")
        require(ends.dtype == torch.int32 and ends.is_contiguous(), "offsets are dense int32")
        require(len(ends) < 1024, "at most 1,023 groups")
        require(a.dtype == b.dtype and (a.is_cpu or a.dtype == torch.bfloat16), "only bf16")
        require(a.dim() == 2, "the ragged dimension of the output has stride 1")
        for t in (a, b):
            *outer, unit = *t.stride()[:-2], *sorted(t.stride()[-2:], reverse=True)
            require(unit == 1 and all(s and s % 8 == 0 for s in outer), f"strides {t.stride()}")
            require(t.storage_offset() % 8 == 0, "a base pointer is not aligned")
        ragged = [a.stride(0)] if b.dim() == 3 else [a.stride(1), b.stride(0)]
        require(1 not in ragged, "the ragged dimension has stride 1")
        out = func(*args, **kwargs)
        if type(out) is torch.Tensor and out.is_cpu:
            with torch.utils._python_dispatch._disable_current_modes():
                counts = ends.diff(prepend=ends.new_zeros(1))
                rows = len(a) if b.dim() == 3 else len(b)
                require(counts.min() >= 0 and ends[-1] <= rows, f"offsets {ends} of {rows} rows")
                out[slice(ends[-1], None) if b.dim() == 3 else counts == 0] = torch.nan
        return out


@contextlib.contextmanager
def all_proofs():
    with OneDevice(), StrictGroupedMm(), no_host_reads():
        yield
