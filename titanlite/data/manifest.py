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
    found = read_json(folder / MANIFEST)
    if found.get("format_version") != VERSION:
        raise UserError(
            f"{folder / MANIFEST} has format version {found.get('format_version')}, and this "
            f"titanlite reads {VERSION}. Upgrade it."
        )
    try:
        whole = (
            sum(s["tokens"] for s in found["shards"] if s["file"] and s["sha256"])
            == found["tokens"]
        )
        whole = (
            whole and found["dtype"] in ("uint16", "uint32") and found["tokenizer"]["fingerprint"]
        )
    except (KeyError, TypeError):
        whole = False
    if not whole:
        raise UserError(f"{folder / MANIFEST} is damaged. Delete the folder and prepare it again.")
    return found


def verify(folder: Path) -> None:
    for shard in read(folder)["shards"]:
        file = folder / shard["file"]
        if not file.exists() or sha256(file) != shard["sha256"]:
            raise UserError(
                f"{file} does not match its checksum. Delete {folder} and prepare it again."
            )


def prepared_folders(path: Path) -> list[Path]:
    """The folders of shards at `path`: itself, or all the parts that several machines wrote."""
    folder = path.parent if path.name == MANIFEST else path
    if not folder.is_dir():
        return []
    if holds_shards(folder):
        return [folder]
    totals = {
        int(m[1])
        for p in folder.glob("part-*-of-*/")
        if (m := re.fullmatch(r"part-\d+-of-(\d+)", p.name))
    }
    if len(totals) > 1:
        raise UserError(f"{folder} mixes splits into {sorted(totals)} parts. Delete all but one.")
    parts = [folder / part_name(index, total) for total in totals for index in range(total)]
    for index, part in enumerate(parts):
        if not (part / MANIFEST).exists():
            raise UserError(
                f"{part} is missing or unfinished. Prepare it with --part {index}/{len(parts)}."
            )
    return parts
