"""What a model family declares: its flavors, and how Hugging Face spells the same model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from titanlite.nn.shape import Shape

Json = dict[str, Any]


class Rule(NamedTuple):
    """One of our tensors, or all of one module's, in another format. `*` is the layer's number."""

    ours: str
    theirs: str | tuple[str, ...]
    """Several names are joined along the rows. With `#`, each expert is a tensor of its own."""
    transposed: bool = False
    """Their last two dimensions are swapped."""
    interleaved: bool = False
    """Their gate and up rows alternate."""


@dataclass(frozen=True)
class Family:
    name: str
    flavors: Mapping[str, Shape]
    args: frozenset[str]
    """The fields of `Shape` that [model.args] may change."""
    model_types: tuple[str, ...]
    """The values of `model_type` in a config.json that belong to this family."""
    from_hf: Callable[[Json], Json]
    """From a config.json to the fields of a `Shape`."""
    to_hf: Callable[[Shape], Json]
    rules: Sequence[Rule]
    has_balancing_bias: Callable[[Shape], bool] = lambda shape: False
    """Whether the Hugging Face class has one. If not, the auxiliary loss balances by default."""
    torchtitan_rules: Sequence[Rule] = ()
    """Where torchtitan's checkpoints differ from ours."""
    torchtitan_paired: tuple[str, ...] = ()
    """Weights in which torchtitan keeps each rotary pair side by side, and we half a head apart."""


def find_rule(rules: Sequence[Rule], name: str) -> Rule | None:
    """Return the first rule that covers our tensor `name`, with the names spelled out."""
    for rule in rules:
        pattern = re.escape(rule.ours).replace(r"\*", r"(?P<layer>\d+)") + r"(?P<leaf>\.\w+)?"
        if match := re.fullmatch(pattern, name):
            layer, leaf = match.groupdict().get("layer", ""), match["leaf"] or ""
            names = (rule.theirs,) if isinstance(rule.theirs, str) else rule.theirs
            return rule._replace(
                ours=name, theirs=tuple(n.replace("*", layer) + leaf for n in names)
            )
    return None
