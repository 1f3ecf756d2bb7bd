"""Ranks that differ in their config, data or versions would hang, or train on something else."""

import collections
import socket
from typing import Any

import torch.distributed as dist

from titanlite.errors import UserError


def check_agreement(facts: dict[str, Any]) -> None:
    """Every rank calls this. All of them fail, naming the ranks that differ from the most."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, (socket.gethostname(), {k: repr(v) for k, v in facts.items()}))
    problems = []
    for key in sorted({key for _, each in gathered for key in each}):
        values = [each.get(key, "nothing") for _, each in gathered]
        usual = collections.Counter(values).most_common(1)[0][0]
        if odd := [rank for rank, value in enumerate(values) if value != usual]:
            more = f" (and {len(odd) - 1} more)" * (len(odd) > 1)
            problems.append(
                f"rank {odd[0]} on {gathered[odd[0]][0]}{more} has {key} = {values[odd[0]]}, and "
                f"rank {values.index(usual)} has {usual}."
            )
    if problems:
        raise UserError(
            "\n".join([*problems, "Give every node the same config, data and environment."])
        )
