"""Where a run starts: from its own last checkpoint, from another model's weights, or afresh."""

import contextlib
import hashlib
import logging
import os
import tomllib
import uuid
from pathlib import Path
from typing import Any

from titanlite import hub
from titanlite.checkpoint import store, torchtitan_numerics
from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.find import find_base, find_model, holds_weights, open_model
from titanlite.checkpoint.mtp_layers import layer_of
from titanlite.checkpoint.stateful import Stateful, check_all_read, restore
from titanlite.checkpoint.weights import Checkpoint, WeightSource
from titanlite.config import keys
from titanlite.config.launches import OF_A_LAUNCH
from titanlite.config.load import read_text
from titanlite.data.formats import BY_NAME
from titanlite.data.skips import Ranges
from titanlite.data.timeline import Past, Position
from titanlite.errors import UserError
from titanlite.metrics import earlier
from titanlite.metrics.reading import read_launches
from titanlite.metrics.records import run_folder
from titanlite.models.hf import ROPE_ARGS
from titanlite.nn.decoder import Decoder
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import locate
from titanlite.train.batches import BatchSource
from titanlite.train.checkpointer import changes_under_lora, export_folder
from titanlite.train.data_hashes import HASHES
from titanlite.train.job import Job, checkpoint_folder
from titanlite.train.ownership import check_owner
from titanlite.train.phases import overridden_keys
from titanlite.train.resume_data import resumed_sources
from titanlite.train.resume_skips import inherited_skips
from titanlite.train.state import TrainState
from titanlite.train.used_plugins import warn_of_changed_plugins
from titanlite.transforms import lora

log = logging.getLogger(__name__)

OF_OUTPUT = ("job.", "checkpoint.", "metrics.", "profiling.", "validation.")
OF_CONTEXT = {"mask_documents", "rope_theta", "rope_scaling", "mscale", "sliding_window"}.union(
    *ROPE_ARGS.values()
)
"""The model's keys that a branch may change, as for a longer context. No weight depends on them."""


