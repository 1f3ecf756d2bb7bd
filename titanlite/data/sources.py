"""Opens a source's name or path as streams of tokens. Text is tokenized once, into a cache."""

import dataclasses
import functools
import glob
import itertools
import logging
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from titanlite import plugins
from titanlite.data import example_files, identity, manifest
from titanlite.data.cache_entry import open_entry
from titanlite.data.example_tokens import ExampleEncoder
from titanlite.data.examples import Examples
from titanlite.data.formats import BY_NAME, ReadOptions, identify, named_format
from titanlite.data.hub_dataset import HubDataset
from titanlite.data.identity import TokenHash, digest
from titanlite.data.inputs import (
    MANIFEST,
    each_once,
    expand,
    find_files,
    is_named_as_tokens,
    with_records,
)
from titanlite.data.parts import check_together, prepared_folders
from titanlite.data.prepare import BY_CONTENT, signature
from titanlite.data.stream import Stream, check_ids
from titanlite.data.token_files import TokenFile
from titanlite.data.token_formats import open_token_files
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError, did_you_mean
from titanlite.files import allow_all_open_files, cache_home

log = logging.getLogger(__name__)

STDLIB = "python_stdlib"
C4 = {"c4": "allenai/c4:en:train", "c4_validation": "allenai/c4:en:validation"}
C4_TEST = "tests/assets/c4_test"
SAMPLED_RUNS = 1024
"""About this many runs of ids are checked at start-up, and at least one of each file."""
VERIFIED_TOKENS = 2**25
"""Checksums of a set up to this size are checked whenever it is opened. Sizes always are."""


@dataclass(frozen=True)
class Opened:
    name: str
    read_as: str
    fingerprint: str
    first_release_fingerprint: Callable[[], str]
    parts: Iterator[Stream | Examples]
    """Local data is one part. Each file of a Hub dataset is a part, fetched when it is asked for."""
    part_count: int = 1
    hash: TokenHash | None = None
    """It is set if the fingerprint does not cover every token."""


class Local(NamedTuple):
    stream: Stream | Examples
    read_as: str
    checksums: list[str]
    """Those of prepared shards."""


