"""The token files of other tools: NumPy, Megatron, llm.c, nanoGPT, OLMo, datatrove and lit-gpt."""

import codecs
import gzip
import logging
import math
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from titanlite.data import formats
from titanlite.data.inputs import LOSS_MASK, TOKEN_FORMATS
from titanlite.data.litdata import Chunks
from titanlite.data.manifest import dtype_for
from titanlite.data.token_files import SAMPLE_TOKENS, TokenFile
from titanlite.errors import UserError

log = logging.getLogger(__name__)

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
LIT_GPT_HEADER = struct.Struct("<7sQBQ")  # magic, version, dtype, tokens
DTYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Both of them use these.
LLMC_HEADER_BYTES = 1024  # 256 int32: magic, version, tokens, then zeros
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
WEIGHTS = {
    "weights from torch.save": rb"\x80[\x02-\x05]\x8a\x0a",
    "a pickle": rb"\x80[\x04\x05]\x95....\0{4}",
    "safetensors": rb'....\0{4}\{"',
}
WIDTH_KEY = "training.token_dtype (--token-dtype)"


def open_token_files(paths: Sequence[Path], dtype: str | None, vocab_size: int) -> list[TokenFile]:
    """`dtype`, or else the tokenizer's `vocab_size`, gives the width that a file leaves open."""
    chunks = Chunks(paths)
    files = []
    for path in chunks.in_order:
        try:
            file = chunks.open(path) or _recorded(path, dtype) or _bare(path, dtype, vocab_size)
            files.append(file.check_size())
        except formats.READ_ERRORS as error:
            raise formats.read_failure(str(path), error) from None
    if dtype and (other := [f for f in files if f.dtype.itemsize != np.dtype(dtype).itemsize]):
        log.warning(
            f"{other[0].path} records that its ids are {other[0].dtype.name}, which wins over "
            f"token_dtype = {dtype}."
        )
    return files


def _recorded(path: Path, dtype: str | None) -> TokenFile | None:
    """Open a file whose header or index gives its layout."""
    with path.open("rb") as stream:
        head = stream.read(LLMC_HEADER_BYTES)
    if LOSS_MASK.fullmatch(path.name):
        raise UserError(f"{path} is OLMo's loss mask, not token ids. Name the tokens beside it.")
    if head.startswith(b"\x93NUMPY"):
        return _npy(path)
    if head.startswith(b"LITPKDS"):
        return _lit_gpt(path, head)
    if llmc := _llmc(path, head):
        return llmc
    formats.refuse_what_is_not_data(path, head)
    if formats.named_format(path) not in TOKEN_FORMATS:
        raise UserError(f"{path} is not a file of tokens, and is among some. Name it apart.")
    if path.suffix.lower() in formats.COMPRESSION_NAMES:
        raise UserError(f"{path} is compressed, and tokens are read in place. Unpack it.")
    for suffix in (".idx", ".IDX"):
        if (index := path.with_suffix(suffix)).exists():
            return _megatron(path, index)
    if path.suffix.lower() == ".ds" and (found := _datatrove(path)):
        return found
    if not dtype and (other := _other_content(head)):
        raise UserError(
            f"{path} is named as tokens, and looks like {other}. To read it as that, rename it or "
            f"set {formats.FORMAT_KEY}. If it is bare ids, set {WIDTH_KEY}."
        )
    return None


def _other_content(head: bytes) -> str | None:
    if known := formats.matching(formats.COMPRESSIONS | formats.BINARY_FORMATS | WEIGHTS, head):
        return known
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return None
    return "text" if len(text) >= 16 and not formats.CONTROL_BYTE.search(head) else None


def _npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise UserError(
            f"{path} is cut off, or is not a plain array. Save token ids with numpy.save."
        ) from None
    if (
        not isinstance(array, np.memmap)
        or array.dtype.kind not in "iu"
        or not array.flags.c_contiguous
    ):
        raise UserError(f"{path} should hold integer token ids, in C order. Save it again.")
    return TokenFile(path, array.dtype, array.offset, array.size, "NumPy arrays")


def _lit_gpt(path: Path, head: bytes) -> TokenFile:
    size = LIT_GPT_HEADER.size
    _, version, code, tokens = LIT_GPT_HEADER.unpack(head[:size].ljust(size, b"\0"))
    if version != 1 or code not in DTYPE_CODES:
        raise UserError(f"{path} is cut off, or is not version 1 of lit-gpt's packed integers.")
    return TokenFile(path, np.dtype(DTYPE_CODES[code]), size, tokens, "lit-gpt's packed chunks")


