"""The public `World`, and the functions that create, join or find one."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import has_torch_function

from multiworld import _options, _stored
from multiworld._c10d.groups import Backend, TorchGroup, override_default
from multiworld._c10d.private.backends import backends_of
from multiworld._checks import Seconds, seconds
from multiworld._core import hooks, registry  # noqa: F401 (importing hooks installs them)
from multiworld._core.creation import create
from multiworld._core.epoch_sync import changing_members
from multiworld._core.joining import JoinArguments, store_or_default
from multiworld._core.spares import spare_order
from multiworld._core.state import WorldState
from multiworld._errors import BrokenWorldError
from multiworld._mesh import make_mesh
from multiworld._options import Settings


class World:
    """A named group of processes that has its own ranks and links, and fails on its own.

    `create_world` and `world_of` return one. Any thread may use it. It lasts until `destroy()` or
    the end of the process, whether or not a reference is kept.
    """

    def __init__(self, state: WorldState) -> None:
        self._state = state
        self._core = state.core

    @property
    def _backend(self) -> Backend:
        return self._state.group.backend

    @property
    def _settings(self) -> Settings:
        return self._state.settings

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def rank(self) -> int:
        return self._core.epoch.rank

    @property
    def size(self) -> int:
        return self._core.epoch.size

    @property
    def epoch(self) -> int:
        """Counts the world's memberships, from 0."""
        return self._core.epoch.number

    @property
    def device(self) -> torch.device | None:
        """The GPU that this member uses here: the one given, or that of its first CUDA tensor."""
        return self._state.device

    @property
    def group(self) -> dist.ProcessGroup:
        """Pass it as `group=` to any torch.distributed call, or to DDP or FSDP."""
        return self._state.group.get()

    @property
    def members(self) -> tuple[str, ...]:
        """Member ids by rank. A member keeps its id for as long as it is in the world."""
        return tuple(f"{member:016x}" for member, _ in self._core.epoch.members())

    @property
    def error(self) -> BrokenWorldError | None:
        """What broke this epoch, if anything has. It is set on an idle world too."""
        return self._core.epoch.error()

    @property
    def departed(self) -> tuple[int, ...]:
        """The ranks that have left in good order during this epoch."""
        return tuple(self._core.epoch.departed())

    @property
    def waiting(self) -> int:
        """How many newcomers wait, and have room. It is a hint, and costs no round trip."""
        return self._core.epoch.waiting

    def all_reduce(
        self, tensor: torch.Tensor, op: dist.ReduceOp | dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
    ) -> None:
        """Does what `dist.all_reduce(tensor, op, group=self.group)` does, in less time.

        A plain, contiguous CPU tensor skips torch's layers. Any call in which those have a part, as
        for a subclass, autograd or the profiler, goes through them. Members may mix the two calls.
        """
        group = self._state.group
        if not is_dynamo_compiling():
            if (group.try_all_reduce or group.bind_all_reduce())(tensor, op):
                return
            if torch.is_tensor(tensor) and not has_torch_function((tensor,)) and tensor.is_neg():
                # Torch's dispatcher would reduce a copy of a negated view, and then discard it.
                dist.all_reduce(resolved := tensor.resolve_neg(), op, group=group.get())
                tensor.detach().copy_(resolved.detach())
                return
        dist.all_reduce(tensor, op, group=group.get())

    def regroup(self, timeout: Seconds | None = None) -> None:
        """Drops the members who are gone, admits those who wait, and starts a new epoch.

        Every remaining member calls it, on a broken or a healthy world. Survivors keep their order
        and newcomers follow, or with `keep_ranks` fill the vacated ranks. This object and its
        `group` stay the same. If the world is healthy and nobody comes or goes, so does the epoch.

        Args:
            timeout: How long to wait for members that are alive but have not called, before going
                on without them. The default is the world's `timeout`, or else its `join_timeout`.

        Raises:
            RegroupError: Too few members, no majority, or no store. The call may be made again.
            EvictedError: The others went on without this member. Its world is destroyed.
        """
        default = self._core.timeout or self._settings.join_timeout
        limit = default if timeout is None else seconds("timeout", timeout)
        with changing_members(self._state):
            self._core.regroup(limit)

    def on_broken(self, callback: Callable[[BrokenWorldError], object]) -> None:
        """Calls `callback(error)` once per broken epoch, on a background thread.

        That includes the current epoch, if it is broken already. The callback may block, and may
        use or destroy the world.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        self._core.on_broken(callback)

    def abort(self, reason: str = "") -> None:
        """Breaks the world for every member, and waits for none of them."""
        self._core.abort(str(reason).encode(errors="backslashreplace"))

    def destroy(self) -> None:
        """Leaves in good order and frees everything. Needs no peer's help, and may be repeated.

        Pending sends and collectives may finish first, for as long as they keep moving.
        """
        self._core.destroy()
        self._state.release()

    def synchronize(self, timeout: Seconds | None = None) -> None:
        """Waits on the host for every operation that this epoch, and its meshes, have issued.

        Raises:
            BrokenWorldError: The epoch is broken, so the outputs may be garbage.
            TimeoutError: `timeout` passed first. The operations go on.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else seconds("timeout", timeout))
        for world in (*self._state.mesh_subworlds(self.epoch), self._state):
            world.group.backend.synchronize(_time_until(deadline))

    def stats(self) -> dict[str, Any]:
        """This member's local statistics for the current epoch, even if that is broken.

        The keys are `name`, `rank`, `size` and `epoch`; the counts `operations`, `collectives`,
        `bytes_sent` and `bytes_received`; `transports`, by the rank of each peer that has been
        talked to; `waited_for`, the seconds of finished waits, by the rank that caused them; and
        `recent_operations`, which are lines for people to read, oldest first.
        """
        epoch = self._core.epoch
        basics = {"name": self.name, "rank": epoch.rank, "size": epoch.size, "epoch": epoch.number}
        return basics | epoch.stats()

    def mesh(
        self,
        device_type: str,
        mesh_shape: Sequence[int] | None = None,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """A mesh over this world's members, in row-major order. One dimension unless given.

        Every member must call this for a mesh of several dimensions, since it creates their groups.
        """
        return make_mesh(self._state, device_type, mesh_shape, mesh_dim_names, _stored.reduce_mesh)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Makes this world the default group, for the whole process, inside a `with` block.

        It is for the parts of torch that consult the default group whichever group they are given.
        """
        if self._core.destroyed:
            raise ValueError(f"world {self.name!r} has been destroyed")
        with override_default(self.group):
            yield

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        state = "destroyed" if self._core.destroyed else "broken" if self.error else "healthy"
        return (
            f"<World {self.name!r}: rank {self.rank} of {self.size}, epoch {self.epoch}, {state}>"
        )


def wrap(state: WorldState) -> World:
    """The one public handle of a world."""
    world: World = state.attachments.setdefault("world", World(state))
    return world


def create_world(
    name: str,
    rank: int | None,
    size: int | None,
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
    label: str | None = None,
    keep_ranks: bool | None = None,
) -> World:
    """Creates a world with the other processes that make this call, and returns once all have.

    Only the members call it. It needs no default group and does not disturb one. Any number of
    calls may be pending at once, on different threads.

    Args:
        name: Distinguishes this world from others in the store and in this process.
        rank: This member's rank, from 0. With "env://", None takes it from the variables of
            torchrun, Open MPI or Slurm.
        size: The number of members. None is as for `rank`.
        store: Where the members meet: "host:port", "tcp://host:port", "[::1]:port",
            "file:///path", "env://", "etcd://host:port[,host:port]/prefix" or a `dist.Store`. If
            nothing listens at a TCP address, rank 0 hosts a `TCPStore` there.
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
        label: This member's name in errors, logs and `multiworld status`: printable text of at most
            128 bytes. The default is the host's name and the pid.
        keep_ranks: Whether newcomers fill vacated ranks, so that survivors keep theirs. Off unless
            a member sets it.

    Raises:
        JoinError: The world did not form.
    """
    options = {key: value for key, value in locals().items() if key in _options.DEFAULTS}
    return wrap(create(name, rank, size, store, Settings.of(options)))


def join_world(
    name: str,
    store: str | dist.Store | None = None,
    *,
    initial_size: int | None = None,
    max_size: int | None = None,
    settle: Seconds | None = None,
    **options: Any,
) -> World:
    """Joins the live world of this name, and returns once its members have called `regroup()`.

    If the store knows no live world of that name, the first `initial_size` callers create one. So
    every replica, first start or restart, can run the same line. It never hosts a store.

    Args:
        name: The world's name.
        store: As for `create_world`. The default is `MULTIWORLD_STORE`.
        initial_size: The default is `MULTIWORLD_INITIAL_SIZE`. Without either, the call only waits
            for a world that others create.
        max_size: The most members. A caller beyond it is a spare: it waits here for as long as the
            world lives, and is admitted by the regroup that drops a member. The default is
            `MULTIWORLD_MAX_SIZE`, or else the world's.
        settle: Create the world with fewer than `initial_size` callers, but at least `min_size`,
            once nobody has come for this long.
        **options: The keyword arguments of `create_world`. `min_size` and `arbiter` count only for
            a world that this call creates.

    Raises:
        JoinError: This process was not admitted within `join_timeout`, it contradicts the world's
            `max_size` or `keep_ranks`, or it was a spare and the world has ended.
    """
    settings = Settings.of(options)
    if settings.transport == "fake":
        raise ValueError("a fake world has nobody to join: use create_world")
    joining = JoinArguments.of(initial_size, max_size, settle, spare_order())
    if not joining.initial_size:
        settings = dataclasses.replace(settings, min_size=1)
    return wrap(create(name, None, None, store_or_default(store), settings, joining=joining))


def worlds() -> list[World]:
    """The worlds that this process belongs to, broken ones included, oldest first."""
    return [wrap(state) for state in registry.worlds()]


def get_world(name: str) -> World:
    """The world of this name. Raises KeyError, which lists the known names."""
    if (state := registry.find(name)) is None:
        raise KeyError(f"no world {name!r}; this process has {[each.name for each in worlds()]}")
    return wrap(state)


def world_of(group: dist.ProcessGroup | None = None) -> World:
    """The world behind a process group. None means the default group."""
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError("there is no default group: call init_process_group first")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group that this process belongs to, not {group!r}")
    for backend in backends_of(group):
        if isinstance(backend, Backend):
            if backend.world.destroyed:
                raise ValueError(f"the group's world {backend.world.name!r} has been destroyed")
            state = registry.lookup(backend.world)
            if isinstance(state.group, TorchGroup) and backend is state.group.backend:
                state.group.set(group)
            return wrap(state)
    raise ValueError("the group does not use the multiworld backend")


def _time_until(deadline: float) -> timedelta:
    """The time left, as a timeout for c10d, in which zero means no limit."""
    left = max(deadline - time.monotonic(), 1e-3)
    return timedelta(seconds=left if left < 1e9 else 0)
