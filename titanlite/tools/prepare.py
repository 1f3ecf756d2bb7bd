"""`titanlite prepare`: turn text into token shards."""

import re
from collections.abc import Sequence
from pathlib import Path

from titanlite.data import manifest
from titanlite.data.inputs import MANIFEST, TOKEN_FORMATS, file_format, find_files
from titanlite.data.prepare import SHARD_TOKENS, prepare
from titanlite.data.readers import TextOptions
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError


def prepare_command(
    inputs: Sequence[str],
    out: Path,
    tokenizer: str,
    options: TextOptions,
    workers: int | None,
    part: str | None,
    shard_tokens: int | None,
) -> None:
    files = [file for file in find_files(inputs) if out.resolve() not in file.resolve().parents]
    if not files:
        raise UserError(f"every input is inside --out {out}. Choose another folder.")
    if tokens := [file for file in files if file_format(file) in TOKEN_FORMATS]:
        raise UserError(
            f"{tokens[0]} is already tokens. Give it to training.dataset_path as it is."
        )
    folder = out
    if part is not None:
        match = re.fullmatch(r"(\d+)/(\d+)", part)
        index, parts = map(int, match.groups()) if match else (0, 0)
        if not index < parts <= len(files):
            raise UserError(
                f"--part {part} should be I/N, with 0 <= I < N <= {len(files)}, the number of input files."
            )
        files = files[index * len(files) // parts : (index + 1) * len(files) // parts]
        folder = out / manifest.part_name(index, parts)

    existed = (folder / MANIFEST).exists()
    found = prepare(
        files, folder, load_tokenizer(tokenizer), options, workers, shard_tokens or SHARD_TOKENS
    )
    if existed:
        manifest.verify(folder)
        print(f"{folder} was already prepared, and its checksums match.")
    print(
        f"{found['documents']:,} documents, {found['tokens']:,} tokens, {len(found['shards'])} "
        f"shard(s) of {found['dtype']}, {found['skipped_lines']:,} bad line(s) skipped."
    )
    print(f"Train with --training.dataset_path={out} --model.hf_assets_path={folder / 'tokenizer'}")