def _llmc(path: Path, head: bytes) -> TokenFile | None:
    magic, version, tokens = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        dtype = np.dtype(LLMC_DTYPES[magic, version])
        return TokenFile(path, dtype, LLMC_HEADER_BYTES, tokens, "llm.c's tokens")
    if 20240000 < magic < 20250000 and not any(head[16:]):
        raise UserError(
            f"{path} has an llm.c header ({magic}, version {version}) that is not one of training tokens."
        )
    return None


def _megatron(path: Path, index: Path) -> TokenFile:
    """Read the index. Sequences lie end to end, so the last one's end is the total length."""
    with index.open("rb") as stream:
        try:
            header = stream.read(MEGATRON_HEADER.size)
            magic, version, code, sequences, _ = MEGATRON_HEADER.unpack(header)
            if magic != MEGATRON_MAGIC or version != 1 or code not in DTYPE_CODES:
                raise UserError(f"{index} is not a version 1 Megatron index of integer tokens.")
            dtype, tokens = np.dtype(DTYPE_CODES[code]), 0
            if sequences:
                # The header is followed by all the int32 lengths, and then all the int64 offsets.
                stream.seek(MEGATRON_HEADER.size + 4 * (sequences - 1))
                (length,) = struct.unpack("<i", stream.read(4))
                stream.seek(MEGATRON_HEADER.size + 4 * sequences + 8 * (sequences - 1))
                (pointer,) = struct.unpack("<q", stream.read(8))
                tokens = pointer // dtype.itemsize + length
        except (struct.error, OverflowError, ValueError):
            raise UserError(f"{index} is cut off. Copy it again.") from None
    return TokenFile(path, dtype, 0, tokens, "Megatron's tokens")


def _datatrove(path: Path) -> TokenFile | None:
    """The index ends with the number of tokens. The metadata starts with `tokenizer|width`."""
    index, metadata = Path(f"{path}.index"), Path(f"{path}.metadata")
    size, tokens, width = path.stat().st_size, None, None
    if metadata.exists():
        found = re.match(rb".*?(?:\|([24]))?\r?\n(\d+)\r?\n", metadata.read_bytes())
        if found:
            width, tokens = found[1] and int(found[1]), int(found[2])
    if index.exists() and index.stat().st_size >= 8:
        with index.open("rb") as stream:
            stream.seek(-8, os.SEEK_END)
            (tokens,) = struct.unpack("<Q", stream.read())
    if tokens is None:
        return None
    width = width or (4 if size > 2 * tokens else 2)
    return TokenFile(path, np.dtype(f"<u{width}"), 0, tokens, "datatrove's tokens")


def _bare(path: Path, dtype: str | None, vocab_size: int) -> TokenFile:
    def read_as(dtype: np.dtype, why: str, guessed: bool = True) -> TokenFile:
        tokens = math.ceil(path.stat().st_size / dtype.itemsize)
        return TokenFile(path, dtype, 0, tokens, f"bare ids ({why})", guessed)

    if dtype:
        return _of_dolma(read_as(np.dtype(dtype).newbyteorder("<"), "by token_dtype", False))
    file = read_as(dtype_for(vocab_size), "as wide as the tokenizer needs")
    head = np.fromfile(path, "<u2", 2 * SAMPLE_TOKENS)
    # No vocabulary reaches 2^19, so a wide id's upper half is small.
    looks_wide = head[1::2].max(initial=0) < 8
    if file.dtype.itemsize == 4 and not looks_wide and path.suffix.lower() == ".bin":
        return read_as(np.dtype("<u2"), "as nanoGPT writes them")
    is_too_narrow = looks_wide and (file.dtype.itemsize == 2 or not head[2::4].any())
    if is_too_narrow and len(head) >= 16 and head.max() >= 8:
        raise UserError(
            f"{path} has no header and looks wider than {file.dtype.name}, which the tokenizer's "
            f"{vocab_size:,} tokens would need. Set model.hf_assets_path to its tokenizer, or set "
            f"{WIDTH_KEY}."
        )
    return _of_dolma(file)


def _of_dolma(file: TokenFile) -> TokenFile:
    """Dolma starts with a file of zeros, and cuts it to size once it has written any document."""
    documents = file.path.with_suffix(".csv.gz")
    if not documents.exists() or not file.tokens:
        return file
    if file.check_size().read(max(0, file.tokens - SAMPLE_TOKENS), SAMPLE_TOKENS).any():
        return file
    with gzip.open(documents) as stream:
        if not stream.read(1) and not file.read(0, SAMPLE_TOKENS).any():
            return file._replace(offset=file.size, tokens=0)
    raise UserError(
        f"{file.path} ends in zeros: Dolma was stopped while it wrote this. Tokenize it again."
    )
