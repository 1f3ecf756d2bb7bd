"""The sizes of dispatch's buffers. It is only arithmetic, and the same on every rank.

A load, or the room for it, is a table of [5, ranks] for one microbatch of one layer. A column is a
destination. Tokens travel in pieces, and each piece counts as the fullest one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from titanlite.nn.config import ModelConfig

KINDS = 5
SENT, RELAYED, PAIRS, OWN_RELAYED, OWN_PAIRS = range(KINDS)
"""The table's rows. `SENT` is the tokens that one rank sends to a rank, or across nodes to a node.
`RELAYED` is those that one rank then passes on within its node, and `PAIRS` all token-expert pairs
that a rank computes. The last two are the same for the piece that stays on its rank or node."""

LEAST_BUDGET = 1.5


class Sizes(NamedTuple):
    table: np.ndarray
    rounds: int = 1
    """A microbatch's tokens are dealt to this many rounds, which run one after another."""
    is_lean: bool = False
    """Whether the layer keeps only its input for backward, which then sends it again."""


@dataclass(frozen=True)
class Routes:
    """The ways that tokens take in one group of expert-parallel ranks."""

    peers: tuple[int, ...]
    """For each hop, the places to choose from: the ranks, or the nodes and then a node's ranks."""
    local_experts: int
    tokens: int
    """In one microbatch, on each rank."""
    pieces: int
    """Those that travel. One is computed while the next is on its way."""
    has_own_piece: bool
    """Whether the tokens that need no first hop are a piece too, to compute under the others'."""
    even: np.ndarray
    """The load under even routing."""
    most: np.ndarray
    """The load if every token came."""
    factor: float
    """The first step's room, as a multiple of `even`."""

    @property
    def ranks(self) -> int:
        return math.prod(self.peers)

    @property
    def budget(self) -> float:
        """The mean fullness of the layers for whose activations memory is set aside."""
        return max(self.factor, LEAST_BUDGET)

    @property
    def limit(self) -> float:
        """The greatest fullness of one round."""
        return 2 * self.budget

    def room(self, multiple: float) -> np.ndarray:
        return np.minimum(np.ceil(multiple * self.even), self.most).astype(np.int64)

    def fullness(self, table: np.ndarray) -> np.ndarray:
        """Return each rank's rows or pairs, whichever is more, as a multiple of an even load's."""
        first, even = self.peers[0], np.ceil(self.even)
        found = [np.repeat(table[SENT, :first] / even[SENT, :first], self.ranks // first)]
        for rows in ([PAIRS, OWN_PAIRS], [RELAYED, OWN_RELAYED])[: len(self.peers)]:
            found.append(table[rows].sum(0) / even[rows].sum(0))
        return np.max(found, 0)

    def rounds_for(self, table: np.ndarray) -> int:
        return max(1, math.ceil(self.fullness(table).max() / self.limit))

    def within_memory(self, tables: Sequence[np.ndarray], keep: Sequence[bool]) -> list[Sizes]:
        """Decide which of a stage's layers are lean. `keep` is false for those recomputed whole.

        On no rank do the first n layers keep more than n - 1 at the budget and one at the limit.
        """
        spare, found = np.full(self.ranks, self.limit - self.budget), []
        for table, keeps in zip(tables, keep, strict=True):
            rounds, fullness = min(self.rounds_for(table), self.tokens), self.fullness(table)
            is_lean = rounds > 1
            if keeps:
                spare += self.budget
                is_lean = is_lean or bool((fullness > spare + 0.01).any())  # Sizes are rounded up.
                spare -= 1 if is_lean else fullness
            found.append(Sizes(table, rounds, is_lean))
        return found


def routes_of(config: ModelConfig, ranks: int, nodes: int, tokens: int, factor: float) -> Routes:
    """The group's `ranks` fill that many `nodes`."""
    peers, experts = (
        (ranks,) if nodes == 1 else (nodes, ranks // nodes),
        config.num_experts // ranks,
    )
    # Shared experts compute while the first tokens travel. Without them the own piece does.
    has_own_piece = not config.num_shared_experts
    pieces = 1 if has_own_piece else 2
    own = int(has_own_piece)

    def table(to_first: float, to_rank: float, pairs: float) -> np.ndarray:
        """The arguments are what one rank sends to one place."""
        found, relays = np.zeros((KINDS, ranks)), ranks // peers[0]
        found[SENT, : peers[0]] = to_first
        sources = np.array([[peers[0] - own], [own]])
        found[[PAIRS, OWN_PAIRS]] = sources * relays * pairs
        if nodes > 1:
            found[[RELAYED, OWN_RELAYED]] = sources * to_rank
        return found

    visits = (tokens * visit_chance(config, places) for places in (peers[0], ranks))
    even = table(*visits, pairs=tokens * config.top_k / ranks)  # type: ignore[misc]
    every = tokens + -tokens % pieces
    most = table(tokens, every, every * min(config.top_k, experts))
    return Routes(peers, experts, tokens, pieces, has_own_piece, even, most, factor)


def visit_chance(config: ModelConfig, places: int) -> float:
    """Return the chance, under even routing, that a token has an expert in one of `places`.

    With groups of experts this is an estimate, since a group is chosen for its high scores.
    """
    groups, kept, top_k = config.num_expert_groups, config.num_limited_groups, config.top_k
    if groups % places and places % groups:
        groups = kept = 1
    spanned = max(1, groups // places)
    in_each, choices = config.num_experts // places // spanned, config.num_experts // groups * kept
    return sum(
        math.comb(spanned, chosen)
        * math.comb(groups - spanned, kept - chosen)
        / math.comb(groups, kept)
        * (1 - math.comb(choices - chosen * in_each, top_k) / math.comb(choices, top_k))
        for chosen in range(1, min(spanned, kept) + 1)
    )
