"""Keeps torch's picture of a group in step with a world whose members change."""

import contextlib
from collections.abc import Iterator

from multiworld._extension import C
from multiworld._groups import Group
from multiworld._torch_private import numbering


@contextlib.contextmanager
def changing(group: Group) -> Iterator[None]:
    """Surrounds a call that may start new epochs. It may do so and still raise."""
    core = group.core
    if core.destroyed:  # The call will say so, and torch may have forgotten the group.
        yield
        return
    process_group = group.get()
    numbering.require_ours_alone(process_group, (C.ProcessGroupMultiWorld, C.FakeBackend))
    before = core.epoch
    try:
        yield
    finally:
        after = core.epoch
        if core.destroyed:
            group.release()
        elif after.number != before.number:
            group.end_parts()
            now = {member: rank for rank, (member, _) in enumerate(after.members())}
            moves = {old: now[m] for old, (m, _) in enumerate(before.members()) if m in now}
            C.renumber(process_group, after.rank, after.size)
            numbering.move_ranks(process_group, moves)
            if isinstance(group.backend, C.ProcessGroupMultiWorld):
                group.backend.connect(False)
