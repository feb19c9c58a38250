"""Worlds that are made of some of another world's members: a mesh's groups, and splits.

They meet in their parent's store and have its settings. A merge, which is torch's inverse of a
split, has those settings too.
"""

import dataclasses
import hashlib
import math
import uuid
from collections.abc import Sequence

import torch.distributed as dist

from multiworld._c10d.groups import Backend, OwnGroup, TorchGroup
from multiworld._c10d.private import numbering
from multiworld._core import registry
from multiworld._core.creation import GroupOf, found
from multiworld._extension import C
from multiworld._nccl_settings import NcclSettings, is_nccl_options
from multiworld._options import Settings
from multiworld._world import World

_LONGEST_NAME = 160  # Bytes. It leaves a part's own parts room below the core's limit.


def _name_below(parent: World, suffix: str) -> str:
    name = f"{parent.name}/{suffix}"
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    start = name.encode()[: _LONGEST_NAME - 20].decode(errors="ignore")
    return f"{start}...{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _listed(ranks: Sequence[int]) -> str:
    return ",".join(map(str, ranks))


def _found(
    parent: World,
    epoch: C.Epoch,
    suffix: str,
    ranks: Sequence[int],
    settings: Settings,
    group_of: GroupOf,
    keeps_record: bool = True,
) -> World:
    # Ranks mean other members in other epochs, and one of those may still hold the plain name.
    name = _name_below(parent, f"{suffix}@{epoch.number}" if epoch.number else suffix)
    settings = dataclasses.replace(settings, min_size=1, device=parent.device)
    labels = parent._group.labels()

    def give_up_with_parent() -> None:
        if error := epoch.ending():  # A dead member would never come.
            raise error

    place = ranks.index(epoch.rank), len(ranks), parent._group.store
    with registry.within(registry.scope_of(parent)):
        return found(
            name,
            *place,
            settings,
            group_of=group_of,
            interrupt=give_up_with_parent,
            global_ranks=[labels[rank] for rank in ranks],
            keeps_record=keeps_record,
        )


def mesh_group(parent: World, ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """The group of a mesh's dimension. It refuses to work once the parent's ranks have changed."""
    if ranks != tuple(range(parent.size)):
        return part(parent, ranks).group
    family, backend = parent._group, parent._backend
    if known := family.fixed.get(key := family.renumberings):
        return known.get()
    is_part = isinstance(family, OwnGroup) and family._whole is not None
    if is_part or not numbering.holds_only(parent.group, (C.ProcessGroupMultiWorld,)):
        return parent.group  # The ranks of such a world never change.
    assert isinstance(backend, C.ProcessGroupMultiWorld)
    with registry.within(registry.scope_of(parent)):
        name = registry.group_name(_name_below(parent, _listed(ranks)))
    fresh = OwnGroup(backend.with_fixed_ranks(parent._core.epoch), name, None, (family, ranks))
    group = family.fixed.setdefault(key, fresh).get()  # Another thread may have been quicker.
    if parent._core.destroyed:
        family.release_fixed()
    return group


def mesh_groups(parent: World) -> list[dist.ProcessGroup]:
    """Those that exist in this epoch."""
    known = list(parent._group.parts.values())
    groups = [part.group for epoch, part in known if epoch == parent.epoch]
    return [mesh_group(parent, tuple(range(parent.size))), *groups]


def part(
    parent: World, ranks: tuple[int, ...], purpose: str = "", *, patient: bool = False
) -> World:
    """The world of these members of `parent`, which all call this. It is founded at the first call.

    It breaks when its parent does, and the other way round, so that no member waits in one group
    for a peer that has failed in another. It ends with its parent, or with its parent's epoch.
    A `patient` one does without its parent's deadline for operations.
    """
    family, key = parent._group, (purpose, ranks)
    if (known := family.parts.get(key)) and known[0] == parent.epoch:
        return known[1]  # type: ignore[no-any-return]
    with family.founding:
        epoch = parent._core.epoch
        for each, (number, old) in list(family.parts.items()):
            if number != epoch.number:
                family.parts.pop(each, None)
                old.destroy()
        if key not in family.parts:
            suffix = purpose or _listed(ranks)

            def group_of(backend: Backend) -> OwnGroup:
                # The same in every epoch and run, since graphs and stored DTensors may hold it.
                name = registry.group_name(_name_below(parent, suffix))
                return OwnGroup(backend, name, family.store, (family, ranks))

            timeout = math.inf if patient else parent._settings.timeout
            settings = dataclasses.replace(parent._settings, timeout=timeout)
            world = _found(parent, epoch, suffix, ranks, settings, group_of, keeps_record=False)
            epoch.link_failure(world._core.epoch, list(ranks))
            family.parts[key] = epoch.number, world
            if parent._core.destroyed:
                world.destroy()
        return family.parts[key][1]  # type: ignore[no-any-return]


def split(
    core: C.World,
    store: dist.Store,
    ranks: list[int],
    group_name: str,
    timeout: float,
    options: object,
) -> Backend:
    """The backend for `ProcessGroup.split_group`: a world of its own, which fails alone."""
    parent = registry.world_around(core)
    family, epoch = parent._group, core.epoch
    # Before 2.14, torch asks once per device type, with the same store.
    if family.last_made is None or family.last_made[0] is not store:
        # Only these members, in this epoch, are sure to have made the same splits before.
        key = f"{_listed(ranks)}@{epoch.number}"
        family.splits[key] += 1
        usual = parent._settings
        nccl = NcclSettings.of(options) if is_nccl_options(options) else usual.nccl
        world = _found(
            parent,
            epoch,
            f"{_listed(ranks)}#{family.splits[key]}",
            ranks,
            dataclasses.replace(usual, timeout=timeout or usual.timeout, nccl=nccl),
            lambda backend: TorchGroup(backend, group_name, family.store),
        )
        family.last_made = store, None, world._backend
    return family.last_made[2]


def merge(
    core: C.World, store: dist.Store, rank: int, size: int, group_name: str, timeout: float
) -> Backend:
    """The backend for `ProcessGroup.merge_remote_group`: a world of its own, which fails alone."""
    parent = registry.world_around(core)
    family, usual = parent._group, parent._settings
    # Before 2.14, torch asks once per device type.
    if family.last_made is None or family.last_made[:2] != (store, rank):
        settings = dataclasses.replace(
            usual, min_size=1, device=parent.device, timeout=timeout, join_timeout=timeout
        )
        # The members come from different groups, and share nothing but the store. So the name is
        # the same for all merges, and cannot be listed among this process's unique names.
        with registry.within(uuid.uuid4().hex):
            world = found(
                "merged",
                rank,
                size,
                store,
                settings,
                group_of=lambda backend: TorchGroup(backend, group_name, store),
            )
        family.last_made = store, rank, world._backend
    return family.last_made[2]
