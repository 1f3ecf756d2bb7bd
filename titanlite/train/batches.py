"""Which rows this rank trains on in each step, and which it validates on."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from titanlite.config import keys
from titanlite.data import timeline
from titanlite.data.corpus import Corpus
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.skips import Ranges, Skips
from titanlite.data.sources import Opener
from titanlite.data.timeline import Past, Position, Stretch
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.parallel.mesh import World
from titanlite.train.checkpointer import saves_checkpoints
from titanlite.train.data_hashes import HASHES, Hashing
from titanlite.train.job import Job
from titanlite.train.known_sources import KnownSources
from titanlite.train.validation_data import open_validation

log = logging.getLogger(__name__)


class BatchSource:
    def __init__(self, job: Job, world: World, recorded_tokenizer: str | None = None) -> None:
        """Open the sources. Call `begin` before reading."""
        self.job, self.world, self.recorded_tokenizer = job, world, recorded_tokenizer
        self._on_first_and_then_each(self._open)
        self.hashing = Hashing(self.corpus, enabled=world.rank == 0 and saves_checkpoints(job))

    def pass_over(self, ranges: Ranges) -> None:
        """Call this before `begin`. The job's config then has them too."""
        if (ranges or None) != self.job.config.training.skip_rows:
            self.job = self.job.updated({"training.skip_rows": ranges or None})
            self.corpus.skips = Skips(ranges)

    def begin(self, known: KnownSources | None = None) -> None:
        """Fetch enough for the run. Without `known` sources, each is read from its first row."""
        past, phases = self.job.past or Past(), self.job.phases
        skipped = 0 if known else past.position.row
        self.known = known or KnownSources.of_new_run(self.corpus)
        self.stretches = list(past.stretches)
        for phase in phases:
            start, rows, seq_len, quotas = phase.stretch
            start = start._replace(row=start.row - skipped)
            self._add(Stretch(start, rows, seq_len, self.known.by_slot(quotas)))
        self.start = self.position = self.after(past.position.step)
        last_row = self.after(max(past.position.step, phases[-1].last_step)).row
        self._on_first_and_then_each(
            lambda: self.corpus.follow(self.stretches, self.known.slots, last_row)
        )

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what each numbered row holds, until the first of the phases."""
        return {
            "debug.seed": self.job.config.debug.seed,
            "training.seq_len": self.job.config.training.seq_len,
            "tokenizer": self.tokenizer.fingerprint,
            "sources": self.corpus.identity,
        }

    def batch(self, step: int) -> Batch:
        """A step is a run of consecutive global rows, and each rank takes a run of those."""
        phase = next(each for each in reversed(self.job.phases) if each.first_step <= step)
        batching, start = self.job.batchings[phase], self.after(step - 1).row
        each = batching.microbatch * batching.accumulation
        first = start + self.world.data_rank * each
        rows = self.corpus.rows(np.arange(first, first + each))
        parts = [to_microbatch(part, self.eos) for part in np.split(rows, batching.accumulation)]
        tokens = batching.rows * phase.stretch.seq_len
        return Batch(parts, batching.rows, tokens, step, self.corpus.has_loss_masks(start))

    def rows_of(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the whole step's rows in the run's order, and their sources."""
        rows = np.arange(self.after(step - 1).row, self.after(step).row)
        return self.corpus.skips.places(rows), self.corpus.sources_of_rows(rows)

    def passed_over(self, step: int) -> int:
        start, stop, skips = self.after(step - 1).row, self.after(step).row, self.corpus.skips
        return skips.end(stop) - skips.end(start) - (stop - start)

    def after(self, step: int) -> Position:
        return timeline.stretch_of(self.stretches, step + 1).after(step)

    def finish(self, step: int) -> None:
        """Note that `step` is taken. Batches are read ahead, so reading one moves nothing."""
        self.position = self.after(step)
        self.hashing.start()

    def state_dict(self) -> dict[str, Any]:
        begun = [each for each in self.stretches if each.start.step < self.position.step]
        return {
            "position": self.position._asdict(),
            "global_batch_size": self.job.config.training.global_batch_size,
            "data": self.identity,
            timeline.STATE_KEY: {
                "format_version": timeline.FORMAT_VERSION,
                "stretches": timeline.as_json(begun),
                **self.known._asdict(),
            },
            **({HASHES: self.hashing.records()} if self.world.rank == 0 else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same sources, whose position the job already has."""
        self.begin(KnownSources.of(state).with_new_ones(self.corpus))

    def _add(self, stretch: Stretch) -> None:
        """A resumed run goes on with its stretch, so its checkpoints are those of an unbroken one."""
        last = self.stretches[-1] if self.stretches else None
        if last is None or last._replace(start=last.after(stretch.start.step)) != stretch:
            self.stretches.append(stretch)

    def _on_first_and_then_each(self, action: Callable[[], None]) -> None:
        """Rank 0 fetches and tokenizes while the others wait, with no deadline. They find it done."""
        self.world.on_first(action)
        self.world.on_each(lambda: action() if self.world.rank else None)

    def _open(self) -> None:
        config, model = self.job.config, self.job.model
        name = config.model.hf_assets_path
        self.tokenizer = load_tokenizer(name, self.recorded_tokenizer)
        self._check_vocabulary()
        self.eos = self.tokenizer.eos if model.mask_documents else None
        opener = Opener(self.tokenizer, model.vocab_size, config.training.data_cache)
        if config.training.pack_examples is None:
            config = keys.updated(config, {"training.pack_examples": model.mask_documents})
        self.corpus = Corpus(config, opener)
        self.validation = None
        if config.validation.enable:
            self.validation = open_validation(self.job, config.training, self.corpus, opener)
        opener.warn_of_idle_options()
        self._check_packing()
        self.tokenizer_fits = not opener.foreign
        if opener.foreign:
            problem = f"{opener.foreign[0]} has ids that the tokenizer {name} lacks"
            if model.mask_documents:
                raise UserError(
                    f"{problem}, so its documents' ends are unknown. Set model.hf_assets_path."
                )
            log.warning("%s. Set model.hf_assets_path to get bits per byte and samples.", problem)

    def _check_packing(self) -> None:
        has_examples = any(source.has_loss_masks for source in self.corpus.sources)
        asked, masks = self.job.requested.training.pack_examples, self.job.model.mask_documents
        if has_examples and asked and not masks:
            log.warning(
                "Packed examples see each other. model.args.mask_documents = true stops that."
            )
        elif has_examples and asked is None and not masks:
            log.info(
                "Each example has a row to itself. model.args.mask_documents = true packs them."
            )
        elif not has_examples and asked is not None:
            log.warning("training.pack_examples does nothing, since no source holds examples.")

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
