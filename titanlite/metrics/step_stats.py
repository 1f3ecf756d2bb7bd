"""What the host knows of a step. It is the same on every rank."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from titanlite.errors import UserError

BUILT_IN_METRICS = {
    *("step", "loss", "max_loss", "grad_norm", "lr", "tokens", "warmup", "skipped", "moe"),
    *("tokens_per_s", "tflops", "mfu", "step_s", "data_s", "slowest_rank", "slowest_rank_lag_s"),
    *("peak_memory_gib", "reserved_memory_gib", "allocator_waits", "exact_dispatch", "replayed"),
    *("validation_loss", "validation_bits_per_byte", "dispatch_padding", "dispatch_resized"),
    *("phase", "loss_tokens", "source_loss", "spike", "rows_passed_over"),
}


def check_metric_name(name: str, also_taken: Container[str] = ()) -> None:
    if name.partition("/")[0] in BUILT_IN_METRICS or name in also_taken:
        raise UserError(f"a plug-in logs {name!r}, and so does titanlite. Choose another name.")


@dataclass(frozen=True)
class StepStats:
    names: list[str]
    """The names of all trained parameters."""
    moe_layers: list[int]
    losses: np.ndarray
    """Each data-parallel rank's share of the mean loss, or each microbatch's if layout-invariant."""
    squares: np.ndarray
    """Each gradient's squared norm."""
    checksums: np.ndarray
    """The sum of each gradient's bit patterns, in deterministic mode."""
    expert_load: np.ndarray
    """[MoE layers, experts]: the tokens that each expert got."""
    router_entropy: np.ndarray
    """Each MoE layer's routing entropy, summed over the tokens."""
    overflow: np.ndarray
    """How often each MoE layer's tokens exceeded the fixed room of layout-invariant dispatch."""
    named: dict[str, float]
    """The named losses and metrics, each a mean over the layers that reported it."""
    notes: dict[str, np.ndarray]
    """Each rank's host values."""
    row_losses: np.ndarray
    """The summed loss of each of the step's rows."""
    weight_squares: np.ndarray
    """[2, parameters]: the squared norms of the weights and of the update, as last measured."""
    residual_squares: np.ndarray | None = None
    """The sum of the squares of each layer's result."""
    peaks: np.ndarray | None = None
    """Each layer's largest log-sum-exp, and then the largest output logit."""
    dispatch_loads: np.ndarray | None = None
    """[MoE layers, 5, ranks], as `parallel/experts/sizes.py` defines them."""
    dispatch_rows: np.ndarray | None = None
    """The tokens that all ranks sent to others, and the rows that carried them."""
    label_counts: np.ndarray | None = None
    """The labels that counted in each row, if they were counted on the device."""
    attention_peaks: np.ndarray | None = None
    """Under `optimizer.qk_clip`, each head's largest log-sum-exp, as [layers, heads]."""
    out_of_range: list[str] = field(default_factory=list)
    """The parameters whose gradients are too large for an exact sum."""
    skipped: str | None = None
    """Why the step did not change the weights, if it did not."""
    recorded: str | None = None
    """Why the step gets a line in layers.jsonl, if it does."""
    exact_dispatch: bool = False
    replayed: bool = False
    resized: bool = False
    """Whether dispatch's buffers got new sizes after this step."""

    @property
    def dispatch_padding(self) -> float | None:
        """The share of the rows sent between ranks that carried no token."""
        rows = self.dispatch_rows
        return float(1 - rows[0] / rows[1]) if rows is not None and rows[1] else None

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    @property
    def loss_tokens(self) -> int | None:
        return None if self.label_counts is None else int(self.label_counts.sum())

    @property
    def max_loss(self) -> float:
        """The highest of `losses`, as the mean over its own labels."""
        if self.label_counts is None:
            return float(self.losses.max() * len(self.losses))
        counts = self.label_counts.reshape(len(self.losses), -1).sum(1)
        return float((self.losses * (counts.sum() / counts.clip(min=1))).max())

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.squares.sum())

    @property
    def grad_norms(self) -> dict[str, float]:
        return dict(zip(self.names, np.sqrt(self.squares).tolist(), strict=True))
