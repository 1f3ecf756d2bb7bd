"""Writes a step's statistics to metrics.jsonl, the console and the dashboards."""

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from titanlite.config.schema import Config
from titanlite.metrics import records
from titanlite.metrics.console import Console
from titanlite.metrics.dashboards import TensorBoard, Wandb
from titanlite.metrics.health import Health
from titanlite.metrics.step_stats import StepStats
from titanlite.nn.context import ATTENTION_PEAK
from titanlite.parallel.mesh import World
from titanlite.runtime.device import GIB, peak_memory, total_memory

log = logging.getLogger(__name__)

# These are torchtitan's tags. Any other number is logged under its name in metrics.jsonl.
TAGS = {
    "loss": "loss_metrics/global_avg_loss",
    "max_loss": "loss_metrics/global_max_loss",
    "tokens_per_s": "throughput(tps)",
    "mfu": "mfu(%)",
    "tokens": "n_tokens_seen",
    "validation_loss": "validation_metrics/loss",
    "validation_bits_per_byte": "validation_metrics/bits_per_byte",
    "step_s": "time_metrics/end_to_end(s)",
    "data_s": "time_metrics/data_loading(s)",
    "peak_memory_gib": "memory/max_active(GiB)",
    "reserved_memory_gib": "memory/max_reserved(GiB)",
}


@dataclass(frozen=True)
class Rates:
    tokens_per_step: int
    flops_per_token: int
    peak_flops: float


class MetricsLogger(contextlib.ExitStack):
    def __init__(
        self,
        config: Config,
        world: World,
        rates: Rates,
        first_step: int,
        files: records.StepRecords,
    ) -> None:
        super().__init__()
        self.config, self.world, self.rates = config.metrics, world, rates
        self.folder = records.run_folder(config)
        self.first_step, self.last_step = first_step, config.training.steps
        self.recent: list[dict[str, Any]] = []
        self.files = files
        self.dashboards: list[TensorBoard | Wandb] = []
        self.health = Health(config, world)
        self.callback(self.health.summarise)
        if self.config.enable_tensorboard and (world.rank == 0 or self.config.save_for_all_ranks):
            self.dashboards.append(TensorBoard(files.events.new(), first_step))
        if self.config.enable_wandb:
            world.on_first(lambda: self.dashboards.append(Wandb(self.folder, config)))
        for dashboard in self.dashboards:
            self.callback(dashboard.close)
        color = not self.config.disable_color_printing
        console = Console(first_step - 1, self.last_step, first_rank=world.rank == 0, color=color)
        self.console = self.enter_context(console)

    def enter_phase(self, rates: Rates) -> None:
        self.rates, self.recent = rates, []
        self.health.expect_new_shapes()

    def record(self, step: int, stats: StepStats, seconds: float, extra: dict[str, Any]) -> None:
        self.health.observe(
            step, seconds, stats, self.rates.tokens_per_step / self.world.layout.ranks
        )
        active, reserved = peak_memory(self.world.device)
        line: dict[str, Any] = {
            "step": step,
            "loss": stats.loss,
            "grad_norm": stats.grad_norm,
            **extra,
            "warmup": self.health.warming_up,
            "skipped": bool(stats.skipped),
            **self._speed(seconds),
            "peak_memory_gib": active / GIB,
            "reserved_memory_gib": reserved / GIB,
            "max_loss": stats.max_loss,
        }
        shown = step % self.config.log_freq == 0 or step in (self.first_step, self.last_step)
        if self.world.device.type == "cuda":
            line["allocator_waits"] = self.health.allocator_waits
        if self.world.layout.expert > 1:
            line |= {"exact_dispatch": stats.exact_dispatch, "replayed": stats.replayed}
        if (padding := stats.dispatch_padding) is not None:
            line |= {"dispatch_padding": padding, "dispatch_resized": stats.resized}
        if self.world.layout.ranks > 1 and step > self.first_step:
            # Pipeline stages do different work, so each rank is compared with its own stage.
            busy = stats.notes["busy_s"].reshape(self.world.layout.pipeline, -1)
            lag = busy - np.median(busy, axis=1, keepdims=True)
            line |= {"slowest_rank": int(lag.argmax()), "slowest_rank_lag_s": float(lag.max())}
        line |= stats.named
        if stats.loss_tokens is not None:
            line["loss_tokens"] = stats.loss_tokens
        if stats.attention_peaks is not None:
            line[ATTENTION_PEAK] = float(stats.attention_peaks.max())
        if stats.moe_layers:
            line["moe"] = _routing(stats, self.rates.tokens_per_step, with_load=shown)
        if self.world.rank == 0:
            if len(stats.checksums):
                self.files.append(records.GRADIENTS, _fingerprints(step, stats))
            self.files.append(records.METRICS, line)
        self.console.advance(stats.loss)
        self.recent.append(line)
        if shown:
            self._show(line)
        validation = {key: value for key, value in line.items() if key.startswith("validation_")}
        if validation:
            _show_validation(step, validation)
            if not shown:
                self._publish({"step": step, **validation})

    def _speed(self, seconds: float) -> dict[str, float]:
        tokens_per_s = self.rates.tokens_per_step / self.world.layout.ranks / seconds
        flops = tokens_per_s * self.rates.flops_per_token
        mfu = 100 * flops / self.rates.peak_flops
        return {"tokens_per_s": tokens_per_s, "tflops": flops / 1e12, "mfu": mfu, "step_s": seconds}

    def _show(self, line: dict[str, Any]) -> None:
        """Show the line, with the speed and memory of the steady steps since the last one shown."""
        recent = [each for each in self.recent if not each["warmup"]] or [line]
        self.recent = []
        line = line | self._speed(sum(each["step_s"] for each in recent) / len(recent))
        line["data_s"] = sum(each["data_s"] for each in recent) / len(recent)
        for key in ("peak_memory_gib", "reserved_memory_gib"):
            line[key] = max(each[key] for each in recent)
        self.console.step_line(line, total_memory(self.world.device) / GIB)
        self._publish(line)

    def _publish(self, line: dict[str, Any]) -> None:
        points = {
            TAGS.get(k, k): v for k, v in line.items() if isinstance(v, int | float) and k != "step"
        }
        points |= {f"source_loss/{name}": v for name, v in line.get("source_loss", {}).items()}
        for layer, values in line.get("moe", {}).items():
            points |= {f"moe/{k}/layer_{layer}": v for k, v in values.items() if k != "expert_load"}
        for dashboard in self.dashboards:
            dashboard.publish(line["step"], points)


