"""Which modules compute in 8 bits, under torchtitan's converter and quantize keys."""

import collections
from collections.abc import Sequence

from titanlite.config.schema import Quantize
from titanlite.errors import UserError
from titanlite.nn.decoder import Decoder
from titanlite.nn.layers import Linear
from titanlite.nn.moe import Experts
from titanlite.nn.names import check_patterns, kinds
from titanlite.ops.quantize import Precision

# A filter that torchtitan reads as a rule: leave the layers that are too small to gain.
AUTO_FILTER, AUTO_LEAST_WIDTH = "auto_filter_small_kn", 2048


def recipes(converters: Sequence[str], config: Quantize) -> tuple[str, str]:
    """The recipes of the linears and of the experts. Empty is high precision."""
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
    return linear, experts


def convert(
    model: Decoder, converters: Sequence[str], config: Quantize, emulate: bool
) -> list[str]:
    """Set each module's precision. Returns lines that say what was converted, and what not and why."""
    linear, experts = (Precision(recipe, emulate) for recipe in recipes(converters, config))
    linear_kind, expert_kind = (
        "mx" if p.recipe == "mxfp8" else "float8" for p in (linear, experts)
    )
    filters = getattr(config.linear, linear_kind).filter_fqns if linear.recipe else []
    chosen = getattr(config.grouped_mm, expert_kind).fqns if experts.recipe else []
    modules = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear | Experts)
    }
    grouped = [name for name, module in modules.items() if isinstance(module, Experts)]
    if experts.recipe and not grouped:
        raise UserError(
            "model.converters quantises experts, and this model has none. Remove that converter."
        )
    ends = ["tok_embeddings", "output"]
    key = f"quantize.linear.{linear_kind}.filter_fqns"
    check_patterns(
        key, set(filters) - {AUTO_FILTER}, [*modules, *ends], lambda part, name: part in name
    )
    check_patterns(
        f"quantize.grouped_mm.{expert_kind}.fqns", chosen, grouped, lambda part, name: part in name
    )

    outcomes = collections.defaultdict(
        list, {"Left in high precision (errors there cost most)": ends}
    )
    for name, module in modules.items():
        precision, widths = (
            (linear, module.weight.shape)
            if isinstance(module, Linear)
            else (experts, module.w2.shape[1:])
        )
        reasons = {
            "errors there cost most": ".router." in name,
            "no converter covers them": not precision.recipe,
            "filtered out": isinstance(module, Linear) and any(part in name for part in filters),
            "not in fqns": isinstance(module, Experts)
            and chosen
            and not any(part in name for part in chosen),
            f"a width is under {AUTO_LEAST_WIDTH}": isinstance(module, Linear)
            and AUTO_FILTER in filters
            and min(widths) < AUTO_LEAST_WIDTH,
            f"a width is not a multiple of {precision.multiple}": any(
                n % precision.multiple for n in widths
            ),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            outcomes[f"Left in high precision ({reason})"].append(name)
        else:
            module.precision = precision
            outcomes[f"Converted to {precision.recipe}{', emulated' * emulate}"].append(name)
    lines = [
        f"{outcome}: {len(names)} module{'s' * (len(names) > 1)}: {kinds(names)}"
        for outcome, names in sorted(outcomes.items())
    ]
    if not lines[0].startswith("Converted"):
        raise UserError(
            "\n".join(
                ["model.converters converts nothing. Remove it, or change the filters.", *lines]
            )
        )
    return lines
