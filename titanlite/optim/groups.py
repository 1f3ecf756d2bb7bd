"""The trained parameters, in the groups that an optimizer is built from."""

from typing import Any

from torch import nn

from titanlite.config.schema import OptimizerConfig
from titanlite.nn.roles import parameter_roles

ParameterGroup = dict[str, Any]
"""PyTorch's group: `params` as (name, parameter) pairs, `lr`, `weight_decay`, and their `role`."""


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[ParameterGroup]:
    """Make a group for each role. PyTorch's fused updates also need each to be on one mesh."""
    roles = parameter_roles(model)
    groups: dict[Any, ParameterGroup] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            key = roles[name], getattr(parameter, "device_mesh", None)
            settings = {"role": roles[name], "lr": config.lr, "weight_decay": config.weight_decay}
            groups.setdefault(key, {"params": [], **settings})["params"].append((name, parameter))
    return list(groups.values())
