"""Whole runs through the command line, in this process and on a short text."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

from tests.support.jobs import flags
from titanlite.cli import main

TEXT = "".join(f"{n} squared is {n * n}, and cubed is {n**3}.\n" for n in range(200))


class Said(NamedTuple):
    status: int
    out: str
    err: str


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Said(status, out.getvalue(), err.getvalue())


def job(folder, *more, family="gpt_oss"):
    """Flags for three small steps into `folder`. The text is written beside it."""
    text = Path(folder).parent / "text.txt"
    if not text.exists():
        text.write_text(TEXT)
    own = [f"--job.dump_folder={folder}", f"--training.dataset_path={text}", "--training.steps=3"]
    return flags(family, *own, "--lr_scheduler.warmup_steps=1", *more)


def train(folder, *more, family="gpt_oss"):
    said = command("train", *job(folder, *more, family=family))
    assert said.status == 0, said.err
    return said


def scalars(folder):
    """A run's TensorBoard points, by tag and step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {t: {e.step: e.value for e in events.Scalars(t)} for t in events.Tags()["scalars"]}
