"""`titanlite rows`: what a step trained on."""

import hashlib
import json
import logging
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from titanlite import plugins
from titanlite.checkpoint import store
from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.data import timeline
from titanlite.data.corpus import Corpus
from titanlite.data.inputs import SHARD_SUFFIX
from titanlite.data.marks import ID_BITS, STARTS, UNCOUNTED
from titanlite.data.origins import Place
from titanlite.data.sources import Opener
from titanlite.data.timeline import Position, Stretch
from titanlite.data.token_source import TokenSource
from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.metrics import records
from titanlite.metrics.reading import Lines, read_facts, read_settings
from titanlite.tools.recorded import Recorded, config_of, recorded_at

log = logging.getLogger(__name__)

OF_DATA = ("training.", "debug.seed", "model.hf_assets_path")
OF_PLUGINS = ("training.extra_losses", "training.callbacks")
MOVABLE = (
    *("training.dataset_path", "training.sources", "training.input_format", "training.data_cache"),
    *("model.hf_assets_path", "job.plugins"),
)
MOVED = (
    "If the data or the tokenizer has moved, say where, as in --training.dataset_path=PATH or "
    "--model.hf_assets_path=PATH."
)


class Step(NamedTuple):
    corpus: Corpus
    tokenizer: Tokenizer
    rows: np.ndarray


def rows_command(
    folder: Path, step: int, only: Sequence[int], as_json: bool, flags: Sequence[str]
) -> None:
    recorded = recorded_at(folder, step)
    with Lines(folder / records.METRICS) as lines:
        taken = lines.of_step(step)
    if taken is None:
        _check_is_coming(folder, step, recorded)
    found = _open(folder, step, recorded, flags)
    with Lines(folder / records.LAYERS) as lines:
        losses = (lines.of_step(step) or {}).get("row_losses")
    places = found.corpus.skips.places(found.rows).tolist()
    if absent := sorted(set(only) - set(places)):
        raise UserError(
            f"step {step} has no row {absent[0]}. Its rows are from {places[0]} to {places[-1]}."
        )
    if not as_json:
        skipped = ", and was skipped" if taken and taken.get("skipped") else ""
        print(f"Step {step} has {len(places)} rows, from {places[0]} to {places[-1]}{skipped}.")
    files: set[str] = set()
    for index, (number, place) in enumerate(zip(found.rows.tolist(), places, strict=True)):
        if place in only or not only:
            row = {"step": step, "row": place} | ({"loss": losses[index]} if losses else {})
            row |= _described(found, number)
            print(json.dumps(row) if as_json else "\n".join(_as_text(row)))
            files.update(each["file"] for each in row["places"])
    if shard := next((file for file in sorted(files) if file.endswith(SHARD_SUFFIX)), None):
        log.warning(
            f"{Path(shard).parent} does not record the files that it was made from. If it is in the "
            "cache, delete it and run this again. Otherwise prepare the text again."
        )


def _check_is_coming(folder: Path, step: int, recorded: Recorded) -> None:
    last = recorded.settings.get("training.steps", 0)
    if recorded.launch is None or step > last:
        raise UserError(f"{folder / records.METRICS} has no step {step}. Name one that it has.")
    log.warning("Step %d has not been taken. These are the rows that it would take.", step)


def _open(folder: Path, step: int, recorded: Recorded, flags: Sequence[str]) -> Step:
    settings, launch = recorded
    wanted = (*OF_DATA, *(f"{name}." for name in plugins.SECTIONS))
    of_data = {k: v for k, v in settings.items() if k.startswith(wanted) and k not in OF_PLUGINS}
    config, facts = config_of(folder, of_data, flags), read_facts(folder)
    _check_flags(config_of(folder, of_data, []), config)
    if config.training.pack_examples is None and launch:
        config = keys.updated(config, {"training.pack_examples": launch["mask_documents"]})
    fingerprint = launch["data"]["tokenizer"] if launch else facts.get("tokenizer_fingerprint")
    try:
        tokenizer = _tokenizer(folder, config, fingerprint)
        corpus = Corpus(config, Opener(tokenizer, ID_BITS, config.training.data_cache))
    except UserError as error:
        raise UserError(f"{error}{plugins.advice(folder / records.RUN) or f' {MOVED}'}") from None
    is_same = corpus.identity == launch["data"]["sources"] if launch else _was_read(corpus, facts)
    if not is_same:
        raise UserError(f"the data is not what {folder} was trained on. {MOVED}")

    slots = launch["slots"] if launch else range(len(corpus.sources))
    stretches = (
        timeline.from_json(launch["stretches"])
        if launch
        else _first_releases_stretches(folder, step, config, corpus)
    )
    start, end = (timeline.stretch_of(stretches, step).after(n).row for n in (step - 1, step))
    corpus.follow([each for each in stretches if each.start.step < step], slots, end)
    return Step(corpus, tokenizer, np.arange(start, end))


