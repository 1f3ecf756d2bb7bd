"""`titanlite prepare`: turn text into token shards."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from titanlite.data import manifest, parts
from titanlite.data.formats import ReadOptions
from titanlite.data.inputs import MANIFEST, find_files, is_named_as_tokens
from titanlite.data.prepare import SHARD_TOKENS, prepare
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError


def prepare_command(
    inputs: Sequence[str],
    out: Path,
    tokenizer: str,
    options: ReadOptions,
    workers: int | None,
    which_part: str | None,
    shard_tokens: int | None,
) -> None:
    files = [f for f in find_files(inputs, options) if out.resolve() not in f.resolve().parents]
    if not files:
        raise UserError(f"every input is inside --out {out}. Choose another folder.")
    if tokens := [file for file in files if is_named_as_tokens(file, options)]:
        raise UserError(
            f"{tokens[0]} is already tokens. Give it to training.dataset_path as it is or, if it "
            "is text, pass --input-format."
        )
    folder, facts = out, {}
    if which_part is not None:
        part, files = parts.cut(files, options, which_part)
        parts.check_siblings(out, part)
        folder, facts = out / part.name, {"part": part._asdict()}

    existed = (folder / MANIFEST).exists()
    shard_tokens = shard_tokens or SHARD_TOKENS
    found = prepare(files, folder, load_tokenizer(tokenizer), options, workers, shard_tokens, facts)
    if existed:
        manifest.verify(folder)
        print(f"{folder} was already prepared, and its checksums match.")
    print(
        f"{found['documents']:,} documents, {found['tokens']:,} tokens, {len(found['shards'])} "
        f"shard(s) of {found['dtype']}, {found['skipped_lines']:,} bad line(s) skipped."
    )
    if read_as := manifest.describe_inputs([found]):
        print(f"Read {read_as}.")
    flags = [f"--training.dataset_path={out}", f"--model.hf_assets_path={folder / 'tokenizer'}"]
    print(f"Train with {shlex.join(flags)}")
