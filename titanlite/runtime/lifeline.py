"""Tells a rank at once when its neighbour's process has ended. NCCL does not: it only waits."""

import contextlib
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from titanlite.parallel.mesh import World

GREETING, NEVER_SENT = 0, 1
FOREVER = timedelta(days=3650)


class Lifeline:
    """A receive from the next rank that nothing ever answers. It fails when that socket closes."""

    def __init__(self, world: World) -> None:
        ranks = world.layout.ranks
        self.neighbour = (world.rank + 1) % ranks
        self.group = world.new_patient_group()
        self.broken_at: float | None = None
        # Gloo connects two ranks only once both have used the connection.
        greeting = self.group.send([torch.zeros(1)], (world.rank - 1) % ranks, GREETING)
        self._receive(GREETING).wait()
        greeting.wait()
        self.thread = threading.Thread(target=self._hold, daemon=True)
        self.thread.start()

    def _receive(self, tag: int) -> dist.Work:
        return self.group.recv([torch.zeros(1)], self.neighbour, tag)

    def _hold(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._receive(NEVER_SENT).wait(FOREVER)
        self.broken_at = time.monotonic()

    def close(self) -> None:
        """Close the connection. To the previous rank, this looks like this rank's death."""
        # A receive cannot be cancelled, but one that times out closes all of the group's sockets.
        with contextlib.suppress(RuntimeError):
            self._receive(NEVER_SENT).wait(timedelta(milliseconds=1))
        self.thread.join()
        dist.destroy_process_group(self.group)
