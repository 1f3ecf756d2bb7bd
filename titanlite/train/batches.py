"""Which rows this rank trains on in each step, and which it validates on."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from titanlite import plugins
from titanlite.config.schema import Source
from titanlite.data.corpus import Corpus, TokenSource, read_options
from titanlite.data.formats import FORMAT_KEY
from titanlite.data.held_out import HeldOut
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.sources import Opened, Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.parallel.mesh import World
from titanlite.train.checkpointer import saves_checkpoints
from titanlite.train.data_hashes import HASHES, Hashing
from titanlite.train.job import Job

log = logging.getLogger(__name__)


class Position(NamedTuple):
    """How much of a run is behind it."""

    step: int = 0
    row: int = 0
    tokens: int = 0


class BatchSource:
    def __init__(
        self, job: Job, world: World, last_row: int, recorded_tokenizer: str | None = None
    ) -> None:
        """Open enough of the data for the rows before `last_row`."""
        self.job, self.world, self.recorded_tokenizer = job, world, recorded_tokenizer
        self.start = self.position = Position()
        # Rank 0 fetches and tokenizes while the others wait, with no deadline. They then find it done.
        world.on_first(lambda: self._open(last_row))
        world.on_each(lambda: self._open(last_row) if world.rank else None)
        self.hashing = Hashing(self.corpus, enabled=world.rank == 0 and saves_checkpoints(job))

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what each numbered row holds."""
        return {
            "debug.seed": self.job.config.debug.seed,
            "training.seq_len": self.job.config.training.seq_len,
            "tokenizer": self.tokenizer.fingerprint,
            "sources": self.corpus.identity,
        }

    def batch(self, step: int) -> Batch:
        """A step is a run of consecutive global rows, and each rank takes a run of those."""
        batching = self.job.batching
        each = batching.microbatch * batching.accumulation
        first = self._after(step - 1).row + self.world.data_rank * each
        rows = self.corpus.rows(np.arange(first, first + each))
        parts = [to_microbatch(part, self.eos) for part in np.split(rows, batching.accumulation)]
        return Batch(parts, batching.rows, batching.rows * self.corpus.seq_len, step)

    def finish(self, step: int) -> None:
        """Note that `step` is taken. Batches are read ahead, so reading one moves nothing."""
        self.position = self._after(step)
        self.hashing.start()

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position._asdict(),
            "global_batch_size": self.job.batching.rows,
            "data": self.identity,
            **({HASHES: self.hashing.records()} if self.world.rank == 0 else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start = self.position = Position(**state["position"])

    def go_to_first_row(self) -> None:
        self.start = self.position = self.position._replace(row=0)

    def _after(self, step: int) -> Position:
        rows = (step - self.start.step) * self.job.batching.rows
        return Position(step, self.start.row + rows, self.start.tokens + rows * self.corpus.seq_len)

    def _open(self, last_row: int) -> None:
        config, model = self.job.config, self.job.model
        name = config.model.hf_assets_path
        self.tokenizer = load_tokenizer(name, self.recorded_tokenizer)
        self._check_vocabulary()
        self.eos = self.tokenizer.eos if model.mask_documents else None
        opener = Opener(self.tokenizer, model.vocab_size, config.training.data_cache)
        self.corpus = Corpus(config, opener, last_row)
        self.held_out = self._open_held_out(opener) if config.validation.enable else None
        opener.warn_of_idle_options()
        self.tokenizer_fits = not opener.foreign
        if opener.foreign:
            problem = f"{opener.foreign[0]} has ids that the tokenizer {name} lacks"
            if model.mask_documents:
                raise UserError(
                    f"{problem}, so its documents' ends are unknown. Set model.hf_assets_path."
                )
            log.warning("%s. Set model.hf_assets_path to get bits per byte and samples.", problem)

    def _check_vocabulary(self) -> None:
        """Some published folders declare a special token that their model has no row for."""
        config, tokenizer, rows = self.job.config, self.tokenizer, self.job.model.vocab_size
        size, name = tokenizer.vocab_size, config.model.hf_assets_path
        problem = f"the tokenizer {name} has {size:,} tokens and the model only {rows:,}"
        never_in_text = set(tokenizer.specials.values()) - {tokenizer.bos, tokenizer.eos}
        if not never_in_text.issuperset(range(rows, size)):
            remedy = f"Set model.args.vocab_size = {size}."
            if config.checkpoint.initial_load_path or config.checkpoint.initial_load_in_hf:
                remedy = (
                    "Stored weights cannot grow, so set model.hf_assets_path to a tokenizer that fits, "
                    "such as a checkpoint's tokenizer/, or remove the tokens that its folder adds."
                )
            raise UserError(f"{problem}. {remedy}")
        if size > rows:
            log.warning("Although %s, the others are special tokens that no text gives.", problem)

    def _open_validation_data(self, opener: Opener) -> Opened:
        settings, training = self.job.config.validation, self.job.config.training
        options = dataclasses.replace(
            read_options(training, Source()), format=settings.input_format
        )
        trains_on_c4 = training.dataset == "c4" and not (training.dataset_path or training.sources)
        advice = ""
        if not (self.job.requested.validation.dataset or settings.dataset_path or trains_on_c4):
            advice = (
                "No validation data is named, so it is C4's, from the Hub. To validate on your own "
                "data, set training.holdout = 0.01, say, or validation.dataset_path."
            )
            log.warning(advice)
        try:
            opened = opener.open(
                settings.dataset or "", settings.dataset_path, options, "validation"
            )
        except UserError as error:
            problem = str(error).replace(FORMAT_KEY, "validation.input_format")
            raise UserError(f"{problem}\n{advice}".strip()) from None
        log.info("Validation data: %s. Read %s", opened.name, opened.read_as)
        return opened

    def _open_held_out(self, opener: Opener) -> HeldOut:
        settings, rows = self.job.config.validation, None
        if settings.steps != -1:
            ranks = 1 if self.job.config.debug.layout_invariant else self.world.layout.data
            rows = settings.steps * settings.local_batch_size * ranks
        if settings.dataset_path or settings.dataset not in ("holdout", *plugins.SOURCES):
            held_out = HeldOut(self._open_validation_data(opener).parts, settings.seq_len, rows)
        else:
            sources = self.corpus.sources if settings.dataset == "holdout" else []
            streams = [source.holdout for source in sources if isinstance(source, TokenSource)]
            if not streams:
                raise UserError(
                    "a plug-in's source has rows to train on, and none to validate on. Set "
                    "validation.dataset_path, or --validation.no-enable."
                )
            if rows is not None:  # Each source gets a share, or the first would take all.
                streams = [
                    s[: max(1, rows // len(streams)) * settings.seq_len + 1] for s in streams
                ]
            held_out = HeldOut(streams, settings.seq_len, rows)
        if not held_out.rows:
            raise UserError(
                "there is no text to validate on. Raise training.holdout, or set "
                "validation.dataset_path."
            )
        return held_out
