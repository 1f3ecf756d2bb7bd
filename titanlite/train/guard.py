"""Decides which steps must not reach the weights."""

import statistics
from dataclasses import dataclass, field

from titanlite.config.schema import Training
from titanlite.train.report import Report

NAMES_SHOWN = 12


@dataclass
class Guard:
    config: Training
    norms: list[float] = field(default_factory=list)
    """Of the latest steps that were applied."""
    skips_in_a_row: int = 0

    def objection(self, report: Report) -> str | None:
        """Judge one step. Returns why it must be skipped, if it must."""
        reason = self._reason(report)
        self.skips_in_a_row = self.skips_in_a_row + 1 if reason else 0
        if not reason:
            self.norms = [*self.norms, report.grad_norm][-self.config.spike_window :]
        return reason

    def _reason(self, report: Report) -> str | None:
        if names := report.non_finite:
            more = f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
            return f"the gradient is not finite in {', '.join(names[-NAMES_SHOWN:])}{more}"
        if not report.finite:
            return "the loss is not finite"
        factor = self.config.spike_factor
        if factor and 2 * len(self.norms) >= self.config.spike_window:
            usual = statistics.median(self.norms)
            if report.grad_norm > factor * usual:
                largest = report.names[report.squares.argmax()]
                return (
                    f"the gradient norm {report.grad_norm:.4g} is a spike beside the recent "
                    f"{usual:.4g}, most of all in {largest}"
                )
        return None
