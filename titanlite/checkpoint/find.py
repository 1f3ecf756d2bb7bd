"""Opens a MODEL: a run folder, a checkpoint, a Hugging Face or PEFT folder, or a Hub name."""

import contextlib
import os
import tomllib
from collections.abc import Callable
from pathlib import Path

from titanlite import hub
from titanlite.checkpoint import store
from titanlite.checkpoint.adapted import PEFT_CONFIG, from_checkpoint, from_peft
from titanlite.checkpoint.base import places
from titanlite.checkpoint.dcp import METADATA
from titanlite.checkpoint.weights import Checkpoint, HuggingFace, Torchtitan, WeightSource
from titanlite.config.load import read_json, read_text
from titanlite.errors import UserError, refuse_address, refuse_unknown_home
from titanlite.models.family import Family
from titanlite.nn.config import ModelConfig


def find_model(model: str, check: Callable[[Path], list[str]] = store.damage) -> Path:
    """Return the folder that holds the weights, fetching it or checking its checksums."""
    refuse_address("the model", model)
    refuse_unknown_home("the model", model)
    path = Path(model).expanduser()
    if not path.exists() and hub.is_hub_name(model):
        return hub.download_model(
            model, ["*.json", "*.jinja", "*model*.safetensors", "tokenizer.model", "tiktoken.model"]
        )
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
                return folder / f"step-{steps[-1]}"
            return store.newest_whole(folder, steps, check)
    if any((path / name).exists() for name in ("config.json", PEFT_CONFIG, METADATA)):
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
    if (path / "config.json").exists():
        return HuggingFace(path)
    if expected is None:
        raise UserError(
            f"{path} is a torchtitan checkpoint, which does not record its model. Train from it with "
            "its TOML file and --checkpoint.initial_load_path."
        )
    return Torchtitan(path, *expected)


def find_base(adapters: Checkpoint, named: str | None) -> WeightSource:
    """Return the weights that have the fingerprint which a LoRA run recorded."""
    record, seen = adapters.state["lora"], {}
    for place in places(adapters, named):
        may_be_on_hub = place in (record["base"], named) and hub.is_hub_name(place)
        if not (Path(place).expanduser().exists() or may_be_on_hub):
            continue
        try:
            found = _open_base(adapters.path, place, (adapters.family, adapters.config))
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


def _checkpoint_folder(run: Path) -> str:
    for name in ("config.resolved.toml", "config.toml"):
        with contextlib.suppress(UserError, KeyError, tomllib.TOMLDecodeError):
            return os.path.expanduser(tomllib.loads(read_text(run / name))["checkpoint"]["folder"])
    return "checkpoint"
