"""Reads and edits the global tables in which torch.distributed keeps its process groups."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C import _distributed_c10d as _native
from torch.distributed import distributed_c10d as _c10d

from multiworld._c10d.private.backends import BACKEND, DEVICE_TYPES, backends_of

NO_SUBGROUPS = "a world that overrides the default group has no new_group: use world.mesh()"

# Placeholders for members that have no global rank. No user would pass such a number by accident.
_placeholder_ranks = itertools.count(3 << 29)


class _NoStore(dist.Store):
    """The store in our `pg_map` entries. `new_group` would hang in a real one, so this raises."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(NO_SUBGROUPS)

    set = get = add = wait = check = compare_set = _refuse


class _Entry(tuple[str, dist.Store]):
    """A group's value in `pg_map`. Its destructor detects that torch is removing the group.

    Torch has no hook for destroying a group, or for clearing all tables with the default group.
    Both remove the `pg_map` entry first, but our callback must wait for the last step, which
    unregisters the name in C++ and frees no Python object. So the destructor stores the callback
    in the locals of torch's function, and the callback runs when that function returns. If a
    debugger keeps the frame alive, the next use of `world.group` registers the group instead.
    """

    on_removal: Callable[[], "_CallOnDelete"] | None = None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.on_removal is not None and not finalizing():
            sys._getframe(1).f_locals[f"multiworld {id(self.on_removal)}"] = self.on_removal()


class _CallOnDelete:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._callback()


def register(
    group: dist.ProcessGroup, ranks: Mapping[int, int], on_removed: Callable[[], None]
) -> None:
    """Adds `group` to the tables, unless it is there. `ranks` maps global ranks to group ranks.

    The group stays out of `pg_names`, or destroying the default group would shut it down as well.
    If a torch function removes the entries, `on_removed` is called when that function returns.
    """
    tables: Any = _c10d._world
    if group in tables.pg_map:
        return

    def on_removal() -> _CallOnDelete:
        tables.pg_names[group] = group.group_name  # Torch deletes it next, and expects it to exist.
        return _CallOnDelete(on_removed)

    entry = _Entry((BACKEND, _NoStore()))
    tag = f"ptd:{group.group_name}"
    tables.pg_group_ranks[group] = ranks
    tables.pg_backend_config[group] = ",".join(f"{kind}:{BACKEND}" for kind in DEVICE_TYPES)
    tables.pg_to_tag[group] = tag
    tables.tags_to_pg[tag] = [group]
    _native._unregister_process_group(group.group_name)  # A forked child inherits such names.
    with contextlib.suppress(RuntimeError):  # A signal handler may have just registered the name.
        _native._register_process_group(group.group_name, group)
    tables.pg_map.setdefault(group, entry).on_removal = on_removal


def unregister(group: dist.ProcessGroup) -> None:
    tables: Any = _c10d._world
    if (entry := tables.pg_map.get(group)) is not None:
        entry.on_removal = None
    for table in tables.pg_map, tables.pg_names, tables.pg_group_ranks, tables.pg_backend_config:
        table.pop(group, None)
    tables.pg_to_tag.pop(group, None)
    tables.tags_to_pg.pop(f"ptd:{group.group_name}", None)
    _native._unregister_process_group(group.group_name)


def _torch_rank_tables() -> dict[dist.ProcessGroup, dict[int, int]]:
    """The rank tables that torch made. Those given to `register` keep themselves up to date."""
    known: list[Any] = list(_c10d._world.pg_group_ranks.items())
    return {group: ranks for group, ranks in known if type(ranks) is dict}


@contextlib.contextmanager
def default_override(group: dist.ProcessGroup) -> Iterator[None]:
    """Makes `group` the default group inside a `with` block.

    The global ranks of torch's own groups are meaningless meanwhile, so their rank tables are
    emptied: using such a group raises instead of picking the wrong peer. The tables are not
    removed, because the profiler expects every group to have one.
    """
    tables: Any = _c10d._world
    previous, count, saved = tables.default_pg, tables.group_count, _torch_rank_tables()
    tables.pg_group_ranks.update({each: {} for each in saved})
    if group in saved:
        tables.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    tables.default_pg = group
    try:
        yield
    finally:
        tables.default_pg = previous if previous in tables.pg_map else None
        # A failed `new_group` increments the count, on which all processes of a job must agree.
        tables.group_count = count if tables.default_pg is not None else 0
        tables.pg_group_ranks.update({each: saved[each] for each in saved if each in tables.pg_map})


def move_ranks(group: dist.ProcessGroup, new_ranks: dict[int, int]) -> None:
    """Updates the rank tables after a regroup. `new_ranks` maps survivors' old ranks to new."""
    tables, known = _c10d._world.pg_group_ranks, _torch_rank_tables()
    if group not in known:
        return
    if group is not dist.group.WORLD:
        kept = {new_ranks[rank]: key for key, rank in known[group].items() if rank in new_ranks}
        tables[group] = {
            kept[rank] if rank in kept else next(_placeholder_ranks): rank
            for rank in range(group.size())
        }
        return
    # The default group's ranks are the global ranks, which are the keys of every other table.
    for other, table in known.items():
        tables[other] = {
            new_ranks[key] if key in new_ranks else next(_placeholder_ranks): rank
            for key, rank in table.items()
        }
    tables[group] = {rank: rank for rank in range(group.size())}


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    ranks = _c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def group_named(name: Any) -> dist.ProcessGroup:
    return _native._resolve_process_group(name)


def group_of_backend(backend: object) -> dist.ProcessGroup:
    for group in list(_c10d._world.pg_map):
        if backend in backends_of(group):
            return group
    raise ValueError("the world's group has been destroyed")


def default_store() -> dist.Store:
    return _c10d._get_default_store()


def open_batches() -> dict[dist.ProcessGroup, Any]:
    """The live table of the groups that are inside torch's `_coalescing_manager`."""
    return _c10d._world.pg_coalesce_state


def forget_batch(world: object) -> None:
    """Closes the batch that an exception has left open in torch's `_coalescing_manager`."""
    batches = open_batches()
    for group in list(batches):
        if any(getattr(backend, "world", None) is world for backend in backends_of(group)):
            batches.pop(group, None)
