"""A torch.distributed backend whose process groups, called worlds, fail alone.

Every `import torch` imports this package to register the backend, so it loads its parts only when
they are first used.
"""

import importlib as _importlib
import typing as _typing

from multiworld import _registration

if _typing.TYPE_CHECKING:
    from multiworld import checkpoint, testing
    from multiworld._aio.channel import Channel
    from multiworld._aio.join import create_world_async
    from multiworld._aio.wait import wait
    from multiworld._core.registry import get_world, world_of, worlds
    from multiworld._core.store import connect_store
    from multiworld._cpp import extension_options, get_include
    from multiworld._create import create_world, join_world
    from multiworld._errors import BrokenWorldError, EvictedError, JoinError, RegroupError
    from multiworld._options import Options
    from multiworld._world import World

__version__ = "0.4.0"

__all__ = [
    "BrokenWorldError",
    "Channel",
    "EvictedError",
    "JoinError",
    "Options",
    "RegroupError",
    "World",
    "checkpoint",
    "connect_store",
    "create_world",
    "create_world_async",
    "extension_options",
    "get_include",
    "get_world",
    "join_world",
    "testing",
    "wait",
    "world_of",
    "worlds",
]

_HOMES = {
    "BrokenWorldError": "_errors",
    "Channel": "_aio.channel",
    "EvictedError": "_errors",
    "JoinError": "_errors",
    "Options": "_options",
    "RegroupError": "_errors",
    "World": "_world",
    "connect_store": "_core.store",
    "create_world": "_create",
    "create_world_async": "_aio.join",
    "extension_options": "_cpp",
    "get_include": "_cpp",
    "get_world": "_core.registry",
    "join_world": "_create",
    "wait": "_aio.wait",
    "world_of": "_core.registry",
    "worlds": "_core.registry",
}


def __getattr__(name: str) -> object:
    if name in ("checkpoint", "testing"):
        return _importlib.import_module(f"multiworld.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'multiworld' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"multiworld.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_registration.try_to_register()
