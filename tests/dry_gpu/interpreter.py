"""Computes a Triton launch with Triton's interpreter, in a process that also compiles kernels.

The interpreter keeps bf16 as raw bits, which it multiplies as integers and rounds by cutting. So it
is given fp32 for arithmetic on bf16, and PyTorch's rounding. Its names are private in 3.6 to 3.8.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from tests.dry_gpu.kernels import TritonLaunch


def _widen(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: Any) -> Any:
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _widening(method: Callable[..., Any]) -> Callable[..., Any]:
    def widened(builder: Any, *args: Any) -> Any:
        result = method(builder, *map(_widen, args))
        was_narrow = args[0].dtype.scalar == tl.bfloat16
        return _narrow(result) if was_narrow and result.data.dtype == np.float32 else result

    return widened


_dot, _cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl


def _wide_dot(builder: Any, *args: Any) -> Any:
    return _dot(builder, *map(_widen, args))


def _rounding_cast(builder: Any, source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return _narrow(_widen(source))
    return _cast(builder, _widen(source), target)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return InterpretedFunction(function)


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)


def _iterate(loop: Any) -> Iterator[Any]:
    index = loop.start
    while index < loop.end:
        yield index
        index = index + loop.step


def _sees_all_of_the_language() -> None:
    """The interpreter replaces those of Triton's modules that a function's globals hold."""


_core = tl.core


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    changes = [
        (JITFunction, "__call__", _call_helper),
        (tl.range, "__iter__", _iterate),
        (InterpreterBuilder, "create_dot", _wide_dot),
        (InterpreterBuilder, "cast_impl", _rounding_cast),
        (InterpreterBuilder, "binary_op", _widening(InterpreterBuilder.binary_op)),
        (InterpreterBuilder, "unary_op", _widening(InterpreterBuilder.unary_op)),
    ]
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, replacement in changes:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.callback(interpreter._patch_lang(_sees_all_of_the_language).restore)
        yield


def run(launch: TritonLaunch) -> None:
    """The launch's tensors must be on the CPU."""
    if launch.by_inductor:
        raise RuntimeError(f"{launch.name} is Inductor's, and has no values. Turn compiling off.")
    with _interpreting():
        _interpreted(launch.function.fn)[launch.grid](**launch.arguments)
