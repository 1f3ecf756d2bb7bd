"""The command's output, as text or JSON."""

import dataclasses
import json
from collections.abc import Iterator

from titanlite.config import keys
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
from titanlite.plan.invariance import more_recompute, ordinary_plan, remedy
from titanlite.plan.search import MOST_GPUS, gpus_needed, search
from titanlite.runtime.device import GIB
from titanlite.train.job import Job

SHOWN = 8


def plan_command(config: Config, gpus: int, card: Card, searching: bool, as_json: bool) -> None:
    if searching:
        _search(config, gpus, card, as_json)
        return
    job = job_on(card, config, gpus)
    plan = estimate_with_room_used(job, card)
    listed, text = dataclasses.asdict(plan), describe(job, plan)
    if config.debug.layout_invariant:
        ordinary = ordinary_plan(job, card)
        listed["without_layout_invariance"] = dataclasses.asdict(ordinary)
        text += f"\n\n{_describe_cost(plan, ordinary)}"
        if not plan.always_fits:
            found = more_recompute(job, card)
            listed["fits_with"] = found and found.flags
            text += f"\n{remedy(found)}"
    print(json.dumps(listed, indent=2) if as_json else text)


def _size(size: float) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:,.2f} MiB"


def describe_memory(plan: Plan, is_invariant: bool) -> str:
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
    if plan.graph_pool_bytes is not None:
        lines.append(f"It keeps {_size(plan.graph_pool_bytes)} of that in the CUDA graph's pool.")
    if plan.graph_obstacle:
        lines.append(f"It runs without CUDA graphs: {plan.graph_obstacle}.")
    if plan.keeps:
        lines.append(f"It has room to keep whole {' and '.join(plan.keeps)} while it accumulates.")
    if plan.replay_peak_tensor_bytes is not None:
        step = "The most uneven routing"
        if is_invariant:
            step = f"A replayed step, with {REPLAY_LOAD} times the mean load on one rank's experts,"
        lines.append(
            f"{step} {'fits' if plan.replay_fits else 'does not fit'}: "
            f"{_size(plan.replay_peak_tensor_bytes)} of tensors."
        )
    return "\n".join(lines)


def describe(job: Job, plan: Plan) -> str:
    config, batching, seq_len = job.config, plan.batching, plan.seq_len
    kernels = ", ".join(f"{name} for {op}" for op, name in plan.kernels.items())
    lines = [
        f"{config.model.name} {config.model.flavor}: {plan.parameters:,} parameters, "
        f"{plan.active_parameters:,} active",
        f"{plan.gpus} x {plan.card.name}: {plan.layout}",
        f"A step is {batching.rows} rows of {seq_len} tokens; on each rank {batching.accumulation} "
        f"x {batching.microbatch} rows",
        f"Kernels: {kernels}. Compiled: {' and '.join(plan.compiled) or 'nothing'}",
        "",
        describe_memory(plan, config.debug.layout_invariant),
        *([] if plan.always_fits else ["--search looks for settings that fit."]),
        "",
        f"Each step, the busiest GPU computes {plan.flops_per_step / 1e12:,.4g} TFLOP, "
        "recomputation included.",
    ]
    if plan.update_flops:
        share = plan.update_flops / plan.flops_per_step
        lines.append(f"The optimizer's matmuls are {share:.1%} of that.")
    if job.model.mask_documents:
        lines.append("That leaves out attention, whose cost depends on the documents' lengths.")
    if kinds := sorted(plan.sent_within_node | plan.sent_across_nodes):
        lines.append(
            f"  {'It sends, for':<17}{'within its node':>17}{'across nodes':>17}{'exposed':>12}"
        )
    for kind in kinds:
        near, far = (
            _size(sent.get(kind, 0)) for sent in (plan.sent_within_node, plan.sent_across_nodes)
        )
        lines.append(f"  {kind:<17}{near:>17}{far:>17}{plan.exposed_seconds[kind]:>10.3g} s")
    return "\n".join(
        [
            *lines,
            f"Lower bound on step time: {plan.step_seconds_lower_bound:.3g} s, at the card's and "
            "links' full rates. Real steps take longer.",
            f"With the traffic that nothing hides, at those rates: {plan.overlapped_seconds:.3g} s.",
            f"Checkpoint: {_size(plan.checkpoint_bytes)}",
            *_describe_phases(plan),
        ]
    )


