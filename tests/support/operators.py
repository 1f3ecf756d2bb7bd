"""Dispatch modes that watch a CPU's operators, those inside our custom ops included."""

import torch
from torch._library.custom_ops import OPDEFS
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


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


class StrictGroupedMm(Descending):
    """Enforce CUDA's rules for `grouped_mm`, and put NaN wherever CUDA may write nothing.

    Some of these rules are checked only on the device, so the dry GPU cannot enforce them.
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
