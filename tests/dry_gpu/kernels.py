"""Lets an observer see every kernel: PyTorch's operators, our Triton kernels and Inductor's.

The dispatcher's and Inductor's names that are used here are private in PyTorch 2.11 to 2.14.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

OPAQUE = ("aten", "prims", "c10d", "profiler", "higher_order")


class TritonLaunch(NamedTuple):
    name: str
    function: Callable[..., Any]
    """The Python function under `triton.jit`."""
    arguments: dict[str, Any]
    """By name, the constants included."""
    grid: Any
    uses_tensor_cores: bool


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that the operator's schema says it writes."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    )


class Observer(TorchDispatchMode):
    """Looks inside custom and composite operators, and under DTensors, until it finds kernels."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would compile nothing.

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an operator that launches its own kernels, and return its result."""
        raise NotImplementedError

    def triton(self, launch: TritonLaunch) -> None:
        """Called after the launch."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # It comes back as operators on plain tensors.
        if func.namespace in ("c10d", "profiler", "higher_order"):
            return func(*args, **kwargs)
        if (key := _key_of_body(func, args)) is None:
            return self.operator(func, args, kwargs)
        if func.namespace in OPAQUE:
            with self:
                return func._op_dk(key, *args, **kwargs)
        # With the dispatch keys that the body would have had, since it may call compiled code.
        with (
            self,
            torch.overrides.enable_reentrant_dispatch(),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return func._op_dk(key, *args, **kwargs)


def _key_of_body(func: Any, args: Any) -> DispatchKey | None:
    """Where the operator's body is registered, if that body only calls other operators."""
    has = func.has_kernel_for_dispatch_key
    keys = [] if has(DispatchKey.CUDA) else [DispatchKey.CompositeImplicitAutograd]
    if func.namespace not in OPAQUE:
        on_card = any(tensor.is_cuda for tensor in tensors_in(args))
        keys += [DispatchKey.CUDA if on_card else DispatchKey.CPU]
        keys += [DispatchKey.CompositeExplicitAutograd]
    return next(filter(has, keys), None)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    with (
        mock.patch.object(JITFunction, "run", _reporting_ours(JITFunction.run, observer)),
        mock.patch.object(
            CachingAutotuner, "run", _reporting_inductors(CachingAutotuner.run, observer)
        ),
        observer,
    ):
        yield


def _reporting_ours(run: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    def report(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        built = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            is_matmul = "mma" in built.asm["ptx"]
            observer.triton(TritonLaunch(kernel.__name__, kernel.fn, arguments, grid, is_matmul))
        return built

    return report


def _reporting_inductors(run: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    def report(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():  # Its first call times several variants, on copies.
            result = run(tuner, *args, **kwargs)
        meta, config = tuner.inductor_meta, tuner.launchers[0].config
        names = [
            name for name, kind in tuner.triton_meta["signature"].items() if kind != "constexpr"
        ]
        constants = tuner.triton_meta.get("constants", {})
        if len(args) > len(names):  # A size of 1 is a constant, and is passed all the same.
            names = list(tuner.triton_meta["signature"])
        arguments = constants | dict(zip(names, args, strict=False)) | config.kwargs

        def grid(_: Any) -> tuple[int, int, int]:
            return GridExpr.from_meta(meta, config).eval_slow(arguments)

        if tuner.fn.fn is None:  # It came from Inductor's cache.
            tuner.fn = tuner._reload_kernel().fn
        name = meta["kernel_name"]
        observer.triton(TritonLaunch(name, tuner.fn.fn, arguments, grid, "flex_attention" in name))
        return result

    return report
