"""Mixed precision for weights that one rank holds whole, where FSDP would only copy them about.

A pass computes with a copy of each weight in the compute dtype. The copy's gradient is added to
the weight's as soon as it is complete. No copy outlives its pass, so none can be stale.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from titanlite import torch_private
from titanlite.nn.block import Block
from titanlite.nn.decoder import Decoder
from titanlite.nn.layers import Linear
from titanlite.nn.projections import mergeable_layers
from titanlite.parallel.shards import local
from titanlite.transforms.wrap import wrap


class Casting(NamedTuple):
    dtype: torch.dtype
    frees: bool
    """Whether a block's copies are freed after its forward, and made again for its backward."""
    widens_gradients: bool
    """If not, a weight's gradient stays in `dtype` until a second one is added to it."""


def cast_whole_model(model: Decoder, casting: Casting) -> None:
    """For a job of one rank."""
    for block in model.blocks.values():
        cast_during(block, [block], casting)
    ends: list[nn.Module] = [model.norm, model.output]
    if model.config.tie_embeddings:
        ends.append(model.tok_embeddings)
    else:  # Casting the rows that were looked up gives the same values as casting the table.
        wrap(model.tok_embeddings, lambda look_up, tokens: look_up(tokens).to(casting.dtype))
    cast_during(model, ends, casting)


def cast_during(user: nn.Module, parts: list[nn.Module], casting: Casting) -> None:
    """Give `parts` copies of their weights during the forward of `user`, and its backward."""
    merged = [
        layers
        for part in parts
        for layers in mergeable_layers(part)
        if layers[0].weight.dtype != casting.dtype
    ]
    for layers in merged:
        for layer in layers:
            layer.lies_side_by_side = True
    wrap(user, functools.partial(_run, user, parts, merged, casting))


def _run(
    user: nn.Module,
    parts: list[nn.Module],
    merged: list[list[Linear]],
    casting: Casting,
    forward: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    copies = Copies((module for part in parts for module in part.modules()), merged, casting)
    copies.put_in_place()
    try:
        out = forward(*args, **kwargs)
    finally:
        copies.put_weights_back()
    if torch.is_grad_enabled():
        copies.hook_gradients()
    if out.requires_grad:
        frees = casting.frees and isinstance(user, Block)
        if frees:
            copies.free()
        out.register_hook(lambda _: copies.start_backward(frees))
    return out


class Copies:
    """One pass's copies of some modules' weights."""

    def __init__(
        self, modules: Iterable[nn.Module], merged: list[list[Linear]], casting: Casting
    ) -> None:
        """The weights of each list of `merged` layers get their copies side by side."""
        self.widens_gradients = casting.widens_gradients
        self.places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in modules:
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if weight.dtype != casting.dtype:
                    self.places.setdefault(weight, []).append((module, name))
        self.copies: dict[nn.Parameter, nn.Parameter] = {}
        self.storage_bytes: dict[nn.Parameter, int] = {}
        for layers in merged:
            self._allocate([layer.weight for layer in layers], casting.dtype)
        for weight in self.places:
            if weight not in self.copies:
                self._allocate([weight], casting.dtype)
        self.awaited = 0
        self.fill()

    @torch.no_grad()
    def _allocate(self, weights: list[Any], dtype: torch.dtype) -> None:
        parts = [local(weight) for weight in weights]
        sizes = [part.numel() for part in parts]
        whole = parts[0].new_empty(sum(sizes), dtype=dtype)
        for weight, part, piece in zip(weights, parts, whole.split(sizes), strict=True):
            self.copies[weight] = nn.Parameter(piece.view(part.shape), weight.requires_grad)
            self.storage_bytes[weight] = whole.nbytes

    @torch.no_grad()
    def fill(self) -> None:
        # Autograd has saved the copies, and would take a write to them for a change of value.
        for weight, copy in self.copies.items():
            if not copy.untyped_storage().nbytes():
                copy.untyped_storage().resize_(self.storage_bytes[weight])
        if targets := [copy.data for copy in self.copies.values()]:
            torch_private.foreach_copy_(targets, [local(weight) for weight in self.copies])

    def free(self) -> None:
        for copy in self.copies.values():
            copy.untyped_storage().resize_(0)

    def put_in_place(self) -> None:
        for weight, copy in self.copies.items():
            self._set(weight, copy)

    def put_weights_back(self) -> None:
        for weight in self.copies:
            self._set(weight, weight)

    def hook_gradients(self) -> None:
        """Have each copy's gradient added to its weight's, whichever loss it comes from."""
        for weight, copy in self.copies.items():
            if copy.requires_grad:
                self.awaited += 1
                copy.register_post_accumulate_grad_hook(
                    functools.partial(self._add_gradient, weight)
                )

    def start_backward(self, were_freed: bool) -> None:
        """Backward may run parts of the forward again, which read the modules' weights."""
        if were_freed:
            self.fill()
        self.put_in_place()
        torch_private.after_backward(lambda: self._drop(list(self.copies)))

    @torch.no_grad()
    def _add_gradient(self, weight: nn.Parameter, copy: Any) -> None:
        gradient, copy.grad = copy.grad, None
        if weight.grad is not None:
            weight.grad = weight.grad.to(weight.dtype)
            local(weight.grad).add_(gradient)
        else:
            if self.widens_gradients:
                gradient = gradient.to(weight.dtype)
            if isinstance(weight, DTensor):
                gradient = DTensor.from_local(gradient, weight.device_mesh, weight.placements)
            torch_private.set_gradient_of_any_dtype(weight, gradient)
        self.awaited -= 1
        if not self.awaited:  # Frozen weights may be needed still, for the input's gradient.
            self._drop([each for each in self.copies if each.requires_grad])

    def _drop(self, weights: list[nn.Parameter]) -> None:
        for weight in weights:
            self._set(weight, weight)
            del self.copies[weight]

    def _set(self, weight: nn.Parameter, value: nn.Parameter) -> None:
        for module, name in self.places[weight]:
            setattr(module, name, value)
