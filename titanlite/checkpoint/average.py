"""Writes the mean of several models as a checkpoint of weights, a tensor at a time."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from titanlite.checkpoint import metadata, store
from titanlite.checkpoint.export import new_folder
from titanlite.checkpoint.index import Entry, file_of, index_files
from titanlite.checkpoint.shard_writer import save_tensor
from titanlite.checkpoint.weights import IS_BUILT_IN, WeightSource
from titanlite.data.timeline import Position
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError
from titanlite.files import sha256
from titanlite.models import FAMILIES
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.init import whole


def write_average(sources: Sequence[WeightSource], tokenizer: Tokenizer | None, out: Path) -> None:
    """All that is not a weight comes from the last source."""
    last = sources[-1]
    wanted = meta_decoder(last.config).state_dict()
    for source in sources:
        _check_alike(source, last)
        source.check(wanted)
    files = {store.STATE: json.dumps(_state(sources, tokenizer), indent=1).encode()}
    for name, text in tokenizer.files().items() if tokenizer else ():
        files[f"tokenizer/{name}"] = text.encode()
    with new_folder(out) as folder:
        dims = max(tensor.dim() for tensor in wanted.values())
        files |= _write_tensors(_means(sources, wanted), dims, folder / file_of(0))
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        checksums = {name: sha256(folder / name) for name in (*files, file_of(0))}
        (folder / store.CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def _check_alike(source: WeightSource, last: WeightSource) -> None:
    differences = source.config.differences(last.config)
    differences.pop("mask_documents", None)
    if source.family_name != last.family_name:
        differences = {"the family": (source.family_name, last.family_name)}
    if differences:
        listed = ", ".join(f"{name} is {a!r} and {b!r}" for name, (a, b) in differences.items())
        raise UserError(
            f"{source.path} and {last.path} are different models: {listed}. Name checkpoints of one."
        )


def _means(
    sources: Sequence[WeightSource], wanted: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for name, like in wanted.items():
        place = name, tuple(like.shape), whole(like)[1]
        if not like.is_floating_point():  # A plug-in's counter has no mean.
            yield name, sources[-1].read(*place).clone()
            continue
        total = torch.zeros(like.shape, dtype=torch.float64)
        for source in sources:
            total += source.read(*place)
        yield name, total.div_(len(sources)).float()


def _write_tensors(
    tensors: Iterator[tuple[str, Tensor]], dims: int, file: Path
) -> dict[str, bytes]:
    """Write each whole, as one rank would. Return the files of the index."""
    entries, rows = {}, []
    with file.open("wb") as stream:
        for name, tensor in tensors:
            offset, sizes = stream.tell(), [*tensor.shape, *[1] * (dims - tensor.dim())]
            save_tensor(tensor, stream)
            rows.append([0, offset, stream.tell() - offset, *[0] * dims, *sizes])
            entries[f"model.{name}"] = Entry(
                str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
            )
    return index_files(entries, [1] * len(entries), np.array(rows))


def _state(sources: Sequence[WeightSource], tokenizer: Tokenizer | None) -> dict[str, Any]:
    last = sources[-1]
    theirs = store.read_state(last.path) if store.is_ours(last.path) else {}
    family = FAMILIES.get(last.family_name)
    is_built_in = not (last.was_registered or family is None or family.is_registered)
    return {
        "format_version": store.FORMAT_VERSION,
        "family": last.family_name,
        IS_BUILT_IN: is_built_in,
        "shape": last.config.model_dump(),
        "model_only": True,
        "plugins": theirs.get("plugins", []),
        "position": Position()._asdict(),
        "data": {
            "debug.seed": last.seed,
            "training.seq_len": last.seq_len,
            "tokenizer": tokenizer and tokenizer.fingerprint,
        },
        metadata.STATE_KEY: dataclasses.asdict(metadata.read_metadata(last)),
        "mean_of": [str(source.path.resolve()) for source in sources],
    }
