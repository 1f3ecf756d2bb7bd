"""Errors between steps. The state is whole then, so all ranks save before they raise one."""

import contextlib
import threading
from collections.abc import Iterator

from titanlite.errors import RunFailure, UserError, gist
from titanlite.parallel.mesh import World


class Faults:
    """Every rank makes the same calls, and so learns of an error on any of them."""

    def __init__(self, world: World, patience_s: float) -> None:
        self.world, self.patience_s = world, patience_s
        self.first: Exception | None = None

    def share(self, error: Exception | None) -> None:
        summary = error
        if error is not None and not isinstance(error, UserError):
            summary = RunFailure(f"rank {self.world.rank} failed with {gist(error)}.")
        others = [each for each in self.world.gather(summary) if each is not None]
        self.first = self.first or error or next(iter(others), None)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The others may be in a collective that this rank has left, and never come to save.
            sharing = threading.Thread(target=self.share, args=[error], daemon=True)
            sharing.start()
            sharing.join(self.patience_s)
            if sharing.is_alive() or self.first is None:
                raise
        else:
            self.share(None)

    def raise_first(self) -> None:
        if self.first is not None:
            raise self.first
