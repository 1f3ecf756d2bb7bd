"""The command's output, as text or JSON."""

import dataclasses
import json

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.parallel.layout import Layout, plan_batching, plan_layout
from titanlite.plan.cards import Card
from titanlite.plan.estimate import (
    CUDA_GIB,
    FRAGMENTATION,
    NCCL_GIB,
    REPLAY_LOAD,
    Plan,
    estimate_with_room_used,
    job_on,
)
from titanlite.plan.search import MOST_GPUS, gpus_needed, search
from titanlite.runtime.device import GIB
from titanlite.train.job import Job

SHOWN = 8


def plan_command(config: Config, gpus: int, card: Card, searching: bool, as_json: bool) -> None:
    if searching:  # The config's own layout need not suit that many GPUs.
        _search(job_on(card, config, Layout()), gpus, card, as_json)
        return
    job = job_on(card, config, gpus)
    plan = estimate_with_room_used(job, card)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if as_json else describe(job, plan))


def _size(size: float) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:,.2f} MiB"


def describe_memory(plan: Plan) -> str:
    rows = {**plan.memory, "all tensors": plan.peak_tensor_bytes, "allowance": plan.allowance_bytes}
    lines = [f"Peak memory on the worst rank ({plan.worst_rank}):"]
    lines += [f"  {kind:<17}{_size(size):>14}" for kind, size in rows.items()]
    lines[-1] += (
        f"  ({FRAGMENTATION:.0%} to spare, the gradients' cache, {CUDA_GIB} GiB for the runtime, "
        f"{NCCL_GIB} GiB if NCCL is used)"
    )
    needed = _size(plan.peak_tensor_bytes + plan.allowance_bytes)
    verdict = "fits" if plan.fits else "does not fit"
    lines.append(f"It {verdict}: {needed} of {plan.card.memory_gib:.1f} GiB.")
    if plan.keeps:
        lines.append(f"It has room to keep whole {' and '.join(plan.keeps)} while it accumulates.")
    if plan.replay_peak_tensor_bytes is not None:
        lines.append(
            f"A replayed step, with {REPLAY_LOAD} times the mean load on one rank's experts, "
            f"{'fits' if plan.replay_fits else 'does not fit'}: "
            f"{_size(plan.replay_peak_tensor_bytes)} of tensors."
        )
    return "\n".join(lines)


def describe(job: Job, plan: Plan) -> str:
    config, batching, seq_len = job.config, plan.batching, job.config.training.seq_len
    kernels = ", ".join(f"{name} for {op}" for op, name in plan.kernels.items())
    lines = [
        f"{config.model.name} {config.model.flavor}: {plan.parameters:,} parameters, "
        f"{plan.active_parameters:,} active",
        f"{plan.gpus} x {plan.card.name}: {plan.layout}",
        f"A step is {batching.rows} rows of {seq_len} tokens; on each rank {batching.accumulation} "
        f"x {batching.microbatch} rows",
        f"Kernels: {kernels}. Compiled: {' and '.join(plan.compiled) or 'nothing'}",
        "",
        describe_memory(plan),
        *([] if plan.always_fits else ["--search looks for settings that fit."]),
        "",
        f"Each step, the busiest GPU computes {plan.flops_per_step / 1e12:,.4g} TFLOP, "
        "recomputation included.",
    ]
    if job.model.mask_documents:
        lines.append("That leaves out attention, whose cost depends on the documents' lengths.")
    if kinds := sorted(plan.sent_within_node | plan.sent_across_nodes):
        lines.append(f"  {'It sends, for':<17}{'within its node':>17}{'across nodes':>17}")
    for kind in kinds:
        near, far = (
            _size(sent.get(kind, 0)) for sent in (plan.sent_within_node, plan.sent_across_nodes)
        )
        lines.append(f"  {kind:<17}{near:>17}{far:>17}")
    return "\n".join(
        [
            *lines,
            f"Lower bound on step time: {plan.step_seconds_lower_bound:.3g} s, at the card's and "
            "links' full rates. Real steps take longer.",
            f"Checkpoint: {_size(plan.checkpoint_bytes)}",
        ]
    )


def _search(job: Job, gpus: int, card: Card, as_json: bool) -> None:
    config = job.requested
    rows = config.training.global_batch_size
    if rows == -1:
        try:
            rows = plan_batching(config, plan_layout(config, job.model, gpus)).rows
        except UserError:  # The config's own layout is for another number of GPUs.
            rows = config.training.local_batch_size * gpus
    found = search(job, gpus, card, rows)
    more = None if found else gpus_needed(job, gpus, card, rows)
    if as_json:
        listed = [{"flags": each.flags, **dataclasses.asdict(each.plan)} for each in found]
        print(json.dumps({"results": listed, "gpus_needed": more and more.plan.gpus}, indent=2))
    elif found:
        print(
            f"These fit {gpus} x {card.name}, at {rows} rows a step. They are ranked by `serial`: "
            "compute\nand traffic one after another at full rate, which is no forecast.\n"
        )
        print(f"{'serial s':>9}{'bound s':>9}{'GiB':>7}{'rows':>6}  {'recompute':<11}layout")
        for plan, changes in found[:SHOWN]:
            mode = changes.get(
                "activation_checkpoint.selective_ac_option", changes["activation_checkpoint.mode"]
            )
            gib = (plan.peak_tensor_bytes + plan.allowance_bytes) / GIB
            print(
                f"{plan.serial_seconds:9.3g}{plan.step_seconds_lower_bound:9.3g}{gib:7.1f}"
                f"{plan.batching.microbatch:6}  {mode:<11}{plan.layout}"
            )
        print(f"\nThe best:\n{found[0].flags}")
    elif more:
        print(
            f"Nothing that was tried fits {gpus} x {card.name}. {more.plan.gpus} GPUs would, "
            f"with:\n{more.flags}"
        )
    else:
        print(
            f"Nothing that was tried fits up to {MOST_GPUS:,} x {card.name}. Lower "
            "training.seq_len, or choose a larger card."
        )