def _show_validation(step: int, metrics: dict[str, float]) -> None:
    """Log a line for the main text, and one for each name."""
    by_name: dict[str, list[str]] = {}
    for key, value in metrics.items():
        kind, _, name = key.removeprefix("validation_").partition("/")
        by_name.setdefault(name, []).append(f"{kind}: {value:7.4f}")
    for name, values in by_name.items():
        if name:
            log.info("  on %s:  %s", name, "  ".join(values))
        else:
            log.info("validate step: %2d  %s", step, "  ".join(values))


def _routing(stats: StepStats, tokens: int, with_load: bool) -> dict[str, Any]:
    layers: dict[str, dict[str, Any]] = {}
    per_layer = zip(stats.moe_layers, stats.expert_load, stats.router_entropy, strict=True)
    for layer, counts, entropy in per_layer:
        layers[str(layer)] = {
            "max_expert_load": float(counts.max() / (counts.mean() or 1)),
            "idle_experts": int((counts == 0).sum()),
            "router_entropy": float(entropy / tokens),
        }
        if with_load:
            layers[str(layer)]["expert_load"] = counts.astype(int).tolist()
    return layers


def _fingerprints(step: int, stats: StepStats) -> dict[str, Any]:
    values = zip(stats.names, stats.squares.tolist(), stats.checksums.tolist(), strict=True)
    gradients = {
        name: [math.sqrt(square), f"{int(checksum) % 2**32:08x}"]
        for name, square, checksum in values
    }
    return {"step": step, "gradients": gradients}
