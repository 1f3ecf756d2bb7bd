"""What a run says and records of itself before its first step."""

import dataclasses
import logging
import math
import os
from typing import Any

import torch

from titanlite import plugins
from titanlite.checkpoint.weights import IS_BUILT_IN
from titanlite.config import keys, rules
from titanlite.config.load import FILES_READ
from titanlite.config.render import to_toml
from titanlite.data import timeline
from titanlite.metrics import records
from titanlite.metrics.logger import Rates
from titanlite.metrics.records import run_folder
from titanlite.nn.cost import cost
from titanlite.optim.groups import describe_groups
from titanlite.optim.schedules import learning_rate, lengths
from titanlite.runtime import allocator
from titanlite.runtime.device import device_name, peak_flops
from titanlite.train.batches import BatchSource
from titanlite.train.job import Job
from titanlite.train.kernels import compiled_parts, ops_of
from titanlite.train.stand_in import stand_in_problem
from titanlite.train.state import TrainState
from titanlite.train.trained import before_groups
from titanlite.train.used_plugins import plugin_records, warn_of_unused_plugins

log = logging.getLogger(__name__)


def warn_of_idle_settings(job: Job) -> None:
    config = keys.updated(job.requested, {"compile.enable": job.config.compile.enable})
    model, on_gpu = job.model, job.target.is_gpu
    if config.moe.aux_loss_scope != "sequence":  # Whether that counts depends on the flavor.
        config = keys.updated(config, {"moe.aux_loss_coeff": job.config.moe.aux_loss_coeff})
    layers = model.n_blocks, len(model.moe_layers), model.mtp_layers
    if idle := rules.idle_keys(config, *layers, ops_of(job.model), on_gpu, job.layout.ranks):
        log.warning("These settings do nothing in this job: %s.", "; ".join(idle))
    if replaced := rules.keys_of_replaced_parts(config):
        log.warning("These settings count only if a plug-in reads them: %s.", ", ".join(replaced))
    warn_of_unused_plugins(job)
    for run in {run_folder(job.config).resolve(), *(file.parent for file in FILES_READ)}:
        if problem := stand_in_problem(run, job.family.name):
            log.warning("This job uses the built-in %s. %s", job.family.name, problem)
    config = job.config
    starts = [entry.start_step or 0 for entry in config.training.phases]
    if late := [start for start in starts if start > config.training.steps]:
        log.warning(
            f"The run ends at step {config.training.steps}, so the phase at step {late[0]} and any "
            "after it are not reached."
        )
    for number, source in enumerate(config.training.sources):
        later = (entry.weights[number] for entry in config.training.phases if entry.weights)
        if not (source.weight or any(later)):
            log.warning(f"Source {number + 1} has a weight of 0 in every phase, so it is not read.")
    floor = math.log(max(phase.stretch.seq_len for phase in job.phases))
    if (limit := config.optimizer.qk_clip) and limit <= floor:
        log.warning(
            f"optimizer.qk_clip = {limit:g} is compared with a log-sum-exp, which even attention puts "
            f"at {floor:.3g}. So heads will shrink in every step. Raise it, to 100 say."
        )
    schedule = config.lr_scheduler
    total, warmup, decay = lengths(schedule, config.training.steps)
    if config.training.steps > total and schedule.name not in plugins.SCHEDULES:
        log.warning(
            f"The schedule ends at lr_scheduler.total_steps = {total}, so the steps from there to "
            f"{config.training.steps} run at a rate of {learning_rate(config, total + 1):g}."
        )
    is_cut = warmup < schedule.warmup_steps or decay < round(total * (schedule.decay_ratio or 0))
    if is_cut and schedule.name not in plugins.SCHEDULES:
        log.warning(
            f"To fit {total} steps, the schedule is cut to {warmup} of warm-up and {decay} of decay."
        )


def rates_of(job: Job, peak: float) -> Rates:
    is_first_length = job.seq_len == job.config.training.seq_len
    per_token = (job.cost if is_first_length else cost(job.model, job.seq_len)).flops_per_token
    return Rates(job.batching.rows * job.seq_len, per_token, peak)


