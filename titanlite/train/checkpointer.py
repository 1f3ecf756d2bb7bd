"""When checkpoints are saved, what goes into them, and how a save runs in the background."""

import contextlib
import json
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from titanlite.checkpoint import store
from titanlite.checkpoint.export import export, hf_config
from titanlite.checkpoint.find import open_model
from titanlite.checkpoint.shard_writer import ShardWriter
from titanlite.checkpoint.stateful import Stateful, split
from titanlite.checkpoint.weights import BALANCING_BIAS, IS_BUILT_IN
from titanlite.config.render import to_toml
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import RunFailure, UserError
from titanlite.metrics import records
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.runtime.device import synchronize
from titanlite.train.job import Job, checkpoint_folder
from titanlite.train.used_plugins import plugin_records
from titanlite.transforms.lora import is_adapter

log = logging.getLogger(__name__)


def changes_under_lora(name: str) -> bool:
    return is_adapter(name) or name.endswith(BALANCING_BIAS)


def saves_checkpoints(job: Job) -> bool:
    return job.config.checkpoint.enable and not job.config.checkpoint.load_only


def check_last_save(job: Job) -> None:
    """Refuse now an export that would fail after the last step."""
    if saves_checkpoints(job) and job.config.checkpoint.last_save_in_hf:
        hf_config(job.family, job.model)
        moves_bias = job.config.moe.bias_update_rate and job.model.moe_layers
        if moves_bias and not job.family.has_balancing_bias(job.model):
            raise UserError(
                "checkpoint.last_save_in_hf cannot hold this model's balancing bias. Pass "
                "--checkpoint.no-last-save-in-hf or, in a new run, set moe.bias_update_rate = 0."
            )


