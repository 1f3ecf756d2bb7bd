"""Opens all that a job validates on: its main text, its named sets, and its tasks."""

import dataclasses
import logging
from typing import NamedTuple

from titanlite import plugins
from titanlite.config.schema import Source, Training, ValidationSet
from titanlite.data.choices import Choices
from titanlite.data.corpus import Corpus, read_options
from titanlite.data.formats import FORMAT_KEY, ReadOptions
from titanlite.data.held_out import HeldOut
from titanlite.data.questions import read_questions
from titanlite.data.sources import Opener
from titanlite.data.token_source import TokenSource
from titanlite.errors import UserError
from titanlite.train.job import Job

log = logging.getLogger(__name__)


class ValidationData(NamedTuple):
    main: HeldOut | None
    """What `validation_loss` is of. With none, it is of all the sets."""
    part_names: list[str]
    """If `main` is the holdout of a mix, the name of each of its parts."""
    sets: dict[str, HeldOut]
    tasks: dict[str, Choices]

    @property
    def fingerprint(self) -> str | None:
        """It is of the text behind `validation_loss`. A holdout has the training data's."""
        texts = [self.main] if self.main else self.sets.values()
        return " ".join(each.fingerprint for each in texts if each.fingerprint) or None


def open_validation(job: Job, training: Training, corpus: Corpus, opener: Opener) -> ValidationData:
    settings, options = job.config.validation, read_options(training, Source())
    names: list[str] = []
    sets: dict[str, HeldOut] = {}
    main = None
    if settings.dataset_path or settings.dataset not in (None, "holdout", *plugins.SOURCES):
        main = _main_text(job, options, opener)
    elif settings.dataset:
        main, names, sets = _holdouts(job, corpus)
    if taken := {each.name for each in (*settings.sets, *settings.tasks)} & {*names, *sets}:
        raise UserError(
            f"a source and a validation set are both named {taken.pop()!r}. Rename one."
        )
    sets |= {each.name: _text(job, each, options, opener) for each in settings.sets}
    if main and not main.rows:
        raise UserError(
            "there is no text to validate on. Raise training.holdout, or set "
            "validation.dataset_path."
        )
    tasks, of_records = {}, ReadOptions(skip_bad_lines=training.skip_bad_lines)
    for task in settings.tasks:
        questions = read_questions(task, of_records, opener.cache)
        log.info(f"Validation task {task.name}: {len(questions):,} questions")
        tasks[task.name] = Choices(
            task.name, questions, opener.tokenizer, settings.seq_len, job.layout.sequence
        )
    return ValidationData(main, names, sets, tasks)


def _most_rows(job: Job) -> int | None:
    settings = job.config.validation
    ranks = 1 if job.config.debug.layout_invariant else job.layout.data
    return None if settings.steps == -1 else settings.steps * settings.local_batch_size * ranks


def _holdouts(job: Job, corpus: Corpus) -> tuple[HeldOut, list[str], dict[str, HeldOut]]:
    """A source that waits for a phase is measured apart, so that adding one changes no metric."""
    settings, rows = job.config.validation, _most_rows(job)
    listed = zip(corpus.labels, corpus.sources, corpus.quotas, strict=True)
    found = [(name, s.holdout, quota) for name, s, quota in listed if isinstance(s, TokenSource)]
    mixed = {name: holdout for name, holdout, quota in found if quota}
    if not mixed or settings.dataset != "holdout":
        raise UserError(
            "a plug-in's source has rows to train on, and none to validate on. Set "
            "validation.dataset_path, or --validation.no-enable."
        )
    # Each source gets a share, or the first would take all.
    each = None if rows is None else max(1, rows // len(mixed))
    main = HeldOut(mixed.values(), settings.seq_len, rows, each)
    waiting = {n: HeldOut([text], settings.seq_len, each) for n, text, quota in found if not quota}
    return main, list(mixed) if len(corpus.sources) > 1 else [], waiting


def _main_text(job: Job, options: ReadOptions, opener: Opener) -> HeldOut:
    settings, training = job.config.validation, job.config.training
    trains_on_c4 = training.dataset == "c4" and not (training.dataset_path or training.sources)
    advice = ""
    if not (job.requested.validation.dataset or settings.dataset_path or trains_on_c4):
        advice = (
            "No validation data is named, so it is C4's, from the Hub. To validate on your own "
            "data, set training.holdout = 0.01, say, or validation.dataset_path."
        )
        log.warning(advice)
    given = settings.model_dump(
        include={"dataset", "dataset_path", "input_format", "example_fields"}
    )
    try:
        return _text(job, ValidationSet(name="data", **given), options, opener)
    except UserError as error:
        problem = str(error).replace(FORMAT_KEY, "validation.input_format")
        raise UserError(f"{problem}\n{advice}".strip()) from None


def _text(job: Job, given: ValidationSet, options: ReadOptions, opener: Opener) -> HeldOut:
    options = dataclasses.replace(
        options,
        field=given.text_field or options.field,
        format=given.input_format,
        token_dtype=given.token_dtype or options.token_dtype,
        example_fields=tuple(given.example_fields or ()),
    )
    opened = opener.open(given.dataset or "", given.dataset_path, options, "validation")
    log.info("Validation %s: %s. Read %s", given.name, opened.name, opened.read_as)
    text = HeldOut(
        opened.parts, job.config.validation.seq_len, _most_rows(job), None, opened.fingerprint
    )
    if not text.rows:
        raise UserError(f"{opened.name} has no text to validate on. Name other data.")
    return text
