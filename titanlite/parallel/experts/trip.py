"""A microbatch's tokens through one layer's experts, forward and backward.

The order of the calls here is the schedule: each transfer starts as early as it can, and another
piece's matmuls are launched before it is awaited.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.experts import stages
from titanlite.ops.experts.rows import sum_present
from titanlite.ops.experts.spread import spread
from titanlite.ops.experts.stages import ExpertWeights, Options, Projected, Saved
from titanlite.ops.quant import travel
from titanlite.parallel.experts.lanes import Lane, Lanes
from titanlite.parallel.experts.passage import Passage

Named = dict[str, Tensor]
TRAVEL_HOME = ("x", "scores")


class Task(NamedTuple):
    options: Options
    wanted: Sequence[str]
    """The names of the gradients that backward must find."""
    keeps_projection: bool
    """If not, backward gets the rows that arrived, and repeats the first matmul."""
    token_format: travel.Format
    gradient_format: travel.Format


class Demand(NamedTuple):
    """What `spread` counted: on the first hop, and then on each piece's second."""

    fullest: list[Tensor]
    """As if every round had as many as the fullest."""
    total: list[Tensor]


class Piece:
    def __init__(
        self, lane: Lane, buffers: Sequence[Tensor], task: Task, dtype: torch.dtype
    ) -> None:
        self.task, self.dtype = task, dtype
        self.options = task.options._replace(capacity=lane.pairs)
        self.token_passage = self.passage = Passage(lane, buffers, task.options.backend)
        """`passage` is the one under way: the tokens' in forward, and then their gradient's."""
        self.x: Tensor | None = None
        self.routing: tuple[Tensor, ...] = ()
        """The ids and scores of the rows that arrived."""
        self.projection: tuple[Tensor, ...] = ()
        """The pre-activation and the sort."""

    def project_up(self, weights: ExpertWeights, adapters: list[Tensor], keeps: bool) -> Projected:
        """If it `keeps` the projection, it keeps only as much of the input as backward reads."""
        wanted = self.task.wanted
        if not self.routing:
            *rows, ids, scores = self.token_passage.arrive()
            self.x, self.routing = self.task.token_format.unpack(rows, self.dtype), (ids, scores)
        x, (ids, scores), options = self.x, self.routing, self.options
        assert x is not None
        if keeps and "w13" in wanted and not adapters:
            is_worth_it = stages.is_worth_saving_sorted(x, ids, len(weights.w13), options)
            self.options = options._replace(saves_sorted_input=is_worth_it)
        up = stages.project_up(x, ids, scores, weights, adapters, self.options)
        if keeps:
            self.projection = up.pre, *up.order
        if not wanted or (keeps and "w13" not in wanted and not adapters):
            self.x = None
        elif up.sorted_input is not None:
            self.x = up.sorted_input
        elif x.untyped_storage().nbytes() > x.nbytes:  # A view would keep the other pieces too.
            self.x = x.clone()
        return up

    def gradients(
        self, weights: ExpertWeights, adapters: list[Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        if not self.projection:
            self.project_up(weights, adapters, keeps=True)
        saved = Saved._make([self.x, *self.routing, *weights, *self.projection])
        self.x, self.routing, self.projection = None, (), ()
        grad = self.task.gradient_format.unpack(self.passage.arrive(), self.dtype)
        return stages.gradients(grad, saved, adapters, self.task.wanted, self.options)


class Trip:
    """Making one starts the tokens' transfer. It holds no tensor that it was given or has returned."""

    def __init__(self, x: Tensor, ids: Tensor, scores: Tensor, lanes: Lanes, task: Task) -> None:
        self.task, self.rows, self.width = task, lanes.room.rows, x.shape[1]
        layout = spread(ids, scores, lanes.experts, lanes.room, task.options.backend)
        self.sources, self.places = layout.sources, (layout.slots, layout.present)
        self.first_demand = layout.demand
        buffers = [*self._spread(task.token_format.pack(x)), layout.ids, layout.scores]
        self.pieces = [Piece(lane, buffers, task, x.dtype) for lane in lanes.lanes]

    @property
    def repeats_projection(self) -> bool:
        return not self.pieces[0].projection

    def demand(self) -> Demand:
        relayed = [
            piece.token_passage.layout.demand for piece in self.pieces if piece.token_passage.layout
        ]
        return Demand([self.first_demand, *relayed], [self.first_demand, *relayed])

    def forward(self, weights: ExpertWeights, adapters: list[Tensor]) -> Tensor:
        """Return each token's experts' outputs, weighted and summed."""
        home = [weights.w2.new_empty(self.rows, self.width)]
        keeps = self.task.keeps_projection and bool(self.task.wanted)
        between: dict[Piece, Projected] = {}

        def up(piece: Piece) -> None:
            between[piece] = piece.project_up(weights, adapters, keeps)

        def down(piece: Piece) -> None:
            piece.passage.turn_home([stages.project_down(between.pop(piece), weights)], home)

        own = [piece for piece in self.pieces if piece.token_passage.lane.first is None]
        for piece in own:  # Its two matmuls hide the others' first transfer and their last.
            up(piece)
        _in_turn(self.pieces[len(own) :], up, down)
        self.pieces[-1].passage.relay_home()
        for piece in own:
            down(piece)
            piece.passage.relay_home()
        return self._sum_at_home(home)[0]

    def send_gradient(self, grad: Tensor) -> None:
        buffers = self._spread(self.task.gradient_format.pack(grad))
        backend = self.task.options.backend
        for piece in self.pieces:
            piece.passage = Passage(
                piece.token_passage.lane, buffers, backend, leader=piece.token_passage
            )

    def backward(self, weights: ExpertWeights, adapters: list[Tensor], found: Named) -> Named:
        """Add the weights' gradients into `found`, and return those of the input and the scores."""
        wanted, slots = self.task.wanted, self.places[0]
        names = [name for name in TRAVEL_HOME if name in wanted]
        forms = {"x": (self.width, weights.w2.dtype), "scores": (slots.shape[1], torch.float32)}
        home = [slots.new_empty(self.rows, forms[name][0], dtype=forms[name][1]) for name in names]
        pending: dict[Piece, Iterator[tuple[str, Tensor]]] = {}
        results: Named = {}

        def take(piece: Piece, count: int | None) -> None:
            new = dict(itertools.islice(pending[piece], count))
            results.update({name: new.pop(name) for name in TRAVEL_HOME if name in new})
            if again := [name for name in new if name in found]:
                torch_private.foreach_add_([found[n] for n in again], [new.pop(n) for n in again])
            found.update(new)

        def before_input(piece: Piece) -> None:
            pending[piece] = piece.gradients(weights, adapters)
            take(piece, sum(name in wanted for name in stages.BEFORE_INPUT))

        def of_input(piece: Piece) -> None:
            take(piece, int("x" in wanted))
            piece.passage.turn_home([results.pop(name) for name in names], home)

        _in_turn(self.pieces, before_input, of_input)
        for piece in self.pieces:  # What is left is w13's gradient, which hides the way home.
            if piece is self.pieces[-1]:
                piece.passage.relay_home()
            take(piece, None)
        return dict(zip(names, self._sum_at_home(home), strict=True))

    def _spread(self, packed: Sequence[Tensor]) -> list[Tensor]:
        return [each.index_select(0, self.sources) for each in packed]

    def _sum_at_home(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        for piece in self.pieces:
            piece.passage.reach_home()
        return [sum_present(rows, *self.places, self.task.options.backend) for rows in buffers]


def _in_turn(
    pieces: Sequence[Piece], first: Callable[[Piece], None], second: Callable[[Piece], None]
) -> None:
    """Compute each piece in two steps. Between them its neighbours start their next hops."""
    for index, piece in enumerate(pieces):
        first(piece)
        if index + 1 < len(pieces):
            pieces[index + 1].passage.relay()
        if index:
            pieces[index - 1].passage.relay_home()
        second(piece)


def task_of(options: Options, names: list[str], wanted: list[str], keeps_projection: bool) -> Task:
    """Rows travel in 8 bits unless a bias or an adapter, which `names` would list, reads them whole."""
    # A card that only emulates 8 bits may have no compiled code for them.
    narrow = travel.Format(options.recipe, "" if options.emulate else options.compiler)
    of_tokens = travel.Format() if stages.ADAPTER_NAMES[0] in names else narrow
    of_gradient = travel.Format() if "b2" in names else of_tokens
    return Task(options, wanted, keeps_projection, of_tokens, of_gradient)


def weights_of(named: Mapping[str, Tensor]) -> tuple[ExpertWeights, list[Tensor]]:
    weights = ExpertWeights(named["w13"], named["w2"], named.get("b13"), named.get("b2"))
    return weights, [named[name] for name in stages.ADAPTER_NAMES if name in named]
