"""Which settings belong to one launch of a run, and which to its training."""

from collections.abc import Mapping
from typing import Any

OF_A_LAUNCH = (
    *("job.", "checkpoint.", "metrics.", "profiling.", "comm.", "parallelism.", "compile."),
    *("activation_checkpoint.", "training.steps", "training.tokens", "training.local_batch_size"),
    *("validation.", "kernels.", "training.gc_freq", "training.data_cache"),
    *("training.workspace_mib", "training.enable_cpu_offload"),
)
"""Settings that may change between the launches of one attempt at some steps."""
KEPT_FOR_THE_PAST = ("training.phases", "training.skip_rows")
"""A later launch may add to these, and cannot change what they say of earlier steps."""


def of_training(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a launch's dotted keys that decide its steps, up to rounding."""
    found = {k: v for k, v in settings.items() if not k.startswith(OF_A_LAUNCH + KEPT_FOR_THE_PAST)}
    length = settings.get("lr_scheduler.total_steps") or settings.get("training.steps")
    return found | {"lr_scheduler.total_steps": length}
