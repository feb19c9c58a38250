"""The worlds of this process, by name."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

from multiworld import _torch_private
from multiworld._extension import C
from multiworld._world import World

_lock = threading.RLock()
_worlds: dict[str, World | None] = {}  # None while a world is forming.


def _start_afresh() -> None:
    """A forked child belongs to none of its parent's worlds."""
    global _lock, _worlds
    _lock, _worlds = threading.RLock(), {}


os.register_at_fork(after_in_child=_start_afresh)


def _sweep() -> None:
    # Torch destroys a world through the backend, without telling the Python layer.
    for name, world in list(_worlds.items()):
        if world is not None and world._core.destroyed:
            world.destroy()
            del _worlds[name]


@contextlib.contextmanager
def reserving(name: str) -> Iterator[Callable[[World], None]]:
    """Holds a name while its world forms. Gives the function that enters the world."""
    with _lock:
        _sweep()
        if name in _worlds:
            state = "is already joining" if _worlds[name] is None else "has not destroyed its"
            raise ValueError(f"this process {state} world {name!r}")
        _worlds[name] = None

    def enter(world: World) -> None:
        with _lock:
            _worlds[name] = world

    try:
        yield enter
    except BaseException:
        with _lock:
            del _worlds[name]
        raise


def worlds() -> list[World]:
    """The worlds that this process belongs to, broken ones included, oldest first."""
    with _lock:
        _sweep()
        return [world for world in _worlds.values() if world is not None]


def find(name: str) -> World | None:
    world = _worlds.get(name)
    return None if world is None or world._core.destroyed else world


def get_world(name: str) -> World:
    """The world of this name. Raises KeyError, which lists the known names."""
    if (world := find(name)) is None:
        raise KeyError(f"no world {name!r}; this process has {[each.name for each in worlds()]}")
    return world


def world_of(group: dist.ProcessGroup | None = None) -> World:
    """The world behind a process group. None means the default group."""
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError("there is no default group: call init_process_group first")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group that this process belongs to, not {group!r}")
    for backend in _torch_private.backends_of(group):
        if isinstance(backend, C.ProcessGroupMultiWorld):
            if backend.world.destroyed:
                raise ValueError(f"the group's world {backend.world.name!r} has been destroyed")
            return get_world(backend.world.name)
    raise ValueError("the group does not use the multiworld backend")
