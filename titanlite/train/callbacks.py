"""Plug-ins' code that runs at fixed points of a run, on every rank."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from titanlite import plugins
from titanlite.checkpoint.stateful import split
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.metrics.records import run_folder
from titanlite.metrics.step_stats import check_metric_name
from titanlite.nn.context import OWN_NAMES


class Run:
    """What a callback is given of the run."""

    def __init__(self, config: Config, model: nn.Module, rank: int) -> None:
        self.config = config
        """The config, with every automatic default resolved."""
        self.model = model
        """This rank's part of the model. Its parameters are DTensors if they are sharded."""
        self.rank = rank
        self.folder: Path = run_folder(config)
        self._logged: dict[str, float] = {}

    def log(self, name: str, value: float | Tensor) -> None:
        """Add rank 0's `value` to this step's metrics. Reading a tensor makes the host wait."""
        check_metric_name(name, OWN_NAMES)
        self._logged[name] = float(value.full_tensor() if isinstance(value, DTensor) else value)


class Callback:
    """Override any of these methods. They run with gradients off. Steps count from 1."""

    def __init__(self, run: Run) -> None:
        """Create the state here, and nothing outside the process: a plan runs this too."""
        self.run = run

    def on_start(self, step: int) -> None:
        """The weights and this callback's state are those after `step`, which is 0 in a new run."""

    def before_update(self, step: int) -> None:
        """The parameters hold their unclipped gradients. A skipped step has no update."""

    def after_update(self, step: int) -> None:
        """The parameters are new."""

    def on_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Validation has given these `metrics`."""

    def on_save(self, step: int) -> None:
        """A checkpoint is about to be saved."""

    def on_end(self, step: int) -> None:
        """The run is complete, or was asked to stop. Its last checkpoint is saved."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs: tensors, dicts of tensors, and JSON values.

        A DTensor is saved from all of its shards. Anything else must be the same on every rank.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the values. The tensors that `state_dict` returned are already filled in place."""


class Callbacks:
    """The job's callbacks, as one."""

    def __init__(self, config: Config, model: nn.Module, rank: int) -> None:
        self.run = Run(config, model, rank)
        self.by_name: dict[str, Callback] = {}

    @torch.no_grad()
    def create(self) -> None:
        """Call this once the model has its weights."""
        names = self.run.config.training.callbacks
        self.by_name = {name: plugins.CALLBACKS[name](self.run) for name in names}

    @torch.no_grad()
    def call(self, event: str, *args: Any) -> None:
        for callback in self.by_name.values():
            getattr(callback, event)(*args)

    def take_logged(self) -> dict[str, float]:
        logged, self.run._logged = self.run._logged, {}
        return logged

    def states(self) -> dict[str, "CallbackState"]:
        return {name: CallbackState(name, callback) for name, callback in self.by_name.items()}


class CallbackState:
    """One callback's state, under its keys in a checkpoint."""

    def __init__(self, name: str, callback: Callback) -> None:
        self.prefix, self.callback = f"callbacks.{name}.", callback

    def state_dict(self) -> dict[str, Any]:
        state = {self.prefix + key: value for key, value in self.callback.state_dict().items()}
        _, values = split(state)
        if values and type(self.callback).load_state_dict is Callback.load_state_dict:
            raise UserError(
                f"{min(values)} is not a tensor, so a resume would lose it. Add a load_state_dict "
                f"to {type(self.callback).__name__} that takes it up."
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = {key: value for key, value in state.items() if key.startswith(self.prefix)}
        self.callback.load_state_dict({k.removeprefix(self.prefix): v for k, v in own.items()})
