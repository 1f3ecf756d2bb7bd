"""The plan of a job that is starting, for the check that it fits and for when it does not."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

import titanlite
from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.cost import cost
from titanlite.ops.devices import capability_of
from titanlite.parallel.layout import Layout, plan_batching
from titanlite.parallel.world import Place
from titanlite.train.device import GIB, device_name, total_memory
from titanlite.train.trainee import balancing, compute_dtype

log = logging.getLogger(__name__)

COMPILED_MARGIN = 1.05
REMEDY = "`titanlite plan CONFIG --gpus N --search` finds settings that fit, or the GPUs that are needed."


def _available(place: Place, on_host: bool) -> int:
    return (
        total_memory(torch.device("cpu")) // place.local_ranks
        if on_host
        else total_memory(place.device)
    )


def check_state_fits(config: Config, layout: Layout, place: Place) -> None:
    """Refuse at once what cannot even hold its weights."""
    parameters = cost(resolve(config.model)[1], config.training.seq_len).parameters
    each = 2 if config.lora.rank else 16 if config.training.dtype == "float32" else 8
    needed = parameters * each * layout.replicate / layout.ranks
    on_host = place.device.type == "cpu" or config.training.enable_cpu_offload
    if needed > (available := _available(place, on_host)):
        where = "this machine's memory gives each rank" if on_host else "each GPU has"
        raise UserError(
            f"{config.model.name} {config.model.flavor} does not fit. Its {parameters:,} parameters "
            f"need {needed / GIB:,.1f} GiB a rank on {place.ranks} for weights, gradients and "
            f"optimizer state alone, and {where} {available / GIB:,.1f} GiB.\n"
            f"Use more GPUs, a smaller model.flavor, or fewer model.args.n_layers.\n{REMEDY}"
        )


class StepFit(NamedTuple):
    account: str
    """The plan's lines on memory."""
    compiled: bool


def check_step_fits(config: Config, layout: Layout, place: Place) -> StepFit | None:
    """Returns nothing if the job is so small that it needs no plan."""
    shape, available = resolve(config.model)[1], _available(place, place.device.type == "cpu")
    size, batching = cost(shape, config.training.seq_len), plan_batching(config, layout)
    # Several times what any step holds, so that a small job is spared the wait.
    tokens = batching.microbatch * batching.per_round * config.training.seq_len
    width = (
        shape.dim
        + shape.hidden_dim
        + shape.n_heads * shape.qk_width
        + (shape.top_k + shape.num_shared_experts) * shape.moe_inter_dim
    )
    if 40 * size.parameters + 64 * tokens * width * (shape.n_layers + 2) < available / 2:
        return None
    log.info("Tracing a step, to see that it fits.")
    planned = _plan_elsewhere(config, layout, place, available)
    if planned is None:
        return None
    # The trace has static buffers, and only a model of the compiler's fusions. These can need less.
    exact = config.parallelism.expert_dispatch == "exact" and layout.expert > 1
    margin = COMPILED_MARGIN if planned["compiled"] else 1
    if planned["peak"] > margin * available and not exact:
        raise UserError(
            f"this job does not fit {device_name(place.device)}.\n{planned['text']}\n{REMEDY}"
        )
    log.log(logging.INFO if planned["fits"] else logging.WARNING, "%s", planned["text"])
    return StepFit(planned["text"], planned["compiled"])


def _plan_elsewhere(config: Config, layout: Layout, place: Place, available: int) -> Any:
    """In a process of its own, since a trace needs a fake process group."""
    chosen, dtype = balancing(config), compute_dtype(config, place.device)
    portable = {
        "training.mixed_precision_param": str(dtype).removeprefix("torch."),
        "moe.bias_update_rate": chosen.bias_update_rate,
        "moe.aux_loss_coeff": chosen.aux_loss_coeff,
    }
    job = {
        "config": keys.updated(config, portable).model_dump(),
        "shape": resolve(config.model)[1].model_dump(),
        "layout": vars(layout),
        "card": [place.device.type, available / GIB],
        "capability": capability_of(place.device) or (0, 0),
    }
    path = os.pathsep.join([str(Path(titanlite.__file__).parents[1]), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(job),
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
    from titanlite.tools.plan.cards import Card
    from titanlite.tools.plan.command import describe_memory
    from titanlite.tools.plan.estimate import estimate

    job = json.load(sys.stdin)
    titanlite.register_family("planned", {"model": job["shape"]})
    job["config"]["model"] |= {"name": "planned", "flavor": "model", "args": {}}
    name, memory_gib = job["card"]
    card = Card(name, memory_gib, 1, 1, 1, capability=tuple(job["capability"]))
    plan = estimate(Config.model_validate(job["config"]), Layout(**job["layout"]), card)
    found = {
        "peak": plan.peak_tensor_bytes,
        "fits": plan.always_fits,
        "text": describe_memory(plan),
    }
    print(json.dumps(found | {"compiled": bool(plan.compiled)}))


if __name__ == "__main__":
    _main()
