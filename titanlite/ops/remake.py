"""Tensors that are cheap to make again, which backward therefore remakes instead of keeping."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Make = Callable[..., Tensor | tuple[Tensor, ...]]
Cheap = Callable[[Make, Sequence[Tensor], Callable[..., Any]], Any]
"""`remade`, or `kept` where activation checkpointing already drops the tensors."""
Fetch = Callable[[], Tensor]


def kept(make: Make, inputs: Sequence[Tensor], use: Callable[..., Any]) -> Any:
    """Return `use(*make(*inputs))`. `make` may also return a lone tensor."""
    return use(*_several(make(*inputs)))


def remade(make: Make, inputs: Sequence[Tensor], use: Callable[..., Any]) -> Any:
    """The same, but where `use` would save what was made, or a view of it, it saves `inputs`.

    `make` then runs once more in backward, and must give the same values: see `pinned`.
    """
    if not torch.is_grad_enabled():
        return kept(make, inputs, use)
    if torch.compiler.is_compiling():  # It takes this as a hint on what to save.
        hinted = checkpoint(make, *inputs, use_reentrant=False, preserve_rng_state=False)
        return use(*_several(hinted))
    made, keep = _several(make(*inputs)), _keeper()
    # Autograd holds `pack` for as long as anything it packed, so `watched` is emptied on leaving.
    watched = [(each.untyped_storage(), each.dtype, each._version) for each in made]
    recipe = [_Recipe(make, [keep(each) for each in inputs], _layouts(made))]

    def pack(tensor: Tensor) -> Fetch:
        key = tensor.untyped_storage(), tensor.dtype, tensor._version
        if key not in watched:
            return keep(tensor)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return functools.partial(recipe[0].view, watched.index(key), *layout)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch()):
            return use(*made)
    finally:
        watched.clear()
        recipe.clear()


def pinned(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Calls `module` with the weights that it has now, even after `functional_call` has left."""
    if torch.compiler.is_compiling():
        return module
    weights: dict[str, Tensor] = dict(module.named_parameters())

    def call(x: Tensor) -> Tensor:
        if all(weight is weights[name] for name, weight in module.named_parameters()):
            return module(x)
        return torch.func.functional_call(module, weights, x)

    return call


class _Recipe:
    """It lives, with what it remade, until the last backward that needs it has run."""

    def __init__(self, make: Make, inputs: list[Fetch], layouts: list[Any]) -> None:
        self.make, self.inputs, self.layouts = make, inputs, layouts

    @functools.cached_property
    def made(self) -> tuple[Tensor, ...]:
        with torch.no_grad():
            made = _several(self.make(*(fetch() for fetch in self.inputs)))
        assert _layouts(made) == self.layouts, "backward remade a tensor in another dtype or layout"
        return made

    def view(self, index: int, *layout: Any) -> Tensor:
        return self.made[index].as_strided(*layout)


def _layouts(made: tuple[Tensor, ...]) -> list[Any]:
    return [(each.dtype, each.stride(), each.storage_offset()) for each in made]


def _several(made: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return made if isinstance(made, tuple) else (made,)


def _keeper() -> Callable[[Tensor], Fetch]:
    """Saves a tensor as autograd would here: only the innermost hooks run, so call the outer ones."""
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)  # Private in 2.11 to 2.14.
    if outer is not None:
        return lambda tensor: functools.partial(outer[1], outer[0](tensor))
    return lambda tensor: functools.partial(_unchanged, tensor.detach(), tensor._version)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd skips this check for tensors that pass through hooks."""
    if tensor._version != version:
        raise RuntimeError(f"a {tuple(tensor.shape)} that backward needs was modified in place")
    return tensor
