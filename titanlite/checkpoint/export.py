"""Writes a Hugging Face folder, tensor by tensor."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from titanlite.checkpoint import mtp_layers
from titanlite.checkpoint.convert import Joiner
from titanlite.checkpoint.metadata import GENERATION_CONFIG, read_metadata
from titanlite.checkpoint.peft import PEFT_CONFIG
from titanlite.checkpoint.safetensor_files import INDEX
from titanlite.checkpoint.weights import BALANCING_BIAS, WeightSource, hf_rule
from titanlite.data.chat_template import TEMPLATE_FILE, ChatTemplate
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError
from titanlite.files import flush
from titanlite.models import make_model_config
from titanlite.models.engines import engine_warnings
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.init import whole

log = logging.getLogger(__name__)

# A file is gathered in memory, so it is a small part of the model, within these bounds.
MIN_FILE_BYTES, MAX_FILE_BYTES, FILES = 2**24, 2**32, 32
PARTIAL = ".partial"
CONFIGS = ("config.json", PEFT_CONFIG)


def hf_config(family: Family, model: ModelConfig) -> Json:
    """Return the content of config.json, after checking that it describes exactly this model."""
    if not family.model_types:
        raise UserError(
            f"the family {family.name} has no Hugging Face class. Register it with a model_type."
        )
    extra = {mtp_layers.CONFIG_KEY: model.mtp_layers} if model.mtp_layers else {}
    model = mtp_layers.with_layers(model, 0)
    config = family.to_hf(model) | extra
    cannot = f"transformers' {config['model_type']} cannot express"
    try:
        lost = model.differences(make_model_config(family.from_hf(config), ""))
    except UserError:
        raise UserError(
            f"{cannot} this model's layers, so it cannot be exported. Its classes are in docs/models.md."
        ) from None
    lost.pop("mask_documents", None)  # It changes how the model is fed, and not its weights.
    if lost:
        listed = ", ".join(f"{name} = {ours!r}" for name, (ours, _) in lost.items())
        nearest = ", ".join(f"{name} = {theirs!r}" for name, (_, theirs) in lost.items())
        raise UserError(
            f"{cannot} {listed}, so this model cannot be exported. It would become {nearest}."
        )
    return config


def export(
    source: WeightSource,
    tokenizer: Tokenizer | None,
    out: Path,
    dtype: torch.dtype,
    with_mtp: bool = True,
) -> None:
    model = source.config if with_mtp else mtp_layers.with_layers(source.config, 0)
    config = hf_config(source.family, model)
    if source.config.mask_documents:
        log.warning(
            "The model was trained with documents masked from each other. config.json has no key "
            "for that."
        )
    metadata = read_metadata(source)
    if tokenizer is not None:
        metadata = metadata.with_missing_ids(tokenizer)
    dtype_name = str(dtype).removeprefix("torch.")
    config = metadata.added_to(config) | {"dtype": dtype_name, "torch_dtype": dtype_name}
    texts = _tokenizer_files(tokenizer, metadata.chat_template) | {"config.json": _as_text(config)}
    if metadata.generation is not None:
        texts[GENERATION_CONFIG] = _as_text(metadata.generation)

    with new_folder(out) as folder:
        _write_weights(source, model, folder, dtype)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    for warning in engine_warnings(source.config, config):
        log.warning(warning)


def _tokenizer_files(tokenizer: Tokenizer | None, template: ChatTemplate | None) -> dict[str, str]:
    """The tokenizer's own chat template wins over `template`, which came with the weights."""
    texts = hugging_face_files(tokenizer) if tokenizer else {}
    if texts:
        settings = json.loads(texts["tokenizer_config.json"])
        if template := settings.get("chat_template") or template:
            texts["tokenizer_config.json"] = _as_text(settings | {"chat_template": template})
    return texts | ({TEMPLATE_FILE: template} if isinstance(template, str) else {})


def _as_text(settings: Json) -> str:
    return json.dumps(settings, indent=2) + "\n"


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a folder to fill. `out` gets its files only when all are whole."""
    # One that exists may be a mount point or someone's working folder, so it is never replaced.
    is_kept = out.is_dir()
    if out.exists() and (not is_kept or set(os.listdir(out)) - {PARTIAL, "lost+found"}):
        raise UserError(f"{out} already exists and is not empty. Choose another folder.")
    out = out.resolve()
    partial = out / PARTIAL if is_kept else out.with_name(f".{out.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.iterdir():
            flush(file)
        if is_kept:  # A reader looks for the config first, so that comes last.
            for file in sorted(partial.iterdir(), key=lambda file: file.name in CONFIGS):
                file.rename(out / file.name)
        else:
            partial.rename(out)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {out}: {getattr(error, 'strerror', error)}. Once that is fixed, the "
            "same command writes it."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _converted(
    source: WeightSource, model: ModelConfig, wanted: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    joiner = Joiner()
    # The balancing biases come first: they are tiny, and can be the reason to refuse.
    for name in sorted(wanted, key=lambda name: not name.endswith(BALANCING_BIAS)):
        _, region = whole(wanted[name])
        tensor = source.read(name, tuple(wanted[name].shape), region)
        rule = hf_rule(source.family, source.config, name)
        if rule is None and tensor.any():
            raise UserError(
                f"{name} is not zero, and this model's Hugging Face class has no balancing bias. "
                "Dropping it would change the routing. Train with moe.bias_update_rate = 0 to export."
            )
        if rule is None:
            continue
        stored_dtype = torch.float32 if name.endswith(BALANCING_BIAS) else dtype
        copies = dict.fromkeys(mtp_layers.copies_of(name, model), tensor)
        for theirs, part in (*joiner.to_theirs(rule, tensor), *copies.items()):
            part = part.to(stored_dtype, copy=True, memory_format=torch.contiguous_format)
            if dtype == torch.float16 and part.isinf().any():
                raise UserError(f"{name} has values too large for float16. Use bfloat16.")
            yield theirs, part


def _write_weights(
    source: WeightSource, model: ModelConfig, folder: Path, dtype: torch.dtype
) -> None:
    source.check(meta_decoder(source.config).state_dict())
    wanted = meta_decoder(model).state_dict()
    model_bytes = sum(tensor.numel() for tensor in wanted.values()) * dtype.itemsize
    file_limit = min(max(model_bytes // FILES, MIN_FILE_BYTES), MAX_FILE_BYTES)
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = pending_bytes = 0

    def write_pending() -> None:
        save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for name, tensor in _converted(source, model, wanted, dtype):
        pending[name] = tensor
        total_bytes += tensor.nbytes
        pending_bytes += tensor.nbytes
        if pending_bytes >= file_limit:
            write_pending()
            pending_bytes = 0
    if pending:
        write_pending()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written):
        file = folder / f"model-{number + 1:05d}-of-{len(written):05d}.safetensors"
        (folder / str(number)).rename(file)
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