def announce(state: TrainState, batches: BatchSource, run_id: str) -> Rates:
    """Log the job and write its records. Return what its speed is measured against."""
    job, world = state.job, state.world
    config, device = job.config, world.device
    rates = rates_of(job, peak_flops(device, job.target.dtype))
    _log_job(state, batches)
    if device.type == "cpu" and job.target.dtype == torch.bfloat16:
        slowdown = peak_flops(device, torch.float32) / rates.peak_flops
        if slowdown > 2:
            log.warning(f"This CPU runs bfloat16 {slowdown:.0f} times slower than float32.")

    facts = {
        "run_id": run_id,
        "devices": world.gather(device_name(device)),
        "threads": torch.get_num_threads(),
        "layout": dataclasses.asdict(world.layout),
        "microbatch": job.batching.microbatch,
        "kernels": dataclasses.asdict(job.kernels),
        "kernel_milliseconds": job.kernel_times,
        "keeps": job.keeps,
        "allocator": allocator.settings() if device.type == "cuda" else None,
        "plugins": plugin_records(job),
        IS_BUILT_IN: not job.family.is_registered,
        "shape": job.model.model_dump(),
        "parameters": job.cost.parameters,
        "active_parameters": job.cost.active_parameters,
        "flops_per_token": job.cost.flops_per_token,
        "peak_flops": rates.peak_flops,
        "data_fingerprint": batches.corpus.fingerprint,
        "data_fingerprint_version": 2,
        "validation_fingerprint": batches.validation and batches.validation.fingerprint,
        "tokenizer_fingerprint": batches.tokenizer.fingerprint,
    }
    world.on_first(lambda: records.write_start(records.run_folder(config), config, facts))
    return rates


def launch_record(batches: BatchSource) -> dict[str, Any]:
    """Return all that `rows` and `replay` need to know of the steps that this launch takes."""
    job = batches.job
    return {
        "step": batches.start.step + 1,
        "format_version": records.FORMAT_VERSION,
        "directory": os.getcwd(),
        "layout": dataclasses.asdict(job.layout),
        "data": batches.identity,
        "stretches": timeline.as_json(batches.stretches),
        "slots": batches.known.slots,
        "mask_documents": job.model.mask_documents,
        "config": job.config.model_dump(mode="json", exclude_none=True),
    }


def _log_job(state: TrainState, batches: BatchSource) -> None:
    job, config = state.job, state.job.config
    log.info("Job: %s", config.job.description)
    for plugin in plugin_records(job):
        log.info("Plug-in: %s, with %s", plugin["name"], ", ".join(plugin["provides"]) or "nothing")
    log.info(
        f"Model: {config.model.name} {config.model.flavor}, {job.cost.parameters:,} parameters "
        f"({job.cost.active_parameters:,} active), in {config.training.mixed_precision_param}"
    )
    if config.optimizer.groups:
        for line in describe_groups(before_groups(job.model, config), config.optimizer):
            log.info("%s", line)
    log.info(f"Layout: {job.layout} on {device_name(state.world.device)}")
    chosen = ", ".join(f"{getattr(job.kernels, op)} for {op}" for op in ops_of(job.model))
    compiled = " and ".join(compiled_parts(config, job.kernels))
    log.info("Kernels: %s. Compiled: %s", chosen, compiled or "nothing")
    log.info("Step: %s", describe_step(job))
    for line in batches.corpus.describe():
        log.info("Data: %s", line)
    for phase in job.phases if config.training.phases else ():
        log.info("%s", _describe_phase(job.in_phase(phase), batches))
    for phase, batching in job.batchings.items():
        local = batching.microbatch * batching.per_round
        if local != phase.local_batch_size and not config.debug.layout_invariant:
            where = f"In phase {phase.number}, " if config.training.phases else ""
            log.warning(
                f"{where}training.local_batch_size is lowered to {local} to keep that global batch."
            )
    if config.job.print_config:
        log.info("Config:\n%s", to_toml(config))
    if config.model.print_after_conversion:
        log.info("Modules:\n%s", state.model)


def describe_step(job: Job) -> str:
    batching = job.batching
    return (
        f"{batching.rows} rows of {job.seq_len} tokens; on each rank {batching.accumulation} x "
        f"{batching.microbatch} rows"
    )


def _describe_phase(job: Job, batches: BatchSource) -> str:
    phase, corpus = job.phase, batches.corpus
    start, end = batches.after(phase.first_step - 1), batches.after(phase.last_step)
    lines = [
        f"Phase {phase.number}: steps {phase.first_step:,} to {phase.last_step:,}, "
        f"{end.tokens - start.tokens:,} tokens. A step is {describe_step(job)}"
    ]
    quotas, epochs = phase.stretch.quotas, (corpus.epochs(start.row), corpus.epochs(end.row))
    for source, quota, before, after in zip(corpus.sources, quotas, *epochs, strict=True):
        read = "" if before is None or after is None else f", {after - before:.3g} epochs"
        lines.append(f"  {source.name}: {quota / sum(quotas):.1%} of rows{read}")
    return "\n".join(lines)