def _check_flags(recorded: Config, given: Config) -> None:
    before, now = (keys.flatten(each.model_dump()) for each in (recorded, given))
    changed = (key for key in {**before, **now} if before.get(key) != now.get(key))
    if other := next((key for key in changed if key not in MOVABLE), None):
        raise UserError(
            f"{other} cannot change what a step trained on. `rows` takes {', '.join(MOVABLE)}."
        )


def _checkpoints(folder: Path) -> list[Path]:
    """The newest comes first."""
    inside = (
        folder / Path(read_settings(folder).get("checkpoint.folder", "checkpoint")).expanduser()
    )
    return [inside / f"step-{step}" for step in reversed(store.saved_steps(inside))]


def _tokenizer(folder: Path, config: Config, fingerprint: str | None) -> Tokenizer:
    """A checkpoint's own copy needs no network, and cannot have moved."""
    names = [str(each / "tokenizer") for each in _checkpoints(folder)[:1]]
    for name in [*filter(lambda name: Path(name).is_dir(), names), config.model.hf_assets_path]:
        tokenizer = load_tokenizer(name, fingerprint)
        if fingerprint in (None, tokenizer.fingerprint):
            return tokenizer
    raise UserError(f"{name} is not the tokenizer that {folder} was trained with.")


def _was_read(corpus: Corpus, facts: dict[str, Any]) -> bool:
    """Compare with run.json. Once a later release has resumed the run, that has its kind of hash."""
    if "data_fingerprint_version" in facts:
        return corpus.fingerprint == facts["data_fingerprint"]
    identity = [
        each | {"content": source.opened.first_release_fingerprint()}
        for each, source in zip(corpus.identity, corpus.sources, strict=True)
        if isinstance(source, TokenSource)
    ]
    return facts.get("data_fingerprint") == hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _first_releases_stretches(
    folder: Path, step: int, config: Config, corpus: Corpus
) -> list[Stretch]:
    """Its runs had one mix and row length, so their tokens give their rows, whatever the batches."""
    seq_len, quotas = config.training.seq_len, tuple(corpus.quotas)
    with Lines(folder / records.METRICS) as lines:
        before, taken = lines.of_step(step - 1), lines.of_step(step)
    assert taken is not None
    size = config.training.global_batch_size
    if before or step == 1:
        size = (taken["tokens"] - (before["tokens"] if before else 0)) // seq_len
    first = taken["tokens"] // seq_len - size
    for checkpoint in _checkpoints(folder)[:1]:
        saved = Position(**store.read_state(checkpoint)["position"])
        first += saved.row - saved.tokens // seq_len  # New data began again at row 0.
    if first < 0:
        raise UserError(f"step {step} of {folder} was on other data, of which it has no record.")
    return [
        Stretch(Position(), 1, seq_len, quotas),
        Stretch(Position(step - 1, first), size, seq_len, quotas),
    ]


def _described(found: Step, number: int) -> dict[str, Any]:
    corpus, numbers = found.corpus, np.array([number])
    (marked,), (source,) = corpus.rows(numbers), corpus.sources_of_rows(numbers).tolist()
    row: dict[str, Any] = {"source": source, "source_name": corpus.labels[source]}
    row["places"] = [place._asdict() for place in corpus.places(number)]
    row["tokens"] = tokens = (marked & ID_BITS).tolist()
    if marked[0] & STARTS:  # These are examples, and the last start is that of any padding.
        row["counted"] = ((marked & UNCOUNTED) == 0).tolist()
        starts = np.flatnonzero(marked & STARTS).tolist()
        tokens = tokens[: (starts[len(row["places"]) :] or [len(tokens)])[0]]
    return row | {"text": found.tokenizer.decode(tokens)}


def _as_text(row: dict[str, Any]) -> Iterator[str]:
    loss = ""
    if "loss" in row:
        loss = ", loss not finite" if row["loss"] is None else f", loss {row['loss']:.3f}"
    yield f"\nRow {row['row']}: source {row['source']} ({row['source_name']}){loss}"
    for file, unit, start, size in (Place(**place) for place in row["places"]):
        yield f"  {file}, " + (
            f"{unit}s {start:,} to {start + size - 1:,}" if size > 1 else f"{unit} {start:,}"
        )
    yield textwrap.indent(_visible(row["text"]), "  | ", lambda line: True)


def _visible(text: str) -> str:
    """Besides control characters, spell out those that reorder, hide or break a line."""
    hidden = ("Cc", "Cf", "Zl", "Zp")
    return "".join(
        ascii(each)[1:-1] if each not in "\n\t" and unicodedata.category(each) in hidden else each
        for each in text
    )
