"""Reads and writes LoRA adapters in PEFT's format."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.convert import section_of
from titanlite.checkpoint.hf_files import text_name
from titanlite.checkpoint.mtp_layers import layer_of
from titanlite.checkpoint.weights import WeightSource, hf_rule
from titanlite.config.load import read_json
from titanlite.config.schema import Lora
from titanlite.data.tokenizer import load_tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.models.family import Share
from titanlite.nn.decoder import meta_decoder
from titanlite.transforms.lora import ADAPTER, add_adapters, is_adapter

log = logging.getLogger(__name__)

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class _Factor(NamedTuple):
    """One of an adapter's two matrices. PEFT lays all experts' matrices side by side in one."""

    name: str
    shape: tuple[int, ...]
    target: str
    """The module, or the experts' parameter, that PEFT is told to adapt."""
    interleaved: bool
    share: Share | None
    """It is set if PEFT's module holds several of our layers."""

    def to_peft(self, tensor: Tensor) -> Tensor:
        if len(self.shape) == 2:
            return tensor
        if self.name.endswith("a"):
            return tensor.flatten(0, 1)
        if self.interleaved:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return tensor.permute(1, 2, 0).flatten(1)

    def peft_shape(self, ranks: Mapping[str, int]) -> tuple[int, ...]:
        """`ranks` has the modules whose rank is not the usual one."""
        if len(self.shape) == 3:
            return self.to_peft(torch.empty(self.shape, device="meta")).shape
        rows, columns = self.shape
        if self.name.endswith("a"):
            return ranks.get(self.target, rows), columns
        return _rows(self.share) if self.share else rows, ranks.get(self.target, columns)

    def from_peft(self, tensor: Tensor) -> Tensor:
        if self.share and self.name.endswith("b"):
            return section_of(tensor, self.share).flatten(0, 1)
        if len(self.shape) == 2:
            return tensor
        if self.name.endswith("a"):
            return tensor.view(self.shape)
        tensor = tensor.unflatten(1, (-1, self.shape[0])).permute(2, 0, 1)
        if self.interleaved:
            tensor = tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return tensor


def _factors(base: WeightSource, rank: int) -> dict[str, list[_Factor]]:
    """List every matrix that adapters of `base` could have, under PEFT's name."""
    model = meta_decoder(base.config)
    add_adapters(model, Lora(rank=rank), torch.float32)
    factors: dict[str, list[_Factor]] = {}
    for name, tensor in model.named_parameters():
        weight, _, part = name.partition(ADAPTER)
        if not part or not (rule := hf_rule(base.family, base.config, weight)):
            continue
        module = target = rule.theirs[0].removesuffix(".weight")
        if tensor.dim() == 3:
            # PEFT wraps the experts once for each parameter, and the first is the inner one.
            experts = _in_memory(module).partition(".experts")[0] + ".experts"
            if weight.endswith("w13"):
                module, target = f"{experts}.base_layer", f"{experts}.gate_up_proj"
            else:
                module, target = experts, f"{experts}.down_proj"
        peft_name = f"base_model.model.{module}.lora_{part.upper()}.weight"
        factor = _Factor(name, tuple(tensor.shape), target, rule.interleaved, rule.share)
        factors.setdefault(peft_name, []).append(factor)
    return factors


def _in_memory(name: str) -> str:
    """PEFT sees transformers' modules, which are not always named as they are stored."""
    return name.replace(".block_sparse_moe.experts", ".mlp.experts")


def _to_peft(factors: list[_Factor], own: Mapping[str, Tensor]) -> Tensor:
    """Several layers' adapters make one exactly, whose rank is the sum of theirs."""
    first, *_ = factors = [factor for factor in factors if factor.name in own]
    tensors = [own[factor.name] for factor in factors]
    if first.share is None:
        return first.to_peft(tensors[0])
    if first.name.endswith("a"):
        return torch.cat(tensors)
    blocks = []
    for factor, tensor in zip(factors, tensors, strict=True):
        assert factor.share is not None
        blocks.append(tensor.new_zeros(_rows(factor.share), tensor.shape[1]))
        section_of(blocks[-1], factor.share).copy_(tensor.unflatten(0, (factor.share.groups, -1)))
    return torch.cat(blocks, 1)


def _rows(share: Share) -> int:
    return share.groups * sum(share.sizes)


