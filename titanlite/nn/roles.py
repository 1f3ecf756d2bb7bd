"""What each parameter is for. Optimizers, LoRA and quantisation select by it."""

import enum
from collections.abc import Iterator

from torch import nn


class Role(enum.StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    NORM = "norm"
    BIAS = "bias"
    """Any vector outside a norm, such as attention's sinks."""
    ROUTER = "router"
    MATRIX = "matrix"
    EXPERT = "expert"
    """A matrix for each routed expert, in one tensor."""


def module_roles(
    module: nn.Module, name: str = "", role: Role = Role.MATRIX
) -> Iterator[tuple[str, nn.Module, Role]]:
    """Yield each module with its name and role: its attribute `role`, or else its parent's."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm):
        role = Role.NORM
    role = getattr(module, "role", role)
    yield name, module, role
    for child_name, child in module.named_children():
        yield from module_roles(child, f"{name}.{child_name}".lstrip("."), role)


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for prefix, module, role in module_roles(model):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            is_vector = parameter.dim() < (3 if role is Role.EXPERT else 2)
            roles[name] = Role.BIAS if is_vector and role is not Role.NORM else role
    return roles
