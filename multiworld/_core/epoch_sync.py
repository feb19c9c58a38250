"""Keeps torch's picture of a group in step with a world whose members change."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from multiworld._c10d.groups import Group, OwnGroup, TorchGroup, default_is_stand_in
from multiworld._c10d.private import numbering, sharded
from multiworld._errors import RegroupError
from multiworld._extension import C


@dataclasses.dataclass
class _Picture:
    """The epoch that torch's tables show. Any thread may bring them up to date, but only once."""

    epoch: C.Epoch
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    is_updating: bool = False


_pictures: weakref.WeakKeyDictionary[Group, _Picture] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def changing(group: Group) -> Iterator[None]:
    """Surrounds a call that may start new epochs. It may do so and still raise."""
    core = group.core
    if core.destroyed:  # The call will say so, and torch may have forgotten the group.
        yield
        return
    numbering.require_ours_alone(group.get(), (C.ProcessGroupMultiWorld, C.FakeBackend))
    if isinstance(group, OwnGroup) and group._whole is not None:
        raise ValueError(f"{core.name!r} is part of a mesh: regroup the mesh's world instead")
    if isinstance(group, TorchGroup) and default_is_stand_in():
        raise RegroupError(f"world {core.name!r} cannot regroup inside an as_default() block")
    picture = _pictures.setdefault(group, _Picture(core.epoch))
    with picture.lock:
        if picture.is_updating:  # On this very thread, which a signal handler has interrupted.
            raise RegroupError(f"world {core.name!r} did not regroup: it is regrouping already")
        before = picture.epoch
    try:
        yield
    finally:
        follow(group, before)


def follow(group: Group, before: C.Epoch) -> None:
    """Brings the group to the current epoch, from that one unless it has been followed further."""
    if group.core.destroyed:
        group.release()
        return
    picture = _pictures.setdefault(group, _Picture(before))
    with picture.lock:
        before, after = picture.epoch, group.core.epoch
        if after.number == before.number:
            return
        picture.is_updating = True
        try:
            _renumber(group, before, after)
            picture.epoch = after
        except (RuntimeError, ValueError):
            if not group.core.destroyed:  # Or torch has forgotten the group meanwhile.
                raise
        finally:
            picture.is_updating = False
    if isinstance(group.backend, C.ProcessGroupMultiWorld):
        group.backend.abandon_batch()
        group.backend.connect(False)


def _moves(before: C.Epoch, after: C.Epoch) -> dict[int, int]:
    """Each survivor's new rank, by its old one."""
    now = {member: rank for rank, (member, _) in enumerate(after.members())}
    return {old: now[member] for old, (member, _) in enumerate(before.members()) if member in now}


def _renumber(group: Group, before: C.Epoch, after: C.Epoch) -> None:
    moves = _moves(before, after)
    has_moved = any(old != new for old, new in moves.items())
    group.reorderings += has_moved
    if has_moved or after.size != before.size:
        _retire_sharded(group, before)
    group.end_parts()
    C.renumber(group.get(), after.rank, after.size)
    numbering.move_ranks(group.get(), moves)


def _retire_sharded(group: Group, before: C.Epoch) -> None:
    """Makes whatever is sharded by the ranks of `before` raise, instead of mixing up its shards."""
    backend, current = group.backend, group.get()
    assert isinstance(backend, C.ProcessGroupMultiWorld)  # A fake world keeps its ranks.

    @functools.cache
    def retired() -> dist.ProcessGroup:
        name = f"{current.group_name} in epoch {before.number}"
        group.retire(refusing := OwnGroup(backend.with_fixed_ranks(before), name))
        return refusing.get()

    if group.may_hold_shards:
        whole = [current, *(fixed.get() for fixed in list(group.fixed.values()))]
        sharded.replace_groups([*whole, *(part.group for part in group.mesh_parts())], retired)
    group.release_fixed()
    group.renumberings += 1
