"""Refuses the ways of writing a part that would train, and give wrong results with no error."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from titanlite import torch_private
from titanlite.errors import UserError


def check_construction(model: nn.Module) -> None:
    """Look over a model that was just built on the meta device."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(parameter, name)) != name:
            raise UserError(f"{name} is also {first}, and sharding would part them. Keep one name.")
    for name, module in model.named_modules():
        for problem in _lost_values(module):
            raise UserError(f"{name} ({type(module).__name__}) {problem}")


def _lost_values(module: Any) -> Iterator[str]:
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and value.is_meta:
            yield (
                f"has the plain tensor {name}, whose values are lost. Use register_buffer, and fill "
                "it through `inits` or `reset_parameters`."
            )
    own_rules = "Give that module a rule of its own, as in self.out.inits = {'weight': Init()}."
    for name in getattr(module, "inits", {}):
        if not hasattr(module, name):
            yield f"has a rule in `inits` for {name}, which is not its own tensor. {own_rules}"
    reset = getattr(module, "reset_parameters", None)
    if reset and any(list(child.parameters()) for child in module.children()):
        yield f"has reset_parameters, which cannot fill the modules inside it. {own_rules}"

    # A tensor counts its writes. Those beyond one reset's are writes that __init__ made itself.
    tensors = dict(module.named_parameters(recurse=False))
    writes = {name: torch_private.version_of(tensor) for name, tensor in tensors.items()}
    if reset:
        reset()
    for name, tensor in tensors.items():
        if writes[name] > torch_private.version_of(tensor) - writes[name]:
            yield f"had its {name} filled in an __init__, and such values are lost. {own_rules}"


class BufferGuard:
    """Forward may run twice, and on a part of the batch, so it must leave the buffers alone."""

    def __init__(self, model: nn.Module) -> None:
        self.owners = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in model.named_buffers()
        }

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        before = {name: self._state(name) for name in self.owners}
        yield
        for name, (buffer, version) in before.items():
            buffer_now, version_now = self._state(name)
            if buffer_now is not buffer or version_now != version:
                raise UserError(
                    f"forward changed the buffer {name}, so recomputation would give wrong "
                    "gradients, and ranks would disagree. Change it in a callback's after_update."
                )

    def _state(self, name: str) -> tuple[Tensor, int]:
        buffer = getattr(*self.owners[name])
        return buffer, torch_private.version_of(buffer)
