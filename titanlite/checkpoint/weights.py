"""Weights in our format or Hugging Face's, read under our names."""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from titanlite import plugins
from titanlite.checkpoint import mtp_layers, store
from titanlite.checkpoint.convert import Tensors, check_shapes, from_theirs, their_shapes
from titanlite.checkpoint.dcp import DcpTensors
from titanlite.checkpoint.hf_files import HfTensors
from titanlite.checkpoint.safetensor_files import SHARDED
from titanlite.config.load import read_json
from titanlite.data import timeline
from titanlite.errors import UserError
from titanlite.files import sha256
from titanlite.models import FAMILIES, make_model_config, read_hf_config
from titanlite.models.family import FIRST_RELEASE, Family, Rule, find_rule
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import Decoder, meta_decoder
from titanlite.nn.init import Region, whole

log = logging.getLogger(__name__)

Locate = Callable[[Tensor], tuple[Tensor, Region]]
BALANCING_BIAS = "moe.router.expert_bias"
EMBEDDINGS, HEAD = "tok_embeddings.weight", "output.weight"
NOT_PARTS = ("text_config", "quantization_config")
IS_BUILT_IN = "family_is_built_in"
"""A key of state.json and run.json. Without it, only the first release's families are."""
# transformers 5 holds a layer's experts as we do, and saves them so with save_original_format off.
FUSED_EXPERT_RULES = [
    Rule("layers.*.moe.router.gate", "model.layers.*.mlp.gate"),
    Rule("layers.*.moe.experts.w13", "model.layers.*.mlp.experts.gate_up_proj"),
    Rule("layers.*.moe.experts.w2", "model.layers.*.mlp.experts.down_proj"),
]


