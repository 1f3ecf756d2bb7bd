"""Opens a source's name or path as streams of tokens. Text is tokenized once, into a cache."""

import glob
import hashlib
import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from titanlite import plugins
from titanlite.data import manifest
from titanlite.data.hub_dataset import HubDataset
from titanlite.data.inputs import MANIFEST, TOKEN_FORMATS, expand, file_format, find_files
from titanlite.data.prepare import prepare, signature
from titanlite.data.readers import TextOptions
from titanlite.data.stream import Stream, check_ids
from titanlite.data.token_files import TokenFile, open_token_file
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError, did_you_mean
from titanlite.files import allow_all_open_files, cache_home

log = logging.getLogger(__name__)

STDLIB = "python_stdlib"
C4 = {"c4": "allenai/c4:en:train", "c4_validation": "allenai/c4:en:validation"}
C4_TEST = "tests/assets/c4_test"
VERIFIED_TOKENS = 2**25
"""Checksums of a set up to this size are checked whenever it is opened. Sizes always are."""


@dataclass(frozen=True)
class Opened:
    name: str
    fingerprint: str
    parts: Iterator[Stream]
    """Local data is one part. Each file of a Hub dataset is a part, fetched when it is asked for."""
    part_count: int = 1


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class Opener:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, cache: str | None = None) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.cache = Path(cache).expanduser() if cache else cache_home()
        self.foreign: list[Path] = []
        """The token files that have ids which the tokenizer lacks, so another one made them."""

    def open(
        self, dataset: str, path: str | None, options: TextOptions, split: str = "train"
    ) -> Opened:
        """Open `path` if it is given, and otherwise the named dataset."""
        if path and dataset in C4 and any(Path(path, "en").glob("c4-*")):  # This is a clone of C4.
            _, _, c4_split = C4[dataset].split(":")
            path = os.path.join(glob.escape(path), "en", f"c4-{c4_split}.*")
        elif not path and dataset == "c4_test" and Path(C4_TEST).is_dir():
            path = C4_TEST
        elif not path and dataset == "c4_test":
            log.warning("%s does not exist, so c4_test is the built-in %s.", C4_TEST, STDLIB)
            dataset = STDLIB
        if path or dataset == STDLIB:
            pattern = path or os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")
            stream = self.local([pattern], options)
            return Opened(path or dataset, stream.fingerprint, iter([stream]))
        if os.path.exists(dataset) and dataset not in C4:
            raise UserError(f"the dataset {dataset!r} is a path. Give it as dataset_path.")
        if "/" not in C4.get(dataset, dataset):
            raise UserError(
                f"there is no dataset {dataset!r}.{did_you_mean(dataset, [*C4, STDLIB, *plugins.SOURCES])} "
                f"Use {STDLIB}, c4, a Hub name such as owner/name, or dataset_path. {plugins.HINT}"
            )
        return self._remote(dataset, options, split)

    def local(self, inputs: Sequence[str], options: TextOptions) -> Stream:
        prepared = {p: manifest.prepared_folders(p) for name in inputs for p in expand(name)}
        if folders := list(dict.fromkeys(f for found in prepared.values() for f in found)):
            if others := [path for path, found in prepared.items() if not found]:
                raise UserError(
                    f"{folders[0]} holds prepared shards and {others[0]} does not. Name them apart."
                )
            return self._shards(folders)
        files = find_files(inputs)
        if any(file_format(file) in TOKEN_FORMATS for file in files):
            return self._in_place([open_token_file(file) for file in files])
        folder = self._cached(signature(files, self.tokenizer, options))
        if not (folder / MANIFEST).exists():
            log.info("Tokenizing %s into %s.", ", ".join(inputs), folder)
            prepare(files, folder, self.tokenizer, options)
        return self._shards([folder])

    def _cached(self, name: str) -> Path:
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot write to {self.cache}: {error.strerror}. Set training.data_cache."
            ) from None
        return self.cache / name

    def _remote(self, name: str, options: TextOptions, split: str) -> Opened:
        dataset = HubDataset(C4.get(name, name), split, self._cached(""))
        settings = dataset.repo, self.tokenizer.fingerprint, options.field, options.skip_bad_lines

        def parts() -> Iterator[Stream]:
            for file, blob in dataset.files.items():
                folder = self._cached(_digest(*settings, file, blob or dataset.revision))
                if not (folder / MANIFEST).exists():
                    log.info("Fetching and tokenizing %s of %s.", file, dataset.repo)
                    prepare([dataset.download(file)], folder, self.tokenizer, options)
                yield self._shards([folder])

        return Opened(name, _digest(*settings, dataset.files), parts(), len(dataset.files))

    def _shards(self, folders: Sequence[Path]) -> Stream:
        files, checksums = [], []
        contents = [manifest.read(folder) for folder in folders]
        for folder, found in zip(folders, contents, strict=True):
            if found["tokenizer"]["fingerprint"] != self.tokenizer.fingerprint:
                raise UserError(
                    f"{folder} was prepared with another tokenizer. Set model.hf_assets_path to "
                    f"{folder / 'tokenizer'}, or prepare it again with the model's."
                )
            if found.get("skipped_lines"):
                log.warning(
                    "%d bad line(s) were skipped in making %s.", found["skipped_lines"], folder
                )
            dtype = np.dtype(found["dtype"]).newbyteorder("<")
            files += [
                TokenFile(folder / s["file"], dtype, 0, s["tokens"]).check_size()
                for s in found["shards"]
            ]
            checksums += [shard["sha256"] for shard in found["shards"]]
        if folders[0].parent == self.cache:  # Anyone may clear a cache while the run goes on.
            allow_all_open_files()
            files = [file.holding() for file in files]
        if sum(file.tokens for file in files) <= VERIFIED_TOKENS:
            for folder in folders:
                manifest.verify(folder)
        return Stream(files, _digest(checksums), self.vocab_size)

    def _in_place(self, files: list[TokenFile]) -> Stream:
        files = [file for file in files if file.tokens]
        for file in files:
            check_ids(sample := file.sample(), file, self.vocab_size)
            if sample.max() >= self.tokenizer.vocab_size:
                self.foreign.append(file.path)
        return Stream(files, _digest([file.fingerprint() for file in files]), self.vocab_size)
