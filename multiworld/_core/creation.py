"""What every way into a world ends in: the members meet, and the world is registered."""

import enum
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from multiworld._c10d import ranks
from multiworld._c10d.groups import Backend, Group, Meeting, OwnGroup
from multiworld._c10d.private import flight_recorder
from multiworld._checks import integer
from multiworld._core import registry
from multiworld._core.exit import watch_for_exit
from multiworld._core.store import parse_store
from multiworld._errors import JoinError
from multiworld._extension import C
from multiworld._options import Settings
from multiworld._world import World

GroupOf = Callable[[Backend], Group]


class Rank(enum.Enum):
    ANY = -1  # Joins a live world, or else founds one of the given size, unless that is 0.


def found(
    name: str,
    rank: int | Rank,
    size: int,
    store: Meeting,
    settings: Settings,
    *,
    group_of: GroupOf | None = None,
    interrupt: Callable[[], None] | None = None,
    global_ranks: Sequence[int] = (),
    keeps_record: bool = True,
) -> World:
    """Returns once this process is a member.

    Args:
        group_of: Makes the world's group. The default is one that is independent of torch's own.
        interrupt: Is called now and then during the join, and gives it up by raising.
        global_ranks: What torch's traces call the members, if not by their ranks.
        keeps_record: False for a world that never regroups, and so needs its key only to form.
    """
    options = _core_options(name, rank, size, settings, keeps_record)
    fake = settings.transport == "fake"
    if settings.nccl.ignored:
        warnings.warn(f"multiworld ignores {', '.join(settings.nccl.ignored)}", stacklevel=1)
    watch_for_exit()
    with registry.reserving(name) as enter:
        if fake:
            core = C.create_world_alone(options)
        else:
            core = C.create_world(options, _place_of(name, store), settings.interface, interrupt)
        try:
            backend = C.FakeBackend(core) if fake else _make_backend(core, settings, global_ranks)
            if group_of is None:
                group: Group = OwnGroup(backend, registry.group_name(name), store)
            else:
                group = group_of(backend)
            if isinstance(group, OwnGroup):
                group.get()
            world = World(backend, settings, group)
        except BaseException:  # Such as Ctrl-C: nobody could ever destroy this world.
            core.destroy()
            raise
        enter(world)
    return world


def _place_of(name: str, store: Meeting) -> dist.Store | tuple[str, int]:
    try:
        return parse_store(store)
    except ConnectionError as error:
        raise JoinError(f"world {name!r} did not form: {error}") from None


def _core_options(
    name: str, rank: int | Rank, size: int, settings: Settings, keeps_record: bool
) -> C.Options:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    name.encode()  # Raises a ValueError for a lone surrogate.
    if isinstance(rank, Rank):
        place: int = rank.value
    else:
        size = integer("size", size, lowest=1)
        place = integer("rank", rank, lowest=0, highest=size - 1)
    return C.Options(
        name=name,
        rank=place,
        size=size,
        shared_memory=settings.transport != "tcp",
        timeout=settings.timeout,
        join_timeout=settings.join_timeout,
        heartbeat_timeout=settings.heartbeat_timeout,
        secret=settings.secret,
        note=ranks.introduction(),
        min_size=integer("min_size", settings.min_size, lowest=1, highest=size or 1),
        arbiter=settings.arbiter,
        keeps_record=keeps_record,
    )


def _make_backend(
    core: C.World, settings: Settings, global_ranks: Sequence[int]
) -> C.ProcessGroupMultiWorld:
    nccl = settings.nccl
    options = C.GpuOptions(
        staged=settings.transport == "host",
        graphs=settings.cuda_graphs,
        blocking_wait=nccl.blocking_wait,
        timing=nccl.timing,
        drop_in=settings.drop_in,
        connect_timeout=settings.join_timeout,
        global_ranks=list(global_ranks),
        high_priority=nccl.high_priority,
        blocking=nccl.blocking,
        relays=nccl.relays,
        cga_cluster_size=nccl.cga_cluster_size,
        min_ctas=nccl.min_ctas,
        max_ctas=nccl.max_ctas,
        net_name=nccl.net_name,
    )
    backend = C.ProcessGroupMultiWorld(core, options)
    if nccl.dump_on_break:
        # A process has one record for all its worlds, so it needs one name.
        rank = dist.get_rank() if dist.is_initialized() else core.epoch.rank
        core.on_broken(lambda _: None if backend.device is None else flight_recorder.dump(rank))
    device = settings.device
    if device is not None and device.type == "cuda":
        index: int | None = device.index
        backend.bind(torch.cuda.current_device() if index is None else index)
        backend.connect(False)
    return backend
