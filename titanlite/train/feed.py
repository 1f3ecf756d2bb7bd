"""Which rows this rank trains on in each step, and which it validates on."""

import logging
from typing import NamedTuple

import numpy as np

from titanlite.config.schema import Config
from titanlite.data.corpus import Corpus
from titanlite.data.held_out import HeldOut
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.readers import TextOptions
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.parallel.layout import plan_batching
from titanlite.parallel.world import World

log = logging.getLogger(__name__)


class Position(NamedTuple):
    """How much of a run is behind it."""

    step: int = 0
    row: int = 0
    tokens: int = 0


class Feed:
    def __init__(self, config: Config, world: World, start: Position) -> None:
        self.world, self.start, self.seq_len = world, start, config.training.seq_len
        self.batching = plan_batching(config, world.layout)
        # Rank 0 fetches and tokenizes while the others wait, with no deadline. They then find it done.
        world.on_first(lambda: self._open(config))
        world.on_each(lambda: self._open(config) if world.rank else None)

    def after(self, step: int) -> Position:
        rows = (step - self.start.step) * self.batching.rows
        return Position(step, self.start.row + rows, self.start.tokens + rows * self.seq_len)

    def batch(self, step: int) -> Batch:
        """A step is a run of consecutive global rows, and each rank takes a run of those."""
        batching = self.batching
        each = batching.microbatch * batching.accumulation
        first = self.after(step - 1).row + self.world.data_rank * each
        rows = self.corpus.rows(np.arange(first, first + each))
        parts = [to_microbatch(part, self.eos) for part in np.split(rows, batching.accumulation)]
        return Batch(parts, batching.rows, batching.rows * self.seq_len)

    def _open(self, config: Config) -> None:
        shape, name = resolve(config.model)[1], config.model.hf_assets_path
        self.tokenizer = load_tokenizer(name)
        size = self.tokenizer.vocab_size
        if size > shape.vocab_size:
            raise UserError(
                f"the tokenizer {name} has {size:,} tokens and the model only {shape.vocab_size:,}. "
                f"Set model.args.vocab_size = {size}."
            )
        self.eos = self.tokenizer.eos if shape.mask_documents else None
        opener = Opener(self.tokenizer, shape.vocab_size, config.training.data_cache)
        rows = self.after(max(config.training.steps, self.start.step)).row
        self.corpus = Corpus(config.training, opener, config.debug.seed, rows)
        self.held_out = self._open_held_out(config, opener) if config.validation.enable else None
        self.tokenizer_fits = not opener.foreign
        if opener.foreign:
            problem = f"{opener.foreign[0]} has ids that the tokenizer {name} lacks"
            if shape.mask_documents:
                raise UserError(
                    f"{problem}, so its documents' ends are unknown. Set model.hf_assets_path."
                )
            log.warning("%s. Set model.hf_assets_path to get bits per byte and samples.", problem)

    def _open_held_out(self, config: Config, opener: Opener) -> HeldOut:
        settings, training = config.validation, config.training
        rows = (
            None
            if settings.steps == -1
            else settings.steps * settings.local_batch_size * self.world.layout.data
        )
        if settings.dataset == "holdout" and not settings.dataset_path:
            streams = [source.holdout for source in self.corpus.sources]
            if (
                rows is not None
            ):  # Each source gets a share of the rows, or the first would take all.
                streams = [
                    s[: max(1, rows // len(streams)) * settings.seq_len + 1] for s in streams
                ]
            held_out = HeldOut(streams, settings.seq_len, rows)
        else:
            options = TextOptions(training.text_field, training.skip_bad_lines)
            opened = opener.open(settings.dataset, settings.dataset_path, options, "validation")
            held_out = HeldOut(opened.parts, settings.seq_len, rows)
        if not held_out.rows:
            raise UserError(
                "there is no text to validate on. Raise training.holdout, or set "
                "validation.dataset_path."
            )
        return held_out
