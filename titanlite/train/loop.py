"""A run, from where it starts to its last step, or to a request to stop."""

import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable

from titanlite.data.loader import prefetched
from titanlite.errors import RunFailure
from titanlite.metrics import records
from titanlite.metrics.profiler import profiling
from titanlite.metrics.step_stats import StepStats
from titanlite.optim.schedules import learning_rate
from titanlite.parallel.mesh import World
from titanlite.runtime import signals
from titanlite.runtime.device import manual_gc
from titanlite.runtime.watchdog import Watchdog
from titanlite.train.announce import describe_step, rates_of
from titanlite.train.faults import Faults
from titanlite.train.job import Job
from titanlite.train.phases import Phase
from titanlite.train.start import Trainer, start
from titanlite.train.state import TrainState, enter_phase
from titanlite.train.step import train_step
from titanlite.train.validation import validate

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600


def train(job: Job, world: World, check_fit: Callable[[Job], Job]) -> bool:
    """Run the job. Return whether it has reached its last step.

    `check_fit` sees the job once start-up has settled it, before any data is read. It returns the
    job to run.
    """
    config = job.config
    folder, minutes = records.run_folder(config), config.job.time_limit_minutes
    deadline = time.monotonic() + 60 * minutes if minutes else None
    with signals.StopRequests(deadline) as requests, contextlib.ExitStack() as stack:
        stack.enter_context(records.claimed(folder, world))
        watchdog = stack.enter_context(Watchdog(world, config.comm.init_timeout_seconds))
        with watchdog.paused():
            trainer = start(job, world, check_fit, stack, requests)
            if trainer is None:
                return True
            trainer.state.callbacks.call("on_start", trainer.batches.start.step)
        try:
            last = _run_steps(trainer, watchdog, requests.cause)
        except RuntimeError as error:
            # SIGTERM is still caught here, and torchrun sends it to a dead rank's neighbours.
            watchdog.end_if_peer_lost(error)
            raise
        with watchdog.paused():
            trainer.state.callbacks.call("on_end", last)
        for name, value in trainer.state.callbacks.take_logged().items():
            log.info("At the end, %s: %g", name, value)
    if last == config.training.steps:
        log.info("Training is complete. The run's records are in %s.", folder)
    return last == config.training.steps


def _run_steps(trainer: Trainer, watchdog: Watchdog, wants_stop: Callable[[], int]) -> int:
    """Return the last step taken."""
    state, batches, checkpointer, logger, diagnosis, graph = trainer
    config, world, done = state.job.config, state.world, batches.start.step
    steps = range(done + 1, state.job.last_step + 1)
    phases = {phase.first_step: phase for phase in state.job.phases[1:]}
    phase_starts = {entry.start_step for entry in config.training.phases}
    busy_s = 0.0
    watchdog.set_timeout(_first_timeout(state.job))
    with (
        profiling(config.profiling, records.run_folder(config), world, done) as profile,
        prefetched(batches.batch, steps, pin=world.device.type == "cuda") as upcoming,
        manual_gc(),
    ):
        for step in steps:
            if step in phases:
                trainer = _enter(trainer, phases[step], watchdog)
                state = trainer.state
            if step in phase_starts:
                state.watch.forget()
            began = time.perf_counter()
            batch, lr = next(upcoming), learning_rate(config, step)
            data_s = time.perf_counter() - began
            notes = {
                "stop": signals.FAULT if upcoming.error else wants_stop(),
                "save_failed": checkpointer.failed,
                "busy_s": busy_s + data_s,
            }
            stats = train_step(state, batch, lr, notes, graph)
            batches.finish(step)
            busy_s = world.stopwatch.take()  # It is known only now, so it goes with the next step.
            seconds = time.perf_counter() - began

            extra = {"lr": lr, "tokens": batches.position.tokens, "data_s": data_s}
            extra |= diagnosis.observe(step, stats, state.job.seq_len)
            if config.training.phases:
                extra["phase"] = state.job.phase.number
            faults = Faults(world, config.comm.train_timeout_seconds)
            if stats.notes["stop"].max() == signals.FAULT:
                faults.share(upcoming.error)
            extra |= _validate_if_due(trainer, step, faults)
            is_last = _must_stop(state, stats) or step == steps[-1] or faults.first is not None
            saves = checkpointer.enabled and (is_last or checkpointer.is_due(step))
            if saves and state.callbacks.by_name:
                with watchdog.paused(), faults.catching():
                    state.callbacks.call("on_save", step)
                is_last = is_last or faults.first is not None
            logger.record(step, stats, seconds, extra | state.callbacks.take_logged())
            if saves or is_last or stats.notes["save_failed"].any():
                diagnosis.flush()
            with watchdog.paused():
                profile(step)
                _save(trainer, step, stats, is_last, saves, faults)
            faults.raise_first()
            if step == state.job.phase.first_step:
                _end_warm_up(state, watchdog)
            elif graph and step == state.job.phase.first_step + 1:
                # A replay shows no progress until it ends.
                watchdog.set_timeout(config.comm.train_timeout_seconds + math.ceil(2 * seconds))
            if is_last:
                break
            if step % config.training.gc_freq == 0:
                gc.collect(1)
    return step