class ResumePlan:
    """It is made from the files alone, before any data is read or any model is built."""

    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world, self.folder = job, world, checkpoint_folder(job.config)
        self.damaged: list[Path] = []
        self.weights: WeightSource | None = None
        self.resumed: Checkpoint | None = None
        """It is set if the optimizer and the position in the data are taken up too."""

        config, settings = job.config, job.config.checkpoint
        steps = world.on_first(lambda: store.saved_steps(self.folder))
        self.in_place = bool(steps)
        initial = settings.initial_load_path or (
            config.model.hf_assets_path if settings.initial_load_in_hf else None
        )
        if steps or settings.load_step != -1:
            path = store.newest_whole(self.folder, self._candidates(steps), self._damage)
            self.weights = self.resumed = resumed = Checkpoint(path)
            world.on_first(lambda: check_owner(config, resumed, self._settings_before()))
        elif initial:
            self.weights = self._open(initial)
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
            self._check_model(self.weights)
        self.lora = self._open_base(initial) if config.lora.rank else None
        """What a checkpoint records of the adapters and their base."""
        self._check_adapters()
        own = self.resumed.state.get("run", {}) if self.resumed and self.in_place else {}
        self.run = {
            "id": own.get("id") or world.on_first(lambda: uuid.uuid4().hex),
            "folder": str(run_folder(config).resolve()),
            "went_back": self._going_back(),
        }
        """What a checkpoint records of its run."""

    @property
    def past(self) -> Past:
        return Past.of(self.resumed.state) if self.resumed else Past()

    @property
    def position(self) -> Position:
        return self.past.position

    @property
    def inherited_settings(self) -> dict[str, Any]:
        """Return what a resumed run keeps of its checkpoint, where its config leaves that open."""
        if self.resumed is None:
            return {}
        config, state, settings = self.job.requested, self.resumed.state, {}
        if config.training.global_batch_size == -1:  # Whatever the number of ranks is now.
            rows = state["global_batch_size"] if self.in_place else self.past.stretches[-1].rows
            settings["training.global_batch_size"] = rows
        read_by_name = self._settings_before().get("training.input_format") == BY_NAME
        if read_by_name and not (config.training.input_format or config.checkpoint.allow_new_data):
            settings["training.input_format"] = BY_NAME
        return settings

    @property
    def was_compiled(self) -> bool | None:
        """It is None if no run is resumed."""
        if self.resumed is None:
            return None
        # Checkpoints from before the state had this key say it in their config.
        configured = self._settings_before().get("compile.enable", False)
        return self.resumed.state.get("compiled", configured)

    @property
    def kernels(self) -> dict[str, Any] | None:
        """The resumed run's choice of backends, if its checkpoint records one."""
        return self.resumed.state.get("kernels", {}) if self.resumed else None

    def restore_position(self, batches: BatchSource) -> None:
        if self.resumed is None:
            batches.begin()
        else:
            before = self._settings_before()
            known = resumed_sources(batches, self.resumed, before, is_branch=not self.in_place)
            if known:  # On new data, the old numbers of rows mean nothing.
                batches.pass_over(self._skips(before.get("training.skip_rows", [])))
            batches.begin(known)

    def is_stored(self, name: str) -> bool:
        """Whether the weights have this tensor. A run may add layers of multi-token prediction."""
        return self.weights is not None and (
            layer_of(name) < self.job.model.n_layers + self.weights.config.mtp_layers
        )

    def load_weights(self, model: Decoder) -> None:
        def load() -> None:
            if self.weights is not None:
                self.weights.load_into(
                    model, locate, lambda name: self.is_stored(name) and not lora.is_adapter(name)
                )
            if self.resumed is not None and self.lora:
                self.resumed.load_into(model, locate, changes_under_lora)

        self.world.on_each(load)

    def restore_state(self, state: TrainState) -> None:
        """Create the callbacks, and take up all that a resumed run had besides its weights."""
        resumed = self.resumed
        has_updated = resumed is not None and resumed.state["optimizer_updates"]
        if has_updated and any(self.world.gather(state.optimizer.create_state())):
            self.load_weights(state.model)
        self.world.on_each(state.callbacks.create)
        if resumed is None:
            if self.weights is not None:
                log.info("Starting from the weights in %s.", self.weights.path)
                self._compare_with_torchtitan(self.weights, state.job)
            return
        before = keys.defaults() | self._settings_before()
        callbacks = state.callbacks.states()
        saved = [callbacks[name] for name in callbacks if name in before["training.callbacks"]]
        parts: list[Stateful] = [*state.saved_parts, *saved]
        read = self.world.on_each(lambda: [key for p in parts for key in restore(p, resumed)])
        prefixes = ["optimizer", *(callback.prefix for callback in saved)]
        known = {key for of_rank in read for key in of_rank} | _state_of_frozen(state, resumed)
        check_all_read(resumed, prefixes, known)
        log.info("Resuming from %s.", resumed.path)
        if not self.in_place:
            log.info("This is a branch: it keeps the optimizer and the positions in the data.")
        warn_of_changed_plugins(state.job, resumed.state.get("plugins", []))
        if changes := self.changed_settings(state.job):
            log.warning("Changed since that checkpoint: %s.", changes)
        self._warn_of_overridden_changes(state.job, before)

    def changed_settings(self, job: Job) -> str:
        # A key that is newer than the checkpoint has not changed if it is at its default.
        before = _without_unset(keys.defaults()) | self._settings_before()
        now = keys.flatten(job.config.model_dump(mode="json", exclude_none=True))
        if job.config.checkpoint.load_only:  # How it logs and saves is no part of the run.
            before, now = (
                {key: value for key, value in each.items() if not key.startswith(OF_OUTPUT)}
                for each in (before, now)
            )
        return keys.changes(before, now)

    def clear_later_checkpoints(self) -> None:
        """The steps after the one resumed will be saved anew. What is there now is kept aside."""
        for step in store.saved_steps(self.folder):
            if step > self.position.step:
                path = self.folder / f"step-{step}"
                moved = store.set_aside(path, "damaged" if path in self.damaged else "superseded")
                log.warning("%s is now %s.", path, moved.name)
                if export_folder(path).exists():
                    store.set_aside(export_folder(path), "superseded")

    def _warn_of_overridden_changes(self, job: Job, before: dict[str, Any]) -> None:
        now = keys.flatten(job.config.model_dump(mode="json", exclude_none=True))
        step = self.position.step + 1
        for key, entry in overridden_keys(job.config.training.phases, step).items():
            if now[key] != before[key]:
                log.warning(
                    f"From here on, entry {entry} of training.phases overrides "
                    f"{'the weights of ' if key == 'training.sources' else ''}{key}. To change "
                    f"that, add an entry with start_step = {step}."
                )

    def _compare_with_torchtitan(self, weights: WeightSource, job: Job) -> None:
        if releases := weights.torchtitan_releases:
            log.info("They are read as a checkpoint of torchtitan %s.", " or ".join(releases))
        for note in self.world.on_first(
            lambda: torchtitan_numerics.differences(weights, job.family, job.model, job.config)
        ):
            log.warning("%s", note)

    def _open(self, name: str) -> WeightSource:
        return open_model(find_model(name, self._damage), (self.job.family, self.job.model))

    def _open_base(self, name: str | None) -> dict[str, Any]:
        config = self.job.config
        if name is None or not config.checkpoint.initial_load_model_only:
            raise UserError(
                "lora.rank needs weights to adapt. Set checkpoint.initial_load_path, with "
                "initial_load_model_only."
            )
        expected, resumed, fingerprint = (self.job.family, self.job.model), self.resumed, None
        record = resumed.state.get("lora") if resumed else None
        # Each node fetches a base on the Hub into a cache of its own.
        if resumed and record and not (record["base"] == name and hub.is_hub_name(name)):
            path = self.world.on_first(lambda: find_base(resumed, name).path)
            self.weights = open_model(path, expected)
            fingerprint = record["base_fingerprint"]
        elif resumed or self.weights is None:
            self.weights = self._open(name)
        base = self.weights
        assert base is not None
        base.was_adapted = bool(record)
        is_local = Path(name).expanduser().exists() or not hub.is_hub_name(name)
        if isinstance(base, Adapted):
            raise UserError(f"{name} holds adapters itself. Export it merged, and adapt that.")
        return {
            "rank": config.lora.rank,
            "scale": lora.scale(config.lora),
            "targets": sorted(config.lora.targets),
            "base": str(base.path.resolve()) if is_local else name,
            "base_relative": os.path.relpath(base.path.resolve(), self.folder.resolve()),
            "base_fingerprint": fingerprint or self.world.on_first(lambda: base.fingerprint),
        }

    def _skips(self, saved: Ranges) -> Ranges:
        """The run's last launch has the latest word on those ahead: it may have ended unsaved."""
        config, folder = self.job.requested, run_folder(self.job.config)
        asked, ahead = config.training.skip_rows, saved
        if config.checkpoint.load_only and asked is not None:
            ahead = []
        elif self.in_place and not config.checkpoint.load_only:
            launches = self.world.on_first(
                lambda: read_launches(earlier.records_of_checkpoints(folder))
            )
            ahead = launches[-1]["config"]["training"].get("skip_rows", []) if launches else saved
        return inherited_skips(asked, saved, ahead, self.position.row)

    def _settings_before(self) -> dict[str, Any]:
        assert self.resumed is not None
        settings = keys.flatten(tomllib.loads(read_text(self.resumed.path / "config.toml")))
        is_first_release = HASHES not in self.resumed.state
        return settings | ({"training.input_format": BY_NAME} if is_first_release else {})

    def _damage(self, checkpoint: Path) -> list[str]:
        share = slice(self.world.rank, None, self.world.layout.ranks)
        found = self.world.gather(store.damage(checkpoint, share))
        problems = list(dict.fromkeys(problem for each in found for problem in each))
        if problems:
            self.damaged.append(checkpoint)
        return problems

    def _going_back(self) -> str | None:
        """Name a return to an earlier step by that step, and by the settings that it trains with."""
        config = self.job.requested
        if config.checkpoint.load_step == -1:
            return None
        settings = keys.flatten(config.model_dump(mode="json", exclude_defaults=True))
        trained = sorted(item for item in settings.items() if not item[0].startswith(OF_A_LAUNCH))
        digest = hashlib.sha256(repr(trained).encode()).hexdigest()[:16]
        return f"{config.checkpoint.load_step}/{digest}"

    def _has_gone_back(self, steps: list[int]) -> bool:
        def recorded() -> set[str | None]:
            found = set()
            for step in steps:
                with contextlib.suppress(UserError):
                    state = store.read_state(self.folder / f"step-{step}")
                    if state["model_only"] and step < self.job.config.training.steps:
                        return set()  # Nothing can go on from there but by going back.
                    found.add(state.get("run", {}).get("went_back"))
            return found

        asked = None if self.job.config.checkpoint.load_only else self._going_back()
        return asked is not None and asked in self.world.on_first(recorded)

    def _candidates(self, steps: list[int]) -> list[int]:
        settings = self.job.config.checkpoint
        if settings.enable and self._has_gone_back(steps):
            log.info("The run has gone back to step %d already, so it goes on.", settings.load_step)
            return steps
        if settings.load_step != -1 and settings.load_step not in steps:
            raise UserError(
                f"checkpoint.load_step = {settings.load_step}, but {self.folder} has the steps "
                f"{steps}. Choose one, or -1."
            )
        if not settings.enable:
            raise UserError(
                f"{self.folder} holds an earlier run's checkpoints. Resume it with "
                "--checkpoint.enable, or choose another job.dump_folder."
            )
        paths = [self.folder / f"step-{step}" for step in steps]
        if not any(map(store.is_ours, paths)) and any(map(holds_weights, paths)):
            raise UserError(
                f"{self.folder} holds torchtitan's checkpoints. To start from their weights, choose "
                f"another job.dump_folder and set checkpoint.initial_load_path = {str(self.folder)!r}."
            )
        return steps if settings.load_step == -1 else [settings.load_step]

    def _check_model(self, weights: WeightSource) -> None:
        differences = weights.config.differences(self.job.model)
        if self.resumed:
            weights.refuse_stand_in(self.job.family)
        else:
            if weights.was_registered and self.job.family.yields:
                log.warning(
                    f"{weights.path} was saved under a registered family {weights.family_name!r}. "
                    f"This run takes its weights into the built-in {self.job.family.name}."
                )
            differences.pop("mask_documents", None)
        changes = ", ".join(
            f"{name} was {old!r} and is {new!r}" for name, (old, new) in differences.items()
        )
        is_allowed = not self.in_place and differences.keys() <= OF_CONTEXT
        if changes and self.resumed and not is_allowed:
            raise UserError(
                f"{weights.path} is of another model: {changes}.\nRestore the [model] section, or "
                "start afresh in another job.dump_folder."
            )
        if weights.config.mtp_layers < self.job.model.mtp_layers and self.job.config.lora.rank:
            raise UserError(
                f"{weights.path} has {weights.config.mtp_layers} layer(s) of multi-token prediction, "
                "and LoRA cannot train new ones. Set model.args.mtp_layers to that."
            )
        if changes:
            log.warning("The model differs from the one in %s: %s.", weights.path, changes)
        for problem in self.job.model.unbuilt():
            log.warning("The model is built as it was stored: %s.", problem)
        has_steps_left = self.position.step < self.job.config.training.steps
        if self.resumed and self.resumed.state["model_only"] and has_steps_left:
            if not self.in_place:
                raise UserError(
                    f"{weights.path} holds only weights. Set checkpoint.initial_load_model_only = "
                    "true, or branch from a checkpoint that has its optimizer."
                )
            raise UserError(
                f"{weights.path} holds only weights, because of checkpoint.last_save_model_only. "
                "Resume an earlier one with checkpoint.load_step, or start a new run from it with "
                "checkpoint.initial_load_path."
            )

    def _check_adapters(self) -> None:
        if self.resumed is None:
            return
        before = self.resumed.state.get("lora")
        if changes := keys.changes(_without_path(before), _without_path(self.lora)):
            raise UserError(
                f"{self.resumed.path} was trained with other adapters or on another base: {changes}.\n"
                "Restore [lora] and the base model, or start afresh in another job.dump_folder."
            )


def _state_of_frozen(state: TrainState, resumed: Checkpoint) -> set[str]:
    """Return the optimizer's stored keys for weights that this job no longer trains."""
    trained, stored = set(state.collector.names), resumed.tensors.shapes
    weights = {key: key.removeprefix("optimizer.").rpartition(".")[0] for key in stored}
    frozen = {k: name for k, name in weights.items() if f"model.{name}" in stored}
    frozen = {key: name for key, name in frozen.items() if name not in trained}
    if frozen:
        count = len(set(frozen.values()))
        log.warning("%d tensor(s) are frozen from here on, and lose the optimizer's state.", count)
    return set(frozen)


def _without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _without_path(record: dict[str, Any] | None) -> dict[str, Any]:
    places = ("base", "base_relative")
    return {f"lora {key}": value for key, value in (record or {}).items() if key not in places}
