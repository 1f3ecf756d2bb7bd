"""A base model and LoRA adapters, read as the merged model, and PEFT's adapter folders."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from titanlite.checkpoint.stored import Checkpoint, Stored, hf_rule
from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import Region
from titanlite.nn.lora import ADAPTER, is_adapter

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapted(Stored):
    def __init__(
        self,
        path: Path,
        base: Stored,
        base_name: str,
        own: dict[str, Tensor],
        rank: int,
        scale: float,
    ) -> None:
        """`own` has the adapters, and any tensor that replaces the base's, under our names."""
        super().__init__(path, base.family_name, base.shape)
        self.base, self.base_name, self.own, self.rank, self.scale = (
            base,
            base_name,
            own,
            rank,
            scale,
        )

    @property
    def tokenizer_path(self) -> Path:
        found = (p for p in (self.path / "tokenizer", self.path / "tokenizer.json") if p.exists())
        return next(found, self.base.tokenizer_path)

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        self.base.check(wanted)

    def read(self, name: str, shape: tuple[int, ...], region: Region) -> Tensor:
        if name in self.own:
            return self.own[name][region]
        weight = self.base.read(name, shape, region)
        if name + ADAPTER + "a" not in self.own:
            return weight
        *experts, rows, columns = region
        a, b = (self.own[name + ADAPTER + part].float() for part in "ab")
        return (
            weight.float() + self.scale * b[(*experts, rows)] @ a[(*experts, slice(None), columns)]
        )


def from_checkpoint(checkpoint: Checkpoint, base: Stored) -> Adapted:
    if base.fingerprint != checkpoint.state["lora"]["base_fingerprint"]:
        raise UserError(
            f"the adapters in {checkpoint.path} were trained on other weights than those now in "
            f"{base.path}. Restore the base model."
        )
    tensors, lora = checkpoint.tensors, checkpoint.state["lora"]
    own = {
        name.removeprefix("model."): tensors.read(name, tuple(slice(0, size) for size in shape))
        for name, shape in tensors.shapes.items()
        if name.startswith("model.")
    }
    adapted = Adapted(checkpoint.path, base, lora["base"], own, lora["rank"], lora["scale"])
    adapted.shape, adapted.seq_len = checkpoint.shape, checkpoint.seq_len
    return adapted


def _peft_names(base: Stored) -> dict[str, tuple[str, torch.Size]]:
    """PEFT's name for each adapter that a dense weight could have, with ours and the weight's shape."""
    with torch.device("meta"):
        weights = Decoder(base.shape).state_dict()
    names = {}
    for name, weight in weights.items():
        if (
            name.startswith("layers.")
            and name.endswith(".weight")
            and weight.dim() == 2
            and ".router." not in name
        ):
            rule = hf_rule(base.family, base.shape, name)
            for part in "ab" if rule else "":
                module = rule.theirs[0].removesuffix(".weight")  # type: ignore[union-attr]
                names[f"base_model.model.{module}.lora_{part.upper()}.weight"] = (
                    name + ADAPTER + part,
                    weight.shape,
                )
    return names


def from_peft(path: Path, base: Stored) -> Adapted:
    config = read_json(path / PEFT_CONFIG)
    try:
        hf.require(config, "peft_type", "LORA")
        for key in (
            "use_dora",
            "rank_pattern",
            "alpha_pattern",
            "alora_invocation_tokens",
            "layer_replication",
        ):
            hf.require(config, key, False, {}, [])
        # The others, such as PiSSA, change the base's weights when PEFT loads the adapter.
        hf.require(config, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        rank, alpha = config["r"], config["lora_alpha"]
        tensors = load_file(path / PEFT_WEIGHTS)
    except (UserError, KeyError, OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read the adapter in {path}: {error} Merge it with PEFT instead."
        ) from None
    known, own = _peft_names(base), {}
    for theirs, tensor in tensors.items():
        ours, shape = known.get(theirs, ("", torch.Size([0, 0])))
        other = (
            theirs.replace("lora_A", "lora_B")
            if ours.endswith("a")
            else theirs.replace("lora_B", "lora_A")
        )
        if (
            tensor.shape != ((rank, shape[1]) if ours.endswith("a") else (shape[0], rank))
            or other not in tensors
        ):
            raise UserError(
                f"{path} has {theirs}, which is not an adapter of a linear layer of {base.path}. "
                "Merge it with PEFT instead."
            )
        own[ours] = tensor
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return Adapted(path, base, config["base_model_name_or_path"], own, rank, scale)


def write_peft(adapted: Adapted, folder: Path, dtype: torch.dtype) -> None:
    changed = adapted.shape.differences(adapted.base.shape)
    changed.pop("mask_documents", None)
    if changed:
        raise UserError(
            f"the run changed its base's {', '.join(changed)}, and a PEFT adapter cannot hold "
            "that. Export the merged model."
        )
    theirs = {ours: name for name, (ours, _) in _peft_names(adapted.base).items()}
    for name, tensor in adapted.own.items():
        if is_adapter(name) and name not in theirs:
            raise UserError(
                f"{name} adapts routed experts, which this export cannot put in a PEFT adapter. Export "
                "the merged model, or train with lora.targets that leave out the experts."
            )
        region = tuple(slice(0, size) for size in tensor.shape)
        if not is_adapter(name) and not torch.equal(
            tensor, adapted.base.read(name, tuple(tensor.shape), region).float()
        ):
            raise UserError(
                f"{name} has moved from the base's, and a PEFT adapter cannot hold that. Export "
                "the merged model."
            )
    tensors = {
        theirs[name]: t.to(dtype).contiguous()
        for name, t in adapted.own.items()
        if is_adapter(name)
    }
    modules = sorted(
        {re.sub(r"^base_model\.model\.|\.lora_.\.weight$", "", name) for name in tensors}
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapted.base_name,
        "r": adapted.rank,
        "lora_alpha": adapted.scale * adapted.rank,
        "target_modules": modules,
    }
    save_file(tensors, folder / PEFT_WEIGHTS, metadata={"format": "pt"})
    (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (folder / PEFT_WEIGHTS).chmod((folder / PEFT_CONFIG).stat().st_mode)
