"""Which differences between two runs' settings should leave their bits alone, for `compare`."""

from collections.abc import Iterator, Mapping
from typing import Any

from titanlite.config import keys

MODE = "debug.layout_invariant"
INITIAL_WEIGHTS_AND_CODE = ("checkpoint.initial_load", "job.plugins")
BESIDE_TRAINING = (
    *("job.", "checkpoint.", "metrics.", "profiling.", "comm.", "validation."),
    *("training.gc_freq", "training.data_cache"),
)
LAYOUT = (
    *("parallelism.data_", "parallelism.expert_", "parallelism.pipeline_", "parallelism.fsdp_"),
    *(f"run.layout.{kind}" for kind in ("replicate", "shard", "expert", "pipeline", "stages")),
    *("activation_checkpoint.", "run.kernels.update"),
)
ARITHMETIC = (
    *("parallelism.tensor_", "parallelism.context_", "run.layout.tensor", "run.layout.context"),
    *("run.microbatch", "run.device", "run.versions.", "kernels.", "run.kernels."),
    "training.enable_cpu_offload",
)
NAMES_OF_DATA = ("training.dataset", "training.dataset_path")


class Differences:
    """The settings of two runs that differ, sorted by what they should do to the bits."""

    def __init__(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> None:
        self.a, self.b, self.defaults = a, b, keys.defaults()
        self.invariant = bool(a.get(MODE) and b.get(MODE))
        self.changed = sorted(key for key in {*a, *b} if self._differs(key))
        self.harmless = [key for key in self.changed if self._is_harmless(key)]
        self.others = [key for key in self.changed if key not in self.harmless]

    @property
    def should_agree(self) -> bool:
        deterministic = all(run.get("debug.deterministic") for run in (self.a, self.b))
        return deterministic and not self.others

    @property
    def should_validate_alike(self) -> bool:
        return self.invariant and not self._of_validation_data

    @property
    def _of_validation_data(self) -> list[str]:
        if not all(run.get("validation.enable") for run in (self.a, self.b)):
            return []
        return [k for k in self.changed if k.startswith("validation.") and k != "validation.freq"]

    def lines(self) -> Iterator[str]:
        yield "Settings that differ:" if self.changed else "The settings are the same."
        for key in self.others + self.harmless:
            note = "  (should leave the bits alone)" if key in self.harmless else ""
            yield f"  {key}: {self.a.get(key, 'unset')} | {self.b.get(key, 'unset')}{note}"
        if self.invariant and (named := self._of_validation_data):
            yield f"Validation losses are not compared, because of {', '.join(named)}."
        arithmetic = [key for key in self.others if key.startswith(ARITHMETIC)]
        if self.should_agree:
            kind = "layout-invariant" if self.invariant else "deterministic"
            yield f"Both runs are {kind}, so they should agree bit for bit."
        elif self.invariant and arithmetic:
            yield (
                f"{MODE} does not cover {', '.join(arithmetic)}. The tensor and context degrees, the "
                "microbatch, offloading, the kernels, the card and the versions change the "
                "arithmetic, and must match."
            )
        elif not self.invariant and any(k.startswith("run.layout.") for k in self.others):
            yield f"Other layouts add in other orders. Use --rtol, or run both with --{MODE}."

    def _differs(self, key: str) -> bool:
        a, b = self.a, self.b
        if key.startswith("run.data_fingerprint"):  # Only those of one version can be compared.
            version = "run.data_fingerprint_version"
            return a.get(version) == b.get(version) and a.get(key) != b.get(key)
        if key in (MODE, "run.microbatch") and (
            key not in a or key not in b
        ):  # Older runs lack them.
            return bool(a.get(key) or b.get(key)) and key == MODE
        default = self.defaults.get(key)  # A run lacks the keys that are newer than it.
        return a.get(key, default) != b.get(key, default)

    def _is_harmless(self, key: str) -> bool:
        if key.startswith(BESIDE_TRAINING):
            return not key.startswith(INITIAL_WEIGHTS_AND_CODE)
        if key in NAMES_OF_DATA:
            return self._has_same("run.data_fingerprint")
        if key.startswith("kernels."):  # What they resolved to is compared under run.kernels.
            return "run.kernels.attention" in self.a and "run.kernels.attention" in self.b
        if key == "training.steps":  # Without that key it also sets the length of the schedule.
            return self._has_same("lr_scheduler.total_steps")
        if key == "training.local_batch_size":
            return self.invariant and self._has_same("run.microbatch")
        return self.invariant and key.startswith(LAYOUT)

    def _has_same(self, key: str) -> bool:
        return key in self.a and self.a[key] == self.b.get(key)
