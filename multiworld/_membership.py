"""Keeps torch's picture of a group in step with a world whose members change."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator

from multiworld._errors import RegroupError
from multiworld._extension import C
from multiworld._groups import Group, OwnGroup, TorchGroup, default_is_stand_in
from multiworld._torch_private import numbering


@dataclasses.dataclass
class _Picture:
    """The epoch that torch's tables show. Any thread may bring them up to date, but only once."""

    epoch: C.Epoch
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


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
    before = _pictures.setdefault(group, _Picture(core.epoch)).epoch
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
        group.end_parts()
        now = {member: rank for rank, (member, _) in enumerate(after.members())}
        moves = {old: now[m] for old, (m, _) in enumerate(before.members()) if m in now}
        C.renumber(group.get(), after.rank, after.size)
        numbering.move_ranks(group.get(), moves)
        picture.epoch = after
        if isinstance(group.backend, C.ProcessGroupMultiWorld):
            group.backend.connect(False)
