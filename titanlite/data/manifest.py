"""The manifest of a folder of token shards. docs/data.md describes it."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from titanlite.config.load import read_json
from titanlite.data.inputs import MANIFEST, holds_shards
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError
from titanlite.files import sha256, write_atomically

VERSION = 1


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def part_name(index: int, parts: int) -> str:
    return f"part-{index:05d}-of-{parts:05d}"


def write(folder: Path, tokenizer: Tokenizer, contents: dict[str, Any]) -> None:
    described = {
        "fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "eos": tokenizer.eos,
    }
    header = {
        "format_version": VERSION,
        "dtype": dtype_for(tokenizer.vocab_size).name,
        "tokenizer": described,
    }
    write_atomically(folder / MANIFEST, json.dumps(header | contents, indent=1) + "\n")


def read(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        raise UserError(f"{folder} is not finished. Run its `titanlite prepare` command again.")
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") != VERSION:
        raise UserError(
            f"{folder / MANIFEST} has format version {manifest.get('format_version')}, and this "
            f"titanlite reads {VERSION}. Upgrade it."
        )
    if not _is_intact(manifest):
        raise UserError(f"{folder / MANIFEST} is damaged. Delete the folder and prepare it again.")
    return manifest


def _is_intact(manifest: dict[str, Any]) -> bool:
    try:
        shards = [shard for shard in manifest["shards"] if shard["file"] and shard["sha256"]]
        return (
            sum(shard["tokens"] for shard in shards) == manifest["tokens"]
            and manifest["dtype"] in ("uint16", "uint32")
            and bool(manifest["tokenizer"]["fingerprint"])
        )
    except (KeyError, TypeError):
        return False


def verify(folder: Path) -> None:
    for shard in read(folder)["shards"]:
        file = folder / shard["file"]
        if not file.exists() or sha256(file) != shard["sha256"]:
            raise UserError(
                f"{file} does not match its checksum. Delete {folder} and prepare it again."
            )


def prepared_folders(path: Path) -> list[Path]:
    """Return the folders of shards at `path`: itself, or the parts that several machines wrote."""
    folder = path.parent if path.name == MANIFEST else path
    if not folder.is_dir():
        return []
    if holds_shards(folder):
        return [folder]
    matches = (re.fullmatch(r"part-\d+-of-(\d+)", p.name) for p in folder.glob("part-*-of-*/"))
    totals = {int(match[1]) for match in matches if match}
    if len(totals) > 1:
        raise UserError(f"{folder} mixes splits into {sorted(totals)} parts. Delete all but one.")
    parts = [folder / part_name(index, total) for total in totals for index in range(total)]
    for index, part in enumerate(parts):
        if not (part / MANIFEST).exists():
            raise UserError(
                f"{part} is missing or unfinished. Prepare it with --part {index}/{len(parts)}."
            )
    return parts
