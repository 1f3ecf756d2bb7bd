"""Tensors that are large to keep and cheap to make again, which backward therefore remakes.

Eagerly, hooks replace such a tensor, wherever autograd saves it, by the way to make it. Compiled,
the same steps are marked for the partitioner. Activation checkpointing drops these tensors anyway.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from titanlite import torch_private
from titanlite.nn.block import Block
from titanlite.ops.devices import is_recording_graph
from titanlite.transforms.wrap import wrap

Fetch = Callable[[], Tensor]
_current = threading.local()


def remake_cheap_tensors(block: Block, recomputed: nn.Module | None = None) -> None:
    """Leave out the part of the block that is `recomputed`."""
    left_out = set(recomputed.modules()) if recomputed else set()
    for module in block.modules():
        if module not in left_out:
            for owner, method in _cheap_steps(module):
                wrap(owner, remade, method)
    wrap(block, with_remaking)


def _cheap_steps(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    if isinstance(module, Block):
        yield module.attention_norm, "forward"
        yield module.ffn_norm, "forward"
    for method in getattr(module, "cheap_steps", ()):
        yield module, method
    if hasattr(module, "gather_tokens"):  # Tensor parallelism adds this step.
        yield module, "gather_tokens"


def with_remaking(forward: Callable[..., Any], *args: Any) -> Any:
    """Call `forward`. Within it, the results of `remade` are not kept for backward."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return forward(*args)
    outer, _current.saver = getattr(_current, "saver", None), _Saver()
    try:
        with torch.autograd.graph.saved_tensors_hooks(_current.saver.pack, _unpack):
            return forward(*args)
    finally:
        # Autograd holds the saver for as long as anything that it packed.
        _current.saver.recipes.clear()
        _current.saver = outer


def remade(make: Callable[..., Any], *inputs: Tensor) -> Any:
    """Return `make(*inputs)`: one tensor or several. If backward needs them, it calls `make` again."""
    if not torch.is_grad_enabled():
        return make(*inputs)
    if torch.compiler.is_compiling():
        return checkpoint(make, *inputs, use_reentrant=False)
    if (saver := getattr(_current, "saver", None)) is None:
        return make(*inputs)
    recipe = _Recipe(make, [saver.pack(each) for each in inputs], inputs[0].device)
    made = make(*inputs)
    recipe.layouts = _layouts(made)
    for index, tensor in enumerate(_several(made)):
        saver.recipes[tensor.untyped_storage()] = recipe, index, _state(tensor)
    return made


class _Saver:
    """Saves tensors for backward, during one block's forward."""

    def __init__(self) -> None:
        self.recipes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # Autograd runs only the innermost hooks, so the outer ones are called from here.
        self.outer_hooks = torch_private.saved_tensors_hooks_in_effect()

    def pack(self, tensor: Tensor) -> Fetch:
        recipe, index, state = self.recipes.get(tensor.untyped_storage(), (None, 0, None))
        if state == _state(tensor):
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return functools.partial(recipe.view, index, *layout)
        if self.outer_hooks is not None:
            pack, unpack = self.outer_hooks
            return functools.partial(unpack, pack(tensor))
        return functools.partial(_unchanged, tensor.detach(), torch_private.version_of(tensor))


class _Recipe:
    """It lives, with what it remade, until the last backward that needs it has run."""

    def __init__(self, make: Callable[..., Any], inputs: list[Fetch], device: torch.device) -> None:
        self.make, self.inputs = make, inputs
        self.layouts: list[Any] = []
        self.generator = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        # A graph cannot read the state, and a model that draws random numbers is given none.
        self.random_state = None if is_recording_graph() else self.generator.get_state()

    @functools.cached_property
    def made(self) -> tuple[Tensor, ...]:
        inputs = [fetch() for fetch in self.inputs]
        with torch.no_grad(), self._same_random_numbers():
            made = self.make(*inputs)
        assert _layouts(made) == self.layouts, "backward remade a tensor in another dtype or layout"
        return _several(made)

    def view(self, index: int, *layout: Any) -> Tensor:
        return self.made[index].as_strided(*layout)

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        if self.random_state is None:
            yield
            return
        now = self.generator.get_state()
        self.generator.set_state(self.random_state)
        try:
            yield
        finally:
            self.generator.set_state(now)


def _unpack(fetch: Fetch) -> Tensor:
    return fetch()


def _state(tensor: Tensor) -> tuple[torch.dtype, int]:
    return tensor.dtype, torch_private.version_of(tensor)


def _layouts(made: Any) -> list[Any]:
    return [(each.dtype, each.stride(), each.storage_offset()) for each in _several(made)]


def _several(made: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return made if isinstance(made, tuple) else (made,)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd skips this check for tensors that pass through hooks."""
    if torch_private.version_of(tensor) != version:
        raise RuntimeError(f"a {tuple(tensor.shape)} that backward needs was modified in place")
    return tensor
