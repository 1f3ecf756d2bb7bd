"""A run, from its first row to its last step."""

import contextlib
import gc
import logging
import time
from pathlib import Path

from titanlite.config.schema import Config
from titanlite.data.loader import prefetched
from titanlite.parallel.world import World
from titanlite.train import records
from titanlite.train.device import manual_gc
from titanlite.train.feed import Feed, Position
from titanlite.train.metrics import Metrics
from titanlite.train.optimizer import lr_factor
from titanlite.train.profiling import profiling
from titanlite.train.start import announce, settle
from titanlite.train.step import train_step
from titanlite.train.trainee import build_trainee
from titanlite.train.validation import validate

log = logging.getLogger(__name__)


def train(config: Config, world: World) -> None:
    folder = Path(config.job.dump_folder).expanduser()
    with contextlib.ExitStack() as stack:
        stack.enter_context(records.claimed(folder, world))
        config = settle(config, world)
        feed = Feed(config, world, Position())
        trainee = build_trainee(config, world)
        world.on_first(lambda: records.set_aside(folder, config))
        rates = announce(config, trainee, feed)

        steps = range(1, config.training.steps + 1)
        metrics = stack.enter_context(Metrics(config, world, rates, steps.start))
        after_step = stack.enter_context(
            profiling(config.profiling, folder, world, steps.start - 1)
        )
        batches = stack.enter_context(
            prefetched(feed.batch, steps, pin=world.device.type == "cuda")
        )
        stack.enter_context(manual_gc())
        for step in steps:
            start = time.perf_counter()
            batch = next(batches)
            data_s = time.perf_counter() - start
            lr = config.optimizer.lr * lr_factor(config.lr_scheduler, config.training.steps, step)
            report = train_step(trainee, batch, lr, {})
            if not report.finite:
                log.warning(
                    "Step %d is skipped. Not finite: %s.",
                    step,
                    ", ".join(report.non_finite) or "the loss",
                )
            extra = {"lr": lr, "data_s": data_s, "skipped": not report.finite}
            extra["tokens"] = feed.after(step).tokens
            seconds = time.perf_counter() - start
            due = step % config.validation.freq == 0 or step in (1, steps[-1])
            if config.validation.enable and due:
                extra |= validate(trainee, feed, config.validation.local_batch_size)
            metrics.record(step, report, seconds, extra)
            after_step(step)
            if step == steps.start:
                world.set_timeout(config.comm.train_timeout_seconds)
            if step % config.training.gc_freq == 0:
                gc.collect(1)
    log.info("Training is complete. The run's records are in %s.", folder)