def _wider_ranks(config: dict[str, Any]) -> dict[str, int]:
    """Return the modules of another rank, as `write_peft` lists them. All must have one scale."""
    ranks, alphas = (config.get(key) or {} for key in ("rank_pattern", "alpha_pattern"))
    scale = config["lora_alpha"] / config["r"]
    is_one_scale = ranks.keys() == alphas.keys() and all(
        type(rank) is int and math.isclose(alphas[name], scale * rank)
        for name, rank in ranks.items()
    )
    if not is_one_scale or (ranks and config.get("use_rslora")):
        raise UserError("rank_pattern and alpha_pattern give some layers another scale.")
    return ranks


def from_peft(path: Path, base: WeightSource) -> Adapted:
    config = read_json(path / PEFT_CONFIG)
    try:
        hf.require(config, "peft_type", "LORA")
        for key in ("use_dora", "alora_invocation_tokens", "layer_replication"):
            hf.require(config, key, False, {}, [])
        # Other initialisations, such as PiSSA, change the base's weights when PEFT loads them.
        hf.require(config, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        rank, alpha = config["r"], config["lora_alpha"]
        if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
            raise UserError(f"r = {rank!r} and lora_alpha = {alpha!r} do not give a scale.")
        ranks = _wider_ranks(config)
        tensors = {
            _in_memory(text_name(name)): each
            for name, each in load_file(path / PEFT_WEIGHTS).items()
        }
    except (UserError, AttributeError, KeyError, TypeError, OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read the adapter in {path}: {error} Merge it with PEFT instead."
        ) from None
    known = _factors(base, rank)
    own: dict[str, Tensor] = {}
    for theirs, tensor in tensors.items():
        factors = known.get(theirs, [])
        stem = theirs.removesuffix("A.weight").removesuffix("B.weight")
        if (
            not factors
            or tensor.shape != factors[0].peft_shape(ranks)
            or not all(f"{stem}{part}.weight" in tensors for part in "AB")
        ):
            raise UserError(
                f"{path} has {theirs}, which is not an adapter of a linear layer or of the experts "
                f"of {base.path}. Merge it with PEFT instead."
            )
        own |= {factor.name: factor.from_peft(tensor) for factor in factors}
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return Adapted(path, base, config["base_model_name_or_path"], own, rank, scale)


def write_peft(adapted: Adapted, folder: Path, dtype: torch.dtype) -> None:
    changed = adapted.config.differences(adapted.base.config)
    changed.pop("mask_documents", None)
    changed.pop("mtp_layers", None)
    if changed:
        raise UserError(
            f"the run changed its base's {', '.join(changed)}, and a PEFT adapter cannot hold "
            "that. Export the merged model."
        )
    own = {k: v for k, v in adapted.own.items() if layer_of(k) < adapted.config.n_layers}
    if len(own) < len(adapted.own):
        log.warning(
            "PEFT adapts no multi-token prediction, so those layers' adapters are left out."
        )
    for name, tensor in own.items():
        if is_adapter(name):
            continue
        region = tuple(slice(0, size) for size in tensor.shape)
        if not torch.equal(tensor, adapted.base.read(name, tuple(tensor.shape), region).float()):
            raise UserError(
                f"{name} has moved from the base's, and a PEFT adapter cannot hold that. Export "
                "the merged model."
            )
    known = _factors(adapted.base, adapted.rank)
    used = {theirs: f for theirs, factors in known.items() for f in factors if f.name in own}
    tensors = {theirs: _to_peft(known[theirs], own).to(dtype).contiguous() for theirs in used}
    ranks = {
        factor.target: len(tensors[theirs])
        for theirs, factor in used.items()
        if factor.name.endswith("weight_lora_a") and len(tensors[theirs]) != adapted.rank
    }
    modules = sorted({factor.target for factor in used.values() if len(factor.shape) == 2})
    parameters = sorted({factor.target for factor in used.values() if len(factor.shape) == 3})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapted.base_name,
        "r": adapted.rank,
        "lora_alpha": adapted.scale * adapted.rank,
        "target_modules": modules,
    }
    if ranks:
        config["rank_pattern"] = ranks
        config["alpha_pattern"] = {name: adapted.scale * rank for name, rank in ranks.items()}
    if parameters:
        config["target_parameters"] = parameters
    save_file(tensors, folder / PEFT_WEIGHTS, metadata={"format": "pt"})
    (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (folder / PEFT_WEIGHTS).chmod((folder / PEFT_CONFIG).stat().st_mode)
    try:
        texts = hugging_face_files(load_tokenizer(str(adapted.tokenizer_path)))
    except UserError as error:
        log.warning("The export will have no tokenizer: %s", error)
        return
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
