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

    `create_world`, `join_world` and `world_of` return one. It lasts until `destroy()`, the end of a
    `with` block or the end of the process, whether or not a reference is kept.

    Any thread may use it, and so may a signal handler that has interrupted another call. A forked
    child is no member of its parent's worlds, but may make its own.

    The operations on `group` return torch's `Work`, which completes whether or not it is waited
    for. Note these points:

    - `wait(timeout)` raises `TimeoutError` and leaves the operation pending. Torch rounds that
      timeout down to milliseconds, and zero means no limit, so poll with `is_completed()` instead.
    - Ctrl-C ends a wait, and cancels a receive that no message has matched yet.
    - The callbacks of a world's futures run in order, on a background thread. One may wait for a
      `Work`, but not for a later future of the same world. At exit they get 2 s to finish.
    - The sends and receives of a batch start when the batch ends, and fail if the world has
      regrouped since it was opened.
    - Wait for an operation before you resize its tensors or call `share_memory_()`. Otherwise an
      input on the CPU is read from its old memory, an output on the CPU makes `wait()` raise
      `RuntimeError`, and the resize of a CUDA tensor raises that error itself.
    - A failed operation may write to its outputs until its `Work` is done. No peer receives more
      data from this member's CPU tensors once a break is visible here.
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
        """The name that the world was created with."""
        return self._core.name

    @property
    def rank(self) -> int:
        """This member's current rank. Unlike `dist.get_rank`, it needs no default group."""
        return self._core.epoch.rank

    @property
    def size(self) -> int:
        """The number of members in the current epoch."""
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

        A plain, contiguous CPU tensor skips torch's Python wrapper and dispatcher. The result, the
        errors and the order among other operations are the same, and members may mix the two calls.
        Up to 256 KiB the call keeps the GIL while its data moves, and releases it to wait for a
        late peer. Hooks that are registered on the group do not see it.

        The call goes through the wrapper and the dispatcher whenever it needs them: for CUDA
        tensors, float8, complex numbers, subclasses, `requires_grad` and `PREMUL_SUM`, and under
        `torch.compile`, the profiler, a dispatch mode or a coalescing manager.

        Unlike `dist.all_reduce` on any backend, it also reduces a negated view such as
        `z.conj().imag` correctly.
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
        and newcomers follow. With `keep_ranks`, newcomers fill the vacated ranks, lowest first, and
        any gaps that remain are closed. This object and its `group` stay the same. If the world is
        healthy and nobody comes or goes, the epoch stays the same too.

        No message or `Work` of the old epoch reaches the new one, so wait for your sends before you
        regroup a healthy world. When the default group regroups, global ranks are reassigned, and
        each group of `new_group` must regroup separately. A mesh's groups end with their epoch.

        If the size or a survivor's rank changes, whatever torch has sharded over the world raises
        `ValueError` from then on: meshes, DTensors, FSDP, `ZeroRedundancyOptimizer`,
        `ShardedTensor` and pipeline stages. Objects that do not come from `mesh()` are found
        through the garbage collector, so any that `gc.freeze()` has hidden are missed and do not
        raise.

        Args:
            timeout: How long to wait for members that are alive but have not called, before going
                on without them. The default is the world's `timeout`, or else its `join_timeout`.

        Raises:
            RegroupError: There are too few members, no majority or no store, ten new epochs in a
                row have failed, or another thread is regrouping this world. The call may be made
                again. The world may be broken, and may have reached a later epoch with other ranks.
            EvictedError: The others went on without this member, or another world has taken the
                name. This member's world is destroyed.
            ValueError: The world is part of a mesh, or its group also holds another backend.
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

        Pending sends and collectives get up to 10 s to finish, unless they make no progress for
        0.25 s. What this member has sent is still delivered, and operations that do not need it go
        on. The last member to leave removes the world's key from the store.

        `dist.destroy_process_group(world.group)` does the same, and so does an exit with status 0
        or the return of a `multiprocessing` target. Any other end of a process breaks its worlds.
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
        """This member's statistics for the current epoch, even if that is broken or destroyed.

        It contacts no peer. Later releases may add keys to these:

        - `name`, `rank`, `size` and `epoch` say what the figures describe.
        - `operations` counts the operations started, and `collectives` the collectives among them.
        - `bytes_sent` and `bytes_received` include headers, but not the data that NCCL moves.
        - `transports` has "shm" or "tcp" for each rank that a link has been opened to.
        - `recent_operations` has the last 16 operations up to a break, oldest first. They are lines
          for people to read, and their wording may change.
        - `waited_for` has the seconds of finished waits, by the rank that caused them. A wait in a
          collective counts for the rank that held the others up. If several ranks were late, it
          counts for each, so the sum may exceed the time that has passed. A wait in a send or
          receive counts for the peer. On CUDA tensors, a collective's wait counts for the rank that
          called it last, if that rank was over 16 ms late.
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

        Every member must call this for a mesh of several dimensions, and again after a regroup. A
        dimension that spans only some members is a world of its own, named like "train/0,2". These
        form through the parent's store, end with the parent's epoch, and all break when one does.
        An error's `ranks` are those of the world that it names.

        Meshes of different worlds never compare equal, so torch's caches cannot confuse them, as
        can happen with meshes from `DeviceMesh.from_group`. A "cuda" mesh makes the world's
        `device` current.

        A mesh survives `pickle`, `copy.deepcopy` and `torch.save`, also into a later run. Loading
        it needs no peer, but raises `ValueError` unless the process has a world of that name and
        size. A DTensor holds only the shard of the rank that saved it, so load it on that rank.
        Torch 2.11 needs `weights_only=False` for the weights of FSDP2 over tensor parallelism.
        """
        return make_mesh(self._state, device_type, mesh_shape, mesh_dim_names, _stored.reduce_mesh)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Makes this world the default group, for the whole process, inside a `with` block.

        It is for the parts of torch that consult the default group whichever group they are given.
        Inside the block, the previous default group and its subgroups cannot be used, and
        `new_group` and `init_device_mesh` cannot create groups. `dist.destroy_process_group()`
        there ends torch's own groups, and not this world.

        Raises:
            RuntimeError: Another thread is inside such a block.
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

    Only the members call it, in any order. It needs no default group and does not disturb one. Any
    number of calls may be pending at once, on different threads. If one member breaks the world
    while others are still joining, their calls return the broken world.

    Times are seconds or a `timedelta`. A setting that is not given comes from the environment, as
    described for `Options`.

    Args:
        name: Distinguishes this world from others in the store and in this process. It has 1 to 255
            bytes, and is free again once its world is destroyed or all its members are dead.
        rank: This member's rank, from 0. With "env://", None takes it from `RANK`,
            `OMPI_COMM_WORLD_RANK` or `SLURM_PROCID`, in that order of preference.
        size: The number of members, at most 65,536. With "env://", None takes it from `WORLD_SIZE`,
            `OMPI_COMM_WORLD_SIZE`, `SLURM_STEP_NUM_TASKS` or `SLURM_NTASKS`.
        store: Where the members meet: "host:port", "tcp://host:port", "[::1]:port", "file:///path",
            "env://", "etcd://host:port[,host:port]/prefix" or a `dist.Store`. If nothing listens at
            a TCP address, rank 0 hosts a `TCPStore` there, which may share its port with
            `init_process_group`. A store that is written in Python needs `compare_set`, and
            `deleteKey` in order to remove the world's key at the end.
        device: The one CUDA device that this member uses in this world. Without it, the first CUDA
            tensor decides.
        transport: "auto", "tcp" to do without shared memory, "host" to do without NCCL, or "fake"
            to play this rank alone, with no peers and no store. A fake world computes each result
            as if every peer made the same call with the same tensors. What only a peer could know
            arrives as zeros, except that a broadcast leaves its tensor as it was, with zero for
            NaN. Receiving objects there raises `ValueError`.
        timeout: The deadline for one operation. None waits as long as the peers are alive.
        join_timeout: How long to wait for the other members.
        heartbeat_timeout: How long a member may be silent. At least 0.25 seconds.
        min_size: The fewest members that the world may shrink to.
        arbiter: What chooses the next membership: "auto", "store" or "majority".
        secret: Only its holders may join or connect.
        cuda_graphs: Whether operations may be captured in CUDA graphs. Nothing checks a replay.
        nccl: A `ProcessGroupNCCL.Options`. Its `is_high_priority_stream` applies, and of its
            `config` the fields `min_ctas`, `max_ctas`, `cga_cluster_size`, `net_name` and
            `blocking`. Others are ignored, with a warning. `max_ctas` is 32 by default, so that the
            kernels of several worlds fit on the GPU.
        label: This member's name in errors, logs and `multiworld status`: printable text of at most
            128 bytes, which need not be unique. The default is the host's name and the pid.
        keep_ranks: Whether newcomers fill vacated ranks, so that survivors keep theirs. Off unless
            a member sets it.

    Raises:
        JoinError: The world did not form. The call may be made again.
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
    every replica, first start or restart, can run the same line. It never hosts a store. A world
    counts as live if one of its members answers within `heartbeat_timeout`.

    Spares are admitted oldest first, by their hosts' clocks, and one that is frozen is passed over
    but keeps its turn. The processes of one replica share a place in that order. They are
    recognized by the default group, the process's oldest world without a `max_size`, or torchrun's
    variables.

    Args:
        name: The world's name.
        store: As for `create_world`. The default is `MULTIWORLD_STORE`.
        initial_size: The default is `MULTIWORLD_INITIAL_SIZE`. Without either, the call only waits
            for a world that others create.
        max_size: The most members. A caller beyond it is a spare: it waits here for as long as the
            world lives, and is admitted by the regroup that drops a member. It never creates a
            world. The default is `MULTIWORLD_MAX_SIZE`, or else the world's. If the world has no
            `max_size`, this one applies only to this caller.
        settle: Create the world with fewer than `initial_size` callers, but at least `min_size`,
            once nobody has come for this long. The first caller's value counts.
        **options: The keyword arguments of `create_world`. `min_size` and `arbiter` count only for
            a world that this call creates.

    Raises:
        JoinError: This process was not admitted within `join_timeout`, or it contradicts the
            world's `max_size` or `keep_ranks`. Or it was a spare, and the world has ended or has
            been silent for `join_timeout`.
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
    """The world behind a process group. None means the default group.

    It also finds the worlds behind `group.split_group` and `group.merge_remote_group`. Torch enters
    those groups in none of its tables, so name their ranks with `group_src=` and `group_dst=`.

    Raises:
        ValueError: The group does not use this backend, or its world has been destroyed.
    """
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