def _describe_phases(plan: Plan) -> Iterator[str]:
    if plan.phases:
        yield "\nThe figures above are of the phase that needs most memory."
        yield f"{'phase':>7}{'steps':>12}{'rows':>8}{'seq_len':>9}{'tensors':>14}{'step':>11}"
    for each in plan.phases:
        yield (
            f"{each.number:7}{each.steps:12,}{each.rows:8,}{each.seq_len:9,}"
            f"{_size(each.peak_tensor_bytes):>14}{each.overlapped_seconds:9.3g} s"
            + ("" if each.fits else "  does not fit")
        )


def _describe_cost(plan: Plan, ordinary: Plan) -> str:
    plans = plan, ordinary
    peaks = [_size(each.peak_tensor_bytes) for each in plans]
    sent = [
        _size(sum((*p.sent_within_node.values(), *p.sent_across_nodes.values()))) for p in plans
    ]
    return (
        f"debug.layout_invariant is on: tensors peak at {peaks[0]}, and a step sends {sent[0]}.\n"
        f"Without it, and still uncompiled, they peak at {peaks[1]}, and a step sends {sent[1]}."
    )


def _on_one_rank(config: Config, card: Card) -> Job:
    """The config's own layout need not suit the GPUs that are searched. Its microbatch may matter."""
    parallelism = config.parallelism
    if config.debug.layout_invariant and parallelism.pipeline_parallel_degree > 1:
        rows = parallelism.pipeline_parallel_microbatch_size
        config = keys.updated(config, {"training.local_batch_size": rows})
    return job_on(card, config, Layout())


def _rows_of_a_step(config: Config, job: Job, gpus: int) -> int:
    if config.training.global_batch_size != -1:
        return config.training.global_batch_size
    try:
        return plan_batching(config, plan_layout(config, job.model, gpus)).rows
    except UserError:  # The config's own layout is for another number of GPUs.
        return config.training.local_batch_size * gpus


def _search(config: Config, gpus: int, card: Card, as_json: bool) -> None:
    job = _on_one_rank(config, card)
    rows = _rows_of_a_step(config, job, gpus)
    found = search(job, gpus, card, rows)
    more = None if found else gpus_needed(job, gpus, card, rows)
    if config.debug.layout_invariant and not as_json:
        print(
            f"debug.layout_invariant is on, so the search keeps what decides the bits: {rows} rows a "
            f"step,\nmicrobatches of {job.batching.microbatch}, and the tensor and context degrees."
        )
    if as_json:
        listed = [{"flags": each.flags, **dataclasses.asdict(each.plan)} for each in found]
        print(json.dumps({"results": listed, "gpus_needed": more and more.plan.gpus}, indent=2))
    elif found:
        print(
            f"These fit {gpus} x {card.name}, at {rows} rows a step. They are ranked by `overlap`: "
            "compute\nand the traffic that it does not hide, at full rate, which is no forecast.\n"
        )
        print(f"{'overlap s':>9}{'bound s':>9}{'GiB':>7}{'rows':>6}  {'recompute':<11}layout")
        for plan, changes in found[:SHOWN]:
            mode = changes.get(
                "activation_checkpoint.selective_ac_option", changes["activation_checkpoint.mode"]
            )
            gib = (plan.peak_tensor_bytes + plan.allowance_bytes) / GIB
            print(
                f"{plan.overlapped_seconds:9.3g}{plan.step_seconds_lower_bound:9.3g}{gib:7.1f}"
                f"{plan.batching.microbatch:6}  {mode:<11}{plan.layout}"
            )
        print(f"\nThe best:\n{found[0].flags}")
    elif more:
        print(
            f"Nothing that was tried fits {gpus} x {card.name}. {more.plan.gpus} GPUs would, "
            f"with:\n{more.flags}"
        )
    elif config.debug.layout_invariant:
        print(
            f"Nothing that was tried fits {gpus} x {card.name}, or more of them. These change the bits, "
            "but may fit: a lower\ntraining.local_batch_size or training.seq_len, higher tensor or "
            "context degrees, a larger\ntraining.global_batch_size on more GPUs, or a larger card."
        )
    else:
        print(
            f"Nothing that was tried fits up to {MOST_GPUS:,} x {card.name}. Lower "
            "training.seq_len, or choose a larger card."
        )
