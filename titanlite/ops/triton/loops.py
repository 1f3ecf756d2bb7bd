"""A kernel's loop between bounds that it has loaded."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl


def _interpreted_range(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """Yield what `range` would.

    Triton 3.6's interpreter cannot make an int of a loaded value under NumPy 2.4 or later.
    """
    while start < stop:
        yield start
        start = start + step


loaded_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range
