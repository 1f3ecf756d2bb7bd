"""TensorBoard's files, one for each launch, and the completion of those that a full disk cut short."""

import base64
import os
import socket
import time
from pathlib import Path
from typing import Any

from titanlite.metrics.appended import AppendedFile


class EventFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: list[AppendedFile] = []

    def new(self) -> AppendedFile:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.files.append(AppendedFile(self.folder / name))
        return self.files[-1]

    def unwritten(self) -> dict[str, Any]:
        """Return the bytes that each file still waits for, and where they belong, as JSON values."""
        for file in self.files:
            file.write_what_waits()
        return {
            file.path.name: {
                "offset": file.size() if file.whole_bytes is None else file.whole_bytes,
                "bytes": base64.b64encode(file.unwritten).decode(),
            }
            for file in self.files
            if file.unwritten
        }

    def catch_up(self, unwritten: dict[str, Any]) -> None:
        """The launch that left these may have written some of them afterwards, or all."""
        for name, held in unwritten.items():
            file = AppendedFile(self.folder / Path(name).name)
            written = max(0, file.size() - held["offset"])
            file.append(base64.b64decode(held["bytes"])[written:])
            self.files.append(file)
