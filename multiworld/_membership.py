"""Keeps torch's picture of a group in step with a world whose members change."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from multiworld._errors import RegroupError
from multiworld._extension import C
from multiworld._groups import Group, OwnGroup, TorchGroup, default_is_stand_in
from multiworld._torch_private import numbering

_turns: weakref.WeakKeyDictionary[Group, threading.Lock] = weakref.WeakKeyDictionary()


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
    with _turn(group):
        before = core.epoch
        try:
            yield
        finally:
            follow(group, before)


@contextlib.contextmanager
def _turn(group: Group) -> Iterator[None]:
    """Two threads that had seen the same epoch before would both move the ranks."""
    turn = _turns.setdefault(group, threading.Lock())
    if not turn.acquire(blocking=False):
        raise RegroupError(f"another thread of this member is regrouping {group.core.name!r}")
    try:
        yield
    finally:
        turn.release()


def follow(group: Group, before: C.Epoch) -> None:
    """Brings the group from that epoch to the current one."""
    after = group.core.epoch
    if group.core.destroyed:
        group.release()
    elif after.number != before.number:
        group.end_parts()
        now = {member: rank for rank, (member, _) in enumerate(after.members())}
        moves = {old: now[m] for old, (m, _) in enumerate(before.members()) if m in now}
        C.renumber(group.get(), after.rank, after.size)
        numbering.move_ranks(group.get(), moves)
        if isinstance(group.backend, C.ProcessGroupMultiWorld):
            group.backend.connect(False)
