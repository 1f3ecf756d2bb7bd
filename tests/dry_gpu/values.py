"""Gives the dry GPU values: each operator's CUDA host code runs, and the CPU fills in its result.

The card's memory is ordinary memory, so a CPU tensor can share it.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from tests.dry_gpu import interpreter
from tests.dry_gpu.cuda_operators import WRITTEN_OUT
from tests.dry_gpu.kernels import Observer, TritonLaunch, observing, written_by

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
SIZED_BY_VALUES = {"nonzero", "_unique2", "unique_consecutive", "masked_select", "bincount"}
NO_VALUES = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "resize_"}
NO_VALUES |= {"record_stream", "set_", "_unsafe_view", "_local_scalar_dense", "is_pinned"}


def on_host(value: Any) -> Any:
    """For a tensor on the card, a CPU tensor over the same bytes."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    if not storage.nbytes() or not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    shared = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=value.dtype, device="cpu")
    return tensor.set_(shared, value.storage_offset(), value.shape, value.stride())


def _names_the_card(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _is_sized_by_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SIZED_BY_VALUES


def _matmul(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """In fp32, which any CPU does quickly, and which stands in for `out_dtype`."""
    operands = [arg.float() for arg in args if isinstance(arg, Tensor)]
    factors = {key: kwargs[key] for key in ("alpha", "beta") if key in kwargs}
    product = getattr(torch, name.rstrip("_"))(*operands, **factors)
    target = args[0] if name.endswith("_") else kwargs.get("out")
    return product if target is None else target.copy_(product)


def _on_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name in MATMULS:
        return _matmul(name, args, kwargs)
    if name in WRITTEN_OUT:
        return WRITTEN_OUT[name](*args, **kwargs)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    # The numbers follow from the card's generator, whose offset the host code then moves on.
    source = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
    if "generator" in kwargs:
        kwargs = kwargs | {"generator": None}
    with torch.random.fork_rng(devices=[]):
        seed = hash((source.initial_seed(), source.get_offset())) % 2**32
        torch.default_generator.manual_seed(seed)
        return operator(*args, **kwargs)


class Values(Observer):
    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        on_card = any(map(_names_the_card, tree_leaves((args, kwargs))))
        if not on_card or operator.is_view or name in NO_VALUES:
            return operator(*args, **kwargs)
        # The host code may copy what no kernel has written, so the CPU goes first, on copies.
        written = written_by(operator, args, kwargs)
        copies = {id(tensor): on_host(tensor).clone() for tensor in written}
        expected = _on_cpu(
            operator, *tree_map(lambda v: copies.get(id(v), on_host(v)), (args, kwargs))
        )
        if _is_sized_by_values(name, args, kwargs):
            torch.cuda.current_stream().synchronize()
            return tree_map(lambda tensor: tensor.to(args[0].device), expected)
        result = operator(*args, **kwargs)
        for tensor in written:
            on_host(tensor).copy_(copies[id(tensor)])
        for tensor, value in zip(tree_leaves(result), tree_leaves(expected), strict=False):
            is_new = isinstance(tensor, Tensor) and id(tensor) not in copies
            if is_new and value is not None and tensor.numel():
                on_host(tensor).copy_(value.reshape(tensor.shape))
        return result if isinstance(result, Tensor | tuple | list | None) else expected

    def triton(self, launch: TritonLaunch) -> None:
        with _disable_current_modes():
            interpreter.run(launch._replace(arguments=tree_map(on_host, launch.arguments)))


@contextlib.contextmanager
def computing() -> Iterator[None]:
    describe = Tensor.__repr__

    def describe_from_host(tensor: Tensor, **options: Any) -> str:
        """Printing turns dispatch modes off, and would compute on the card without values."""
        with _disable_current_modes():
            return describe(on_host(tensor) if type(tensor) is Tensor else tensor, **options)

    with observing(Values()), mock.patch.object(Tensor, "__repr__", describe_from_host):
        yield
