"""Before the first step: settle what the config left open, and say what is about to run."""

import dataclasses
import logging

import torch

from titanlite.config import keys, rules
from titanlite.config.render import to_toml
from titanlite.config.schema import Config
from titanlite.models import resolve
from titanlite.nn.cost import cost
from titanlite.ops.choices import OPS
from titanlite.parallel.layout import plan_batching
from titanlite.parallel.world import World
from titanlite.train import allocator, records
from titanlite.train.compiling import is_compiled
from titanlite.train.device import device_name, matmul_rate, peak_flops
from titanlite.train.feed import Feed
from titanlite.train.metrics import Rates
from titanlite.train.optimizer import phases
from titanlite.train.selection import compiled_parts
from titanlite.train.trainee import Trainee, balancing, compute_dtype

log = logging.getLogger(__name__)


def settle(config: Config, world: World, was_compiled: bool | None) -> Config:
    """Fill in the values that depend on the machine or the flavor, and name idle settings."""
    config = keys.updated(config, {"compile.enable": is_compiled(config, world, was_compiled)})
    shape = resolve(config.model)[1]
    has_experts, on_gpu = bool(shape.moe_layers), world.device.type == "cuda"
    if idle := rules.idle_keys(config, shape.n_layers, has_experts, on_gpu, world.layout.ranks):
        log.warning("These settings do nothing in this job: %s.", "; ".join(idle))
    total, warmup, decay = phases(config.lr_scheduler, config.training.steps)
    ratio = config.lr_scheduler.decay_ratio
    if warmup < config.lr_scheduler.warmup_steps or decay < round(total * (ratio or 0)):
        log.warning(
            "To fit %d steps, the schedule is cut to %d of warm-up and %d of decay.",
            total,
            warmup,
            decay,
        )

    settled = {
        "training.global_batch_size": plan_batching(config, world.layout).rows,
        "training.mixed_precision_param": str(compute_dtype(config, world.device)).removeprefix(
            "torch."
        ),
    }
    if has_experts:
        chosen = balancing(config)
        settled |= {
            "moe.bias_update_rate": chosen.bias_update_rate,
            "moe.aux_loss_coeff": chosen.aux_loss_coeff,
        }
    return keys.updated(config, settled)


def announce(config: Config, trainee: Trainee, feed: Feed) -> Rates:
    """Log the job and write its records. Returns what speed is measured against."""
    world, batching, training = trainee.world, feed.batching, config.training
    device, dtype = world.device, compute_dtype(config, world.device)
    size = cost(trainee.model.shape, training.seq_len)
    rates = Rates(batching.rows * training.seq_len, size.flops_per_token, peak_flops(device, dtype))

    log.info("Job: %s", config.job.description)
    log.info(
        f"Model: %s %s, {size.parameters:,} parameters ({size.active_parameters:,} active), in %s",
        config.model.name, config.model.flavor, training.mixed_precision_param,
    )  # fmt: skip
    log.info(f"Layout: {world.layout} on {device_name(device)}")
    ops = [op for op in OPS if op != "experts" or trainee.model.shape.moe_layers]
    chosen = ", ".join(f"{getattr(trainee.kernels, op)} for {op}" for op in ops)
    parts = " and ".join(compiled_parts(config, trainee.kernels))
    log.info("Kernels: %s. Compiled: %s", chosen, parts or "nothing")
    log.info(
        f"Step: {batching.rows} rows of {training.seq_len} tokens; on each rank "
        f"{batching.accumulation} x {batching.microbatch} rows"
    )
    for line in feed.corpus.describe():
        log.info("Data: %s", line)
    if (local := batching.microbatch * batching.per_round) != training.local_batch_size:
        log.warning(f"training.local_batch_size is lowered to {local} to keep that global batch.")
    if device.type == "cpu" and dtype == torch.bfloat16:
        slowdown = matmul_rate(device, torch.float32) / rates.peak_flops
        if slowdown > 2:
            log.warning(f"This CPU runs bfloat16 {slowdown:.0f} times slower than float32.")
    if config.job.print_config:
        log.info("Config:\n%s", to_toml(config))
    if config.model.print_after_conversion:
        log.info("Modules:\n%s", trainee.model)

    facts = {
        "devices": world.gather(device_name(device)),
        "threads": torch.get_num_threads(),
        "layout": dataclasses.asdict(world.layout),
        "kernels": dataclasses.asdict(trainee.kernels),
        "allocator": allocator.settings() if device.type == "cuda" else None,
        "shape": trainee.model.shape.model_dump(),
        **size._asdict(),
        "peak_flops": rates.peak_flops,
        "data_fingerprint": feed.corpus.fingerprint,
        "tokenizer_fingerprint": feed.tokenizer.fingerprint,
    }
    world.on_first(lambda: records.write_start(records.run_folder(config), config, facts))
    return rates
