"""A torch.distributed backend whose process groups, called worlds, fail alone.

Every `import torch` imports this package to register the backend, so each public name is imported
only at its first use.
"""

import importlib as _importlib
import typing as _typing

from multiworld import _registration

if _typing.TYPE_CHECKING:
    from multiworld import checkpoint, metrics, testing
    from multiworld._aio.channel import Channel
    from multiworld._aio.join import create_world_async
    from multiworld._aio.wait import wait
    from multiworld._core.store import connect_store
    from multiworld._cpp import extension_options, get_include
    from multiworld._errors import BrokenWorldError, EvictedError, JoinError, RegroupError
    from multiworld._options import Options
    from multiworld._world import World, create_world, get_world, join_world, world_of, worlds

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
    "metrics",
    "testing",
    "wait",
    "world_of",
    "worlds",
]

_EXPORTS = {
    "_aio.channel": ("Channel",),
    "_aio.join": ("create_world_async",),
    "_aio.wait": ("wait",),
    "_core.store": ("connect_store",),
    "_cpp": ("extension_options", "get_include"),
    "_errors": ("BrokenWorldError", "EvictedError", "JoinError", "RegroupError"),
    "_options": ("Options",),
    "_world": ("World", "create_world", "get_world", "join_world", "world_of", "worlds"),
}


def __getattr__(name: str) -> object:
    if name in ("checkpoint", "metrics", "testing"):
        return _importlib.import_module(f"multiworld.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            globals()[name] = getattr(_importlib.import_module(f"multiworld.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'multiworld' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_registration.try_to_register()
