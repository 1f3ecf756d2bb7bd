"""TensorBoard and Weights & Biases. Neither's failure ends a run."""

import io
import logging
import time
from pathlib import Path
from typing import Any

from titanlite.config.schema import Config
from titanlite.errors import UserError, gist
from titanlite.metrics.appended import AppendedFile

log = logging.getLogger(__name__)


class TensorBoard:
    """TensorBoard's own writer has a thread that dies at its first failed write."""

    def __init__(self, file: AppendedFile, first_step: int) -> None:
        self.file = file
        self._add(file_version="brain.Event:2")
        # This hides an earlier launch's points for the steps that are taken again.
        self._add(step=first_step, session_log={"status": "START"})

    def publish(self, step: int, points: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in points.items()]
        self._add(step=step, summary={"value": values})

    def close(self) -> None:
        self.file.write_what_waits()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.append(record.getvalue())


class Wandb:
    def __init__(self, folder: Path, config: Config) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("metrics.enable_wandb needs wandb. Run: pip install wandb") from None
        try:
            self.session = wandb.init(dir=folder, config=config.model_dump())
        except Exception as error:
            raise UserError(
                f"Weights & Biases did not start: {gist(error)}. Run `wandb login`, set "
                "WANDB_MODE=offline, or pass --metrics.no-enable-wandb."
            ) from None
        self.has_failed = False

    def publish(self, step: int, points: dict[str, float]) -> None:
        self._try("log", points, step=step)

    def close(self) -> None:
        self._try("finish")

    def _try(self, method: str, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(self.session, method)(*args, **kwargs)
        except Exception as error:
            if not self.has_failed:
                log.warning("Weights & Biases fails with %s. The run goes on.", gist(error))
            self.has_failed = True