class Checkpointer:
    """Saves the model's weights and the state of `parts`, of which it knows only the protocol."""

    def __init__(
        self,
        job: Job,
        world: World,
        model: nn.Module,
        parts: Sequence[Stateful],
        tokenizer: Tokenizer,
        facts: dict[str, Any],
        step_records: records.StepRecords,
    ) -> None:
        """`facts` are further values for state.json, which no step changes."""
        self.job, self.world, self.model = job, world, model
        self.parts, self.tokenizer, self.facts = parts, tokenizer, facts
        self.step_records = step_records
        self.settings, self.folder = job.config.checkpoint, checkpoint_folder(job.config)
        self.enabled = saves_checkpoints(job)
        # A background save talks while training does, so it has a group of its own.
        self.writer = ShardWriter(world.new_patient_group()) if self.enabled else None
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.staged: dict[str, Tensor] = {}
        self.claims = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.enabled:
            self._state_of_parts()  # State that cannot be saved is refused before any work is done.
            self._check_export()
        run = records.run_folder(self.job.config).resolve()
        if self.enabled and not self.folder.resolve().is_relative_to(run):
            self.claims.enter_context(records.claimed(self.folder, self.world, "checkpoint.folder"))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self.claims:
            if error is None:
                self.wait()
            # After a failure, another rank may never join a save under way.
            self.thread.shutdown(wait=error is None or self.world.layout.ranks == 1)

    @property
    def failed(self) -> bool:
        pending = self.pending
        return pending is not None and pending.done() and pending.exception() is not None

    def is_due(self, step: int) -> bool:
        first = step == 1 and self.settings.enable_first_step_checkpoint
        return first or step % self.settings.interval == 0 or self.is_kept(step)

    def is_kept(self, step: int) -> bool:
        """Whether `checkpoint.keep_every` keeps that step's save for good."""
        every, training = self.settings.keep_every, self.job.config.training
        ends_a_phase = any(phase.start_step == step + 1 for phase in training.phases)
        return every is not None and (step % every == 0 or ends_a_phase or step == training.steps)

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    @torch.no_grad()
    def save(self, step: int, last: bool, purge: bool) -> None:
        """Save the state after `step`. The run's `last` save never runs in the background."""
        if not self.enabled:
            return
        start = time.perf_counter()
        try:
            self.wait()
        except RunFailure as failure:
            log.warning("A save in the background failed, so this one blocks: %s", failure)
            last = True
        finished = step == self.job.config.training.steps
        model_only = finished and self.settings.last_save_model_only
        tensors, values = self._state_of_parts()
        tensors = self._weights(model_only) | ({} if model_only else tensors)
        files = (
            self._files(values | {store.KEPT: self.is_kept(step)}, model_only)
            if self.world.rank == 0
            else {}
        )
        target = self.folder / f"step-{step}"
        if last or self.settings.async_mode == "disabled":
            self._write(target, tensors, files, purge and not model_only, start)
        else:
            staged = self._stage(tensors)
            self.pending = self.thread.submit(self._write, target, staged, files, purge, start)
        if finished and self.settings.last_save_in_hf:
            self.world.on_first(lambda: export_last(self.job, target, self.tokenizer))

    def _check_export(self) -> None:
        """`check_last_save` knows neither the tokenizer nor the weights that the run starts from."""
        if not self.settings.last_save_in_hf:
            return
        self.world.on_first(lambda: bool(hugging_face_files(self.tokenizer)))
        biases = [t for name, t in self.model.state_dict().items() if name.endswith(BALANCING_BIAS)]
        has_bias = any(self.world.gather(any(bool(local(bias).any()) for bias in biases)))
        if has_bias and not self.job.family.has_balancing_bias(self.job.model):
            raise UserError(
                "the weights that this run starts from have a balancing bias, which this model's "
                "Hugging Face class cannot hold. Pass --checkpoint.no-last-save-in-hf."
            )

    def _state_of_parts(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return this rank's tensors and all ranks' values, which differ between pipeline stages."""
        tensors: dict[str, Tensor] = {}

        def own_values() -> dict[str, Any]:
            own, values = split({k: v for part in self.parts for k, v in part.state_dict().items()})
            tensors.update(own)
            return values

        values = _merged(self.world.on_each(own_values))
        if self.world.layout.ranks > 1:  # Of a tensor that is not sharded, one rank's is saved.
            plain = {key: t for key, t in tensors.items() if not isinstance(t, DTensor)}
            _merged(self.world.distinct({key: t.double().sum().item() for key, t in plain.items()}))
        return tensors, values

    def _weights(self, in_export_dtype: bool) -> dict[str, Tensor]:
        """LoRA's frozen base is not saved again."""
        dtype, weights = getattr(torch, self.settings.export_dtype), {}
        for name, tensor in self.model.state_dict().items():
            if not self.job.config.lora.rank or changes_under_lora(name):
                keeps_dtype = name.endswith(BALANCING_BIAS) or not tensor.is_floating_point()
                is_cast = in_export_dtype and not keeps_dtype
                weights[f"model.{name}"] = tensor.to(dtype) if is_cast else tensor
        return weights

    def _files(self, values: dict[str, Any], model_only: bool) -> dict[str, str]:
        job = self.job
        state = {
            "format_version": store.FORMAT_VERSION,
            "family": job.family.name,
            IS_BUILT_IN: not job.family.is_registered,
            "shape": job.model.model_dump(),
            "model_only": model_only,
            "plugins": plugin_records(job),
            **self.facts,
            **values,
        }
        return {
            store.STATE: json.dumps(state, indent=1),
            "config.toml": to_toml(job.config),
            **self.step_records.unwritten(),
            **{f"tokenizer/{name}": text for name, text in self.tokenizer.files().items()},
        }

    def _stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy to host buffers, kept between saves, so that the next step cannot change the save."""
        device = self.world.device
        pin = self.settings.async_mode == "async_with_pinned_mem" and device.type == "cuda"
        for name, tensor in tensors.items():
            if name not in self.staged or self.staged[name].shape != tensor.shape:
                self.staged[name] = torch.empty_like(tensor, device="cpu", pin_memory=pin)
            local(self.staged[name]).copy_(local(tensor), non_blocking=pin)
        synchronize(device)
        return {name: self.staged[name] for name in tensors}

    def _write(
        self,
        target: Path,
        tensors: dict[str, Tensor],
        files: dict[str, str],
        purge: bool,
        start: float,
    ) -> None:
        assert self.writer is not None
        first = self.world.rank == 0
        if first:  # Records must be at least as durable as the checkpoint that resumes them.
            records.flush_steps(records.run_folder(self.job.config))
        store.save(target, tensors, files, self.writer)
        log.info("Saved %s in %.1f s.", target, time.perf_counter() - start)
        if first and purge:
            store.purge(
                self.folder, self.settings.keep_latest_k, self.facts["run"]["id"], self.is_kept
            )
        torch.distributed.barrier(self.writer.group)


def export_folder(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}-hf")


def export_last(job: Job, checkpoint: Path, tokenizer: Tokenizer) -> None:
    out = export_folder(checkpoint)
    if out.exists():
        store.set_aside(out, "superseded")
    dtype = getattr(torch, job.config.checkpoint.export_dtype)
    export(open_model(checkpoint), tokenizer, out, dtype)
    log.info("Exported %s.", out)


def _merged(values_by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the ranks' values, and warn of those on which they disagree."""
    merged: dict[str, Any] = {}
    differing = set()
    for values in values_by_rank:
        for key, value in values.items():
            if json.dumps(merged.setdefault(key, value)) != json.dumps(value):
                differing.add(key)
    if differing:
        log.warning(
            f"The ranks disagree on {min(differing)}, and on {len(differing) - 1} more. A resume "
            "gives all of them one rank's. Keep what differs between ranks in DTensors."
        )
    return merged
