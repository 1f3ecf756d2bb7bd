"""A run, from where it starts to its last step, or to a request to stop."""

import contextlib
import gc
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from titanlite.config.schema import Config
from titanlite.data.loader import prefetched
from titanlite.errors import RunFailure
from titanlite.parallel.agreement import check_agreement
from titanlite.parallel.watchdog import Watchdog
from titanlite.parallel.world import World
from titanlite.train import records, stopping
from titanlite.train.device import manual_gc
from titanlite.train.feed import Feed
from titanlite.train.metrics import Metrics
from titanlite.train.optimizer import lr_factor
from titanlite.train.origin import Origin
from titanlite.train.profiling import profiling
from titanlite.train.report import Report
from titanlite.train.saver import Saver, data_identity
from titanlite.train.start import announce, settle
from titanlite.train.step import train_step
from titanlite.train.trainee import Trainee, build_trainee
from titanlite.train.validation import validate

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600


class Run(NamedTuple):
    config: Config
    """The config, with every automatic default resolved."""
    trainee: Trainee
    feed: Feed
    saver: Saver
    metrics: Metrics


def train(config: Config, world: World, check_fit: Callable[[Config], Config]) -> bool:
    """Run the job. Returns whether it has reached its last step.

    `check_fit` is given the config once its defaults are resolved, before any data is read.
    It returns the config to run.
    """
    folder, minutes = records.run_folder(config), config.job.time_limit_minutes
    deadline = time.monotonic() + 60 * minutes if minutes else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(records.claimed(folder, world))
        watchdog = stack.enter_context(Watchdog(world, config.comm.init_timeout_seconds))
        with watchdog.paused():
            run = _start(config, world, check_fit, stack)
        if run is None:
            return True
        wants_stop = stack.enter_context(stopping.stop_requests(deadline))
        try:
            last = _run_steps(run, watchdog, wants_stop)
        except RuntimeError as error:
            # Now, while SIGTERM is still caught: torchrun sends it to a dead rank's neighbours.
            watchdog.end_if_peer_lost(error)
            raise
    if last == config.training.steps:
        log.info("Training is complete. The run's records are in %s.", folder)
    return last == config.training.steps


def _start(
    config: Config, world: World, check_fit: Callable[[Config], Config], stack: contextlib.ExitStack
) -> Run | None:
    """Make everything ready for the next step. Returns nothing if no step is left."""
    folder, origin = records.run_folder(config), Origin(config, world)
    compile_is_optional = config.compile.enable is None
    config = settle(origin.with_global_batch(config), world, origin.was_compiled)
    config = check_fit(config)
    feed = origin.open_feed(config)
    check_agreement({f"data ({key})": value for key, value in data_identity(config, feed).items()})
    done = origin.position.step
    if done >= config.training.steps:
        log.info(
            f"The run in {folder} is already at step {done}. To go on, raise training.steps. To "
            "start afresh, change job.dump_folder."
        )
        return None

    trainee = build_trainee(
        config, world, initialise=origin.weights is None, compile_is_optional=compile_is_optional
    )
    # A launch that could not compile does not change what later launches try.
    compiled = bool(config.compile.enable or (compile_is_optional and origin.was_compiled))
    saver = stack.enter_context(Saver(config, trainee, feed, origin.lora, compiled))
    world.on_each(lambda: origin.load(config, trainee))
    if saver.enabled:
        world.on_first(origin.clear_later_checkpoints)
    if origin.in_place and saver.enabled:
        world.on_first(lambda: records.rewind(folder, done))
    else:
        world.on_first(lambda: records.set_aside(folder, config))
    metrics = Metrics(config, world, announce(config, trainee, feed), done + 1)
    return Run(config, trainee, feed, saver, stack.enter_context(metrics))


