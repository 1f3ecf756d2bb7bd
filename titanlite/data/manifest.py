"""The manifest of a folder of token shards. docs/data.md describes it."""

import collections
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from titanlite.config.load import read_json
from titanlite.data.inputs import MANIFEST
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError
from titanlite.files import sha256, write_atomically

VERSION = 1
PART_TYPES = {"number": int, "parts": int, "inputs": str}


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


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
            and all(isinstance(count, int) for count in manifest.get("read_as", {}).values())
            and ("part" not in manifest or _types(manifest["part"]) == PART_TYPES)
        )
    except (KeyError, TypeError, AttributeError):
        return False


def _types(values: dict[str, Any]) -> dict[str, type]:
    return {key: type(value) for key, value in values.items()}


def verify(folder: Path) -> None:
    for shard in read(folder)["shards"]:
        file = folder / shard["file"]
        if not file.exists() or sha256(file) != shard["sha256"]:
            raise UserError(
                f"{file} does not match its checksum. Delete {folder} and prepare it again."
            )


def describe_inputs(manifests: Iterable[dict[str, Any]]) -> str:
    """Say how the text was read. The first release did not record that."""
    files: collections.Counter[str] = collections.Counter()
    for manifest in manifests:
        files.update(manifest.get("read_as", {}))
    return "; ".join(f"{count:,} file(s) as {kind}" for kind, count in files.items())
