"""Lists one MoE layer's transfers on eight cards, each with the work that is launched beside it.

It runs on the dry GPU, so nothing is timed. Bytes and FLOPs are counted, and turned into time at an
H100's full rates. The work is matmuls alone, without the experts' padding, so it is a lower bound.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.arguments import OVERRIDES
from benchmarks.markdown import Row, print_rows
from benchmarks.parts.shipped import FOLDER, PINNED_FACTOR, RANKS
from tests.dry_gpu.counts import Traffic
from tests.dry_gpu.kernels import observing
from tests.support.first_rank import first_rank
from titanlite import load_config
from titanlite.parallel.experts.lanes import Exchange, Flight
from titanlite.plan.cards import CARDS

CARD = CARDS["h100"]
CONFIGS = ("deepseek_v3_16b", "gpt_oss_20b")
TRIPS = ("tokens out", "outputs home", "gradients out", "gradients home")


@dataclass
class Transfer:
    size: int
    started: float
    ends: float
    """Transfers share a link, so one may queue behind another."""
    work: float = 0.0
    exposed: float = 0.0


class Timeline(Traffic):
    """A clock that matmuls advance, and that waits for the link. Its unit is a millisecond."""

    def __init__(self) -> None:
        super().__init__()
        self.work = self.waited = self.link_is_free = 0.0
        self.transfers: dict[Flight, Transfer] = {}

    def operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before, result = self.matmul_flops, super().operator(operator, args, kwargs)
        room = PINNED_FACTOR if "grouped_mm" in str(operator) else 1
        self.work += (self.matmul_flops - before) / room / CARD.tflops / 1e9
        return result

    def start(self, flight: Flight, exchange: Exchange, tensors: Sequence[Tensor]) -> None:
        rows = sum(exchange.sent) - exchange.sent[exchange.group.rank()]
        size = rows * sum(each[0].nbytes for each in tensors)
        begins = max(self.link_is_free, self.work + self.waited)
        self.link_is_free = begins + size / CARD.node_gb_s / 1e6
        self.transfers[flight] = Transfer(size, self.work, self.link_is_free)

    def wait(self, flight: Flight) -> None:
        if flight.works:
            transfer = self.transfers[flight]
            transfer.work = self.work - transfer.started
            transfer.exposed = max(0, transfer.ends - self.work - self.waited)
            self.waited += transfer.exposed


def transfers_of(name: str, overrides: list[str]) -> list[Transfer]:
    """Of a model cut to one MoE layer. Layers hide nothing of each other's."""
    path = FOLDER / f"{name}.toml"
    dense = ["--model.args.n_dense_layers=0"] if "deepseek" in name else []
    words = ["--model.args.n_layers=1", f"--parallelism.expert_capacity_factor={PINNED_FACTOR}"]
    timeline, start, wait = Timeline(), Exchange.start, Flight.wait

    def noted_start(exchange: Exchange, tensors: Sequence[Tensor], *into: Any) -> Flight:
        timeline.start(flight := start(exchange, tensors, *into), exchange, tensors)
        return flight

    def noted_wait(flight: Flight) -> Sequence[Tensor]:
        timeline.wait(flight)
        return wait(flight)

    config = load_config(path, ["--compile.enable", *words, *dense, *overrides])
    with first_rank(config, RANKS) as (_, step):
        step()
        with (
            mock.patch.object(Exchange, "start", noted_start),
            mock.patch.object(Flight, "wait", noted_wait),
            observing(timeline),
        ):
            step()
    return list(timeline.transfers.values())


def _rows(overrides: list[str]) -> Iterator[Row]:
    for name in CONFIGS:
        transfers = transfers_of(name, overrides)
        pieces, rest = divmod(len(transfers), len(TRIPS))
        for number, each in enumerate(transfers):
            trip = str(number + 1) if rest else TRIPS[number // pieces]
            yield {
                "Config": name,
                "Transfer": trip + (f", half {number % 2 + 1}" if pieces == 2 and not rest else ""),
                "MiB": f"{each.size / 2**20:.0f}",
                "Takes, ms": f"{each.size / CARD.node_gb_s / 1e6:.2f}",
                "Work beside it, ms": f"{each.work:.2f}",
                "Exposed, ms": f"{each.exposed:.2f}",
            }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    print_rows(_rows(parser.parse_known_args(words)[1]))
    return 0
