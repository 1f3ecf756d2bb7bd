"""Checks that all ranks have the same config, data and versions.

Ranks that differ would hang, or train on something else.
"""

import collections
import socket
from typing import Any

from titanlite.errors import UserError
from titanlite.parallel.objects import distinct, gather_all


def check_agreement(facts: dict[str, Any]) -> None:
    """Raise on every rank if `facts` differ, naming a rank in the minority. All ranks call this."""
    mine = {key: repr(value) for key, value in facts.items()}
    kinds = distinct(mine, None, lambda digest: gather_all(digest, None))
    if len(kinds) == 1:
        return
    hosts, problems = gather_all(socket.gethostname(), None), []
    for key in sorted({key for each, _ in kinds for key in each}):
        by_rank = {rank: each.get(key, "nothing") for each, ranks in kinds for rank in ranks}
        values = [by_rank[rank] for rank in range(len(hosts))]
        usual, _ = collections.Counter(values).most_common(1)[0]
        if odd := [rank for rank, value in enumerate(values) if value != usual]:
            more = f" (and {len(odd) - 1} more)" if len(odd) > 1 else ""
            problems.append(
                f"rank {odd[0]} on {hosts[odd[0]]}{more} has {key} = {values[odd[0]]}, and "
                f"rank {values.index(usual)} has {usual}."
            )
    if problems:
        problems.append("Give every node the same config, data and environment.")
        raise UserError("\n".join(problems))
