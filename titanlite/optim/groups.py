"""The trained parameters, in the groups that an optimizer is built from."""

import collections
import fnmatch
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from titanlite.config.schema import Group, OptimizerConfig
from titanlite.errors import UserError, did_you_mean
from titanlite.nn.roles import Role, parameter_roles

log = logging.getLogger(__name__)

ParameterGroup = dict[str, Any]
"""PyTorch's group: `params` as (name, parameter) pairs, `lr`, `weight_decay`, and their `role`.
If one of `optimizer.groups` took them, `entry` is its number."""


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[ParameterGroup]:
    """Split the config's groups by role. PyTorch's fused updates also need each on one mesh."""
    roles = parameter_roles(model)
    groups: dict[Any, ParameterGroup] = {}
    for name, parameter, number in _assigned(model, config.groups):
        scale, decay = _settings(config, number)
        key = number, roles[name], getattr(parameter, "device_mesh", None)
        settings = {"role": roles[name], "lr": config.lr * scale, "weight_decay": decay}
        if number < len(config.groups):
            settings["entry"] = number + 1
        groups.setdefault(key, {"params": [], **settings})["params"].append((name, parameter))
    return list(groups.values())


def freeze(model: nn.Module, config: OptimizerConfig) -> None:
    """A weight with a scale of 0 gets no gradient and no state, and adds nothing to the norm."""
    for _, parameter, number in _assigned(model, config.groups):
        if _settings(config, number)[0] == 0:
            parameter.requires_grad_(False)


def check_groups(model: nn.Module, config: OptimizerConfig) -> None:
    """Call this on the whole model, before `freeze`.

    A role may be absent if its group matches something else, so that one list suits all families.
    """
    roles = _trained_roles(model)
    for group in config.groups:
        idle = _idle_patterns(group, roles)
        if len(idle) < len(group.match):
            idle = [pattern for pattern in idle if pattern.lower() not in list(Role)]
        if idle:
            present = list(dict.fromkeys(roles.values()))
            names = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in roles))
            raise UserError(
                f"optimizer.groups has {idle[0]!r}, which matches no parameter that is trained."
                f"{did_you_mean(idle[0], [*present, *names])}\nThe roles are {', '.join(present)}.\n"
                f"The names are {', '.join(names)}."
            )


def describe_groups(model: nn.Module, config: OptimizerConfig) -> Iterator[str]:
    """Yield a line for each group of the whole model, before `freeze`, and one for the rest."""
    sizes = collections.defaultdict(list)
    for _, parameter, number in _assigned(model, config.groups):
        sizes[number].append(parameter.numel())
    roles = _trained_roles(model)
    for role in (role for group in config.groups for role in _idle_patterns(group, roles)):
        log.warning("optimizer.groups has the role %r, which no trained parameter has.", role)
    for number, group in enumerate([*config.groups, None]):
        scale, decay = _settings(config, number)
        label = f"Group {number + 1} ({', '.join(group.match)})" if group else "In no group"
        how = f"lr_scale {scale:g}, weight_decay {decay:g}" if scale else "frozen"
        if sizes[number]:
            yield f"{label}: {sum(sizes[number]):,} parameters in {len(sizes[number]):,} tensor(s), {how}"
        elif group:
            log.warning("%s does nothing: earlier groups take all that it matches.", label)


def _trained_roles(model: nn.Module) -> dict[str, Role]:
    roles = parameter_roles(model)
    return {name: roles[name] for name, weight in model.named_parameters() if weight.requires_grad}


def _idle_patterns(group: Group, roles: dict[str, Role]) -> list[str]:
    return [each for each in group.match if not any(_matches(each, *p) for p in roles.items())]


def _assigned(model: nn.Module, groups: Sequence[Group]) -> Iterator[tuple[str, nn.Parameter, int]]:
    """Yield each trained parameter with its group's number. That of the rest is `len(groups)`."""
    roles = parameter_roles(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            found = [any(_matches(each, name, roles[name]) for each in g.match) for g in groups]
            yield name, parameter, [*found, True].index(True)


def _matches(pattern: str, name: str, role: Role) -> bool:
    """A pattern that is not a role covers whole parts of a name, and may have wildcards."""
    if pattern.lower() in list(Role):
        return pattern.lower() == role
    return fnmatch.fnmatchcase(f".{name}.".lower(), f"*.{pattern.strip('.')}.*".lower())


def _settings(config: OptimizerConfig, number: int) -> tuple[float, float]:
    """Return the group's scale of the learning rate, and its weight decay."""
    if number == len(config.groups):
        return 1.0, config.weight_decay
    group = config.groups[number]
    return group.lr_scale, config.weight_decay if group.weight_decay is None else group.weight_decay
