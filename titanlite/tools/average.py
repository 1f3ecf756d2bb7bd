"""`titanlite average`: the mean of several checkpoints, as a MODEL."""

import logging
from collections.abc import Sequence
from pathlib import Path

from titanlite.checkpoint.average import write_average
from titanlite.checkpoint.weights import Checkpoint, WeightSource
from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.tools.model import open_source

log = logging.getLogger(__name__)


def average_command(models: Sequence[str], out: Path) -> None:
    sources = [open_source(model) for model in models]
    if len({source.path.resolve() for source in sources}) < max(2, len(sources)):
        log.warning(
            "A run folder stands for its newest checkpoint, so this averages %s. Name each step, as "
            "in RUN/checkpoint/step-*.",
            ", ".join(str(source.path) for source in sources),
        )
    sources.sort(key=_step)  # A shell puts step-1000 before step-500.
    write_average(sources, _shared_tokenizer(sources), out)
    print(f"Wrote the mean of {len(sources)} model(s) to {out}, in float32.")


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
