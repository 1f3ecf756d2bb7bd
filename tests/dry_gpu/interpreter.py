"""Computes a Triton launch with Triton's interpreter, in a process that also compiles kernels.

The interpreter keeps bf16 as raw bits, which it multiplies as integers and rounds by cutting. So it
is given fp32 for arithmetic on bf16, and PyTorch's rounding. Its names are private in 3.6 to 3.8.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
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


def converting_to_fp8_as_a_card() -> Any:
    """The interpreter's own conversion breaks ties upward, and knows no NaN and no saturation."""
    convert = InterpreterBuilder.create_fp_to_fp

    def to_fp8(builder: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target.scalar != tl.float8e4nv:
            return convert(builder, source, target, rounding)
        rounded = torch.from_numpy(source.data.clip(-448, 448)).to(torch.float8_e4m3fn)
        return TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)

    return mock.patch.object(InterpreterBuilder, "create_fp_to_fp", to_fp8)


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


def _from_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        values = function(*(arg.handle.data for arg in args))
        dtype = tl.int1 if values.dtype == bool else args[0].dtype
        shape = max((arg.type for arg in args), key=lambda each: each.is_block())
        kind = tl.block_type(dtype, list(values.shape)) if shape.is_block() else dtype
        return tl.tensor(TensorHandle(values, dtype), kind)

    return call


# Inductor calls these in CUDA's maths library, which the interpreter does not have.
LIBDEVICE: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "isinf": np.isinf,
    "isnan": np.isnan,
}

_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_with_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 cannot make an int of a scalar under NumPy 2.4 or later."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


_core = tl.core
# The interpreter multiplies in fp32, whichever of these a kernel names.
_ANY_PRECISION = dataclasses.replace(
    interpreter.interpreter_builder.options,
    allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
)


def _sees_all_of_the_language() -> None:
    """The interpreter replaces those of Triton's modules that this function's globals hold."""


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    changes = [
        (JITFunction, "__call__", _call_helper),
        (interpreter, "_patch_lang_tensor", _patch_tensor_with_index),
        (tl.range, "__iter__", _iterate),
        (InterpreterBuilder, "create_dot", _wide_dot),
        (interpreter.interpreter_builder, "options", _ANY_PRECISION),
        (InterpreterBuilder, "cast_impl", _rounding_cast),
        (InterpreterBuilder, "binary_op", _widening(InterpreterBuilder.binary_op)),
        (InterpreterBuilder, "unary_op", _widening(InterpreterBuilder.unary_op)),
        *((libdevice, name, _from_numpy(function)) for name, function in LIBDEVICE.items()),
    ]
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"), converting_to_fp8_as_a_card():
        for owner, name, replacement in changes:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.callback(interpreter._patch_lang(_sees_all_of_the_language).restore)
        yield


def _range_of_tensors(*bounds: Any) -> Iterator[Any]:
    """Compiled, a loop's index is a tensor, and flash-linear-attention calls its methods."""
    for index in range(*bounds):
        yield tl.tensor(TensorHandle(np.array([index], np.int32), tl.int32), tl.int32)


def run(launch: TritonLaunch) -> None:
    """The launch's tensors must be on the CPU."""
    module = launch.function.__module__
    loops = mock.patch(f"{module}.range", _range_of_tensors, create=True)
    with _interpreting(), loops if module.startswith("fla.") else contextlib.nullcontext():
        _interpreted(launch.function)[launch.grid](**launch.arguments)


@contextlib.contextmanager
def only_last_programs(count: int) -> Iterator[None]:
    """For a launch too large to interpret: along the grid's first axis, compute only the last."""
    execute = interpreter.GridExecutor.__call__
    set_size, set_index = InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx

    def execute_last(executor: Any, *args: Any, **kwargs: Any) -> None:
        whole, *others = executor.grid
        skipped = max(0, whole - count)
        executor.grid = (whole - skipped, *others)
        with mock.patch.multiple(
            InterpreterBuilder,
            set_grid_dim=lambda builder, _, y, z: set_size(builder, whole, y, z),
            set_grid_idx=lambda builder, x, y, z: set_index(builder, skipped + x, y, z),
        ):
            execute(executor, *args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", execute_last):
        yield
