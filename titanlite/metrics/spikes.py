"""What looks like a spike. A run and its report judge alike."""

import numpy as np

WINDOW, LEAST_KNOWN = 50, 10
"""A step is judged by this many steps of its phase before it, once that many are known."""
DEVIATIONS, LEAST_RISE, NORM_FACTOR = 5, 0.01, 3
MAD_TO_DEVIATION = 1.4826


def is_spike(recent: np.ndarray, now: np.ndarray) -> np.ndarray:
    """`recent` is [..., 2, steps] and `now` is [..., 2], each the loss and the gradient's norm."""
    usual = _median(recent)
    (loss, norm), (usual_loss, usual_norm) = np.moveaxis(now, -1, 0), np.moveaxis(usual, -1, 0)
    deviation = MAD_TO_DEVIATION * _median(abs(recent[..., 0, :] - usual_loss[..., None]))
    allowed = np.maximum(DEVIATIONS * deviation, LEAST_RISE * usual_loss)
    return (loss > usual_loss + allowed) | (norm > NORM_FACTOR * usual_norm)


def spikes_of_phase(values: np.ndarray) -> np.ndarray:
    """Judge each of the [steps, 2] finite values."""
    found = np.zeros(len(values), bool)
    for at in range(LEAST_KNOWN, min(WINDOW, len(values))):
        found[at] = is_spike(values[:at].T, values[at])
    if len(values) > WINDOW:
        windows = np.lib.stride_tricks.sliding_window_view(values[:-1], WINDOW, axis=0)
        found[WINDOW:] = is_spike(windows, values[WINDOW:])
    return found


def _median(values: np.ndarray) -> np.ndarray:
    """For many short rows, sorting is several times faster than `np.median`."""
    ordered = np.array(values, order="C")
    ordered.sort()
    return ordered[..., values.shape[-1] // 2]
