"""One piece's rows on their way to the experts, and its results on their way home.

Across nodes a token goes to the rank of that node which has its own rank's place there. That rank
passes it on to the others, and adds up their results before they return.
"""

from collections.abc import Sequence

from torch import Tensor

from titanlite.ops.experts.rows import sum_present
from titanlite.ops.experts.spread import Spread, spread
from titanlite.parallel.experts.lanes import Flight, Lane


class Passage:
    """Call the methods in their order here. Each waits for the transfer that the last one began."""

    def __init__(
        self, lane: Lane, buffers: Sequence[Tensor], backend: str, leader: "Passage | None" = None
    ) -> None:
        """The buffers end with the ids and the scores, unless the rows follow the way of a `leader`."""
        self.lane, self.backend, self.leader = lane, backend, leader
        self.layout: Spread | None = None
        """Where the rows lie for the second hop."""
        self.home: Sequence[Tensor] = ()
        rows = [buffer[lane.rows] for buffer in buffers]
        self.flight = lane.first.start(rows) if lane.first else Flight((), rows, [])

    def relay(self) -> None:
        """Start the second hop, if there is one that has not started."""
        if (relay := self.lane.relay) is None or self.layout is not None:
            return
        rows, choices = list(self.flight.wait()), []
        if self.leader:
            self.leader.relay()
            self.layout = self.leader.layout
        else:
            *rows, ids, scores = rows
            self.layout = spread(ids, scores, relay.experts, relay.room, self.backend)
            choices = [self.layout.ids, self.layout.scores]
        assert self.layout is not None
        rows = [each.index_select(0, self.layout.sources) for each in rows]
        self.flight = relay.exchange.start([*rows, *choices])

    def arrive(self) -> Sequence[Tensor]:
        self.relay()
        return self.flight.wait()

    def turn_home(self, results: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        """Start sending a result for each row that arrived, towards its place in `buffers`."""
        self.home = [buffer[self.lane.rows] for buffer in buffers]
        if results and self.lane.relay:
            self.flight = self.lane.relay.exchange.backwards().start(results)
        else:
            self._last_hop(results)

    def relay_home(self) -> None:
        if self.home and (layout := self.layout):
            places = layout.slots, layout.present
            self._last_hop(
                [sum_present(each, *places, self.backend) for each in self.flight.wait()]
            )

    def reach_home(self) -> None:
        self.flight.wait()

    def _last_hop(self, results: Sequence[Tensor]) -> None:
        home, self.home = self.home, ()
        if self.lane.first:
            self.flight = self.lane.first.backwards().start(results, home)
        else:
            for buffer, result in zip(home, results, strict=True):
                buffer.copy_(result)
