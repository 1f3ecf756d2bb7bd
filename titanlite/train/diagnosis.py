"""Ties a step's statistics to its rows: each source's loss, and the lines of layers.jsonl."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from titanlite.metrics import records
from titanlite.metrics.layer_watch import (
    INTERVAL,
    SKIPPED,
    SPIKE,
    layer_of,
    norms_by_layer,
    rounded,
)
from titanlite.metrics.step_stats import StepStats
from titanlite.train.batches import BatchSource
from titanlite.train.state import TrainState

log = logging.getLogger(__name__)

ROWS_NAMED = 3
PLACES = {"embedding": "the embedding", "output": "the output layer"}


class Diagnosis:
    """A line waits for the norms of its step's update, which come with the next step's read."""

    def __init__(self, state: TrainState, batches: BatchSource, files: records.StepRecords) -> None:
        self.watch, self.norms, self.rank = state.watch, state.weight_norms, state.world.rank
        self.batches, self.files = batches, files
        self.waiting: dict[str, Any] | None = None

    def observe(self, step: int, stats: StepStats, seq_len: int) -> dict[str, Any]:
        """Return the step's further metrics. All ranks call this."""
        if self.waiting:
            self._finish(stats.weight_squares)
        rows, sources = self.batches.rows_of(step)
        counts = np.full(len(rows), seq_len) if stats.label_counts is None else stats.label_counts
        labels = self.batches.corpus.labels
        nats, tokens = (np.bincount(sources, each) for each in (stats.row_losses, counts))
        by_source = {labels[n]: float(nats[n] / tokens[n]) for n in np.flatnonzero(tokens).tolist()}
        metrics: dict[str, Any] = {"source_loss": by_source}
        if passed := self.batches.passed_over(step):
            log.info("Step %d passes over %d row(s) of training.skip_rows.", step, passed)
            metrics["rows_passed_over"] = passed

        layers, why = self.watch.layers(stats, len(rows) * seq_len), stats.recorded
        if why:
            losses = stats.row_losses / counts.clip(min=1)
            line: dict[str, Any] = {"step": step, "why": why, "layers": layers}
            if why != INTERVAL:
                worst = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")[:ROWS_NAMED]
                line["stood_out"] = self.watch.stood_out(layers)
                line["worst_rows"] = [
                    {"row": int(rows[n]), "source": labels[sources[n]], "loss": rounded(losses[n])}
                    for n in worst
                ]
            self.waiting = line | {"row_losses": [rounded(loss) for loss in losses.tolist()]}
        if why == SKIPPED:
            self._explain_skip(step, stats)
        elif why == SPIKE:
            metrics["spike"] = True
            log.warning("Step %d looks like a spike. %s", step, " ".join(_clues(line)))
        else:
            self.watch.learn(layers)
        return metrics

    def flush(self) -> None:
        """Write the line that waits, at the cost of a read. All ranks call this."""
        if self.waiting:
            self._finish(self.norms.read())

    def _explain_skip(self, step: int, stats: StepStats) -> None:
        """The device has no update to do, so the weights' norms are read at once."""
        assert self.waiting is not None
        line, squares = self.waiting, self.norms.read()
        line["not_finite"] = _first_not_finite(stats, squares[0], line["stood_out"])
        self._finish(squares)
        log.warning("Step %d is skipped: %s. %s", step, stats.skipped, " ".join(_clues(line)))

    def _finish(self, squares: np.ndarray) -> None:
        assert self.waiting is not None
        line, self.waiting = self.waiting, None
        named = {"weight_norm": squares[0], "update_norm": squares[1]}
        for layer, norms in norms_by_layer(self.norms.names, named).items():
            line["layers"][layer] |= norms
        if self.rank == 0:
            self.files.append(records.LAYERS, line)


def _first_not_finite(
    stats: StepStats, weights: np.ndarray, stood_out: dict[str, Any] | None
) -> dict[str, str] | None:
    """A fault in forward spoils every gradient, so its parameter is one of the layer where it began."""
    for name, square in zip(stats.names, weights.tolist(), strict=True):
        if not math.isfinite(square):
            return {"parameter": name, "part": "value"}
    spoiled = [name for name, norm in stats.grad_norms.items() if not math.isfinite(norm)]
    if stood_out and stood_out["statistic"] != "grad_norm":
        in_layer = [name for name in spoiled if layer_of(name) == stood_out["layer"]]
        spoiled = in_layer[:1] or spoiled
    return {"parameter": spoiled[-1], "part": "gradient"} if spoiled else None


def _clues(line: dict[str, Any]) -> Iterator[str]:
    if found := line["stood_out"]:
        place = PLACES.get(found["layer"], f"layer {found['layer']}")
        if found["ratio"] is None:
            yield f"The first {found['statistic']} that is not finite is that of {place}."
        else:
            yield f"The {found['statistic']} of {place} is {found['ratio']:.3g} times its usual."
    if found := line.get("not_finite"):
        yield f"The first parameter is {found['parameter']}, by its {found['part']}."
    rows = (
        f"{each['row']} of {each['source']} ({each['loss']:.3g})" for each in line["worst_rows"]
    )
    yield f"The rows with the highest loss are {', '.join(rows)}."
