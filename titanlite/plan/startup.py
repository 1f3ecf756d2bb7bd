"""The plan of a job that is starting, for the check that it fits and for when it does not."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import titanlite
from titanlite import plugins
from titanlite.config import keys
from titanlite.config.schema import config_class
from titanlite.data.timeline import Past, Position
from titanlite.errors import UserError
from titanlite.parallel.layout import Layout
from titanlite.plan.guess import state_bytes_each
from titanlite.runtime.device import GIB, device_name, total_memory
from titanlite.runtime.process_group import RankInfo
from titanlite.train.job import Job, resolve_job

log = logging.getLogger(__name__)

COMPILED_MARGIN = 1.05
REMEDY = "`titanlite plan CONFIG --gpus N --search` finds settings that fit, or the GPUs that are needed."


def _available(rank_info: RankInfo, on_host: bool) -> int:
    if on_host:
        return total_memory(torch.device("cpu")) // rank_info.local_ranks
    return total_memory(rank_info.device)


def check_state_fits(job: Job, rank_info: RankInfo) -> None:
    """Refuse at once what cannot even hold its weights."""
    config, parameters = job.config, job.cost.parameters
    needed = parameters * state_bytes_each(job) * job.layout.replicate / job.layout.ranks
    on_host = job.offloads or not job.target.is_gpu
    if needed > (available := _available(rank_info, on_host)):
        remedy = "Use more GPUs, a smaller model.flavor, or fewer model.args.n_layers."
        if config.debug.layout_invariant:
            remedy += (
                " Under debug.layout_invariant only the first keeps the bits, with "
                f"training.global_batch_size = {job.batching.rows}."
            )
        where = "this machine's memory gives each rank" if on_host else "each GPU has"
        raise UserError(
            f"{config.model.name} {config.model.flavor} does not fit. Its {parameters:,} parameters "
            f"need {needed / GIB:,.1f} GiB a rank on {rank_info.ranks} for weights, gradients and "
            f"optimizer state alone, and {where} {available / GIB:,.1f} GiB.\n"
            f"{remedy}\n{REMEDY}"
        )


class StepFit(NamedTuple):
    account: str
    """The plan's lines on memory. A small job needs no plan, and has none."""
    compiled: bool
    keeps: Sequence[str]


def check_step_fits(job: Job, rank_info: RankInfo) -> StepFit | None:
    """Return nothing if the step cannot be traced."""
    config, model, layout = job.config, job.model, job.layout
    available = _available(rank_info, on_host=not job.target.is_gpu)
    # This is several times what any step holds, so that a small job is spared the wait.
    tokens = max(b.microbatch * b.per_round * p.stretch.seq_len for p, b in job.batchings.items())
    experts = (model.top_k + model.num_shared_experts) * model.moe_inter_dim
    width = model.dim + model.hidden_dim + model.n_heads * model.qk_width + experts
    if 40 * job.cost.parameters + 64 * tokens * width * (model.n_blocks + 2) < available / 2:
        return StepFit("", bool(config.compile.enable), job.could_keep)
    log.info("Tracing a step, to see that it fits.")
    planned = _plan_elsewhere(job, available)
    if planned is None:
        return None
    # The trace has static buffers, and only a model of the compiler's fusions. These can need less.
    exact = config.parallelism.expert_dispatch == "exact" and layout.expert > 1
    margin = COMPILED_MARGIN if planned["compiled"] else 1
    if planned["peak"] > margin * available and not exact:
        raise UserError(
            f"this job does not fit {device_name(rank_info.device)}.\n{planned['text']}\n{REMEDY}"
        )
    log.log(logging.INFO if planned["fits"] else logging.WARNING, "%s", planned["text"])
    return StepFit(planned["text"], planned["compiled"], planned["keeps"])


def _plan_elsewhere(job: Job, available: int) -> Any:
    """Plan in another process, since a trace needs a fake process group."""
    # The model goes as its keys, because the user's own script may have registered its family.
    changes = {"compile.enable": job.requested.compile.enable}
    request = {
        "plugins": [plugin["name"] for plugin in plugins.records(job.config.job.plugins)],
        "config": keys.updated(job.config, changes).model_dump(mode="json"),
        "compiled": job.config.compile.enable,
        "model": job.model.model_dump(),
        "layout": vars(job.layout),
        "steps_done": job.phase.first_step - 1,
        "memory_gib": available / GIB,
        "capability": job.target.capability,
    }
    path = os.pathsep.join([str(Path(titanlite.__file__).parents[1]), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(request),
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        log.warning(
            "The step could not be traced, so the job starts unchecked: %s",
            done.stderr.strip().rpartition("\n")[2],
        )
        return None
    return json.loads(done.stdout.splitlines()[-1])


def _main() -> None:
    from titanlite.plan.cards import Card
    from titanlite.plan.command import describe_memory
    from titanlite.plan.estimate import estimate_with_room_used
    from titanlite.plan.invariance import more_recompute, remedy

    request = json.load(sys.stdin)
    plugins.import_plugins(request["plugins"])
    titanlite.register_family("planned", {"model": request["model"]})
    request["config"]["model"] |= {"name": "planned", "flavor": "model", "args": {}}
    config = config_class().model_validate_json(json.dumps(request["config"]))
    capability = request["capability"] and tuple(request["capability"])
    card = Card("this machine's", request["memory_gib"], 1, 1, 1, capability=capability)
    past = Past(Position(step=request["steps_done"]))
    job = resolve_job(config, Layout(**request["layout"]), capability, past)
    plan = estimate_with_room_used(job.updated(compiled=request["compiled"]), card)
    text = describe_memory(plan, config.debug.layout_invariant)
    if config.debug.layout_invariant and not plan.always_fits:
        text += f"\ndebug.layout_invariant is on. {remedy(more_recompute(job, card))}"
    found = {
        "peak": plan.peak_tensor_bytes,
        "fits": plan.always_fits,
        "keeps": plan.keeps,
        "text": text,
    }
    print(json.dumps(found | {"compiled": bool(plan.compiled)}))


if __name__ == "__main__":
    _main()
