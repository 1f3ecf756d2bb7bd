"""This process's place among the ranks, and the process group that joins them."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from titanlite.config.schema import Comm
from titanlite.errors import UserError
from titanlite.ops.devices import use_gpu
from titanlite.parallel.layout import Layout
from titanlite.parallel.sockets import make_room_for
from titanlite.parallel.stopwatch import Stopwatch


@dataclass(frozen=True)
class Place:
    """Where torchrun or srun put this process."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @staticmethod
    def from_environment() -> "Place":
        env = os.environ
        if "WORLD_SIZE" in env and "RANK" in env:
            rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_rank = int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", rank)))
            return Place(rank, ranks, local_rank, int(env.get("LOCAL_WORLD_SIZE", local_rank + 1)))
        if "SLURM_STEP_NUM_TASKS" in env:
            ranks = int(env["SLURM_STEP_NUM_TASKS"])
            local_ranks = -(-ranks // int(env.get("SLURM_STEP_NUM_NODES", 1)))
            return Place(int(env["SLURM_PROCID"]), ranks, int(env["SLURM_LOCALID"]), local_ranks)
        return Place()

    @property
    def device(self) -> torch.device:
        if not use_gpu():
            return torch.device("cpu")
        visible = torch.cuda.device_count()
        if (
            visible == 1
            and "SLURM_LOCALID" in os.environ
            and "TORCHELASTIC_RUN_ID" not in os.environ
        ):
            return torch.device("cuda", 0)  # srun gave each task a GPU of its own.
        if self.local_ranks > visible:
            raise UserError(
                f"{self.local_ranks} ranks were started on a node with {visible} GPUs. Lower NGPU."
            )
        return torch.device("cuda", self.local_rank)


class World:
    """The ranks of a job, arranged in a layout. Needs a process group."""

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
        self.sequence_mesh = self._with_split("sequence", layout.sequence)[1]
        self.context_mesh = (
            self._mesh(shard=-1, context=layout.context, tensor=layout.tensor)["context"]
            if layout.context > 1
            else None
        )
        self.pipeline_ends = None
        if layout.pipeline > 1:
            ends = [
                [rank, rank + layout.ranks - self.stage_ranks] for rank in range(self.stage_ranks)
            ]
            self.pipeline_ends = dist.new_subgroups_by_enumeration(ends)[0]
            self.groups += [self.pipeline_ends] * (self.pipeline_rank in (0, layout.pipeline - 1))
        self.stopwatch = Stopwatch(device.type == "cuda")
        self.forwards = 0
        """Through pipeline stages. It shows progress, since NCCL does not count sends."""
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
        """The mesh to shard over, and that of `kind`: neighbouring ranks, so within a node if it fits."""
        if degree == 1:
            return self.whole_fsdp_mesh, None
        mesh = self._mesh(shard=-1, **{kind: degree})
        return self._sharding(mesh), mesh[kind]

    def _sharding(self, mesh: DeviceMesh) -> DeviceMesh:
        return mesh["replicate", "shard"] if self.layout.replicate > 1 else mesh["shard"]

    def own_tokens(self, rows: Tensor) -> Tensor:
        """This rank's run of each row of [batch, seq]."""
        return rows.chunk(self.layout.sequence, 1)[self.sequence_rank]

    def own_positions(self, positions: Tensor) -> Tensor:
        """Those of the tokens that attention sees, which tensor parallelism has gathered."""
        return positions.chunk(self.layout.context, 1)[self.sequence_rank // self.layout.tensor]

    def is_whole_in_tensor_group(self, tensor: Tensor) -> bool:
        """True of a block's weights that tensor parallelism does not split, such as its norms."""
        return isinstance(tensor, DTensor) and tensor.device_mesh.size() < self.stage_ranks

    def holds_first_copy(self, name: str, tensor: Tensor) -> bool:
        """True on exactly one of the ranks that hold each shard, so a sum counts every value once."""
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
        backend = "fake" if dist.get_backend() == "fake" else "gloo"
        return dist.new_group(backend=backend, timeout=timedelta(days=7))

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, however long the others take."""
        values = [None] * self.layout.ranks
        dist.all_gather_object(values, value, group=self.patient)
        return values

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Run `function` on rank 0 alone. Every rank gets its result, or its `UserError`."""
        return self.on_each(function if self.rank == 0 else lambda: None)[0]

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """Run `function` everywhere. Every rank gets all results, or the first `UserError`."""
        try:
            result = function()
        except UserError as error:
            result = error
        results = self.gather(result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def set_timeout(self, seconds: int) -> None:
        c10d = dist.distributed_c10d
        # It has a public name from 2.14 on, where the private one warns.
        set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout
        for group in self.groups:
            set_timeout(timedelta(seconds=seconds), group)

    def new_store(self) -> dist.Store:
        """This job's keys, over a connection of its own. NCCL's set-up blocks the default one."""
        default: Any = dist.distributed_c10d._get_default_store()  # Private in 2.11 to 2.14.
        return dist.PrefixStore(f"titanlite/{self.patient.group_name}", default.clone())

    def whole_stage_reaches(self, point: str, seconds: float) -> bool:
        """Whether all ranks of this pipeline stage call this in time. The others need not."""
        store, key = self.new_store(), f"{point}/{self.pipeline_rank}"
        return all_arrive(store, key, self.stage_ranks, seconds)


def all_arrive(store: dist.Store, key: str, ranks: int, seconds: float) -> bool:
    """A barrier that gives up, for a point that other ranks may never reach."""
    deadline, arrived = time.monotonic() + seconds, store.add(key, 1)
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return arrived >= ranks


@contextlib.contextmanager
def process_group(place: Place, comm: Comm) -> Iterator[None]:
    """Join the other ranks, over NCCL on GPUs and gloo without. A caller's own group is kept."""
    device = place.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield
        return
    make_room_for(place.ranks)
    timeout = timedelta(seconds=comm.init_timeout_seconds)
    try:
        dist.init_process_group(
            "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo",
            rank=place.rank,
            world_size=place.ranks,
            store=dist.HashStore() if place.ranks == 1 else _join_store(place, timeout),
            timeout=timeout,
        )
    except RuntimeError as error:
        raise UserError(
            f"the {place.ranks} ranks did not all meet at "
            f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')} "
            f"within comm.init_timeout_seconds ({str(error).splitlines()[0][:120]}). Check that "
            "each has started and can reach it."
        ) from None
    failed = True
    try:
        yield
        failed = False
    finally:
        # After a failure the other ranks may be inside a collective, and this would wait for them.
        if not failed or place.ranks == 1:
            dist.destroy_process_group()


def slurm_address() -> tuple[str, str] | None:
    """The job's first node, and a port that its neighbours on that node are unlikely to use."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return None
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
    return first, str(20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000)


def _join_store(place: Place, timeout: timedelta) -> dist.Store:
    if address := slurm_address():
        os.environ.setdefault("MASTER_ADDR", address[0])
        os.environ.setdefault("MASTER_PORT", address[1])
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise UserError(
            "several ranks need MASTER_ADDR and MASTER_PORT. Set them, or use run_train.sh."
        )
    store, _, _ = next(dist.rendezvous("env://", place.rank, place.ranks, timeout=timeout))
    # torchrun's store outlives a restart, with the dead ranks' addresses still in it.
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
