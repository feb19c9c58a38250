"""Creates or joins a world, and registers it. Every way into a world goes through `create`."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from multiworld._c10d import ranks
from multiworld._c10d.groups import Backend, Group, OwnGroup, StoreSpec
from multiworld._c10d.private import flight_recorder, versions
from multiworld._core import registry
from multiworld._core.exit import install_exit_hooks
from multiworld._core.joining import JoinArguments
from multiworld._core.launcher import checked_rank_and_size
from multiworld._core.state import WorldState
from multiworld._core.store import is_environment, parse_store
from multiworld._errors import JoinError
from multiworld._extension import C
from multiworld._options import Settings

GroupFactory = Callable[[Backend], Group]

_ANY_RANK = -1  # The core's kAnyRank.


def create(
    name: str,
    rank: int | None,
    size: int | None,
    store: StoreSpec,
    settings: Settings,
    *,
    scope: str | None = None,
    make_group: GroupFactory | None = None,
    interrupt: Callable[[], None] | None = None,
    global_ranks: Sequence[int] = (),
    keeps_record: bool = True,
    joining: JoinArguments | None = None,
) -> WorldState:
    """Returns once this process is a member.

    Args:
        scope: The registry's scope for the name. The default is the current one.
        make_group: Makes the world's group. The default makes an `OwnGroup`.
        interrupt: Is called periodically during the join, and cancels it by raising.
        global_ranks: The members' numbers in torch's traces, if those are not their ranks.
        keeps_record: False for a world that never regroups, and needs its store key only to form.
        joining: Makes the call join a live world, or found one, instead of using `rank` and `size`.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    name.encode()  # Raises a ValueError for a lone surrogate.
    if joining is not None:
        rank, size = _ANY_RANK, joining.initial_size
    else:
        joining = JoinArguments()
        rank, size = checked_rank_and_size(rank, size, from_launcher=is_environment(store))
    scope = registry.current_scope() if scope is None else scope
    group_name = registry.group_name(scope, name)
    if settings.nccl.ignored:
        warnings.warn(f"multiworld ignores {', '.join(settings.nccl.ignored)}", stacklevel=1)
    versions.warn_if_untested()
    install_exit_hooks()
    with registry.reserve(scope, name) as register:
        opened = None if settings.transport == "fake" else _open_store(name, store)
        metadata = ranks.member_metadata()
        core = C.create_world(
            name, rank, size, opened, settings, joining, metadata, keeps_record, interrupt
        )
        try:
            backend = _make_backend(core, settings, global_ranks)
            group = make_group(backend) if make_group else OwnGroup(backend, group_name, store)
            world = WorldState(group, settings, scope)
            world.joined_with = joining
            if isinstance(group, OwnGroup):
                group.get()  # Registers the group in torch's tables.
        except BaseException:  # Such as Ctrl-C. The caller gets no world that it could destroy.
            core.destroy()
            raise
        register(world)
    return world


def _open_store(name: str, store: StoreSpec) -> dist.Store | tuple[str, int]:
    try:
        return parse_store(store)
    except ConnectionError as error:
        raise JoinError(f"world {name!r} did not form: {error}") from None


def _make_backend(core: C.World, settings: Settings, global_ranks: Sequence[int]) -> Backend:
    backend = Backend(core, settings, global_ranks)
    if settings.nccl.dump_on_break:
        # One flight record covers all the worlds of a process, so a global rank names it best.
        rank = dist.get_rank() if dist.is_initialized() else core.epoch.rank
        core.on_broken(lambda _: None if backend.device is None else flight_recorder.dump(rank))
    device = settings.device
    if device is not None and device.type == "cuda" and settings.transport != "fake":
        index: int | None = device.index
        backend.bind(torch.cuda.current_device() if index is None else index)
        backend.connect(False)
    return backend
