"""Every use of torch's private names is in this package. Nothing here changes how torch behaves.

This module has those that concern groups.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as _native
from torch.distributed import distributed_c10d as _c10d

BACKEND = "multiworld"
_DEVICE_TYPES = ("cpu", "cuda")

NO_SUBGROUPS = "a world that stands in for the default group has no new_group: use world.mesh()"


def make_group(backend: Any, name: Any, description: str) -> dist.ProcessGroup:
    """A process group around `backend` that belongs to no default group."""
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device_type in _DEVICE_TYPES:
        group._register_backend(torch.device(device_type), custom, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group


class _NoStore(dist.Store):
    """Torch would found other groups through it, which could only hang."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(NO_SUBGROUPS)

    set = get = add = wait = check = compare_set = _refuse


class _Entry(tuple[str, dist.Store]):
    """A group's value in `pg_map`, which notices when torch drops it.

    Torch announces neither that it destroys a group nor that it empties its tables along with the
    default group, and in both cases this is the first thing to go. The last is the group's name in
    C++, which holds no Python object that could notice. So the rest is left in the locals of
    torch's own call, and happens when that returns. If a debugger keeps the frame, `world.group`
    does the same.
    """

    dropped: Callable[[], Callable[[], None]] | None = None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.dropped is not None and not finalizing():
            sys._getframe(1).f_locals[f"multiworld {id(self.dropped)}"] = _Deferred(self.dropped())


class _Deferred:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._action()


def enlist(group: dist.ProcessGroup, ranks: Mapping[int, int], dropped: Callable[[], None]) -> None:
    """Enters `group` in the tables that torch.distributed consults, unless it is there.

    It stays out of `pg_names`, or destroying the default group would shut it down as well.
    `dropped` is called once a call of torch's that has removed the entries returns.
    """
    tables: Any = _c10d._world
    if group in tables.pg_map:
        return

    def let_torch_finish() -> Callable[[], None]:
        tables.pg_names[group] = group.group_name  # It is about to delete this entry too.
        return dropped

    entry = _Entry((BACKEND, _NoStore()))
    tag = f"ptd:{group.group_name}"
    tables.pg_group_ranks[group] = ranks
    tables.pg_backend_config[group] = ",".join(f"{kind}:{BACKEND}" for kind in _DEVICE_TYPES)
    tables.pg_to_tag[group] = tag
    tables.tags_to_pg[tag] = [group]
    _native._unregister_process_group(group.group_name)  # A forked child has its parent's.
    with contextlib.suppress(RuntimeError):  # A signal handler has just registered it.
        _native._register_process_group(group.group_name, group)
    tables.pg_map.setdefault(group, entry).dropped = let_torch_finish


def delist(group: dist.ProcessGroup) -> None:
    tables: Any = _c10d._world
    if (entry := tables.pg_map.get(group)) is not None:
        entry.dropped = None
    for table in tables.pg_map, tables.pg_names, tables.pg_group_ranks, tables.pg_backend_config:
        table.pop(group, None)
    tables.pg_to_tag.pop(group, None)
    tables.tags_to_pg.pop(f"ptd:{group.group_name}", None)
    _native._unregister_process_group(group.group_name)


@contextlib.contextmanager
def standing_in(group: dist.ProcessGroup) -> Iterator[None]:
    """Makes `group` the default group for a while.

    The global ranks of torch's own groups mean nothing meanwhile. Their tables are emptied, so
    that using one raises instead of picking the wrong peer. The profiler needs them to exist.
    """
    tables: Any = _c10d._world
    previous, count = tables.default_pg, tables.group_count
    aside = {each: ranks for each, ranks in tables.pg_group_ranks.items() if type(ranks) is dict}
    tables.pg_group_ranks.update({each: {} for each in aside})
    if group in aside:
        tables.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    tables.default_pg = group
    try:
        yield
    finally:
        tables.default_pg = previous if previous in tables.pg_map else None
        # A refused new_group has counted, and the processes of a job must agree on the count.
        tables.group_count = count if tables.default_pg is not None else 0
        tables.pg_group_ranks.update({each: aside[each] for each in aside if each in tables.pg_map})


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    ranks = _c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def group_named(name: Any) -> dist.ProcessGroup:
    return _native._resolve_process_group(name)


def backends_of(group: dist.ProcessGroup) -> list[object]:
    """One for each device type, without the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL adds."""
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def default_store() -> dist.Store:
    return _c10d._get_default_store()
