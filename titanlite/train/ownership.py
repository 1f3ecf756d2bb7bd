"""Which run a checkpoint belongs to. A job resumes and deletes only its own."""

import contextlib
from pathlib import Path
from typing import Any

from titanlite.checkpoint.weights import Checkpoint
from titanlite.config.load import read_json
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.metrics import earlier, records


def check_owner(config: Config, checkpoint: Checkpoint, saved_settings: dict[str, Any]) -> None:
    """Refuse a checkpoint in the job's `checkpoint.folder` that another run saved there."""
    run, folder = records.run_folder(config).resolve(), checkpoint.path.parent
    owner = checkpoint.state.get("run", {})  # The first release recorded none.
    their_folder = Path(owner.get("folder") or saved_settings["job.dump_folder"]).expanduser()
    settings = config.checkpoint
    if settings.take_over or settings.load_only:
        return
    if run in (folder.resolve().parent, their_folder.resolve()):
        return
    # With the run's records here and no longer there, it has moved. With both, this is a copy.
    if _holds_run(run, owner) and not _holds_run(their_folder, owner):
        return
    raise UserError(
        f"{folder} holds the checkpoints of another run, the one in {their_folder}.\n"
        "For a new run, change checkpoint.folder. To go on with that one, set job.dump_folder to "
        "its folder, or pass --checkpoint.take_over to move it here."
    )


def _holds_run(folder: Path, owner: dict[str, Any]) -> bool:
    with contextlib.suppress(UserError):
        facts = read_json(earlier.records_of_checkpoints(folder) / records.RUN)
        return facts.get("run_id") == owner.get("id")
    return False
