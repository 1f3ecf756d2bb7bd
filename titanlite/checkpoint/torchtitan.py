"""The checkpoints of torchtitan, in its two formats. Neither records its model or its release."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from titanlite.checkpoint.convert import Tensors
from titanlite.checkpoint.dcp import DcpTensors
from titanlite.checkpoint.mtp_layers import with_layers
from titanlite.checkpoint.weights import BALANCING_BIAS, HEAD, HuggingFace, WeightSource
from titanlite.errors import UserError
from titanlite.models.family import Family, Rule, find_rule
from titanlite.nn.config import ModelConfig
from titanlite.nn.init import Region

_EXPERTS_0_3 = "moe.routed_experts.inner_experts"
_EXPERTS_0_4 = "feed_forward.routed_experts"


def _in_layer(ours: str, *theirs: str, interleaved: bool = False) -> Rule:
    names = tuple(f"layers.*.{name}" for name in theirs)
    return Rule(f"layers.*.{ours}", names, interleaved=interleaved)


NAMES = {
    "0.2": [
        _in_layer(BALANCING_BIAS, "moe.expert_bias"),
        _in_layer("moe.experts.w13", "moe.experts.w1", "moe.experts.w3"),
        _in_layer("moe.experts.w13", "moe.experts.mlp1_weight", interleaved=True),
        _in_layer("moe.experts.b13", "moe.experts.mlp1_bias", interleaved=True),
        _in_layer("moe.experts.w2", "moe.experts.w2"),
        _in_layer("moe.experts.w2", "moe.experts.mlp2_weight"),
        _in_layer("moe.experts.b2", "moe.experts.mlp2_bias"),
    ],
    "0.3": [
        Rule("output", "lm_head"),
        *(_in_layer(f"attention.w{x}", f"attention.qkv_linear.w{x}") for x in "qkv"),
        _in_layer(BALANCING_BIAS, "moe.expert_bias_E"),
        _in_layer("moe.experts.w13", f"{_EXPERTS_0_3}.w1_EFD", f"{_EXPERTS_0_3}.w3_EFD"),
        _in_layer("moe.experts.w13", f"{_EXPERTS_0_3}.mlp1_weight_EGD", interleaved=True),
        _in_layer("moe.experts.b13", f"{_EXPERTS_0_3}.mlp1_bias_EG", interleaved=True),
        _in_layer("moe.experts.w2", f"{_EXPERTS_0_3}.w2_EDF"),
        _in_layer("moe.experts.w2", f"{_EXPERTS_0_3}.mlp2_weight_EDF"),
        _in_layer("moe.experts.b2", f"{_EXPERTS_0_3}.mlp2_bias_ED"),
    ],
    "0.4": [
        Rule("output", "lm_head"),
        *(_in_layer(f"attention.w{x}", "attention.qkv_linear.wqkv") for x in "qkv"),
        _in_layer("attention.wkv_b", "attention.inner_attention.wkv_b"),
        *(_in_layer(f"feed_forward.w{n}", "feed_forward.w13") for n in "13"),
        *(_in_layer(f"moe.shared_experts.w{n}", "feed_forward.shared_experts.w13") for n in "13"),
        _in_layer("moe.shared_experts.w2", "feed_forward.shared_experts.w2"),
        _in_layer("moe.router.gate", "feed_forward.router.gate"),
        _in_layer(BALANCING_BIAS, "feed_forward.expert_bias_E"),
        _in_layer("moe.experts.w13", f"{_EXPERTS_0_4}.w13.weight"),
        _in_layer("moe.experts.b13", f"{_EXPERTS_0_4}.w13.bias"),
        _in_layer("moe.experts.w2", f"{_EXPERTS_0_4}.w2.weight"),
        _in_layer("moe.experts.b2", f"{_EXPERTS_0_4}.w2.bias"),
    ],
}
"""Each release's names, where they are not ours. Of two names for a tensor, GPT-OSS has the second."""


