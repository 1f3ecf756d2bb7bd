"""The ranks of a job, arranged in the meshes and groups that a layout needs."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from titanlite import torch_private
from titanlite.errors import UserError
from titanlite.parallel import objects
from titanlite.parallel.layout import Layout
from titanlite.parallel.stopwatch import Stopwatch


class World:
    """The ranks of a job, arranged in a layout. The process group must exist."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.rank = dist.get_rank()
        self.stage_ranks = layout.data * layout.sequence
        self.pipeline_rank, in_stage = divmod(self.rank, self.stage_ranks)
        self.data_rank, self.sequence_rank = divmod(in_stage, layout.sequence)
        self.groups: list[Any] = [dist.group.WORLD]

        # FSDP shards a weight over all the ranks that would otherwise hold the same part of it.
        whole = self._mesh(shard=-1)
        self.pipeline_mesh = whole["pipeline"] if layout.pipeline > 1 else None
        self.whole_fsdp_mesh = self._sharding(whole)
        self.fsdp_mesh, self.tensor_mesh = self._with_split("tensor", layout.tensor)
        self.expert_fsdp_mesh, self.expert_mesh = self._with_split("expert", layout.expert)
        self.expert_hops = self._expert_hops()
        self.sequence_mesh = self._with_split("sequence", layout.sequence)[1]
        self.context_mesh = (
            self._mesh(shard=-1, context=layout.context, tensor=layout.tensor)["context"]
            if layout.context > 1
            else None
        )
        self.stage_group: Any = dist.group.WORLD
        """The ranks that hold the same layers."""
        self.pipeline_ends = None
        if layout.pipeline > 1:
            ends = [
                [rank, rank + layout.ranks - self.stage_ranks] for rank in range(self.stage_ranks)
            ]
            self.pipeline_ends = dist.new_subgroups_by_enumeration(ends)[0]
            self.groups += [self.pipeline_ends] * (self.pipeline_rank in (0, layout.pipeline - 1))
            self.stage_group = whole.get_group("shard")
            if layout.replicate > 1:
                stages = torch.arange(layout.ranks).view(layout.pipeline, -1).tolist()
                self.stage_group = dist.new_subgroups_by_enumeration(stages)[0]
                self.groups.append(self.stage_group)
        self.stopwatch = Stopwatch(device.type == "cuda")
        self.forwards = 0
        """The passes through pipeline stages. They show progress, since NCCL does not count sends."""
        self.replays = 0
        """Those of CUDA graphs, whose collectives no group counts."""
        self.patient = self.new_patient_group()

    def _mesh(self, **sizes: int) -> DeviceMesh:
        """Arrange all ranks in a grid. One size may be -1."""
        outer = {"pipeline": self.layout.pipeline, "replicate": self.layout.replicate}
        sizes = {kind: size for kind, size in outer.items() if size > 1} | sizes
        shape = torch.empty(self.layout.ranks, device="meta").view(*sizes.values()).shape
        mesh = init_device_mesh(self.device.type, tuple(shape), mesh_dim_names=tuple(sizes))
        self.groups += [group for group in mesh.get_all_groups() if group not in self.groups]
        return mesh

    def _with_split(self, kind: str, degree: int) -> tuple[DeviceMesh, DeviceMesh | None]:
        """Return the mesh to shard over, and that of `kind`, whose ranks are neighbours."""
        if degree == 1:
            return self.whole_fsdp_mesh, None
        mesh = self._mesh(shard=-1, **{kind: degree})
        return self._sharding(mesh), mesh[kind]

    def _expert_hops(self) -> tuple[dist.ProcessGroup, ...]:
        """Return the ranks that tokens go to: all of the group's, or one a node and then a node's."""
        if self.expert_mesh is None:
            return ()
        if (nodes := self.layout.expert_nodes) == 1:
            return (self.expert_mesh.get_group(),)
        mesh = self._mesh(shard=-1, across=nodes, within=self.layout.expert // nodes)
        return mesh["across"].get_group(), mesh["within"].get_group()

    def _sharding(self, mesh: DeviceMesh) -> DeviceMesh:
        return mesh["replicate", "shard"] if self.layout.replicate > 1 else mesh["shard"]

    def own_tokens(self, rows: Tensor) -> Tensor:
        """Return this rank's run of each row of [batch, seq]."""
        return rows.chunk(self.layout.sequence, 1)[self.sequence_rank]

    def own_positions(self, positions: Tensor) -> Tensor:
        """Return the positions of the tokens that attention sees, which tensor parallelism has gathered."""
        return positions.chunk(self.layout.context, 1)[self.sequence_rank // self.layout.tensor]

    def is_whole_in_tensor_group(self, tensor: Tensor) -> bool:
        """Whether this is one of a block's weights that tensor parallelism does not split."""
        return isinstance(tensor, DTensor) and tensor.device_mesh.size() < self.stage_ranks

    def holds_first_copy(self, name: str, tensor: Tensor) -> bool:
        """Pick one of the ranks that hold each shard, so that a sum counts every value once."""
        if not isinstance(tensor, DTensor):
            return True
        if name == "tok_embeddings.weight" and self.pipeline_rank > 0:
            return False
        if self.is_whole_in_tensor_group(tensor) and self.sequence_rank % self.layout.tensor:
            return False
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True)
        return all(index == 0 for index, placement in places if placement.is_replicate())

    def new_patient_group(self) -> Any:
        """Waiting for a slow disk must not count as a hang, so it has groups with no real deadline."""
        return dist.new_group(backend="gloo", timeout=timedelta(days=7))

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's small `value`, however long the others take."""
        return objects.gather_all(value, self.patient)

    def distinct(self, value: Any) -> list[Any]:
        """Return the ranks' values in their order, without repeats."""
        return [each for each, _ranks in objects.distinct(value, self.patient, self.gather)]

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Run `function` on rank 0 alone. Every rank gets its result, or its `UserError`."""
        return self.on_each(function if self.rank == 0 else lambda: None)[0]

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """Run `function` everywhere. Every rank gets the distinct results, or the first `UserError`."""
        try:
            result = function()
        except UserError as error:
            result = error
        results = self.distinct(result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def set_timeout(self, seconds: int) -> None:
        for group in self.groups:
            torch_private.set_group_timeout(group, timedelta(seconds=seconds))

    def new_store(self) -> dist.Store:
        """Open this job's keys over a new connection, since NCCL's set-up blocks the default one."""
        store = torch_private.default_store().clone()
        return dist.PrefixStore(f"titanlite/{self.patient.group_name}", store)

    def whole_stage_reaches(self, point: str, seconds: float) -> bool:
        """Whether all ranks of this pipeline stage call this in time. The others need not."""
        store, key = self.new_store(), f"{point}/{self.pipeline_rank}"
        return all_arrive(store, key, self.stage_ranks, seconds)


def all_arrive(store: dist.Store, key: str, ranks: int, seconds: float) -> bool:
    """Wait for the other ranks at a point that they may never reach, and give up in time."""
    deadline, arrived = time.monotonic() + seconds, store.add(key, 1)
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return arrived >= ranks
