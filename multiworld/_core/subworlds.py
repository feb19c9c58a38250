"""Worlds that are made from another world: a mesh's groups, splits and merges.

All inherit their parent's settings. Mesh groups and splits also use their parent's store.
"""

import dataclasses
import hashlib
import math
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from multiworld._c10d.groups import Backend, OwnGroup, TorchGroup
from multiworld._c10d.private.backends import has_only
from multiworld._core import registry
from multiworld._core.creation import GroupFactory, create
from multiworld._core.state import SubworldKey, WorldState
from multiworld._extension import C
from multiworld._nccl_settings import NcclSettings, is_nccl_options
from multiworld._options import Settings

_MAX_NAME_BYTES = 160  # Below the core's limit, to leave room for a sub-world's own sub-worlds.


def _child_name(parent: WorldState, suffix: str) -> str:
    name = f"{parent.core.name}/{suffix}"
    if len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    start = name.encode()[: _MAX_NAME_BYTES - 20].decode(errors="ignore")
    return f"{start}...{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _format_ranks(ranks: Sequence[int]) -> str:
    return ",".join(map(str, ranks))


def _inherit_settings(parent: WorldState, **changes: Any) -> Settings:
    return dataclasses.replace(parent.settings, min_size=1, device=parent.device, **changes)


def _create_child(
    parent: WorldState,
    epoch: C.Epoch,
    suffix: str,
    ranks: Sequence[int],
    settings: Settings,
    make_group: GroupFactory,
    keeps_record: bool = True,
) -> WorldState:
    # In another epoch the same ranks are other members, whose world may still exist.
    name = _child_name(parent, f"{suffix}@{epoch.number}" if epoch.number else suffix)
    global_ranks = parent.group.global_ranks()
    deadline = math.inf

    def raise_if_parent_ended() -> None:
        nonlocal deadline
        # Leaving does not break the parent. The member may have done its part of the join before
        # it left, so the join gets some time to end.
        if departed := set(ranks).intersection(epoch.departed()):
            deadline = min(deadline, time.monotonic() + settings.heartbeat_timeout)
            if time.monotonic() >= deadline:
                epoch.abort(f"rank {min(departed)} left before world {name!r} had formed".encode())
        if error := epoch.ending():  # Otherwise the join would wait for a dead member.
            raise error

    return create(
        name,
        ranks.index(epoch.rank),
        len(ranks),
        parent.group.store,
        settings,
        scope=parent.scope,
        make_group=make_group,
        interrupt=raise_if_parent_ended,
        global_ranks=[global_ranks[rank] for rank in ranks],
        keeps_record=keeps_record,
    )


