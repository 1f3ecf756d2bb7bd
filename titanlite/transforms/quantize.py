"""Which modules compute in 8 bits, under torchtitan's converter and quantize keys."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from titanlite.config.schema import Quantize
from titanlite.errors import UserError
from titanlite.nn.decoder import Decoder
from titanlite.nn.experts import Experts
from titanlite.nn.roles import Role, module_roles
from titanlite.ops.quant.formats import Precision
from titanlite.ops.quant.linear import quantized_linear
from titanlite.transforms.patterns import check_patterns, kinds

# torchtitan reads this filter as a rule: leave the layers that are too small to gain.
AUTO_FILTER, AUTO_LEAST_WIDTH = "auto_filter_small_kn", 2048
ENDS = ("tok_embeddings", "output")
TOO_SENSITIVE = "errors there cost most"


class Recipes(NamedTuple):
    """An empty recipe is high precision."""

    linear: str
    experts: str


def recipes(converters: Sequence[str], config: Quantize) -> Recipes:
    linear = experts = ""
    if {"quantize.linear.float8", "float8"} & set(converters):
        linear = config.linear.float8.recipe_name
    if "quantize.grouped_mm.float8" in converters or (
        "float8" in converters and config.grouped_mm.float8.fqns
    ):
        experts = config.grouped_mm.float8.recipe_name
    if {"quantize.linear.mx", "mx"} & set(converters):
        linear = "mxfp8"
    if "quantize.grouped_mm.mx" in converters or ("mx" in converters and config.grouped_mm.mx.fqns):
        experts = "mxfp8"
    return Recipes(linear, experts)


def convert(
    model: Decoder, converters: Sequence[str], config: Quantize, emulate: bool
) -> list[str]:
    """Convert the modules. Return lines that say which were converted, and why the others were not."""
    linear, experts = (Precision(recipe, emulate) for recipe in recipes(converters, config))
    modules = [each for each in module_roles(model) if isinstance(each[1], nn.Linear | Experts)]
    filters = _linear_filters(config, linear, [name for name, _, _ in modules])
    fqns = _expert_fqns(config, experts, [n for n, m, _ in modules if isinstance(m, Experts)])

    outcomes = collections.defaultdict(list, {f"Left in high precision ({TOO_SENSITIVE})": [*ENDS]})
    for name, module, role in modules:
        if isinstance(module, Experts):
            precision, reason = experts, _why_not_experts(name, module, experts, fqns)
        else:
            precision, reason = linear, _why_not_linear(name, module, role, linear, filters)
        if reason:
            outcomes[f"Left in high precision ({reason})"].append(name)
        else:
            _quantize(module, precision)
            outcomes[f"Converted to {precision.recipe}{', emulated' if emulate else ''}"].append(
                name
            )
    lines = [
        f"{outcome}: {len(names)} module{'s' if len(names) > 1 else ''}: {kinds(names)}"
        for outcome, names in sorted(outcomes.items())
    ]
    if not any(outcome.startswith("Converted") for outcome in outcomes):
        problem = "model.converters converts nothing. Remove it, or change the filters."
        raise UserError("\n".join([problem, *lines]))
    return lines


def _quantize(module: Any, precision: Precision) -> None:
    module.precision = precision
    module.extra_repr = functools.partial("{} {}".format, module.extra_repr(), precision.recipe)
    if not isinstance(module, Experts):
        module.forward = functools.partial(_quantized_forward, module)


def _quantized_forward(linear: Any, x: Tensor) -> Tensor:
    out = quantized_linear(x, linear.weight, linear.precision)
    return out if linear.bias is None else out + linear.bias


def _section(precision: Precision) -> str:
    return "mx" if precision.recipe == "mxfp8" else "float8"


def _contains(part: str, name: str) -> bool:
    return part in name


def _linear_filters(config: Quantize, precision: Precision, names: list[str]) -> list[str]:
    if not precision.recipe:
        return []
    filters = getattr(config.linear, _section(precision)).filter_fqns
    key = f"quantize.linear.{_section(precision)}.filter_fqns"
    check_patterns(key, set(filters) - {AUTO_FILTER}, [*names, *ENDS], _contains)
    return filters


def _expert_fqns(config: Quantize, precision: Precision, names: list[str]) -> list[str]:
    if not precision.recipe:
        return []
    if not names:
        raise UserError(
            "model.converters quantises experts, and this model has none. Remove that converter."
        )
    fqns = getattr(config.grouped_mm, _section(precision)).fqns
    check_patterns(f"quantize.grouped_mm.{_section(precision)}.fqns", fqns, names, _contains)
    return fqns


def _why_not_linear(
    name: str, linear: Any, role: Role, precision: Precision, filters: list[str]
) -> str | None:
    if role is not Role.MATRIX or getattr(linear, "keeps_precision", False):
        return TOO_SENSITIVE
    if not precision.recipe:
        return "no converter covers them"
    if any(part in name for part in filters):
        return "filtered out"
    if type(linear).forward is not nn.Linear.forward:
        return "they have a forward of their own"
    if AUTO_FILTER in filters and min(linear.weight.shape) < AUTO_LEAST_WIDTH:
        return f"a width is under {AUTO_LEAST_WIDTH}"
    return _odd_width(linear.weight.shape, precision)


def _why_not_experts(
    name: str, experts: Experts, precision: Precision, fqns: list[str]
) -> str | None:
    if not precision.recipe:
        return "no converter covers them"
    if fqns and not any(part in name for part in fqns):
        return "not in fqns"
    return _odd_width(experts.w2.shape[1:], precision)


def _odd_width(widths: Sequence[int], precision: Precision) -> str | None:
    if any(width % precision.multiple for width in widths):
        return f"a width is not a multiple of {precision.multiple}"
    return None
