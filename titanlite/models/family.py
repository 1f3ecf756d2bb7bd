"""What a model family declares: its flavors, and how Hugging Face spells the same model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from titanlite.nn.config import ModelConfig

Json = dict[str, Any]
FIRST_RELEASE = ("llama3", "deepseek_v3", "gpt_oss", "qwen3")


class Share(NamedTuple):
    """Their tensor's rows are `groups` alike, each made of sections. Ours has one section of each."""

    section: int
    sizes: tuple[int, ...]
    groups: int = 1


class Rule(NamedTuple):
    """Where another format has one of our tensors, or one module's. `*` is the layer's number."""

    ours: str
    theirs: str | tuple[str, ...]
    """Several names are joined along the rows. With `#`, each expert is a tensor of its own."""
    transposed: bool = False
    """Their last two dimensions are swapped."""
    interleaved: bool = False
    """Their gate and up rows alternate."""
    share: Share | None = None
    """Their tensor holds several of ours."""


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
    sized_rules: Callable[[ModelConfig], Sequence[Rule]] = lambda model: ()
    """Further rules, which depend on the model's sizes."""
    has_balancing_bias: Callable[[ModelConfig], bool] = lambda model: False
    """Whether the Hugging Face class has one. If not, the auxiliary loss balances by default."""
    torchtitan_paired: tuple[str, ...] = ()
    """The weights whose rotary pairs are adjacent in torchtitan, and half a head apart here."""
    also_reads: tuple[str, ...] = ()
    """Another family's values of `model_type`, which `model.flavor` may have under this name too."""
    is_registered: bool = False
    """A user's program made it."""

    @property
    def yields(self) -> bool:
        """Programs older than this built-in family may register its name or its `model_type`."""
        return not self.is_registered and self.name not in FIRST_RELEASE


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