def mesh_group(parent: WorldState, ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """The group of a mesh dimension. It refuses all calls once the parent's ranks have changed."""
    if ranks != tuple(range(parent.core.epoch.size)):
        return subworld(parent, ranks).group.get()
    if known := parent.fixed_groups.get(key := parent.renumberings):
        return known.get()
    group, backend = parent.group.get(), parent.group.backend
    if parent.is_subworld or not has_only(group, (Backend,)):
        return group  # The ranks of such a world never change.
    name = registry.group_name(parent.scope, _child_name(parent, _format_ranks(ranks)))
    fixed = OwnGroup(backend.with_fixed_ranks(parent.core.epoch), name, None, (parent.group, ranks))
    group = parent.fixed_groups.setdefault(key, fixed).get()  # Another thread may have been first.
    if parent.core.destroyed:
        parent.release_fixed_groups()
    return group


def mesh_groups(parent: WorldState) -> list[dist.ProcessGroup]:
    """The groups of all the mesh dimensions that exist in the current epoch."""
    epoch = parent.core.epoch
    groups = [each.group.get() for each in parent.mesh_subworlds(epoch.number)]
    return [mesh_group(parent, tuple(range(epoch.size))), *groups]


def subworld(
    parent: WorldState, ranks: tuple[int, ...], purpose: str = "", *, use_timeout: bool = True
) -> WorldState:
    """The world of these members of `parent`, which must all call this. The first call creates it.

    The two worlds break together, so that no member waits in one for a peer that has failed in the
    other. The sub-world is destroyed when the parent's epoch ends. `use_timeout` says whether it
    inherits the parent's timeout for operations.
    """
    if known := parent.subworlds.get(SubworldKey(parent.core.epoch.number, ranks, purpose)):
        return known
    suffix = purpose or _format_ranks(ranks)

    def make_group(backend: Backend) -> OwnGroup:
        # Compiled graphs and stored DTensors may hold this name, so it does not include the epoch.
        name = registry.group_name(parent.scope, _child_name(parent, suffix))
        return OwnGroup(backend, name, parent.group.store, (parent.group, ranks))

    with parent.subworld_lock:
        epoch = parent.core.epoch
        for key, old in list(parent.subworlds.items()):
            if key.epoch != epoch.number:
                parent.subworlds.pop(key, None)
                old.release()
        if known := parent.subworlds.get(key := SubworldKey(epoch.number, ranks, purpose)):
            return known
        parent.subworld_purposes.add(purpose)
        timeout = parent.settings.timeout if use_timeout else math.inf
        settings = _inherit_settings(parent, timeout=timeout)
        child = _create_child(parent, epoch, suffix, ranks, settings, make_group, False)
        parent.core.add_child(child.core, epoch, ranks)
        parent.subworlds[key] = child
        if child.core.destroyed:  # Another thread has regrouped or destroyed the parent.
            child.release()
        return child


def create_dependent(parent: WorldState, name: str) -> WorldState:
    """A world of this process alone. It outlasts regroups, and is destroyed with `parent`."""
    child = create(name, 0, 1, dist.HashStore(), _inherit_settings(parent))
    parent.dependents.append(child)
    parent.core.add_child(child.core, None, ())
    return child


def split(
    core: C.World,
    store: dist.Store,
    ranks: list[int],
    group_name: str,
    timeout: float,
    options: object,
) -> Backend:
    """The backend for `ProcessGroup.split_group`. Its world fails independently of the parent."""
    parent, epoch = registry.lookup(core), core.epoch
    # Before 2.14, torch calls this once per device type, with the same store.
    if parent.last_split is None or parent.last_split[0] is not store:
        # Only the same members, within one epoch, are sure to have made the same earlier splits.
        key = f"{_format_ranks(ranks)}@{epoch.number}"
        parent.split_counts[key] += 1
        nccl = NcclSettings.of(options) if is_nccl_options(options) else parent.settings.nccl
        child = _create_child(
            parent,
            epoch,
            f"{_format_ranks(ranks)}#{parent.split_counts[key]}",
            ranks,
            _inherit_settings(parent, timeout=timeout or parent.settings.timeout, nccl=nccl),
            lambda backend: TorchGroup(backend, group_name, parent.group.store),
        )
        parent.last_split = store, None, child.group.backend
    return parent.last_split[2]


def merge(
    core: C.World, store: dist.Store, rank: int, size: int, group_name: str, timeout: float
) -> Backend:
    """The backend for `ProcessGroup.merge_remote_group`. Its world fails independently too."""
    parent = registry.lookup(core)
    # Before 2.14, torch calls this once per device type.
    if parent.last_split is None or parent.last_split[:2] != (store, rank):
        # The members come from different groups and share only the store, so they cannot derive a
        # unique name. Every merged world has the same name, and therefore a scope of its own.
        child = create(
            "merged",
            rank,
            size,
            store,
            _inherit_settings(parent, timeout=timeout, join_timeout=timeout),
            scope=uuid.uuid4().hex,
            make_group=lambda backend: TorchGroup(backend, group_name, store),
        )
        parent.last_split = store, rank, child.group.backend
    return parent.last_split[2]
