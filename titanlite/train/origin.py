"""Where a run starts: from its own last checkpoint, from another model's weights, or afresh."""

import logging
import tomllib
from pathlib import Path
from typing import Any

import torch

from titanlite.checkpoint import store
from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.find import find_model, open_model
from titanlite.checkpoint.stored import Checkpoint, Stored
from titanlite.config import keys
from titanlite.config.load import read_text
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn import lora
from titanlite.parallel.shards import locate
from titanlite.parallel.world import World
from titanlite.train.feed import Feed, Position
from titanlite.train.saver import changes_under_lora, checkpoint_folder, data_identity, moments
from titanlite.train.trainee import Trainee

log = logging.getLogger(__name__)


class Origin:
    def __init__(self, config: Config, world: World) -> None:
        self.world, self.folder = world, checkpoint_folder(config)
        self.damaged: list[Path] = []
        self.weights: Stored | None = None
        self.resumed: Checkpoint | None = None
        """Set if the optimizer and the position in the data are taken up too."""

        settings = config.checkpoint
        steps = world.on_first(lambda: store.saved_steps(self.folder))
        self.in_place = bool(steps)
        initial = settings.initial_load_path or (
            config.model.hf_assets_path if settings.initial_load_in_hf else None
        )
        if steps or settings.load_step != -1:
            path = store.newest_whole(self.folder, self._candidates(config, steps), self._damage)
            self.weights = self.resumed = Checkpoint(path)
        elif initial:
            self.weights = open_model(find_model(initial, self._damage), resolve(config.model))
            if not settings.initial_load_model_only:
                if not isinstance(self.weights, Checkpoint):
                    raise UserError(
                        f"only weights can be read from {initial}. Set "
                        "checkpoint.initial_load_model_only = true."
                    )
                self.resumed = self.weights
        elif Path(config.model.flavor, "config.json").exists() or "/" in config.model.flavor:
            log.warning(
                "model.flavor gives the shape only. To start from weights, set "
                "checkpoint.initial_load_path."
            )
        if self.weights is not None:
            self._check_model(config, self.weights)
        self.lora = self._open_base(config, initial) if config.lora.rank else None
        """What a checkpoint records of the adapters and their base."""
        before = self.resumed.state.get("lora") if self.resumed else self.lora
        if self.resumed and (changes := _changes(_without_path(before), _without_path(self.lora))):
            raise UserError(
                f"{self.resumed.path} was trained with other adapters or on another base: {changes}.\n"
                "Restore [lora] and the base model, or start afresh in another job.dump_folder."
            )

    def _open_base(self, config: Config, name: str | None) -> dict[str, Any]:
        if name is None or not config.checkpoint.initial_load_model_only:
            raise UserError(
                "lora.rank needs weights to adapt. Set checkpoint.initial_load_path, with "
                "initial_load_model_only."
            )
        if self.resumed or self.weights is None:
            self.weights = open_model(find_model(name, self._damage), resolve(config.model))
        base = self.weights
        if isinstance(base, Adapted):
            raise UserError(f"{name} holds adapters itself. Export it merged, and adapt that.")
        return {
            "rank": config.lora.rank,
            "scale": lora.scale(config.lora),
            "targets": sorted(config.lora.targets),
            "base": str(base.path.resolve()) if Path(name).expanduser().exists() else name,
            "base_fingerprint": self.world.on_first(lambda: base.fingerprint),
        }

    @property
    def position(self) -> Position:
        return Position(**self.resumed.state["position"]) if self.resumed else Position()

    def with_global_batch(self, config: Config) -> Config:
        """Left open, the global batch is the checkpoint's, whatever the number of ranks is now."""
        if self.resumed is None or config.training.global_batch_size != -1:
            return config
        return keys.updated(
            config, {"training.global_batch_size": self.resumed.state["global_batch_size"]}
        )

    @property
    def was_compiled(self) -> bool | None:
        """None if no run is resumed."""
        if self.resumed is None:
            return None
        # Checkpoints from before the state had this key say it in their config.
        configured = self._settings_before().get("compile.enable", False)
        return self.resumed.state.get("compiled", configured)

    def _settings_before(self) -> dict[str, Any]:
        assert self.resumed is not None
        return keys.flatten(tomllib.loads(read_text(self.resumed.path / "config.toml")))

    def open_feed(self, config: Config) -> Feed:
        feed = Feed(config, self.world, self.position)
        if self.resumed is None:
            return feed
        changes = _changes(
            _flat_data(self.resumed.state["data"]), _flat_data(data_identity(config, feed))
        )
        if changes and not config.checkpoint.allow_new_data:
            raise UserError(
                f"{self.resumed.path} was trained on other rows: {changes}.\n"
                "Restore the data and those settings, start afresh in another job.dump_folder, or "
                "go on with the new data by --checkpoint.allow_new_data."
            )
        if changes:
            log.warning("The data has changed (%s), so reading starts at its first row.", changes)
            feed.start = self.position._replace(row=0)
        return feed

    @torch.no_grad()
    def load(self, config: Config, trainee: Trainee) -> None:
        if self.weights is None:
            return
        self.weights.load_into(trainee.model, locate, lambda name: not lora.is_adapter(name))
        if self.resumed is None:
            log.info("Starting from the weights in %s.", self.weights.path)
            return
        if self.lora:
            self.resumed.load_into(trainee.model, locate, changes_under_lora)
        for name, tensor in moments(trainee).items():
            local, region = locate(tensor)
            if local.numel():
                local.copy_(self.resumed.tensors.read(name, region))
        trainee.restore_counters(self.resumed.state)
        log.info("Resuming from %s.", self.resumed.path)
        now = keys.flatten(config.model_dump(exclude_none=True))
        if changes := _changes(_with_new_defaults(self._settings_before()), now):
            log.warning("Changed since that checkpoint: %s.", changes)

    def clear_later_checkpoints(self) -> None:
        """The steps after the one resumed will be saved anew. What is there now is kept aside."""
        for step in store.saved_steps(self.folder):
            if step > self.position.step:
                path = self.folder / f"step-{step}"
                moved = store.set_aside(path, "damaged" if path in self.damaged else "superseded")
                log.warning("%s is now %s.", path, moved.name)

    def _damage(self, checkpoint: Path) -> list[str]:
        share = slice(self.world.rank, None, self.world.layout.ranks)
        found = self.world.gather(store.damage(checkpoint, share))
        problems = list(dict.fromkeys(problem for each in found for problem in each))
        self.damaged += [checkpoint] * bool(problems)
        return problems

    def _candidates(self, config: Config, steps: list[int]) -> list[int]:
        wanted = config.checkpoint.load_step
        if wanted != -1 and wanted not in steps:
            raise UserError(
                f"checkpoint.load_step = {wanted}, but {self.folder} has the steps {steps}. Choose "
                "one, or -1."
            )
        if not config.checkpoint.enable:
            raise UserError(
                f"{self.folder} holds an earlier run's checkpoints. Resume it with "
                "--checkpoint.enable, or choose another job.dump_folder."
            )
        paths = [self.folder / f"step-{step}" for step in steps]
        if not any(map(store.is_ours, paths)) and (paths[-1] / ".metadata").exists():
            raise UserError(
                f"{self.folder} holds torchtitan's checkpoints. To start from their weights, choose "
                f"another job.dump_folder and set checkpoint.initial_load_path = {str(paths[-1])!r}."
            )
        return steps if wanted == -1 else [wanted]

    def _check_model(self, config: Config, weights: Stored) -> None:
        differences = weights.shape.differences(resolve(config.model)[1])
        if self.resumed is None:
            differences.pop("mask_documents", None)
        changes = ", ".join(
            f"{name} was {old!r} and is {new!r}" for name, (old, new) in differences.items()
        )
        if changes and self.resumed:
            raise UserError(
                f"{weights.path} is of another model: {changes}.\nRestore the [model] section, or "
                "start afresh in another job.dump_folder."
            )
        if changes:
            log.warning("The model differs from the one in %s: %s.", weights.path, changes)
        if (
            self.resumed
            and self.resumed.state["model_only"]
            and self.position.step < config.training.steps
        ):
            raise UserError(
                f"{weights.path} holds only weights, because of checkpoint.last_save_model_only. "
                "Resume an earlier one with checkpoint.load_step, or start a new run from it with "
                "checkpoint.initial_load_path."
            )


def _with_new_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """A key that is newer than the checkpoint has not changed if it is at its default."""
    return keys.flatten(Config().model_dump(exclude_none=True)) | settings


def _without_path(record: dict[str, Any] | None) -> dict[str, Any]:
    return {f"lora {key}": value for key, value in (record or {}).items() if key != "base"}


def _flat_data(identity: dict[str, Any]) -> dict[str, Any]:
    sources = {
        f"source {n}'s {k}": v
        for n, each in enumerate(identity["sources"], 1)
        for k, v in each.items()
    }
    return {key: value for key, value in identity.items() if key != "sources"} | sources


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    return ", ".join(
        f"{key} was {before.get(key, 'unset')} and is {now.get(key, 'unset')}" for key in changed
    )