class WeightSource:
    """Weights in some format, read under our names and in our layouts."""

    tensors: Tensors
    seq_len: int | None = None
    """The longest rows that the model was trained on, if that is known."""
    seed = 0
    """The seed of the run, for buffers that are not saved."""
    was_adapted = False
    """Adapters were trained on it. If their model is tied, a head of its own was never used."""
    torchtitan_releases: tuple[str, ...] = ()
    """If torchtitan wrote it, the releases that may have."""
    was_registered = False
    """It was saved under a family that a user's program had registered."""

    def __init__(self, path: Path, family_name: str, config: ModelConfig) -> None:
        self.path, self.family_name, self.config = path, family_name, config

    @property
    def family(self) -> Family:
        if self.family_name not in FAMILIES:
            raise UserError(
                f"{self.path} is of the family {self.family_name!r}. Register it with "
                "titanlite.register_family." + plugins.advice(self.path / store.STATE)
            )
        self.refuse_stand_in(FAMILIES[self.family_name])
        return FAMILIES[self.family_name]

    def refuse_stand_in(self, family: Family) -> None:
        """A built-in family may have the name or the `model_type` of a user's, and other rules."""
        if self.was_registered and family.yields:
            raise UserError(
                f"{self.path} was saved under a family {self.family_name!r} that a program had "
                f"registered, and the built-in {family.name} may differ from it. Register it with "
                "titanlite.register_family, in a file that --plugin names."
                + plugins.advice(self.path / store.STATE)
            )

    @property
    def tokenizer_path(self) -> Path:
        return self.path

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a hash of every byte of the weights' files."""
        files = sorted([*self.path.glob("*.safetensors"), *self.path.glob("*.distcp")])
        files = files or sorted((self.path / SHARDED).glob("*.safetensors"))
        with ThreadPoolExecutor() as pool:
            return hashlib.sha256("".join(pool.map(sha256, files)).encode()).hexdigest()[:32]

    def rule(self, name: str) -> Rule | None:
        """Return the rule for our tensor `name`, or None if the format lacks it, so it is zero."""
        raise NotImplementedError

    def stored_shapes(self, rule: Rule, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Return the stored tensors that our tensor of `shape` is read from."""
        return their_shapes(rule, shape)

    def read(self, name: str, shape: tuple[int, ...], region: Region) -> Tensor:
        rule = self.rule(name)
        if rule is None:
            return torch.zeros([s.stop - s.start for s in region])
        return from_theirs(rule, self.tensors, shape, region)

    def has_own_head(self) -> bool:
        """Whether an output matrix is stored that is not just a copy of the embeddings."""
        table, head = self._stored_as(EMBEDDINGS), self._stored_as(HEAD)
        shapes = self.tensors.shapes
        if head not in shapes or table not in shapes or head == table:
            return False
        if shapes[head] != shapes[table] or len(shapes[head]) != 2:
            return True
        rows, columns = shapes[head]
        parts = (
            (slice(at, min(at + 4096, rows)), slice(0, columns)) for at in range(0, rows, 4096)
        )
        read = self.tensors.read
        return any(not torch.equal(read(head, at).float(), read(table, at).float()) for at in parts)

    def _unequal_copies(self, wanted: Mapping[str, Tensor]) -> list[str]:
        """Find the MTP layers' embeddings and heads whose first rows are not the model's own."""
        shapes, read, unequal = self.tensors.shapes, self.tensors.read, []
        for name in {EMBEDDINGS, HEAD} & wanted.keys():
            for copy in filter(shapes.__contains__, mtp_layers.copies_of(name, self.config)):
                shape = tuple(wanted[name].shape)
                rows = slice(0, min(shape[0], 256)), slice(0, shape[1])
                if shapes[copy] != shape or not torch.equal(
                    read(copy, rows).float(), self.read(name, shape, rows).float()
                ):
                    unequal.append(copy)
        return sorted(unequal)

    def _stored_as(self, name: str) -> str:
        with contextlib.suppress(UserError):  # A user's tied family need not name an output matrix.
            if rule := self.rule(name):
                return rule.theirs[0]
        return ""

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        expected: dict[str, tuple[int, ...]] = {}
        for name, tensor in wanted.items():
            if rule := self.rule(name):
                expected |= self.stored_shapes(rule, tuple(tensor.shape))
        check_shapes(expected, self.tensors, self.path)
        is_tied = EMBEDDINGS in wanted and HEAD not in wanted
        if is_tied and not self.was_adapted and self.has_own_head():
            raise UserError(
                f"{self.path} holds an output matrix that differs from its embeddings, and the "
                "model ties the two, which would drop it. Set model.args.tie_embeddings = false."
            )
        other_state = ("optimizer", "callbacks.", "lr_scheduler.", "dataloader.", "train_state.")
        buffers = ("freqs_cis", "inv_freq", "tokens_per_expert")
        unused = [
            name
            for name in self.tensors.shapes
            if name not in expected
            and not name.startswith(other_state)
            and not name.endswith(buffers)
            and not mtp_layers.is_copy(name)
        ]
        if is_tied and not self.was_adapted:  # A stored head is a copy, so nothing is lost with it.
            unused = [name for name in unused if name != self._stored_as(HEAD)]
        unused += self._unequal_copies(wanted)
        if unused:
            log.warning(
                "%d tensor(s) of %s are not part of this model: %s.",
                len(unused),
                self.path,
                _summary(unused),
            )

    @torch.no_grad()
    def load_into(
        self,
        model: Decoder,
        locate: Locate = whole,
        only: Callable[[str], bool] = lambda name: True,
    ) -> None:
        """Fill the model. Each rank reads only the parts that it holds."""
        wanted = {name: tensor for name, tensor in model.state_dict().items() if only(name)}
        on_all_stages = meta_decoder(model.config).state_dict()
        self.check({name: t for name, t in on_all_stages.items() if only(name)} | wanted)
        for name, tensor in wanted.items():
            local, region = locate(tensor)
            if local.numel():
                local.copy_(self.read(name, tuple(tensor.shape), region))


class Checkpoint(WeightSource):
    def __init__(self, path: Path) -> None:
        self.state = store.read_state(path)
        family_name = self.state["family"]
        super().__init__(path, family_name, make_model_config(self.state["shape"], f"{path}: "))
        self.was_registered = not self.state.get(IS_BUILT_IN, family_name in FIRST_RELEASE)
        if missing := self.config.missing_parts():
            parts = [plugins.describe(table.kind, name) for _, table, name in self.config.parts()]
            advice = plugins.advice(path / store.STATE, parts)
            raise UserError(f"{path}: {' '.join(missing)}{advice}")
        self.tensors = DcpTensors(path)
        stretches = self.state.get(timeline.STATE_KEY, {}).get("stretches", [])
        lengths = (each["seq_len"] for each in stretches)
        self.seq_len = max(lengths, default=self.state["data"]["training.seq_len"])
        self.seed = self.state["data"]["debug.seed"]

    @property
    def tokenizer_path(self) -> Path:
        return self.path / "tokenizer"

    def rule(self, name: str) -> Rule:
        return Rule(name, (f"model.{name}",))


class HuggingFace(WeightSource):
    tensors: HfTensors

    def __init__(self, path: Path, model: tuple[Family, ModelConfig] | None = None) -> None:
        """`model` is what the folder holds. Unset, its config.json says."""
        family, config = model or read_hf_config(path)
        super().__init__(path, family.name, config)
        self._warn_of_other_parts()
        names_wrapper = any("language_model." in str(rule.theirs) for rule in family.rules)
        self.tensors = HfTensors(path, unwraps=not names_wrapper)
        stored = mtp_layers.stored_layers(config, self.tensors.shapes)
        self.config = config = mtp_layers.with_layers(config, stored)
        says_tied = config.tie_embeddings and (path / "config.json").exists()
        if says_tied and self.has_own_head():
            log.warning(
                "%s says that it ties its embeddings, but holds two different matrices. Both are kept.",
                path,
            )
            self.config = config.model_copy(update={"tie_embeddings": False})

    def _warn_of_other_parts(self) -> None:
        file = self.path / "config.json"
        config = read_json(file) if file.exists() else {}
        if "text_config" not in config or config.get("model_type") in self.family.model_types:
            return
        others = [key for key in config if key.endswith("_config") and key not in NOT_PARTS]
        without = f", without the parts in {' and '.join(others)}" if others else ""
        log.warning("%s is multimodal. Only its text model is read%s.", self.path, without)

    def rule(self, name: str) -> Rule | None:
        if name == EMBEDDINGS and self.config.tie_embeddings:
            # The one matrix may be stored under either of its names.
            rules = [find_rule(self.family.rules, each) for each in (EMBEDDINGS, HEAD)]
            stored = [rule for rule in rules if rule and rule.theirs[0] in self.tensors.shapes]
            if stored:
                return stored[0]
        fused = find_rule(FUSED_EXPERT_RULES, name)
        rule = hf_rule(self.family, self.config, name)
        if rule is None:  # torchtitan stores a balancing bias that DeepSeek-V2's class lacks.
            bias = find_rule(self.family.rules, name)
            return bias if bias and bias.theirs[0] in self.tensors.shapes else None
        is_renamed = "#" in rule.theirs[0] or rule.theirs[0] not in self.tensors.shapes
        if fused and is_renamed and fused.theirs[0] in self.tensors.shapes:
            return fused
        return rule


def _summary(names: list[str]) -> str:
    """Name a tensor of each part that `names` has, such as a layer or an average of the weights."""
    by_part: dict[str, list[str]] = {}
    for name in sorted(names):
        part = re.sub(r"\d+", "*", name.removeprefix("model."))
        by_part.setdefault(part if part.startswith("layers.") else part.split(".")[0], []).append(
            name
        )
    examples = [
        f"{first} and {len(rest)} like it" if rest else first for first, *rest in by_part.values()
    ]
    examples.sort(key=lambda text: text.startswith(("layers.", "model.layers.")))
    return ", ".join(examples[:8] + ["and others"] * (len(examples) > 8))


def hf_rule(family: Family, config: ModelConfig, name: str) -> Rule | None:
    if name.endswith(BALANCING_BIAS) and not family.has_balancing_bias(config):
        return None
    rule = find_rule([*family.sized_rules(config), *family.rules], name)
    if rule is None:
        raise UserError(f"the family {family.name} has no Hugging Face name for {name}.")
    return rule
