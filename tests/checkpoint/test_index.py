"""A save's plan and its two indexes, on four ranks, against PyTorch's own reader."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.support.ranks import on_ranks
from titanlite.checkpoint import index, shard_writer, store
from titanlite.checkpoint.dcp import DcpTensors
from titanlite.errors import UserError
from titanlite.parallel import objects

PLACEMENTS = {"rows": Shard(0), "few": Shard(0), "columns": Shard(1), "copies": Replicate()}


def whole(step):
    shapes = {"rows": (7, 2), "few": (2,), "columns": (2, 5, 3), "copies": (4,), "scalar": ()}
    shapes |= {"of the last": (3,), "empty": (0, 2)} | ({"late": (2,)} if step == 3 else {})
    random = torch.Generator().manual_seed(step)
    return {name: torch.rand(shape, generator=random) for name, shape in shapes.items()}


def save_three_times(folder):
    """Return how many plans and indexes this rank has made after each."""
    mesh, writer, made = (
        init_device_mesh("cpu", (4,)),
        shard_writer.ShardWriter(dist.group.WORLD),
        [],
    )
    with (
        mock.patch.object(shard_writer, "Plan", wraps=shard_writer.Plan) as plans,
        mock.patch.object(shard_writer, "index_files", wraps=index.index_files) as indexes,
    ):
        for step in (1, 2, 3):
            tensors = {
                name: distribute_tensor(t, mesh, [PLACEMENTS[name]]) if name in PLACEMENTS else t
                for name, t in whole(step).items()
                if dist.get_rank() == 3 or name not in ("of the last", "late")
            }
            store.save(folder / f"step-{step}", tensors, {store.STATE: "{}"}, writer)
            made.append((plans.call_count, indexes.call_count))
    return made


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    return folder, on_ranks(4, save_three_times, folder)


def test_only_the_first_save_is_planned_until_some_ranks_tensors_change(saved):
    assert saved[1] == [[(1, 1), (1, 1), (2, 2)], *[[(0, 0)] * 3] * 3]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("step", [1, 2, 3])
def test_pytorch_reads_each_save(saved, step):
    found = {name: torch.empty_like(tensor) for name, tensor in whole(step).items()}
    dcp.load(found, checkpoint_id=saved[0] / f"step-{step}", no_dist=True)
    torch.testing.assert_close(found, whole(step), rtol=0, atol=0)
    assert store.damage(saved[0] / f"step-{step}") == []


@pytest.mark.parametrize("has_table", [True, False])
def test_any_region_is_read_by_either_index(saved, has_table, tmp_path):
    folder = shutil.copytree(saved[0] / "step-2", tmp_path / "step-2")
    if not has_table:
        (folder / index.LISTING).unlink()
    tensors = DcpTensors(folder)
    assert isinstance(tensors.index, index.TableIndex) == has_table
    for name, tensor in whole(2).items():
        for first in (0, 1):
            region = tuple(slice(min(first, size), size) for size in tensor.shape)
            assert torch.equal(tensors.read(name, region), tensor[region]), name


def test_the_table_names_only_the_shards_that_are_asked_for(saved):
    table = index.TableIndex(saved[0] / "step-1")
    chunks = table.chunks("rows", (slice(2, 5), slice(0, 2)))
    assert [(each.starts, each.file[:3]) for each in chunks] == [([2, 0], "__1"), ([4, 0], "__2")]
    assert len(table.chunks("copies", (slice(0, 4),))) == 1


def test_a_damaged_table_is_named(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "step-1", tmp_path / "step-1")
    (folder / index.TABLE).write_bytes(b"")
    with pytest.raises(UserError, match=r"cannot read .*index\.npy"):
        DcpTensors(folder)


def up_and_down():
    group, rank = dist.group.WORLD, dist.get_rank()
    gathered = objects.gather_on_first(10 * rank, group)
    kinds = objects.distinct(rank % 2, group, lambda key: objects.gather_all(key, group))
    return gathered, objects.scatter_from_first([each + 1 for each in gathered], group), kinds


def test_values_go_up_and_down_a_tree_whose_last_branch_is_short():
    kinds = [(0, [0, 2]), (1, [1])]
    assert on_ranks(3, up_and_down) == [([0, 10, 20], 1, kinds), ([], 11, kinds), ([], 21, kinds)]
