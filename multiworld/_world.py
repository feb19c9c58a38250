"""A process's membership of one world."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from multiworld._c10d.groups import Backend, Group
from multiworld._checks import Seconds, seconds
from multiworld._core.epoch_sync import changing
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._options import Settings


class World:
    """A named group of processes with its own ranks, links and fate.

    `create_world` and `world_of` give one. Any thread may use it. It lasts until `destroy()` or the
    end of the process, whether or not a reference is kept.
    """

    def __init__(self, backend: Backend, settings: Settings, group: Group) -> None:
        self._backend = backend
        self._core = backend.world
        self._settings = settings
        self._group = group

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
        index = None if isinstance(self._backend, C.FakeBackend) else self._backend.device
        return self._settings.device if index is None else torch.device("cuda", index)

    @property
    def group(self) -> dist.ProcessGroup:
        """Pass it as `group=` to any torch.distributed call, or to DDP or FSDP."""
        return self._group.get()

    @property
    def members(self) -> tuple[str, ...]:
        """Member ids by rank. An id lasts for its member's stay in the world."""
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
        """How many newcomers wait to be admitted. It is a hint, and costs no round trip."""
        return self._core.epoch.waiting

    def regroup(self, timeout: Seconds | None = None) -> None:
        """Drops the members who are gone, admits those who wait, and starts a new epoch.

        Every remaining member calls it, on a broken or a healthy world. Survivors keep their order
        and newcomers follow. This object and its `group` stay the same. If the world is healthy and
        nobody comes or goes, so does the epoch.

        Args:
            timeout: How long to wait for members that are alive but have not called, before going
                on without them. The default is the world's `timeout`, or else its `join_timeout`.

        Raises:
            RegroupError: Too few members, no majority, or no store. The call may be made again.
            EvictedError: The others went on without this member. Its world is destroyed.
        """
        usual = self._core.timeout or self._settings.join_timeout
        patience = usual if timeout is None else seconds("timeout", timeout)
        with changing(self._group):
            self._core.regroup(patience)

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
        self._group.release()

    def synchronize(self, timeout: Seconds | None = None) -> None:
        """Waits on the host for every operation that this epoch, and its meshes, have issued.

        Raises:
            BrokenWorldError: The epoch is broken, so the outputs may be garbage.
            TimeoutError: `timeout` passed first. The operations go on.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else seconds("timeout", timeout))
        for world in (*self._group.mesh_parts(), self):
            if not isinstance(world._backend, C.FakeBackend):
                world._backend.synchronize(_time_until(deadline))
            elif error := world.error:
                raise error

    def stats(self) -> dict[str, Any]:
        """This member's part in the current epoch, also once that is broken. It asks no peer.

        The keys are `name`, `rank`, `size` and `epoch`; the counts `operations`, `collectives`,
        `bytes_sent` and `bytes_received`; `transports`, by the rank of each peer that has been
        talked to; and `recent_operations`, which are lines for people to read, oldest first.
        """
        epoch = self._core.epoch
        place = {"name": self.name, "rank": epoch.rank, "size": epoch.size, "epoch": epoch.number}
        return place | epoch.stats()

    def mesh(
        self,
        device_type: str,
        mesh_shape: Sequence[int] | None = None,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """A mesh over this world's members, in row-major order. One dimension unless given.

        For a mesh of several dimensions every member must call this, since it founds their groups.
        """
        from multiworld._mesh.context import make_mesh

        return make_mesh(self, device_type, mesh_shape, mesh_dim_names)

    def as_default(self) -> AbstractContextManager[None]:
        """Makes this world the default group, for the whole process, inside a `with` block.

        It is for the parts of torch that consult the default group whichever group they are given.
        """
        return self._group.as_default()

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        state = "destroyed" if self._core.destroyed else "broken" if self.error else "healthy"
        return (
            f"<World {self.name!r}: rank {self.rank} of {self.size}, epoch {self.epoch}, {state}>"
        )


def _time_until(deadline: float) -> timedelta:
    """As c10d's waits take it: zero stands for no limit."""
    left = max(deadline - time.monotonic(), 1e-3)
    return timedelta(seconds=left if left < 1e9 else 0)
