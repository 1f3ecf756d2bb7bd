"""Times rank 0's work in the 671B job on few ranks and on many, over a fake process group.

Tensors are fake, and collectives return at once. Every tensor is sharded over all ranks, which
gives a checkpoint the most shards. What the other ranks would send for a save is worked out here.
"""

import argparse
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

from benchmarks import ROOT
from benchmarks.arguments import OVERRIDES, positive
from benchmarks.markdown import Row, table
from titanlite import load_config
from titanlite.checkpoint import index
from titanlite.checkpoint.shard_writer import Holding, Plan, ShardWriter, holding_of
from titanlite.checkpoint.stateful import split
from titanlite.data.loader import Batch, to_microbatch
from titanlite.parallel import objects
from titanlite.parallel.shards import locate
from titanlite.plan.cards import CARDS
from titanlite.plan.estimate import job_on
from titanlite.plan.fake_job import fake_kernels, fake_world
from titanlite.plan.meter import Meter
from titanlite.runtime.device import manual_gc
from titanlite.train.model_setup import TRANSFORMS, set_up_model
from titanlite.train.passes import forward_backward
from titanlite.train.state import state_of

Result = TypeVar("Result")
FLAT = "pipeline_parallel_degree=1 data_parallel_replicate_degree=1 expert_parallel_degree=32"


def _holdings(tensors: dict[str, Tensor], ranks: int) -> list[Holding]:
    """Return what each rank would report."""
    first = holding_of(tensors)
    boxes = np.repeat(first.boxes[None], ranks, 0)

    @functools.cache
    def of_all_ranks(shape: Any, mesh: Any, placements: Any) -> np.ndarray:
        places = np.argsort(mesh.mesh.flatten().numpy())
        coordinates = np.transpose(np.unravel_index(places, mesh.shape)).tolist()
        found = (
            _compute_local_shape_and_global_offset(shape, mesh.shape, each, placements)[::-1]
            for each in coordinates
        )
        return np.array(list(found))

    for number, each in enumerate(tensors.values()):
        if isinstance(each, DTensor):
            of_ranks = of_all_ranks(each.shape, each.device_mesh, each.placements)
            boxes[:, number, :, : each.dim()] = of_ranks
    return [Holding(first.tensors, each) for each in boxes]


def measure(ranks: int, overrides: list[str]) -> dict[str, str]:
    words = [f"--parallelism.{each}" for each in FLAT.split()]
    words += ["--training.local_batch_size=1", "--training.global_batch_size=-1"]
    path, found = ROOT / "train_configs/deepseek_v3_671b.toml", {}
    config = load_config(path, [*words, "--compile.no-enable", *overrides])

    def timed(what: str, action: Callable[[], Result]) -> Result:
        start, result = time.process_time(), action()
        found[f"{what}, s"] = f"{time.process_time() - start:.2f}"
        return result

    job, start = job_on(CARDS["h100"], config, ranks), time.process_time()
    rows = np.zeros((1, config.training.seq_len + 1), np.int64)
    batch = Batch([to_microbatch(rows, None)], ranks, ranks * config.training.seq_len)
    with fake_world(job.layout, 0) as world, fake_kernels(job.target), manual_gc():
        found["Start-up: process groups, s"] = f"{time.process_time() - start:.2f}"
        with Meter(1, {}):
            state = timed(
                "Start-up: the model", lambda: state_of(set_up_model(job, world, TRANSFORMS))
            )
            state.optimizer.create_state()
            for _ in range(2):
                state.optimizer.zero_grad()
                timed("A step's passes", lambda: forward_backward(state, batch, {}))
            tensors = state.model.state_dict() | split(state.optimizer.state_dict())[0]
        holdings = _holdings(tensors, ranks)
        places = [np.full((len(tensors), 2), 2**20)] * ranks
        plan = timed("First save: the plan", lambda: Plan(holdings))
        files = timed("First save: the indexes", lambda: plan.index(places))

        writer = ShardWriter(world.groups[0])
        writer.holding, writer.places = holdings[0], places[0]
        writer.indexed_places = writer.places.copy()
        with mock.patch.object(objects, "gather_all", lambda value, _: [value] * ranks):
            timed("A later save's planning", lambda: _plan_again(writer, tensors))
        regions = {name: locate(tensor)[1] for name, tensor in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name in (index.LISTING, index.TABLE):
            Path(folder, name).write_bytes(files[name])
        timed("Finding a rank's shards in the index", lambda: _look_up(Path(folder), regions))
    sizes = {f"`{name}`, MiB": str(math.ceil(len(data) / 2**20)) for name, data in files.items()}
    return found | {"Shards": f"{sum(plan.counts):,}", **sizes}


def _plan_again(writer: ShardWriter, tensors: dict[str, Tensor]) -> None:
    writer.prepare(tensors)
    writer.update_index()


def _look_up(folder: Path, regions: dict[str, Any]) -> None:
    opened = index.TableIndex(folder)
    if any(len(opened.chunks(name, region)) != 1 for name, region in regions.items()):
        raise RuntimeError("the index does not have each of rank 0's shards once")


def _rows(by_ranks: dict[int, dict[str, str]]) -> Iterator[Row]:
    for what in next(iter(by_ranks.values())):
        yield {"On rank 0": what} | {f"{n:,} ranks": each[what] for n, each in by_ranks.items()}


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    parser.add_argument("--ranks", type=positive, nargs="+", default=[64, 2048])
    options, overrides = parser.parse_known_args(words)
    print(table(list(_rows({ranks: measure(ranks, overrides) for ranks in options.ranks}))))
    return 0