class Opener:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, cache: str | None = None) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.cache = Path(cache).expanduser() if cache else cache_home()
        self.foreign: list[Path] = []
        """The token files that have ids which the tokenizer lacks, so another one made them."""
        self.options_used: dict[str, bool] = {}

    def open(
        self, dataset: str, path: str | None, options: ReadOptions, split: str = "train"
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
            return self._identified(path or dataset, self.local([pattern], options))
        if os.path.exists(dataset) and dataset not in C4:
            raise UserError(f"the dataset {dataset!r} is a path. Give it as dataset_path.")
        if "/" not in C4.get(dataset, dataset):
            raise UserError(
                f"there is no dataset {dataset!r}.{did_you_mean(dataset, [*C4, STDLIB, *plugins.SOURCES])} "
                f"Use {STDLIB}, c4, a Hub name such as owner/name, or dataset_path. {plugins.HINT}"
            )
        if dataset in C4:  # A format that is set for a job's own files is not C4's.
            options = dataclasses.replace(options, format=None)
        return self._remote(dataset, options, split)

    def local(self, inputs: Sequence[str], options: ReadOptions) -> Local:
        self._note_options(options)
        prepared = {path: prepared_folders(path) for name in inputs for path in expand(name)}
        if folders := each_once(folder for found in prepared.values() for folder in found):
            if others := [path for path, found in prepared.items() if not found]:
                raise UserError(
                    f"{folders[0]} holds prepared shards and {others[0]} does not. Name them apart."
                )
            return self._shards(folders, all(map(os.path.exists, inputs)))
        files = find_files(inputs, options)
        if any(is_named_as_tokens(file, options) for file in files):
            return self._in_place(files, options)
        name = signature(files, self.tokenizer, options)
        are_records = all(named_format(file) in (".jsonl", ".json", ".parquet") for file in files)
        if options.format != BY_NAME and not are_records:
            name += BY_CONTENT
        is_cached = (self.cache / name / MANIFEST).exists()
        if not is_cached and identify(files[0], options).format == "tokens":
            return self._in_place(files, options)
        self.options_used["input_format"] = True
        if fields := self._example_fields(name, lambda: with_records(files)[0], options):
            return self._examples(name, lambda: with_records(files), fields, options)

        def fetch() -> list[Path]:
            log.info("Tokenizing %s into %s.", ", ".join(inputs), self._cached(name))
            return files

        return open_entry(self.cache / name, fetch, self.tokenizer, options, self._shards)

    def warn_of_idle_options(self) -> None:
        if idle := [key for key, is_used in self.options_used.items() if not is_used]:
            log.warning("No input is of a kind that %s applies to.", " or ".join(idle))

    def _note_options(self, options: ReadOptions) -> None:
        for key, value in ("input_format", options.format), ("token_dtype", options.token_dtype):
            if value not in (None, BY_NAME):
                self.options_used.setdefault(key, False)
        if options.example_fields:
            self.options_used.setdefault("example_fields", False)

    def _example_fields(
        self, name: str, first_file: Callable[[], Path], options: ReadOptions
    ) -> example_files.Fields:
        """Return none for text. `name` is the files' entry as text. A cached answer reads no file."""
        if options.example_fields or (self.cache / name / MANIFEST).exists():
            return options.example_fields
        for fields in example_files.USUAL_FIELDS:
            if example_files.is_whole(self.cache / self._entry(name, fields, is_named=False)):
                return fields
        return example_files.find_fields(first_file(), options)

    def _entry(self, name: str, fields: example_files.Fields, is_named: bool) -> str:
        """Files that hold text too are examples only to a job that names their fields."""
        return example_files.entry_name(f"{name}/{is_named}", self.tokenizer, fields)

    def _examples(
        self,
        name: str,
        fetch: Callable[[], Sequence[Path]],
        fields: example_files.Fields,
        options: ReadOptions,
    ) -> Local:
        self.options_used["example_fields"] = True
        folder = self._cached(self._entry(name, fields, bool(options.example_fields)))
        if not example_files.is_whole(folder):
            log.info("Tokenizing examples into %s.", folder)
        encoder = ExampleEncoder(self.tokenizer, fields)
        examples = example_files.open_examples(folder, fetch, encoder, options, self.vocab_size)
        return Local(examples, f"the answers in {' and '.join(map(repr, fields))}", [])

    def _identified(self, name: str, local: Local) -> Opened:
        part = local.stream
        stream = part.marked if isinstance(part, Examples) else part
        fingerprint = identity.fingerprint(stream)
        if isinstance(part, Examples):
            fingerprint = digest(fingerprint, len(part.index), part.packs)
        is_sampled = len(stream) > identity.BLOCK_TOKENS
        return Opened(
            name,
            local.read_as,
            fingerprint,
            lambda: identity.first_release_fingerprint(stream, local.checksums),
            iter([part]),
            hash=TokenHash(stream, fingerprint, self.cache) if is_sampled else None,
        )

    def _cached(self, name: str) -> Path:
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot write to {self.cache}: {error.strerror}. Set training.data_cache."
            ) from None
        return self.cache / name

    def _remote(self, name: str, options: ReadOptions, split: str) -> Opened:
        dataset = HubDataset(C4.get(name, name), split, self._cached(""))
        settings = dataset.repo, self.tokenizer.fingerprint, *options.of_text
        self._note_options(options)
        self.options_used["input_format"] = True

        def fetch(file: str) -> list[Path]:
            log.info("Fetching and tokenizing %s of %s.", file, dataset.repo)
            return [dataset.download(file)]

        names = {
            file: digest(*settings, file, blob or dataset.revision)
            for file, blob in dataset.files.items()
        }
        first_file = next(iter(names))
        fields = self._example_fields(
            names[first_file], lambda: dataset.download(first_file), options
        )

        def part(file: str) -> Local:
            download, folder = functools.partial(fetch, file), self._cached(names[file])
            if fields:
                return self._examples(names[file], download, fields, options)
            return open_entry(folder, download, self.tokenizer, options, self._shards)

        first = next(fetched := map(part, names))
        streams = (local.stream for local in itertools.chain([first], fetched))
        fingerprint = digest(*settings, dataset.files)
        if fields:
            fingerprint = digest(self._entry(fingerprint, fields, is_named=False), options.packs)
        read_as = f"revision {dataset.revision[:12]}, the first {first.read_as}"
        return Opened(name, read_as, fingerprint, lambda: fingerprint, streams, len(dataset.files))

    def _shards(self, folders: Sequence[Path], are_named: bool = True) -> Local:
        files, checksums = [], []
        manifests = {folder: manifest.read(folder) for folder in folders}
        check_together(manifests, are_named)
        for folder, found in manifests.items():
            if not self.tokenizer.can_read(folder, found["tokenizer"]["fingerprint"]):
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
                TokenFile(folder / s["file"], dtype, 0, s["tokens"], "shards").check_size()
                for s in found["shards"]
            ]
            checksums += [shard["sha256"] for shard in found["shards"]]
        if folders[0].parent == self.cache:  # Anyone may clear a cache while the run goes on.
            allow_all_open_files()
            files = [file.holding() for file in files]
        if sum(file.tokens for file in files) <= VERIFIED_TOKENS:
            for folder in folders:
                manifest.verify(folder)
        stream = Stream(files, self.vocab_size)
        read_as = manifest.describe_inputs(manifests.values()) or stream.describe()
        return Local(stream, read_as, checksums)

    def _in_place(self, paths: list[Path], options: ReadOptions) -> Local:
        self.options_used["token_dtype"] = True
        files = open_token_files(paths, options.token_dtype, self.tokenizer.vocab_size)
        stream = Stream(files, self.vocab_size)
        for file in stream.files:
            sample = file.sample(runs=min(16, max(1, SAMPLED_RUNS // len(files))))
            check_ids(sample, file, self.vocab_size)
            if sample.max() >= self.tokenizer.vocab_size:
                self.foreign.append(file.path)
        return Local(stream, stream.describe(), [])
