"""How a run goes on in its data: as it was, as a branch with another mix, or from the first row."""

import logging
from collections.abc import Mapping
from typing import Any

from titanlite.checkpoint.weights import Checkpoint
from titanlite.config import keys
from titanlite.data.timeline import Past
from titanlite.errors import UserError
from titanlite.train.batches import BatchSource
from titanlite.train.data_hashes import changed_sources
from titanlite.train.known_sources import KnownSources
from titanlite.train.phases import begun_phases

log = logging.getLogger(__name__)


def resumed_sources(
    batches: BatchSource, resumed: Checkpoint, settings_before: Mapping[str, Any], is_branch: bool
) -> KnownSources | None:
    """Return the sources that keep their positions, or nothing if all start again."""
    state, config = resumed.state, batches.job.config
    if is_branch and not config.checkpoint.allow_new_data:
        return _branch(batches, resumed)
    step, phases = state["position"]["step"], config.training.model_dump()["phases"]
    before = begun_phases(settings_before.get("training.phases", []), step)
    of_phases = keys.changes(before, begun_phases(phases, step))
    used = _sources_in_use(state)
    settings = keys.changes(_flat(state["data"], used), _flat(batches.identity, used))
    sources = batches.world.on_first(lambda: changed_sources(state, batches.corpus, used))
    changes = ", ".join(filter(None, [settings, *sources, of_phases]))
    if not changes:
        return KnownSources.of(state).with_new_ones(batches.corpus)
    if config.checkpoint.allow_new_data:
        log.warning("The data has changed (%s), so reading starts at its first row.", changes)
        return None
    if changes == of_phases:
        raise UserError(
            f"{resumed.path} was trained in other phases: {changes}.\nRestore the entries of "
            f"training.phases that have begun. To change the run from here, add one with start_step = {step + 1}."
        )
    raise _other_rows(resumed, changes)


def _branch(batches: BatchSource, parent: Checkpoint) -> KnownSources:
    """The row length and the mix may be others. Each source that the parent read keeps its place."""
    state, corpus, before = parent.state, batches.corpus, KnownSources.of(parent.state)
    known = batches.world.on_first(lambda: before.in_branch(state, corpus))
    was, now = (
        {key: data[key] for key in ("debug.seed", "tokenizer")}
        for data in (state["data"], batches.identity)
    )
    for number, (source, slot) in enumerate(zip(corpus.sources, known.slots, strict=True), 1):
        if slot < len(before.sources):
            key = f"source {number}'s held_out"
            was[key], now[key] = before.sources[slot]["held_out"], source.identity["held_out"]
    if changes := keys.changes(was, now):
        raise _other_rows(parent, changes)
    for source, slot in zip(corpus.sources, known.slots, strict=True):
        if slot >= len(before.sources):
            log.warning(
                "%s has not read %s%s, so it starts at its first row.",
                parent.path,
                source.name,
                " packed as it is here" if source.has_loss_masks else "",
            )
    return known


def _other_rows(resumed: Checkpoint, changes: str) -> UserError:
    return UserError(
        f"{resumed.path} was trained on other rows: {changes}.\n"
        "Restore the data and those settings, start afresh in another job.dump_folder, or go on "
        "with the new data by --checkpoint.allow_new_data. To change the mix or the row length, add "
        "an entry to training.phases."
    )


def _sources_in_use(state: Mapping[str, Any]) -> set[int]:
    """Return the places in the checkpoint's config of all but those that still wait for a phase."""
    stretches = Past.of(state).stretches
    read = {slot for each in stretches for slot, quota in enumerate(each.quotas) if quota}
    listed = zip(state["data"]["sources"], KnownSources.of(state).slots, strict=True)
    return {n for n, (source, slot) in enumerate(listed) if source["quota"] or slot in read}


def _flat(identity: Mapping[str, Any], in_use: set[int]) -> dict[str, Any]:
    """A source that waits for a later phase may be added, changed or removed."""
    sources = {
        f"source {number + 1}'s {key}": value
        for number, source in enumerate(identity["sources"])
        for key, value in source.items()
        if key != "content" and (source["quota"] or number in in_use)
    }
    return {key: value for key, value in identity.items() if key != "sources"} | sources
