"""The worlds of this process, by name.

Names are unique within a scope. Normally there is one scope, but `testing.run_ranks` gives each of
its threads its own, as if the thread were a process.
"""

import contextlib
import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from multiworld._core.state import WorldState
from multiworld._extension import C

_Key = tuple[str, str]  # A scope and a name.

# How many worlds, on average, each creation checks for having been destroyed.
_SWEEP_BUDGET = 64

_lock = threading.RLock()
_worlds: dict[_Key, WorldState | None] = {}  # None reserves the name of a world that is forming.
_by_core: dict[C.World, WorldState] = {}
_creations = itertools.count()
_scope = contextvars.ContextVar("multiworld_scope", default="")


def _reset_after_fork() -> None:
    """A forked child belongs to none of its parent's worlds."""
    global _lock, _worlds, _by_core
    _lock, _worlds, _by_core = threading.RLock(), {}, {}


os.register_at_fork(after_in_child=_reset_after_fork)


def _sweep(keys: Iterable[_Key]) -> None:
    """Forgets destroyed worlds. Torch destroys one through its backend, without telling Python."""
    for key in list(keys):
        if (world := _worlds.get(key)) is not None and world.core.destroyed:
            world.release()
            if _by_core.pop(world.core, None):  # Unless a signal handler has swept meanwhile.
                del _worlds[key]


def current_scope() -> str:
    return _scope.get()


@contextlib.contextmanager
def within(scope: str) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def group_name(scope: str, name: str) -> str:
    """Torch's name for the group of a world. It must be unique in the process, across scopes."""
    return f"mw{scope}:{name}"


@contextlib.contextmanager
def reserve(scope: str, name: str) -> Iterator[Callable[[WorldState], None]]:
    """Reserves a name while its world forms. Yields the function that registers the world."""
    key = scope, name
    with _lock:
        is_sweep_due = next(_creations) % (1 + len(_worlds) // _SWEEP_BUDGET) == 0
        _sweep(_worlds if is_sweep_due else [key])
        if key in _worlds:
            state = "is already joining" if _worlds[key] is None else "has not destroyed its"
            raise ValueError(f"this process {state} world {name!r}")
        _worlds[key] = None

    def register(world: WorldState) -> None:
        with _lock:
            _worlds[key] = _by_core[world.core] = world

    try:
        yield register
    except BaseException:
        with _lock:
            del _worlds[key]
        raise


def worlds() -> list[WorldState]:
    """The worlds of the current scope, oldest first."""
    scope = _scope.get()
    with _lock:
        # A server calls this for every request, and has a world in another scope for each
        # connection, so only this scope's worlds are swept.
        if not (keys := [key for key in list(_worlds) if key[0] == scope]):
            return []
        _sweep(keys)
        return [world for world in map(_worlds.get, keys) if world]


def find(name: str, scope: str | None = None) -> WorldState | None:
    world = _worlds.get((_scope.get() if scope is None else scope, name))
    return None if world is None or world.core.destroyed else world


def lookup(core: C.World) -> WorldState:
    if (world := _by_core.get(core)) is None or core.destroyed:
        raise ValueError(f"world {core.name!r} has been destroyed")
    return world
