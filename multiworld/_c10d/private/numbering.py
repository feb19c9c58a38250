"""Torch's tables of ranks, for a group that shrinks or grows in place."""

import itertools
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as _c10d

# A member that has no global rank, or no longer, gets a label that no user would write by chance.
_nameless = itertools.count(3 << 29)


def holds_only(group: dist.ProcessGroup, ours: tuple[type, ...]) -> bool:
    return all(isinstance(group._get_backend(device), ours) for device in group._device_types)


def require_ours_alone(group: dist.ProcessGroup, ours: tuple[type, ...]) -> None:
    if not holds_only(group, ours):
        raise ValueError(
            "a group cannot change its members while it also holds another backend. Give"
            ' "multiworld" as its only backend, and leave TORCH_DISTRIBUTED_DEBUG=DETAIL unset'
        )


def move_ranks(group: dist.ProcessGroup, moves: dict[int, int]) -> None:
    """`moves` maps each survivor's old rank in `group` to its new one.

    The tables of worlds that we made follow by themselves. These are the plain ones of torch's.
    """
    tables: Any = _c10d._world.pg_group_ranks
    if type(tables.get(group)) is not dict:
        return
    if group is not dist.group.WORLD:
        labels = {moves[rank]: label for label, rank in tables[group].items() if rank in moves}
        tables[group] = {
            labels[rank] if rank in labels else next(_nameless): rank
            for rank in range(group.size())
        }
        return
    # The global ranks themselves have changed, and every other group goes by them.
    for other, table in list(tables.items()):
        if type(table) is dict:
            tables[other] = {
                moves[label] if label in moves else next(_nameless): rank
                for label, rank in table.items()
            }
    tables[group] = {rank: rank for rank in range(group.size())}
