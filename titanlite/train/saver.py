"""When checkpoints are saved, what goes into them, and how a save runs in the background."""

import contextlib
import json
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from titanlite.checkpoint import store
from titanlite.checkpoint.export import export, hf_config
from titanlite.checkpoint.find import open_model
from titanlite.checkpoint.stored import BALANCING_BIAS
from titanlite.config.render import to_toml
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.lora import is_adapter
from titanlite.parallel.shards import local
from titanlite.train import records
from titanlite.train.device import synchronize
from titanlite.train.feed import Feed
from titanlite.train.trainee import Trainee

log = logging.getLogger(__name__)


def checkpoint_folder(config: Config) -> Path:
    return records.run_folder(config) / Path(config.checkpoint.folder).expanduser()


def data_identity(config: Config, feed: Feed) -> dict[str, Any]:
    """All that decides what row g is."""
    return {
        "debug.seed": config.debug.seed,
        "training.seq_len": config.training.seq_len,
        "tokenizer": feed.tokenizer.fingerprint,
        "sources": feed.corpus.identity,
    }


def changes_under_lora(name: str) -> bool:
    return is_adapter(name) or name.endswith(BALANCING_BIAS)


def moments(trainee: Trainee) -> dict[str, Tensor]:
    kinds = {"exp_avg": trainee.optimizer.exp_avg, "exp_avg_sq": trainee.optimizer.exp_avg_sq}
    return {
        f"optimizer.{name}.{kind}": t for kind, each in kinds.items() for name, t in each.items()
    }


class Saver:
    def __init__(
        self,
        config: Config,
        trainee: Trainee,
        feed: Feed,
        lora: dict[str, Any] | None = None,
        compiled: bool = False,
    ) -> None:
        """`lora` describes the adapters and their base, which is not saved again.

        `compiled` is what a resume takes for an unset `compile.enable`.
        """
        self.lora, self.compiled = lora, compiled
        self.config, self.settings, self.trainee, self.feed = (
            config,
            config.checkpoint,
            trainee,
            feed,
        )
        self.folder = checkpoint_folder(config)
        self.enabled = self.settings.enable and not self.settings.load_only
        # A group of its own, since a background save talks while training does.
        self.group = trainee.world.new_patient_group() if self.enabled else None
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.staged: dict[str, Tensor] = {}
        self.claims = contextlib.ExitStack()
        if self.enabled and self.settings.last_save_in_hf:
            family, shape = resolve(config.model)
            hf_config(family, shape)
            if (
                config.moe.bias_update_rate
                and shape.moe_layers
                and not family.has_balancing_bias(shape)
            ):
                raise UserError(
                    "checkpoint.last_save_in_hf cannot hold this model's balancing bias. Set "
                    "moe.bias_update_rate = 0."
                )

    def __enter__(self) -> Self:
        run = records.run_folder(self.config).resolve()
        if self.enabled and not self.folder.resolve().is_relative_to(run):
            world = self.trainee.world
            self.claims.enter_context(records.claimed(self.folder, world, "checkpoint.folder"))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self.claims:
            if error is None:
                self.wait()
            # After a failure, another rank may never join a save under way.
            self.thread.shutdown(wait=error is None or self.trainee.world.layout.ranks == 1)

    @property
    def failed(self) -> bool:
        return (
            self.pending is not None
            and self.pending.done()
            and self.pending.exception() is not None
        )

    def due(self, step: int) -> bool:
        first = step == 1 and self.settings.enable_first_step_checkpoint
        return first or step % self.settings.interval == 0

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    @torch.no_grad()
    def save(self, step: int, last: bool = False, purge: bool = True) -> None:
        """Save the state after `step`. The run's `last` save never runs in the background."""
        if not self.enabled:
            return
        start = time.perf_counter()
        self.wait()
        finished = step == self.config.training.steps
        model_only = finished and self.settings.last_save_model_only
        tensors = self._tensors(model_only)
        files = self._files(step, model_only) if self.trainee.world.rank == 0 else {}
        target = self.folder / f"step-{step}"
        # While steps are being skipped, the fault may be in these very weights.
        purge = purge and not self.trainee.guard.skips_in_a_row
        if last or self.settings.async_mode == "disabled":
            self._write(target, tensors, files, purge and not model_only, start)
        else:
            self.pending = self.thread.submit(
                self._write, target, self._stage(tensors), files, purge, start
            )
        if finished and self.settings.last_save_in_hf:
            self.trainee.world.on_first(lambda: self._export(target))

    def _tensors(self, model_only: bool) -> dict[str, Tensor]:
        state = self.trainee.model.state_dict().items()
        weights = {
            f"model.{name}": t for name, t in state if not self.lora or changes_under_lora(name)
        }
        if not model_only:
            return weights | moments(self.trainee)
        dtype = getattr(torch, self.settings.export_dtype)
        return {
            name: t if name.endswith(BALANCING_BIAS) else t.to(dtype) for name, t in weights.items()
        }

    def _files(self, step: int, model_only: bool) -> dict[str, str]:
        state = {
            "format_version": store.FORMAT_VERSION,
            "family": self.config.model.name.lower(),
            "shape": self.trainee.model.shape.model_dump(),
            "model_only": model_only,
            "position": self.feed.after(step)._asdict(),
            "global_batch_size": self.feed.batching.rows,
            "data": data_identity(self.config, self.feed),
            "lora": self.lora,
            "compiled": self.compiled,
            **self.trainee.counters(),
        }
        tokenizer = {
            f"tokenizer/{name}": text for name, text in self.feed.tokenizer.files().items()
        }
        return {
            store.STATE: json.dumps(state, indent=1),
            "config.toml": to_toml(self.config),
            **tokenizer,
        }

    def _stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy to host buffers, kept between saves, so that the next step cannot change the save."""
        device = self.trainee.world.device
        pin = self.settings.async_mode == "async_with_pinned_mem" and device.type == "cuda"
        for name, tensor in tensors.items():
            if name not in self.staged:
                self.staged[name] = torch.empty_like(tensor, device="cpu", pin_memory=pin)
            local(self.staged[name]).copy_(local(tensor), non_blocking=pin)
        synchronize(device)
        return self.staged

    def _write(
        self,
        target: Path,
        tensors: dict[str, Tensor],
        files: dict[str, str],
        purge: bool,
        start: float,
    ) -> None:
        assert self.group is not None
        first = self.trainee.world.rank == 0
        if first:  # Records must be at least as durable as the checkpoint that resumes them.
            records.flush_steps(records.run_folder(self.config))
        store.save(target, tensors, files, self.group)
        log.info("Saved %s in %.1f s.", target, time.perf_counter() - start)
        if first and purge:
            store.purge(self.folder, self.settings.keep_latest_k)
        torch.distributed.barrier(self.group)

    def _export(self, checkpoint: Path) -> None:
        out = checkpoint.with_name(f"{checkpoint.name}-hf")
        if out.exists():
            store.set_aside(out, "superseded")
        export(
            open_model(checkpoint),
            self.feed.tokenizer,
            out,
            getattr(torch, self.settings.export_dtype),
        )
        log.info("Exported %s.", out)