def _enter(trainer: Trainer, phase: Phase, watchdog: Watchdog) -> Trainer:
    """A phase's first step may compile, as a launch's does."""
    watchdog.set_timeout(_first_timeout(trainer.state.job))
    state = enter_phase(trainer.state, phase)
    log.info(
        "Phase %d begins at step %d: %s.", phase.number, phase.first_step, describe_step(state.job)
    )
    trainer.logger.enter_phase(rates_of(state.job, trainer.logger.rates.peak_flops))
    return trainer._replace(state=state)


def _first_timeout(job: Job) -> int:
    """Nothing moves while a rank compiles, and a pipeline's stages do so one after another."""
    compiling_s = COMPILE_SECONDS * job.layout.pipeline if job.config.compile.enable else 0
    return job.config.comm.init_timeout_seconds + compiling_s


def _end_warm_up(state: TrainState, watchdog: Watchdog) -> None:
    """Shorten the timeout, now that nothing is left to compile."""
    config, world = state.job.config, state.world
    if state.compiler and any(world.gather(state.compiler.has_given_up)):
        world.on_first(lambda: records.note_eager_blocks(config))
    watchdog.set_timeout(config.comm.train_timeout_seconds)


def _validate_if_due(trainer: Trainer, step: int, faults: Faults) -> dict[str, float]:
    config = trainer.state.job.config
    is_due = step % config.validation.freq == 0 or step in (1, config.training.steps)
    if not (config.validation.enable and is_due):
        return {}
    if trainer.graph:
        trainer.graph.release()
    metrics = validate(trainer.state, trainer.batches, faults)
    if metrics and trainer.state.callbacks.by_name:
        with faults.catching():
            trainer.state.callbacks.call("on_validation", step, metrics)
    return metrics


def _has_skipped_too_many(state: TrainState) -> bool:
    return state.skip_policy.skips_in_a_row >= state.job.config.training.max_skipped_steps


def _must_stop(state: TrainState, stats: StepStats) -> bool:
    """The statistics are the same on every rank, so all of them agree."""
    return bool(stats.notes["stop"].any()) or _has_skipped_too_many(state)


def _save(
    trainer: Trainer, step: int, stats: StepStats, is_last: bool, saves: bool, faults: Faults
) -> None:
    """Save if that is due, and say why if the run ends early."""
    state, checkpointer = trainer.state, trainer.checkpointer
    if stats.notes["save_failed"].any() and not saves:
        # The state is whole, and the disk may have room again by now.
        checkpointer.save(step, last=True, purge=not state.skip_policy.skips_in_a_row)
    if _has_skipped_too_many(state):
        _give_up(trainer, step)
    if saves:
        # While steps are being skipped the fault may be in these weights, so older ones are kept.
        checkpointer.save(step, is_last, purge=not state.skip_policy.skips_in_a_row)
    if is_last and step < state.job.config.training.steps:
        asked = signals.FAULT if faults.first else int(stats.notes["stop"].max())
        cause = signals.CAUSES[asked] if asked else "job.stop_step"
        then = (
            f"The same command resumes{'' if asked else ' without it'}."
            if saves
            else "Checkpoints are off, so nothing was saved."
        )
        log.info("Stopped after step %d by %s. %s", step, cause, then)


def _give_up(trainer: Trainer, step: int) -> None:
    policy = trainer.state.skip_policy
    skips, policy.skips_in_a_row = policy.skips_in_a_row, 0
    trainer.checkpointer.save(step, last=True, purge=False)
    saved = ""
    if trainer.checkpointer.enabled:
        saved = f" They are saved as step {step}, and the same command goes on from the next rows."
    raise RunFailure(
        f"{skips} steps in a row were skipped, so the run stops with the weights of step "
        f"{step - skips}.{saved}\n"
        "Look at the data, lower optimizer.lr, go back with checkpoint.load_step, or raise "
        "training.max_skipped_steps or training.spike_factor."
    )
