"""The one way in which a module is changed from outside. Its name, weights and hooks stay."""

from collections.abc import Callable
from typing import Any


def wrap(module: object, wrapper: Callable[..., Any], method: str = "forward") -> None:
    """Make a call of `method` run `wrapper(inner, *args)`, where `inner` is the method as it was.

    A later wrapper goes around an earlier one, and the module's hooks run around them all.
    """
    inner = getattr(module, method)

    # With a functools.partial here, PyTorch 2.14 would compile each block on its own.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    setattr(module, method, wrapped)
