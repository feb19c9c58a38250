"""The two ways into a new world: `create_world`, and torch's call for a group's backend."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from multiworld import _options, _ranks, _registry, _torch_private
from multiworld._backend import make_backend
from multiworld._exit import watch_for_exit
from multiworld._extension import C
from multiworld._groups import Backend, Group, OwnGroup, TorchGroup, default_is_stand_in
from multiworld._options import Options, Seconds, Settings
from multiworld._store import parse_store
from multiworld._world import World

_DEFAULT_WORLD = "default_pg"

GroupOf = Callable[[Backend], Group]


def create_world(
    name: str,
    rank: int,
    size: int,
    store: str | dist.Store | None,
    *,
    device: torch.device | str | int | None = None,
    transport: str = _options.AUTO,
    timeout: Seconds | None = None,
    join_timeout: Seconds = _options.JOIN_TIMEOUT,
    heartbeat_timeout: Seconds = _options.HEARTBEAT_TIMEOUT,
    min_size: int = _options.MIN_SIZE,
    arbiter: str = _options.AUTO,
    secret: str | bytes | None = None,
) -> World:
    """Founds a world with the other processes that make this call, and returns once all have.

    Only the members call it. It needs no default group and does not disturb one. Any number of
    calls may be pending at once, on different threads.

    Args:
        name: Tells this world from the others in the store and in this process.
        rank: This member's place, from 0.
        size: The number of members.
        store: Where the members meet: "host:port", "tcp://host:port", "[::1]:port",
            "file:///path", "env://" or a `dist.Store`. If nothing listens at a TCP address, rank 0
            hosts a `TCPStore` there.
        device: The one CUDA device that this member uses in this world.
        transport: "auto", "tcp" to do without shared memory, or "fake" to play this rank alone,
            with no peers and no store.
        timeout: The deadline for one operation. None waits as long as the peers are alive.
        join_timeout: How long to wait for the other members.
        heartbeat_timeout: How long a member may be silent. At least 0.25 seconds.
        min_size: The fewest members that the world may shrink to.
        arbiter: What chooses the next membership: "auto", "store" or "majority".
        secret: Only its holders may join or connect.

    Raises:
        JoinError: The world did not form.
    """
    options = Options(
        device=device,
        transport=transport,
        timeout=timeout,
        join_timeout=join_timeout,
        heartbeat_timeout=heartbeat_timeout,
        min_size=min_size,
        arbiter=arbiter,
        secret=secret,
    )
    settings = Settings.of(options)
    if rank is None:
        raise TypeError("rank must be an integer, not None; join_world needs no rank")
    return found(
        name,
        rank,
        size,
        settings,
        meeting_at(store, settings),
        lambda backend: OwnGroup(backend, _registry.group_name(name), store),
    )


def create_backend(group: Any, options: object) -> Backend:
    """Makes the world behind a group of `init_process_group` or `new_group`."""
    if not isinstance(options, Options | None):
        raise TypeError(f"pg_options must be a multiworld.Options, not {type(options).__name__}")
    if default_is_stand_in():
        raise ValueError(_torch_private.NO_SUBGROUPS)
    name = f"pg:{group.group_id}" if dist.is_initialized() else _DEFAULT_WORLD
    settings = Settings.of(options or Options(), group.timeout)
    if options is None and (parent := _registry.find(_DEFAULT_WORLD)):
        # Or a subgroup would quietly do without the default group's secret.
        settings = dataclasses.replace(
            parent._settings,
            timeout=settings.timeout,
            join_timeout=settings.join_timeout,
            min_size=1,
        )
    rank, size, store = group.group_rank, group.group_size, group.store
    awaits_peers = getattr(group, "enable_reconfigure", False)
    if awaits_peers:
        rank, size, store = 0, 1, dist.PrefixStore(uuid.uuid4().hex, store)
    meet = meeting_at(store, settings)
    world = found(name, rank, size, settings, meet, lambda made: TorchGroup(made, group.group_id))
    if awaits_peers:
        world.abort("the group has no members until it is reconfigured")
    return world._backend


def meeting_at(
    store: Any, settings: Settings, interrupt: Callable[[], None] | None = None
) -> Callable[[C.Options], C.World]:
    """`interrupt` is called now and then during the join, and gives it up by raising."""
    return lambda options: C.create_world(
        options, parse_store(store), settings.interface, interrupt
    )


def found(
    name: str,
    rank: int | None,
    size: int,
    settings: Settings,
    meet: Callable[[C.Options], C.World],
    group_of: GroupOf,
) -> World:
    """Checks the arguments, has `meet` bring the members together, and registers the world.

    With no rank, it joins a live world, or founds one of `size` unless that is 0.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    name.encode()  # Raises a ValueError for a lone surrogate.
    if rank is not None:
        size = _options.integer("size", size, lowest=1)
        rank = _options.integer("rank", rank, lowest=0, highest=size - 1)
    _options.integer("min_size", settings.min_size, lowest=1, highest=size or 1)
    options = C.Options(
        name=name,
        rank=-1 if rank is None else rank,
        size=size,
        shared_memory=settings.transport != "tcp",
        timeout=settings.timeout,
        join_timeout=settings.join_timeout,
        heartbeat_timeout=settings.heartbeat_timeout,
        secret=settings.secret,
        note=_ranks.introduction(),
        min_size=settings.min_size,
        arbiter=settings.arbiter,
    )
    fake = settings.transport == "fake"
    watch_for_exit()
    with _registry.reserving(name) as enter:
        core = C.create_world_alone(options) if fake else meet(options)
        try:
            backend = C.FakeBackend(core) if fake else make_backend(core, settings)
            world = World(backend, settings, group_of(backend))
        except BaseException:  # Such as Ctrl-C: nobody could ever destroy this world.
            core.destroy()
            raise
        enter(world)
    return world
