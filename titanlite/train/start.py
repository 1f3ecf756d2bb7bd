"""Start-up, in order: find where the run starts, open the data, build the model, and load it."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

from titanlite.checkpoint import base, metadata
from titanlite.checkpoint.stateful import Stateful
from titanlite.errors import UserError
from titanlite.metrics import earlier, records
from titanlite.metrics.logger import MetricsLogger
from titanlite.nn.decoder import meta_decoder
from titanlite.parallel.mesh import World
from titanlite.runtime.agreement import check_agreement
from titanlite.runtime.signals import StopRequests
from titanlite.train import invariance
from titanlite.train.announce import announce, launch_record, warn_of_idle_settings
from titanlite.train.batches import BatchSource
from titanlite.train.checkpointer import (
    Checkpointer,
    check_last_save,
    export_folder,
    export_last,
    saves_checkpoints,
)
from titanlite.train.compile_default import is_compiled
from titanlite.train.diagnosis import Diagnosis
from titanlite.train.job import Job
from titanlite.train.kernel_choice import choice_record
from titanlite.train.resume import ResumePlan
from titanlite.train.state import TrainState, build_state
from titanlite.train.step_graph import StepGraph, step_graph_of
from titanlite.train.weights_tokenizer import check_tokenizer

log = logging.getLogger(__name__)


class Trainer(NamedTuple):
    """All that the loop works with."""

    state: TrainState
    batches: BatchSource
    checkpointer: Checkpointer
    logger: MetricsLogger
    diagnosis: Diagnosis
    graph: StepGraph | None


def start(
    job: Job,
    world: World,
    check_fit: Callable[[Job], Job],
    stack: contextlib.ExitStack,
    requests: StopRequests,
) -> Trainer | None:
    """Make everything ready for the next step. Return nothing if no step is left."""
    plan = ResumePlan(job, world)
    done = plan.position.step
    compiled = is_compiled(job.requested, world, plan.was_compiled)
    job = job.updated(plan.inherited_settings, compiled=compiled, past=plan.past)
    steps = job.config.training.steps
    if job.last_step <= done < steps:
        raise UserError(
            f"job.stop_step = {job.last_step}, and the run is at step {done}. Raise it, or remove it."
        )
    warn_of_idle_settings(job)
    check_last_save(job)
    tokenizer = plan.resumed.state["data"]["tokenizer"] if plan.resumed else None
    # Any other resume is refused if its tokenizer has changed at all.
    if plan.weights and (not plan.resumed or job.config.checkpoint.allow_new_data):
        world.on_first(functools.partial(check_tokenizer, job.config, plan.weights, tokenizer))
    job = check_fit(job)

    batches = BatchSource(job, world, tokenizer)
    stack.callback(batches.hashing.stop)
    plan.restore_position(batches)
    job = batches.job
    check_agreement({f"data ({key})": value for key, value in batches.identity.items()})
    step_records = records.StepRecords(job.config, world.rank)
    if done >= steps:
        world.on_first(lambda: _finish(job, plan, batches, step_records))
        return None

    described = world.on_first(lambda: _metadata(job, plan, batches))
    loaded = set(
        filter(plan.is_stored, meta_decoder(job.model).state_dict() if plan.weights else ())
    )
    state = build_state(
        job, world, lambda name: name not in loaded, plan.load_weights, plan.kernels
    )
    plan.restore_state(state)

    parts: list[Stateful] = [batches, *state.saved_parts]
    parts += state.callbacks.states().values()
    # A launch that could not compile does not change what later launches try.
    compiled = bool(job.config.compile.enable or (job.compile_is_optional and plan.was_compiled))
    facts = {"lora": plan.lora, "compiled": compiled, "kernels": choice_record(state.job, world)}
    facts |= {"run": plan.run, metadata.STATE_KEY: dataclasses.asdict(described)}
    facts |= {invariance.STATE_KEY: invariance.arithmetic(job)}
    checkpointer = Checkpointer(
        job, world, state.model, parts, batches.tokenizer, facts, step_records
    )
    stack.enter_context(checkpointer)

    requests.listen()  # From here on the run folder changes, and must not be left half-way.
    world.on_first(lambda: _make_way(job, plan, step_records))
    rates = announce(state, batches, plan.run["id"])
    if world.rank == 0:
        step_records.append(records.LAUNCHES, launch_record(batches))
    invariance.announce_invariance(job, plan.resumed.state if plan.resumed else {})
    logger = MetricsLogger(job.config, world, rates, done + 1, step_records)
    if graph := step_graph_of(state):
        # NCCL cannot shut down while a graph holds its collectives.
        stack.push(lambda error, *_: None if error else graph.release())
    diagnosis = Diagnosis(state, batches, step_records)
    return Trainer(state, batches, checkpointer, stack.enter_context(logger), diagnosis, graph)


def _metadata(job: Job, plan: ResumePlan, batches: BatchSource) -> metadata.Metadata:
    source = plan.weights  # Under LoRA this is the base, which knows nothing of the run so far.
    if plan.resumed and metadata.STATE_KEY in plan.resumed.state:
        source = plan.resumed
    return metadata.metadata_of_run(source, job.model, batches.tokenizer, job.seq_len)


def _make_way(job: Job, plan: ResumePlan, step_records: records.StepRecords) -> None:
    """Set aside the checkpoints and records that this launch would write over."""
    folder = records.run_folder(job.config)
    if saves_checkpoints(job):
        plan.clear_later_checkpoints()
        if plan.lora and plan.weights:
            base.keep(plan.weights.path, plan.folder)
    if saves_checkpoints(job) and plan.in_place and plan.resumed:
        earlier.bring_back(folder)
        earlier.rewind(folder, plan.position.step)
        step_records.catch_up(plan.resumed.path)
    else:
        earlier.set_aside(folder, job.config.model_dump())


def _finish(
    job: Job, plan: ResumePlan, batches: BatchSource, step_records: records.StepRecords
) -> None:
    """Do what an earlier launch left undone after the run's last step."""
    assert plan.resumed is not None
    config, folder, last = job.config, records.run_folder(job.config), plan.resumed.path
    if saves_checkpoints(job) and plan.in_place:
        earlier.bring_back(folder)
        step_records.catch_up(last)
        if config.checkpoint.last_save_in_hf and not export_folder(last).exists():
            export_last(job, last, batches.tokenizer)
    if changes := plan.changed_settings(job):
        log.warning("No step is left, so nothing is trained with these changes: %s.", changes)
    length = "training.tokens" if job.requested.training.tokens else "training.steps"
    if plan.in_place:
        log.info(
            f"The run in {folder} is already at step {plan.position.step}. To go on, raise "
            f"{length}. To start afresh, change job.dump_folder."
        )
    else:
        log.warning(
            f"{last} is already at step {plan.position.step}, and a branch counts from its "
            f"parent's start, so nothing is trained. Raise {length}."
        )
