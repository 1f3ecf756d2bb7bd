"""Reads a base model and LoRA adapters as the merged model, and reads and writes PEFT's folders."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from titanlite.checkpoint.mtp_layers import layer_of
from titanlite.checkpoint.weights import Checkpoint, WeightSource, hf_rule
from titanlite.config.load import read_json
from titanlite.config.schema import Lora
from titanlite.data.tokenizer import load_tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.init import Region
from titanlite.transforms.lora import ADAPTER, add_adapters, is_adapter

log = logging.getLogger(__name__)

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapted(WeightSource):
    def __init__(
        self,
        path: Path,
        base: WeightSource,
        base_name: str,
        own: dict[str, Tensor],
        rank: int,
        scale: float,
    ) -> None:
        """`own` has the adapters, and any tensor that replaces the base's, under our names."""
        super().__init__(path, base.family_name, base.config)
        self.base, self.base_name, self.own = base, base_name, own
        self.rank, self.scale, self.seed = rank, scale, base.seed

    @property
    def tokenizer_path(self) -> Path:
        if (self.path / "tokenizer").is_dir():
            return self.path / "tokenizer"
        return self.path if (self.path / "tokenizer.json").exists() else self.base.tokenizer_path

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
        b_rows, a_columns = b[(*experts, rows)], a[(*experts, slice(None), columns)]
        return weight.float() + self.scale * b_rows @ a_columns


def from_checkpoint(checkpoint: Checkpoint, base: WeightSource) -> Adapted:
    base.was_adapted = True
    tensors, lora = checkpoint.tensors, checkpoint.state["lora"]
    own = {
        name.removeprefix("model."): tensors.read(name, tuple(slice(0, size) for size in shape))
        for name, shape in tensors.shapes.items()
        if name.startswith("model.")
    }
    base_name = str(base.path.resolve()) if Path(lora["base"]).is_absolute() else lora["base"]
    adapted = Adapted(checkpoint.path, base, base_name, own, lora["rank"], lora["scale"])
    adapted.config, adapted.seq_len = checkpoint.config, checkpoint.seq_len
    return adapted


class _Factor(NamedTuple):
    """One of an adapter's two matrices. PEFT lays all experts' matrices side by side in one."""

    name: str
    shape: tuple[int, ...]
    target: str
    """The module, or the experts' parameter, that PEFT is told to adapt."""
    interleaved: bool

    def to_peft(self, tensor: Tensor) -> Tensor:
        if len(self.shape) == 2:
            return tensor
        if self.name.endswith("a"):
            return tensor.flatten(0, 1)
        if self.interleaved:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return tensor.permute(1, 2, 0).flatten(1)

    def from_peft(self, tensor: Tensor) -> Tensor:
        if len(self.shape) == 2 or self.name.endswith("a"):
            return tensor.view(self.shape)
        tensor = tensor.unflatten(1, (-1, self.shape[0])).permute(2, 0, 1)
        if self.interleaved:
            tensor = tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return tensor


def _factors(base: WeightSource, rank: int) -> dict[str, _Factor]:
    """List every matrix that adapters of `base` could have, under PEFT's name."""
    model = meta_decoder(base.config)
    add_adapters(model, Lora(rank=rank), torch.float32)
    factors = {}
    for name, tensor in model.named_parameters():
        weight, _, part = name.partition(ADAPTER)
        if not part or not (rule := hf_rule(base.family, base.config, weight)):
            continue
        module = target = rule.theirs[0].removesuffix(".weight")
        if tensor.dim() == 3:
            # PEFT wraps the experts once for each parameter, and the first is the inner one.
            experts = module.partition(".experts")[0] + ".experts"
            if weight.endswith("w13"):
                module, target = f"{experts}.base_layer", f"{experts}.gate_up_proj"
            else:
                module, target = experts, f"{experts}.down_proj"
        peft_name = f"base_model.model.{module}.lora_{part.upper()}.weight"
        factors[peft_name] = _Factor(name, tuple(tensor.shape), target, rule.interleaved)
    return factors


def from_peft(path: Path, base: WeightSource) -> Adapted:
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
        # Other initialisations, such as PiSSA, change the base's weights when PEFT loads them.
        hf.require(config, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        rank, alpha = config["r"], config["lora_alpha"]
        if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
            raise UserError(f"r = {rank!r} and lora_alpha = {alpha!r} do not give a scale.")
        tensors = load_file(path / PEFT_WEIGHTS)
    except (UserError, KeyError, OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read the adapter in {path}: {error} Merge it with PEFT instead."
        ) from None
    known, own = _factors(base, rank), {}
    for theirs, tensor in tensors.items():
        factor = known.get(theirs)
        stem = theirs.removesuffix("A.weight").removesuffix("B.weight")
        if (
            factor is None
            or tensor.shape != factor.to_peft(torch.empty(factor.shape, device="meta")).shape
            or not all(f"{stem}{part}.weight" in tensors for part in "AB")
        ):
            raise UserError(
                f"{path} has {theirs}, which is not an adapter of a linear layer or of the experts "
                f"of {base.path}. Merge it with PEFT instead."
            )
        own[factor.name] = factor.from_peft(tensor)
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
    used = {theirs: factor for theirs, factor in known.items() if factor.name in own}
    tensors = {
        theirs: factor.to_peft(adapted.own[factor.name]).to(dtype).contiguous()
        for theirs, factor in used.items()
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
