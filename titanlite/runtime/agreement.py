"""Checks that all ranks have the same config, data and versions.

Ranks that differ would hang, or train on something else.
"""

import collections
import socket
from typing import Any

import torch.distributed as dist

from titanlite.errors import UserError


def check_agreement(facts: dict[str, Any]) -> None:
    """Raise on every rank if `facts` differ, naming a rank in the minority. All ranks call this."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, (socket.gethostname(), {k: repr(v) for k, v in facts.items()}))
    problems = []
    for key in sorted({key for _, each in gathered for key in each}):
        values = [each.get(key, "nothing") for _, each in gathered]
        usual, _ = collections.Counter(values).most_common(1)[0]
        if odd := [rank for rank, value in enumerate(values) if value != usual]:
            host, _ = gathered[odd[0]]
            more = f" (and {len(odd) - 1} more)" if len(odd) > 1 else ""
            problems.append(
                f"rank {odd[0]} on {host}{more} has {key} = {values[odd[0]]}, and "
                f"rank {values.index(usual)} has {usual}."
            )
    if problems:
        problems.append("Give every node the same config, data and environment.")
        raise UserError("\n".join(problems))