def _run_steps(run: Run, watchdog: Watchdog, wants_stop: Callable[[], int]) -> int:
    """Returns the last step taken."""
    config, trainee, feed, saver, metrics = run
    world, training = trainee.world, config.training
    steps = range(feed.start.step + 1, training.steps + 1)
    busy_s, is_warm = 0.0, False
    watchdog.set_timeout(_first_timeout(config, world))
    with (
        profiling(config.profiling, records.run_folder(config), world, feed.start.step) as profile,
        prefetched(feed.batch, steps, pin=world.device.type == "cuda") as batches,
        manual_gc(),
    ):
        for step in steps:
            start = time.perf_counter()
            batch = next(batches)
            data_s = time.perf_counter() - start
            lr = config.optimizer.lr * lr_factor(config.lr_scheduler, training.steps, step)
            notes = {"stop": wants_stop(), "save_failed": saver.failed, "busy_s": busy_s + data_s}
            report = train_step(trainee, batch, lr, notes)
            busy_s = world.stopwatch.take()  # Known only now, so it travels with the next step.
            seconds = time.perf_counter() - start

            if report.skipped:
                log.warning("Step %d is skipped: %s.", step, report.skipped)
            extra = {"lr": lr, "tokens": feed.after(step).tokens, "data_s": data_s}
            if config.validation.enable and (
                step % config.validation.freq == 0 or step in (1, steps[-1])
            ):
                extra |= validate(trainee, feed, config.validation.local_batch_size)
            metrics.record(step, report, seconds, extra)
            with watchdog.paused():
                profile(step)
                if _save_or_stop(step, report, config, trainee, saver):
                    break
            # Exact dispatch runs eagerly, so a resume in the middle of it compiles only later.
            compiles_later = config.compile.enable and report.ran_only_exact
            if not is_warm and (trainee.dispatch.always_exact or not compiles_later):
                is_warm = True
                if config.compile.enable and any(
                    world.gather(trainee.runner.compiler.has_given_up)
                ):
                    world.on_first(lambda: records.note_eager_blocks(config))
                watchdog.set_timeout(config.comm.train_timeout_seconds)
            if step % training.gc_freq == 0:
                gc.collect(1)
    return step


def _first_timeout(config: Config, world: World) -> int:
    """Nothing moves while a rank compiles, and a pipeline's stages do so one after another."""
    compiling_s = COMPILE_SECONDS * world.layout.pipeline if config.compile.enable else 0
    return config.comm.init_timeout_seconds + compiling_s


def _save_or_stop(
    step: int, report: Report, config: Config, trainee: Trainee, saver: Saver
) -> bool:
    """Returns whether to stop early. The report is the same on every rank, so all of them agree."""
    if report.notes["save_failed"].any():
        saver.wait()
    if trainee.guard.skips_in_a_row >= config.training.max_skipped_steps:
        _give_up(step, trainee, saver)
    cause, finished = int(report.notes["stop"].max()), step == config.training.steps
    if cause or finished or saver.due(step):
        saver.save(step, last=bool(cause) or finished)
    if cause and not finished:
        then = (
            "The same command resumes."
            if saver.enabled
            else "Checkpoints are off, so nothing was saved."
        )
        log.info("Stopped after step %d by %s. %s", step, stopping.CAUSES[cause], then)
    return bool(cause)


def _give_up(step: int, trainee: Trainee, saver: Saver) -> None:
    skips, trainee.guard.skips_in_a_row = trainee.guard.skips_in_a_row, 0
    # The fault may be in these very weights, so no older checkpoint is purged for them.
    saver.save(step, last=True, purge=False)
    saved = (
        f" They are saved as step {step}, and the same command goes on from the next rows."
        * saver.enabled
    )
    raise RunFailure(
        f"{skips} steps in a row were skipped, so the run stops with the weights of step "
        f"{step - skips}.{saved}\n"
        "Look at the data, lower optimizer.lr, go back with checkpoint.load_step, or raise "
        "training.max_skipped_steps or training.spike_factor."
    )
