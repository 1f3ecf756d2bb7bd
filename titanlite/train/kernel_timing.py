"""Ranks an op's backends by their time on this job's cards, and remembers the times."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import pydantic
import torch

from titanlite.errors import gist
from titanlite.files import cache_home, write_atomically
from titanlite.metrics.records import versions
from titanlite.ops import trials
from titanlite.ops.attention import flash_release
from titanlite.ops.backends import Kernels
from titanlite.ops.triton import launch
from titanlite.parallel.experts.sizes import visit_chance
from titanlite.parallel.mesh import World
from titanlite.runtime.device import device_name
from titanlite.train.job import Job

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEAST_GAIN = 0.03
"""A smaller lead over the preferred backend is taken for noise."""

Times = dict[str, float]
"""Each backend's milliseconds, on the rank where it was slowest."""


def measured_times(op: str, names: Sequence[str], job: Job, world: World) -> Times:
    """Every rank gets the same times. A backend that cannot run on some rank has none."""
    trial = trial_of(op, job)
    key = {
        "format_version": FORMAT_VERSION,
        "op": op,
        "backends": list(names),
        "shapes": dataclasses.asdict(trial),
        "dtype": str(job.target.dtype),
        "cards": sorted(set(world.gather(device_name(world.device)))),
        "versions": versions() | _kernel_versions(),
    }
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    file = cache_home() / "kernels" / f"{op}-{digest}.json"
    times, source = world.on_first(lambda: _read(file, names)), f"from {file}"
    if times is None:
        attempts = {name: job.kernels.using(op, name) for name in names}
        of_ranks = world.gather(_time_here(op, trial, attempts, job.target.dtype, world.device))
        ran = [name for name in names if all(name in each for each in of_ranks)]
        times, source = {name: max(each[name] for each in of_ranks) for name in ran}, "timed now"
        if len(ran) == len(names):  # A failure may be mended by the next launch.
            world.on_first(lambda: _write(file, key | {"milliseconds": times}))
    listed = ", ".join(f"{name} {ms:.3g} ms" for name, ms in times.items())
    log.info("Kernels for %s, %s: %s", op, source, listed or "none ran")
    return times


def _kernel_versions() -> dict[str, object]:
    found: dict[str, object] = {"cudnn": torch.backends.cudnn.version()}
    for package in ("flash-attn-3", "flash-attn-4"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found | {"tiles": hashlib.sha256(launch.TABLE.read_bytes()).hexdigest()}


def fastest_first(names: Sequence[str], times: Times) -> list[str]:
    """`names` are in order of preference. Those with no time keep that order, after the others."""
    timed = [name for name in names if name in times]
    handicapped = {
        name: times[name] * (1 if name == timed[0] else 1 + LEAST_GAIN) for name in timed
    }
    return [*sorted(timed, key=handicapped.__getitem__), *(n for n in names if n not in times)]


def trial_of(op: str, job: Job) -> trials.Trial:
    """Return the shapes of one microbatch on one rank."""
    model, layout, rows = job.model, job.layout, job.batching.microbatch
    seq = job.seq_len
    if op == "experts":
        tokens, peers = rows * seq // layout.sequence, layout.expert
        from_each, capacity = tokens, None
        if peers > 1:
            tokens = -(-tokens // job.routes.pieces)
            room = job.config.parallelism.expert_capacity_factor * tokens
            from_each = min(tokens, math.ceil(room * visit_chance(model, peers)))
            capacity = math.ceil(room * model.top_k)
        return trials.ExpertsTrial(
            tokens=tokens,
            peers=peers,
            rows=peers * from_each,
            capacity=capacity,
            top_k=model.top_k,
            experts=model.num_experts // peers,
            dim=model.dim,
            hidden=model.moe_inter_dim,
            limit=model.swiglu_limit,
            has_biases=model.moe_bias,
            workspace=job.kernels.workspace_of_experts,
        )
    windows = {0}
    if op == "masked_attention":
        windows = {model.window(layer) for layer in range(model.n_layers)}
        windows -= set() if model.mask_documents else {0}
    heads = max(1, model.n_heads // layout.sequence)
    return trials.AttentionTrial(
        rows=rows,
        seq=seq,
        heads=heads,
        kv_heads=model.kv_heads // math.gcd(model.kv_heads, layout.sequence),
        qk_width=model.qk_width,
        v_width=model.v_width,
        v_stride=model.v_stride,
        has_sinks=model.sinks,
        windows=tuple(sorted(windows)),
        has_documents=model.mask_documents,
    )


def _time_here(
    op: str,
    trial: trials.Trial,
    attempts: dict[str, Kernels],
    dtype: torch.dtype,
    device: torch.device,
) -> Times:
    times, run = {}, None
    for name, kernels in attempts.items():
        try:
            run = run or trial.prepare(torch.Generator(device).manual_seed(0), dtype)
            with torch.enable_grad():
                times[name] = trials.milliseconds(functools.partial(run, kernels))
        except Exception as error:  # It may not build, or not fit. The check has the last word.
            log.warning("The %s kernel for %s could not be timed: %s.", name, op, gist(error))
    del run
    flash_release.activate("flash")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return times


class _Cached(pydantic.BaseModel):
    milliseconds: dict[str, pydantic.FiniteFloat]


def _read(file: Path, names: Sequence[str]) -> Times | None:
    try:
        times = _Cached.model_validate_json(file.read_text(encoding="utf-8-sig")).milliseconds
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        times = {}
    if times.keys() == set(names):
        return times
    log.warning("%s cannot be read, so the kernels are timed again.", file)
    return None


def _write(file: Path, record: dict[str, object]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(record, indent=2) + "\n")
    except OSError as error:
        log.warning(
            "The kernels' times cannot be kept in %s (%s), so the next new run times them again. "
            "XDG_CACHE_HOME moves that folder.",
            file.parent,
            error.strerror,
        )
