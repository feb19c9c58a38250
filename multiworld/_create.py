"""The public ways into a world: by rank, or by the world's name alone."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from multiworld import _options
from multiworld._checks import Seconds, integer
from multiworld._core.creation import ANY_RANK, create
from multiworld._options import Settings
from multiworld._world import World, wrap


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
    cuda_graphs: bool | None = None,
    nccl: Any = None,
) -> World:
    """Creates a world with the other processes that make this call, and returns once all have.

    Only the members call it. It needs no default group and does not disturb one. Any number of
    calls may be pending at once, on different threads.

    Args:
        name: Distinguishes this world from others in the store and in this process.
        rank: This member's rank, from 0.
        size: The number of members.
        store: Where the members meet: "host:port", "tcp://host:port", "[::1]:port",
            "file:///path", "env://" or a `dist.Store`. If nothing listens at a TCP address, rank 0
            hosts a `TCPStore` there.
        device: The one CUDA device that this member uses in this world.
        transport: "auto", "tcp" to do without shared memory, "host" to do without NCCL, or "fake"
            to play this rank alone, with no peers and no store.
        timeout: The deadline for one operation. None waits as long as the peers are alive.
        join_timeout: How long to wait for the other members.
        heartbeat_timeout: How long a member may be silent. At least 0.25 seconds.
        min_size: The fewest members that the world may shrink to.
        arbiter: What chooses the next membership: "auto", "store" or "majority".
        secret: Only its holders may join or connect.
        cuda_graphs: Whether operations may be captured in CUDA graphs. Nothing checks a replay.
        nccl: A `ProcessGroupNCCL.Options`, for stream priority and NCCL's tuning.

    Raises:
        JoinError: The world did not form.
    """
    options = {key: value for key, value in locals().items() if key in _options.DEFAULTS}
    return wrap(create(name, rank, size, store, Settings.of_keywords(options)))


def join_world(
    name: str, store: str | dist.Store, *, initial_size: int | None = None, **options: Any
) -> World:
    """Joins the live world of this name, and returns once its members have called `regroup()`.

    If the store knows no live world of that name, the first `initial_size` callers create one. So
    every replica, first start or restart, can run the same line. It never hosts a store.

    Args:
        name: The world's name.
        store: As for `create_world`.
        initial_size: With None, it only waits for a world that others create.
        **options: The keyword arguments of `create_world`. `min_size` and `arbiter` count only for
            a world that this call creates.

    Raises:
        JoinError: This process was not admitted within `join_timeout`.
    """
    settings = Settings.of_keywords(options)
    if settings.transport == "fake":
        raise ValueError("a fake world has nobody to join: use create_world")
    if initial_size is None:
        size, settings = 0, dataclasses.replace(settings, min_size=1)
    else:
        size = integer("initial_size", initial_size, lowest=1)
    return wrap(create(name, ANY_RANK, size, store, settings))
