"""Writes a Hugging Face folder, tensor by tensor."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from titanlite.checkpoint.convert import to_theirs
from titanlite.checkpoint.hf_files import INDEX
from titanlite.checkpoint.stored import BALANCING_BIAS, Stored, hf_rule
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError
from titanlite.models import make_shape
from titanlite.models.family import Family, Json
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import whole
from titanlite.nn.shape import Shape

log = logging.getLogger(__name__)

# A file is gathered in memory, so it is a small part of the model, within these bounds.
MIN_FILE_BYTES, MAX_FILE_BYTES, FILES = 2**24, 2**32, 32


def hf_config(family: Family, shape: Shape) -> Json:
    """Return config.json's content, having checked that it describes this very model."""
    if not family.model_types:
        raise UserError(
            f"the family {family.name} has no Hugging Face class. Register it with a model_type."
        )
    config = family.to_hf(shape)
    lost = shape.differences(make_shape(family.from_hf(config), ""))
    lost.pop("mask_documents", None)  # A way of feeding the model, which its weights do not need.
    if lost:
        listed = ", ".join(f"{name} = {ours!r}" for name, (ours, _) in lost.items())
        raise UserError(
            f"transformers' {config['model_type']} cannot express {listed}, so this model cannot "
            "be exported."
        )
    return config


def export(stored: Stored, tokenizer: Tokenizer | None, out: Path, dtype: torch.dtype) -> None:
    config = hf_config(stored.family, stored.shape)
    if stored.shape.mask_documents:
        log.warning(
            "The model was trained with documents masked from each other. config.json has no key "
            "for that."
        )
    config |= {
        "dtype": str(dtype).removeprefix("torch."),
        "torch_dtype": str(dtype).removeprefix("torch."),
    }
    texts = {}
    if tokenizer is not None:
        config |= {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
        texts = hugging_face_files(tokenizer)
    texts["config.json"] = json.dumps(config, indent=2) + "\n"

    with new_folder(out) as folder:
        _write_weights(stored, folder, dtype)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `out` only when it is whole."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not empty. Choose another folder.")
    out = out.resolve()
    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.rename(out)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {out}: {getattr(error, 'strerror', error)}. Choose another folder."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _converted(
    stored: Stored, wanted: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    # The balancing biases come first: they are tiny, and can be the reason to refuse.
    for name in sorted(wanted, key=lambda name: not name.endswith(BALANCING_BIAS)):
        tensor = stored.read(name, tuple(wanted[name].shape), whole(wanted[name])[1])
        rule = hf_rule(stored.family, stored.shape, name)
        if rule is None and tensor.any():
            raise UserError(
                f"{name} is not zero, and this model's Hugging Face class has no balancing bias. "
                "Dropping it would change the routing. Train with moe.bias_update_rate = 0 to export."
            )
        for theirs, part in to_theirs(rule, tensor) if rule else ():
            part = part.to(
                torch.float32 if name.endswith(BALANCING_BIAS) else dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )
            if dtype == torch.float16 and part.isinf().any():
                raise UserError(f"{name} has values too large for float16. Use bfloat16.")
            yield theirs, part


def _write_weights(stored: Stored, folder: Path, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        wanted = Decoder(stored.shape).state_dict()
    stored.check(wanted)
    limit = min(
        max(sum(t.numel() for t in wanted.values()) * dtype.itemsize // FILES, MIN_FILE_BYTES),
        MAX_FILE_BYTES,
    )
    written: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def write_held() -> None:
        save_file(held, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(held))
        held.clear()

    for name, tensor in _converted(stored, wanted, dtype):
        held[name] = tensor
        total, size = total + tensor.nbytes, size + tensor.nbytes
        if size >= limit:
            write_held()
            size = 0
    if held:
        write_held()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written):
        file = (folder / str(number)).rename(
            folder / f"model-{number + 1:05d}-of-{len(written):05d}.safetensors"
        )
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone.
        weight_map |= dict.fromkeys(names, file.name)
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    )
