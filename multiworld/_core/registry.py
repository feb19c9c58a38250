"""The worlds of this process, by name.

Names are unique within a scope. There is normally one, but `testing.run_ranks` gives each of its
threads its own, as if it were a process.
"""

import contextlib
import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator

import torch.distributed as dist

from multiworld._c10d import private
from multiworld._c10d.groups import Backend, TorchGroup
from multiworld._extension import C
from multiworld._world import World

Key = tuple[str, str]  # A scope and a name.

# How many worlds, on average, the making of one may examine for being destroyed.
_SWEEP_BUDGET = 64

_lock = threading.RLock()
_worlds: dict[Key, World | None] = {}  # None while it is forming.
_keys: dict[C.World, Key] = {}
_creations = itertools.count()
_scope = contextvars.ContextVar("multiworld_scope", default="")


def _start_afresh() -> None:
    """A forked child belongs to none of its parent's worlds."""
    global _lock, _worlds, _keys
    _lock, _worlds, _keys = threading.RLock(), {}, {}


os.register_at_fork(after_in_child=_start_afresh)


def _sweep(keys: Iterable[Key]) -> None:
    # Torch destroys a world through the backend, without telling the Python layer.
    for key in list(keys):
        if (world := _worlds.get(key)) is not None and world._core.destroyed:
            world._group.release()
            if _keys.pop(world._core, None):  # Unless a signal handler has swept meanwhile.
                del _worlds[key]


@contextlib.contextmanager
def within(scope: str) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def group_name(name: str) -> str:
    """What torch, whose names hold for the whole process, calls the group of world `name`."""
    return f"mw{_scope.get()}:{name}"


@contextlib.contextmanager
def reserving(name: str) -> Iterator[Callable[[World], None]]:
    """Holds a name while its world forms. Gives the function that enters the world."""
    key = _scope.get(), name
    with _lock:
        is_due = next(_creations) % (1 + len(_worlds) // _SWEEP_BUDGET) == 0
        _sweep(_worlds if is_due else [key])
        if key in _worlds:
            state = "is already joining" if _worlds[key] is None else "has not destroyed its"
            raise ValueError(f"this process {state} world {name!r}")
        _worlds[key] = None

    def enter(world: World) -> None:
        with _lock:
            _worlds[key], _keys[world._core] = world, key

    try:
        yield enter
    except BaseException:
        with _lock:
            del _worlds[key]
        raise


def worlds() -> list[World]:
    """The worlds that this process belongs to, broken ones included, oldest first."""
    with _lock:
        _sweep(_worlds)
        known = _worlds.copy()
    return [world for (scope, _), world in known.items() if world and scope == _scope.get()]


def find(name: str, scope: str | None = None) -> World | None:
    world = _worlds.get((_scope.get() if scope is None else scope, name))
    return None if world is None or world._core.destroyed else world


def get_world(name: str) -> World:
    """The world of this name. Raises KeyError, which lists the known names."""
    if (world := find(name)) is None:
        raise KeyError(f"no world {name!r}; this process has {[each.name for each in worlds()]}")
    return world


def _locate(core: C.World) -> tuple[str, World]:
    with _lock:
        if (key := _keys.get(core)) and (world := _worlds.get(key)) and not core.destroyed:
            return key[0], world
    raise ValueError(f"world {core.name!r} has been destroyed")


def scope_of(world: World) -> str:
    return _locate(world._core)[0]


def world_around(core: C.World) -> World:
    return _locate(core)[1]


def world_of(group: dist.ProcessGroup | None = None) -> World:
    """The world behind a process group. None means the default group."""
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError("there is no default group: call init_process_group first")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group that this process belongs to, not {group!r}")
    for backend in private.backends_of(group):
        if isinstance(backend, Backend):
            if backend.world.destroyed:
                raise ValueError(f"the group's world {backend.world.name!r} has been destroyed")
            world = world_around(backend.world)
            if isinstance(world._group, TorchGroup) and backend is world._backend:
                world._group.recognize(group)
            return world
    raise ValueError("the group does not use the multiworld backend")
