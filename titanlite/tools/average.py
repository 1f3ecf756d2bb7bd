"""`titanlite average`: the mean of several checkpoints, as a MODEL."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from titanlite.checkpoint.average import write_average
from titanlite.checkpoint.weights import Checkpoint, WeightSource
from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.tools.model import open_source

log = logging.getLogger(__name__)

LEFTOVER = re.compile(r"step-\d+(-hf|\.superseded|\.damaged).*")


def average_command(models: Sequence[str], out: Path) -> None:
    sources = [open_source(model) for model in _without_leftovers(models)]
    if len({source.path.resolve() for source in sources}) < max(2, len(sources)):
        log.warning(
            "This names one checkpoint, or one twice. A run folder stands for its newest. To average "
            "all of a run's, name RUN/checkpoint/step-*."
        )
    sources.sort(key=_step)  # A shell puts step-1000 before step-500.
    write_average(sources, _shared_tokenizer(sources), out)
    print(f"Wrote the mean of {len(sources)} model(s) to {out}, in float32:")
    print(*(f"  {source.path}" for source in sources), sep="\n")


def _without_leftovers(models: Sequence[str]) -> list[str]:
    """The glob step-* also matches a run's exports, and the checkpoints that it has set aside."""
    paths = {model: Path(model) for model in models}
    runs = {path.parent for path in paths.values() if re.fullmatch(r"step-\d+", path.name)}
    left_out = [m for m, p in paths.items() if p.parent in runs and LEFTOVER.fullmatch(p.name)]
    if left_out:
        log.warning(
            "These are exports or were set aside, and are left out: %s.", ", ".join(left_out)
        )
    return [model for model in models if model not in left_out]


def _step(source: WeightSource) -> int:
    return source.state["position"]["step"] if isinstance(source, Checkpoint) else 0


def _shared_tokenizer(sources: Sequence[WeightSource]) -> Tokenizer | None:
    found: dict[str, tuple[WeightSource, Tokenizer]] = {}
    for source in sources:
        try:
            tokenizer = load_tokenizer(str(source.tokenizer_path))
            found[tokenizer.fingerprint] = source, tokenizer
        except UserError as error:
            log.warning("%s has no tokenizer: %s", source.path, error)
    if len(found) > 1:
        paths = " and ".join(str(source.path) for source, _ in found.values())
        raise UserError(f"{paths} have different tokenizers. Name checkpoints of one model.")
    return next((tokenizer for _, tokenizer in found.values()), None)
