"""The job's optimizer: any of PyTorch's kind, with clipping and with state that a checkpoint holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from titanlite import plugins, torch_private
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.optim.adam import Adam
from titanlite.optim.groups import ParameterGroup, parameter_groups
from titanlite.optim.muon import Muon, is_for_muon
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local

SET_EACH_STEP = ("params", "param_names", "lr", "updates")


class Optimizer:
    """Before each update, every group is given its `lr` and the number of earlier `updates`."""

    def __init__(self, model: nn.Module, config: Config, world: World, backend: str) -> None:
        """`backend` is that of the built-in update."""
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.updates, self.peak_lr = 0, config.optimizer.lr
        groups = parameter_groups(model, config.optimizer)
        self.is_built_in = config.optimizer.name not in plugins.OPTIMIZERS
        self.inner: list[Any] = []
        if self.is_built_in:
            self.inner += _built_in(groups, config, model, world, backend)
        elif groups:  # A pipeline stage may have nothing to train.
            built = plugins.OPTIMIZERS[config.optimizer.name](groups, config)
            self.inner += built if isinstance(built, list | tuple) else [built]
        for each in self.inner:
            _check_state_is_visible(each)
        self.groups = [group for each in self.inner for group in each.param_groups]
        self.groups_at_start = [dict(group) for group in self.groups]

    @torch.no_grad()
    def step(self, lr: float, gradient_scale: float) -> None:
        for group, start in zip(self.groups, self.groups_at_start, strict=True):
            ratio = start["lr"] / self.peak_lr if self.peak_lr else 1.0
            group.update(lr=lr * ratio, updates=self.updates)
        if self.is_built_in:
            for each in self.inner:
                each.step(gradient_scale=gradient_scale)
        else:
            self._scale_gradients(gradient_scale)
            for each in self.inner:
                each.step()
        self.updates += 1

    def _scale_gradients(self, scale: float) -> None:
        gradients = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
        if scale != 1 and (held := [each for each in gradients if each.numel()]):
            torch_private.foreach_mul_(held, scale)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def create_state(self) -> bool:
        """Take a step of nothing, in which most optimizers create the state that a resume fills.

        Return whether that was needed. If so, it may have changed the weights.
        """
        if self.is_built_in or not self.inner:
            return False
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.step(lr=0.0, gradient_scale=1.0)
        self.zero_grad()
        return True

    def state_dict(self) -> dict[str, Any]:
        state = {key: table[name] for key, table, name in self._entries()}
        for group, start in zip(self.groups, self.groups_at_start, strict=True):
            for name, value in group.items():
                if name not in SET_EACH_STEP and value is not start.get(name):
                    state[_group_prefix(group) + name] = value
        return state | {"optimizer_updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["optimizer_updates"]
        for key, table, name in self._entries():
            table[name] = state[key]
        for group in self.groups:
            prefix = _group_prefix(group)
            group |= {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

    def _entries(self) -> Iterator[tuple[str, dict[Any, Any], str]]:
        """Yield each entry's key in a checkpoint, the table that holds it, and its name there."""
        for each in self.inner:
            for parameter_name, parameter in self.parameters.items():
                table = each.state.get(parameter, {})
                for name in list(table):
                    yield f"optimizer.{parameter_name}.{name}", table, name
            for name in [key for key in each.state if isinstance(key, str)]:
                yield f"optimizer_state.{type(each).__name__}.{name}", each.state, name


def _built_in(
    groups: list[ParameterGroup], config: Config, model: nn.Module, world: World, backend: str
) -> Iterator[torch.optim.Optimizer]:
    def those(for_muon: bool) -> list[ParameterGroup]:
        chosen = [
            group | {"params": [p for p in group["params"] if takes(group, p[1]) == for_muon]}
            for group in groups
        ]
        return [group for group in chosen if group["params"]]

    def takes(group: ParameterGroup, weight: torch.Tensor) -> bool:
        return config.optimizer.name == "Muon" and is_for_muon(group["role"], weight)

    if matrices := those(for_muon=True):
        yield Muon(matrices, config, model, world, backend)
    if others := those(for_muon=False):
        yield Adam(others, config, backend)


def _group_prefix(group: Mapping[str, Any]) -> str:
    """Some optimizers keep counters in their groups. These two mean the same on any layout."""
    entry = f"{group['entry']}." if "entry" in group else ""
    return f"optimizer_groups.{entry}{group.get('role')}."


def _check_state_is_visible(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"the optimizer is a {name}. Return a torch.optim.Optimizer, or a list.")
    attributes = list(vars(optimizer).values())
    attributes += [item for each in attributes if isinstance(each, list | tuple) for item in each]
    wrapped = [each for each in attributes if isinstance(each, torch.optim.Optimizer)]
    has_own_format = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    state = getattr(optimizer, "state", None)
    if has_own_format or any(each.state is not state for each in wrapped):
        raise UserError(
            f"{name} has a state_dict of its own or another optimizer inside it, and a checkpoint "
            "holds only self.state. Keep all state there. To use several, return a list of them."
        )
