"""Joining a world by its name alone."""

import dataclasses
from typing import Any

import torch.distributed as dist

from multiworld import _create, _options, _registry
from multiworld._groups import OwnGroup
from multiworld._options import Options, Settings
from multiworld._world import World


def join_world(
    name: str, store: str | dist.Store, *, initial_size: int | None = None, **options: Any
) -> World:
    """Joins the live world of this name, and returns once its members have called `regroup()`.

    If the store knows no live world of that name, the first `initial_size` callers found one. So
    every replica, first start or restart, can run the same line. It never hosts a store.

    Args:
        name: The world's name.
        store: As for `create_world`.
        initial_size: With None, it only waits for a world that others found.
        **options: The keyword arguments of `create_world`. `min_size` and `arbiter` count only for
            a world that this call founds.

    Raises:
        JoinError: This process was not admitted within `join_timeout`.
    """
    settings = Settings.of(Options(**options))
    if settings.transport == "fake":
        raise ValueError("a fake world has nobody to join: use create_world")
    if initial_size is None:
        size, settings = 0, dataclasses.replace(settings, min_size=1)
    else:
        size = _options.integer("initial_size", initial_size, lowest=1)
    return _create.found(
        name,
        None,
        size,
        settings,
        _create.meeting_at(store, settings),
        lambda backend: OwnGroup(backend, _registry.group_name(name), store),
    )
