"""What a model family declares: its flavors, and how Hugging Face spells the same model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from titanlite.nn.config import ModelConfig

Json = dict[str, Any]


class Rule(NamedTuple):
    """Where another format has one of our tensors, or one module's. `*` is the layer's number."""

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
    flavors: Mapping[str, ModelConfig]
    args: frozenset[str]
    """The fields of `ModelConfig` that [model.args] may change."""
    model_types: tuple[str, ...]
    """The values of `model_type` in a config.json that belong to this family."""
    from_hf: Callable[[Json], Json]
    """It turns a config.json into the fields of a `ModelConfig`."""
    to_hf: Callable[[ModelConfig], Json]
    rules: Sequence[Rule]
    has_balancing_bias: Callable[[ModelConfig], bool] = lambda model: False
    """Whether the Hugging Face class has one. If not, the auxiliary loss balances by default."""
    torchtitan_paired: tuple[str, ...] = ()
    """The weights whose rotary pairs are adjacent in torchtitan, and half a head apart here."""


def find_rule(rules: Sequence[Rule], name: str) -> Rule | None:
    """Return the first rule that covers our tensor `name`, with the names spelled out."""
    for rule in rules:
        pattern = re.escape(rule.ours).replace(r"\*", r"(?P<layer>\d+)") + r"(?P<leaf>\.\w+)?"
        if match := re.fullmatch(pattern, name):
            layer, leaf = match.groupdict().get("layer", ""), match["leaf"] or ""
            names = (rule.theirs,) if isinstance(rule.theirs, str) else rule.theirs
            theirs = tuple(each.replace("*", layer) + leaf for each in names)
            return rule._replace(ours=name, theirs=theirs)
    return None
