"""Which plug-ins a job uses, for its records and for warnings."""

import logging
from collections.abc import Sequence
from typing import Any

from titanlite import plugins
from titanlite.train.job import Job

log = logging.getLogger(__name__)


def plugin_records(job: Job) -> list[dict[str, Any]]:
    """Describe those that the config lists, and any other whose part the job uses."""
    return plugins.records(job.config.job.plugins, _chosen_parts(job))


def warn_of_unused_plugins(job: Job) -> None:
    chosen = _chosen_parts(job)
    for plugin in plugin_records(job):
        if plugin["provides"] and chosen.isdisjoint(plugin["provides"]):
            log.warning(
                f"The config picks nothing from the plug-in {plugin['name']}, which has "
                f"{', '.join(plugin['provides'])}. docs/extending.md has the keys that pick them."
            )


def warn_of_changed_plugins(job: Job, stored: Sequence[dict[str, Any]]) -> None:
    before = {plugin["name"]: plugin["sha256"] for plugin in stored}
    for plugin in plugin_records(job):
        if before.get(plugin["name"], plugin["sha256"]) != plugin["sha256"]:
            log.warning("The plug-in %s has been edited since that checkpoint.", plugin["name"])


def _chosen_parts(job: Job) -> set[str]:
    config, training = job.config, job.config.training
    datasets = [training.dataset, *(source.dataset or "" for source in training.sources)]
    chosen = [
        ("family", job.family.name),
        *((registry.kind, name) for _, registry, name in job.model.parts()),
        (plugins.OPTIMIZERS.kind, config.optimizer.name),
        (plugins.SCHEDULES.kind, config.lr_scheduler.name),
        *((plugins.LOSSES.kind, name) for name in training.extra_losses),
        *((plugins.CALLBACKS.kind, name) for name in training.callbacks),
        *((plugins.SOURCES.kind, name.lower()) for name in datasets),
    ]
    return {plugins.describe(kind, name) for kind, name in chosen}
