"""The processes, or shards, of one replica. They decide together, and all leave if one fails."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._c10d.devices import device_for
from multiworld.training._callbacks import on_broken

_POLL_PERIOD = 0.0005


def world_or_none(group: dist.ProcessGroup | None) -> mw.World | None:
    """Returns the group's world, or None for a group of another backend."""
    try:
        return mw.world_of(group)
    except ValueError:
        return None


def wait_polling(work: dist.Work, on_poll: Callable[[float], None] | None) -> None:
    """Waits, calling `on_poll(seconds waited)` often. A timed wait would break other backends."""
    began = time.monotonic()
    while on_poll is not None and not work.is_completed():
        time.sleep(_POLL_PERIOD)
        on_poll(time.monotonic() - began)
    work.wait()


class ReplicaGroup:
    """Communicates within a replica, over groups of any backend. A lone process needs none."""

    def __init__(self, world: mw.World) -> None:
        self._world = world
        # A reduction over each of these groups in turn covers the replica.
        self._groups: list[tuple[dist.ProcessGroup, torch.device]] = []
        self._inner_worlds: list[mw.World] = []
        self.index, self.count = 0, 1

    def add_mesh(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Registers a mesh by its group per dimension. The largest mesh defines the replica."""
        groups = [group for group in groups if group.size() > 1]
        if (count := math.prod(group.size() for group in groups)) > self.count:
            self._groups = [(group, device_for(group)) for group in groups]
            self.count, self.index = count, 0
            for group in groups:
                self.index = self.index * group.size() + group.rank()
        for inner in map(world_or_none, groups):
            if inner is not None and inner not in self._inner_worlds:
                self._inner_worlds.append(inner)
                on_broken(inner, self.drop_out)

    def max(
        self, values: Sequence[int], on_poll: Callable[[float], None] | None = None
    ) -> list[int]:
        """Returns the maximum of each value over the shards."""
        for group, device in self._groups:
            tensor = torch.tensor(values, dtype=torch.int64, device=device)
            wait_polling(dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True), on_poll)
            values = tensor.tolist()
        return list(values)

    def synchronize(self) -> None:
        for inner in self._inner_worlds:
            inner.synchronize()

    def drop_out(self, error: BaseException) -> None:
        """Leaves the run, and unblocks all that wait for this process, in any replica."""
        reason = f"its replica has dropped out: {error}"
        for each in (*self._inner_worlds, self._world):
            each.abort(reason)
        self._world.destroy()

    def drop_out_if_broken(self) -> None:
        """Does the work of the `on_broken` callback, which a blocked user callback can delay."""
        if error := self._inner_error():
            self.drop_out(error)

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Drops out on an exception, after which this shard's calls would not match the others'."""
        try:
            yield
        except BaseException as error:
            inner_error = self._inner_error()
            if self.count > 1:
                self.drop_out(error)
            # The failure of another shard makes this one leave its world, even during a regroup.
            if inner_error and type(error) is mw.RegroupError:
                raise inner_error from error
            raise

    def _inner_error(self) -> mw.BrokenWorldError | None:
        return next(filter(None, (inner.error for inner in self._inner_worlds)), None)