class TorchtitanDcp(WeightSource):
    """What torch.distributed.checkpoint wrote for it, read as the model that is expected."""

    def __init__(self, path: Path, family: Family, config: ModelConfig) -> None:
        super().__init__(path, family.name, with_layers(config, 0))
        self.tensors = DcpTensors(path)
        self.prefix = "" if "norm.weight" in self.tensors.shapes else "model."
        self.release = _release_by_names(self.tensors)
        self.torchtitan_releases = (self.release,)
        for name in self.tensors.shapes:
            if "lora_a" in name.split(".") and not name.startswith("optimizer"):
                raise UserError(
                    f"{path} holds torchtitan's LoRA adapters, such as {name}, and not their scale. "
                    "Merge them into the weights there, or start from the base model."
                )

    def rule(self, name: str) -> Rule | None:
        # Runs from between two releases mix their names, so each tensor is looked for under all.
        own = [found for rule in NAMES[self.release] if (found := find_rule([rule], name))]
        others = [find_rule([rule], name) for rules in NAMES.values() for rule in rules]
        candidates = [
            rule._replace(theirs=tuple(self.prefix + theirs for theirs in rule.theirs))
            for rule in (*own, Rule(name, (name,)), *others)
            if rule
        ]
        stored = [rule for rule in candidates if rule.theirs[0] in self.tensors.shapes]
        if not stored and name.endswith(BALANCING_BIAS):
            return None
        return (stored or candidates)[0]

    def stored_shapes(self, rule: Rule, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        theirs, config = rule.theirs[0], self.config
        if ".wqkv." in theirs:
            return {theirs: ((config.n_heads + 2 * config.kv_heads) * config.qk_width, *shape[1:])}
        if ".routed_experts.w13." in theirs:
            return {theirs: (shape[0], 2, shape[1] // 2, *shape[2:])}
        if ".w13." in theirs:
            return {theirs: (2, *shape)}
        return super().stored_shapes(rule, shape)

    def read(self, name: str, shape: tuple[int, ...], region: Region) -> Tensor:
        rule = self.rule(name)
        theirs = rule.theirs[0] if rule else ""
        if ".wqkv." in theirs or name.endswith(self.family.torchtitan_paired):
            return self._read_heads(name, theirs, shape, region)
        if ".routed_experts.w13." in theirs:
            experts, rows, *columns = region
            halves = (experts, slice(0, 2), slice(0, shape[1] // 2), *columns)
            return self.tensors.read(theirs, halves).flatten(1, 2)[:, rows]
        if ".w13." in theirs:
            half = slice(0, 1) if ".w1." in name else slice(1, 2)
            return self.tensors.read(theirs, (half, *region))[0]
        return super().read(name, shape, region)

    def _read_heads(self, name: str, theirs: str, shape: tuple[int, ...], region: Region) -> Tensor:
        """Read in whole groups. A group is the rows that belong to one key-value head."""
        groups, width = self.config.kv_heads, self.config.qk_width
        rows, *columns = region
        size, stored_size = shape[0] // groups, self.tensors.shapes[theirs][0] // groups
        first, last = rows.start // size, math.ceil(rows.stop / size)
        stored = self.tensors.read(
            theirs, (slice(first * stored_size, last * stored_size), *columns)
        )
        heads = stored.unflatten(0, (last - first, -1, width))
        if ".wqkv." in theirs:  # A group has its queries, then its key, then its value.
            parts = {"wq": heads[:, :-2], "wk": heads[:, -2:-1], "wv": heads[:, -1:]}
            heads = parts[name.split(".")[-2]]
        if name.endswith(self.family.torchtitan_paired):
            heads = torch.cat([heads[:, :, 0::2], heads[:, :, 1::2]], 2)
        return heads.flatten(0, 2)[rows.start - first * size : rows.stop - first * size]


class TorchtitanHf(HuggingFace):
    """What its `last_save_in_hf` writes: Hugging Face's tensors, with no config and no tokenizer."""

    def __init__(self, path: Path, family: Family, config: ModelConfig) -> None:
        super().__init__(path, (family, config))
        tensors, self.torchtitan_releases = self.tensors, tuple(NAMES)
        if "model.layers.0.self_attn.sinks" in tensors.shapes:
            experts = "model.layers.0.mlp.experts.down_proj"
            if experts not in tensors.shapes:
                raise UserError(
                    f"{path} has no experts: torchtitan 0.3 leaves GPT-OSS's out of last_save_in_hf. "
                    "Name one of the run's earlier step folders, which have a .metadata file."
                )
            self.torchtitan_releases = ("0.4",) if experts in tensors.stored.shapes else ("0.2",)

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        if HEAD in wanted and "lm_head.weight" not in self.tensors.shapes:
            raise UserError(
                f"{self.path} has no lm_head.weight, as when a model ties it to its embeddings. "
                "Set model.args.tie_embeddings = true."
            )
        super().check(wanted)


def _release_by_names(tensors: Tensors) -> str:
    if any(".w13." in name and name.startswith("layers.") for name in tensors.shapes):
        return "0.4"
    return "0.3" if "lm_head.weight" in tensors.shapes else "0.2"
