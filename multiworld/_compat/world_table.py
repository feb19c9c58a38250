"""A manager's worlds, by name."""

import copy
import dataclasses

from multiworld._errors import BrokenWorldError
from multiworld._world import World

# Programs need not remove a broken world, so only this many errors are kept.
_MAX_ERRORS = 4096


@dataclasses.dataclass(eq=False)
class _Entry:
    state: World | BrokenWorldError


class WorldTable:
    """Destroys a world when it breaks, as pymultiworld does, and keeps only its error.

    Threads and signal handlers share the table without a lock: each step is one dict operation.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, world: World) -> None:
        self._forget_old_errors()
        entry = self._entries[name] = _Entry(world)

        def free(error: BrokenWorldError) -> None:
            world.destroy()
            entry.state = error

        world.on_broken(free)

    def get(self, name: str) -> World | None:
        state = self._state_of(name)
        return state if isinstance(state, World) else None

    def error_for(self, name: str) -> BrokenWorldError:
        """Returns the error that a call raises if `get` finds no world."""
        if isinstance(state := self._state_of(name), BrokenWorldError):
            return copy.copy(state)  # Raising the stored error would keep the caller's frames.
        return BrokenWorldError(f"world {name!r} is unknown or has been removed", name)

    def names(self) -> list[str]:
        return list(self._entries)

    def remove(self, name: str) -> bool:
        """Returns whether the name was known."""
        if (entry := self._entries.pop(name, None)) is None:
            return False
        if isinstance(state := entry.state, World):
            state.destroy()
        return True

    def _state_of(self, name: str) -> World | BrokenWorldError | None:
        entry = self._entries.get(name)
        return None if entry is None else entry.state

    def _forget_old_errors(self) -> None:
        if len(self._entries) > _MAX_ERRORS:
            freed = [name for name in self.names() if self.get(name) is None]
            for name in freed[:-_MAX_ERRORS]:
                self._entries.pop(name, None)
