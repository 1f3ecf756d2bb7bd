"""This process's place among the ranks, and the process group that joins them."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from titanlite.config.schema import Comm
from titanlite.errors import UserError
from titanlite.ops.devices import use_gpu
from titanlite.runtime.sockets import make_room_for

_JOINS = itertools.count()


@dataclass(frozen=True)
class RankInfo:
    """Where torchrun or srun put this process."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @staticmethod
    def from_environment() -> "RankInfo":
        env = os.environ
        if "WORLD_SIZE" in env and "RANK" in env:
            rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_rank = int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", rank)))
            local_ranks = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
            return RankInfo(rank, ranks, local_rank, local_ranks)
        if "SLURM_STEP_NUM_TASKS" in env:
            ranks = int(env["SLURM_STEP_NUM_TASKS"])
            local_ranks = math.ceil(ranks / int(env.get("SLURM_STEP_NUM_NODES", 1)))
            return RankInfo(int(env["SLURM_PROCID"]), ranks, int(env["SLURM_LOCALID"]), local_ranks)
        return RankInfo()

    @property
    def device(self) -> torch.device:
        if not use_gpu():
            return torch.device("cpu")
        visible = torch.cuda.device_count()
        under_srun = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        if visible == 1 and under_srun:
            return torch.device("cuda", 0)  # srun gave each task a GPU of its own.
        if self.local_ranks > visible:
            raise UserError(
                f"{self.local_ranks} ranks were started on a node with {visible} GPUs. Lower NGPU."
            )
        return torch.device("cuda", self.local_rank)


@contextlib.contextmanager
def process_group(rank_info: RankInfo, comm: Comm) -> Iterator[None]:
    """Join the other ranks, over NCCL on GPUs and gloo without. A caller's own group is kept."""
    device = rank_info.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield
        return
    make_room_for(rank_info.ranks)
    timeout = timedelta(seconds=comm.init_timeout_seconds)
    try:
        dist.init_process_group(
            "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo",
            rank=rank_info.rank,
            world_size=rank_info.ranks,
            store=dist.HashStore() if rank_info.ranks == 1 else _join_store(rank_info, timeout),
            timeout=timeout,
        )
    except RuntimeError as error:
        raise UserError(
            f"the {rank_info.ranks} ranks did not all meet at "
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
        if not failed or rank_info.ranks == 1:
            dist.destroy_process_group()


def ranks_on_every_node(rank_info: RankInfo) -> int | None:
    """Return their number, if all nodes have equally many and those are neighbours."""
    is_in_order = rank_info.rank % rank_info.local_ranks == rank_info.local_rank
    extremes = torch.tensor([rank_info.local_ranks, -rank_info.local_ranks * is_in_order])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return rank_info.local_ranks if extremes.sum() == 0 else None


def slurm_address() -> tuple[str, str] | None:
    """Return the job's first node, and a port that other jobs on that node are unlikely to use."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return None
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
    return first, str(20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000)


def _join_store(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    if address := slurm_address():
        host, port = address
        os.environ.setdefault("MASTER_ADDR", host)
        os.environ.setdefault("MASTER_PORT", port)
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise UserError(
            "several ranks need MASTER_ADDR and MASTER_PORT. Set them, or use run_train.sh."
        )
    store, _, _ = next(dist.rendezvous("env://", rank_info.rank, rank_info.ranks, timeout=timeout))
    # torchrun's store outlives a restart, and a program's earlier runs, with their addresses in it.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"attempt-{restarts}-run-{next(_JOINS)}", store)
