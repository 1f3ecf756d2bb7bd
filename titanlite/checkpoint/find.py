"""Opens a MODEL: a run folder, a checkpoint, a Hugging Face or PEFT folder, or a Hub name."""

import contextlib
import logging
import os
import tomllib
from collections.abc import Callable
from pathlib import Path

from titanlite import hub
from titanlite.checkpoint import store, torchtitan_numerics
from titanlite.checkpoint.adapted import from_checkpoint
from titanlite.checkpoint.base import places
from titanlite.checkpoint.index import METADATA
from titanlite.checkpoint.peft import PEFT_CONFIG, from_peft
from titanlite.checkpoint.safetensor_files import SHARDED, has_safetensors
from titanlite.checkpoint.torchtitan import TorchtitanDcp, TorchtitanHf
from titanlite.checkpoint.weights import Checkpoint, HuggingFace, WeightSource
from titanlite.config.load import read_json, read_text
from titanlite.data.tokenizer import HUB_FILES
from titanlite.errors import UserError, refuse_address, refuse_unknown_home
from titanlite.models import read_hf_config
from titanlite.models.family import Family
from titanlite.nn.config import ModelConfig

log = logging.getLogger(__name__)

OPT_IN_METADATA = "metadata.pkl"
"""It marks the format of torchtitan 0.4's TorchCheckpointingManager."""


def find_model(model: str, check: Callable[[Path], list[str]] = store.damage) -> Path:
    """Return the folder that holds the weights, fetching it or checking its checksums."""
    refuse_address("the model", model)
    refuse_unknown_home("the model", model)
    path = Path(model).expanduser()
    if not path.exists() and hub.is_hub_name(model):
        return hub.download_model(model, ["*.json", "*model*.safetensors", *HUB_FILES])
    if not path.is_dir():
        raise UserError(
            f"{model} is not a folder. Give a run folder, a checkpoint, a Hugging Face folder or a "
            "Hub name."
        )
    if store.is_ours(path):
        if problems := check(path):
            raise UserError(
                f"{path} is damaged: {'; '.join(problems[:3])}. Use an earlier checkpoint."
            )
        return path
    for folder in (path, path / _checkpoint_folder(path)):
        if steps := store.saved_steps(folder):
            if not any(store.is_ours(folder / f"step-{step}") for step in steps):
                return _newest_finished([folder / f"step-{step}" for step in steps])
            return store.newest_whole(folder, steps, check)
    if holds_weights(path):
        return path
    raise UserError(
        f"{model} holds no checkpoint and no config.json. Training saves one with --checkpoint.enable."
    )


def open_model(
    path: Path, expected: tuple[Family, ModelConfig] | None = None, base: str | None = None
) -> WeightSource:
    """Open a folder that `find_model` returned. `base` names the weights that its adapters need."""
    if store.is_ours(path):
        checkpoint = Checkpoint(path)
        if checkpoint.state.get("lora"):
            return from_checkpoint(checkpoint, find_base(checkpoint, base))
        return checkpoint
    if (path / PEFT_CONFIG).exists():
        base_name = base or read_json(path / PEFT_CONFIG).get("base_model_name_or_path")
        return from_peft(path, _open_base(path, base_name, expected))
    has_config = (path / "config.json").exists()
    is_dcp = (path / METADATA).exists() and not has_safetensors(path)
    if has_config and not (is_dcp or (path / SHARDED).is_dir()):
        return HuggingFace(path)
    if not (is_dcp or has_safetensors(path)):
        raise UserError(
            f"{path} is in the pickled format of torchtitan's TorchCheckpointingManager, which is not "
            "read. Have torchtitan save it with last_save_in_hf, or with its CheckpointManager."
        )
    model = read_hf_config(path) if has_config else expected
    if model is None:
        raise UserError(
            f"{path} has no config.json, as a torchtitan checkpoint does not record its model. Train "
            "from it with --checkpoint.initial_load_path, or put its config.json and tokenizer there."
        )
    source = TorchtitanDcp(path, *model) if is_dcp else TorchtitanHf(path, *model)
    # A job compares its own settings, once the weights have been found to fit.
    if expected is None:
        for note in torchtitan_numerics.differences(source, source.family, source.config, None):
            log.warning("%s", note)
    return source


def find_base(adapters: Checkpoint, named: str | None) -> WeightSource:
    """Return the weights that have the fingerprint which a LoRA run recorded."""
    record, seen = adapters.state["lora"], {}
    expected = adapters.family, adapters.config
    for place in places(adapters, named):
        may_be_on_hub = place in (record["base"], named) and hub.is_hub_name(place)
        if not (Path(place).expanduser().exists() or may_be_on_hub):
            continue
        try:
            found = _open_base(adapters.path, place, expected)
        except UserError as error:
            seen[Path(place).resolve()] = str(error)
            continue
        if (path := found.path.resolve()) not in seen:
            if found.fingerprint == record["base_fingerprint"]:
                return found
            seen[path] = f"{found.path} holds other weights."
    raise UserError(
        "\n".join(
            [
                f"the adapters in {adapters.path} need their base, which was {record['base']}.",
                *(seen.values() or [f"{named or 'It'} is not there."]),
                "Name its place with --base. To train, name it in checkpoint.initial_load_path.",
            ]
        )
    )


def _open_base(
    adapters: Path, base: object, expected: tuple[Family, ModelConfig] | None
) -> WeightSource:
    try:
        if (path := find_model(str(base))).resolve() == adapters.resolve():
            raise UserError("they name themselves.")
        return open_model(path, expected)
    except UserError as error:
        raise UserError(
            f"{adapters} holds adapters, and their base cannot be opened: {error}"
        ) from None


def holds_weights(folder: Path) -> bool:
    markers = ("config.json", PEFT_CONFIG, METADATA, OPT_IN_METADATA)
    return any((folder / name).exists() for name in markers) or has_safetensors(folder)


def _newest_finished(steps: list[Path]) -> Path:
    """torchtitan writes into a step's folder directly, so a killed run leaves an unfinished one."""
    for step in reversed(steps):
        if (step / SHARDED).is_dir() and not any(step.glob("*.safetensors")):
            log.warning("%s may be unfinished. If it does not fit, name an earlier step.", step)
        if holds_weights(step):
            return step
        log.warning("%s is skipped, since its save did not finish.", step)
    raise UserError(f"{steps[0].parent} holds no finished checkpoint. Use another run.")


def _checkpoint_folder(run: Path) -> str:
    for name in ("config.resolved.toml", "config.toml"):
        with contextlib.suppress(UserError, KeyError, tomllib.TOMLDecodeError):
            return os.path.expanduser(tomllib.loads(read_text(run / name))["checkpoint"]["folder"])
    return "checkpoint"
