"""What the user watches: torchtitan's step line, with a progress bar below it on a terminal."""

import logging
import sys
from typing import Any, Self

from rich import console, progress

log = logging.getLogger(__name__)


class Console:
    def __init__(self, done: int, steps: int, first_rank: bool, color: bool) -> None:
        self.bar = progress.Progress(
            progress.TextColumn("step"),
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=console.Console(no_color=not color, soft_wrap=True),
            disable=not (first_rank and sys.stdout.isatty()),
            refresh_per_second=2,
            transient=True,
        )
        self.task = self.bar.add_task("", total=steps, completed=done)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def advance(self, loss: float) -> None:
        self.bar.update(self.task, advance=1, description=f"loss {loss:.4f}")

    def step_line(self, line: dict[str, Any], total_gib: float) -> None:
        """Log the step. Scripts parse the fields, in order and two spaces apart: add new ones last."""
        memory = line["reserved_memory_gib"]
        fields = [
            f"step: {line['step']:2}",
            f"loss: {line['loss']:8.5f}",
            f"grad_norm: {line['grad_norm']:7.4f}",
            f"memory: {memory:5.2f}GiB({100 * memory / total_gib:.2f}%)",
            f"tps: {round(line['tokens_per_s']):,}",
            f"tflops: {line['tflops']:,.2f}",
            f"mfu: {line['mfu']:.2f}%",
        ]
        log.info("  ".join(fields))
