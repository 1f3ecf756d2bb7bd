"""Start-up, in order: find where the run starts, open the data, build the model, and load it."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from titanlite.checkpoint.stateful import Stateful
from titanlite.metrics import records
from titanlite.metrics.logger import MetricsLogger
from titanlite.nn.decoder import meta_decoder
from titanlite.parallel.mesh import World
from titanlite.runtime.agreement import check_agreement
from titanlite.train.announce import announce, warn_of_idle_settings
from titanlite.train.batches import BatchSource
from titanlite.train.checkpointer import Checkpointer, check_last_save
from titanlite.train.compile_default import is_compiled
from titanlite.train.job import Job
from titanlite.train.kernel_choice import choice_record
from titanlite.train.resume import ResumePlan
from titanlite.train.state import TrainState, build_state

log = logging.getLogger(__name__)


class Trainer(NamedTuple):
    """All that the loop works with."""

    state: TrainState
    batches: BatchSource
    checkpointer: Checkpointer
    logger: MetricsLogger


def start(
    job: Job, world: World, check_fit: Callable[[Job], Job], stack: contextlib.ExitStack
) -> Trainer | None:
    """Make everything ready for the next step. Return nothing if no step is left."""
    folder, steps = records.run_folder(job.config), job.config.training.steps
    plan = ResumePlan(job, world)
    done = plan.position.step
    compiled = is_compiled(job.requested, world, plan.was_compiled)
    job = job.updated(plan.inherited_settings, compiled=compiled)
    warn_of_idle_settings(job)
    check_last_save(job)
    job = check_fit(job)

    batches = BatchSource(job, world, plan.position.row + max(0, steps - done) * job.batching.rows)
    plan.restore_position(batches)
    check_agreement({f"data ({key})": value for key, value in batches.identity.items()})
    if done >= steps:
        log.info(
            f"The run in {folder} is already at step {done}. To go on, raise training.steps. To "
            "start afresh, change job.dump_folder."
        )
        return None

    loaded = meta_decoder(job.model).state_dict() if plan.weights else {}
    state = build_state(
        job, world, lambda name: name not in loaded, plan.load_weights, plan.kernels
    )
    plan.restore_state(state)

    parts: list[Stateful] = [batches, state.optimizer, state.skip_policy, state.dispatch]
    parts += state.callbacks.states().values()
    # A launch that could not compile does not change what later launches try.
    compiled = bool(job.config.compile.enable or (job.compile_is_optional and plan.was_compiled))
    facts = {"lora": plan.lora, "compiled": compiled, "kernels": choice_record(state.job, world)}
    checkpointer = Checkpointer(job, world, state.model, parts, batches.tokenizer, facts)
    stack.enter_context(checkpointer)

    if checkpointer.enabled:
        world.on_first(plan.clear_later_checkpoints)
    if plan.in_place and checkpointer.enabled:
        world.on_first(lambda: records.rewind(folder, done))
    else:
        world.on_first(lambda: records.set_aside(folder, job.config.model_dump()))
    logger = MetricsLogger(job.config, world, announce(state, batches), done + 1)
    return Trainer(state, batches, checkpointer, stack.enter_context(logger))
