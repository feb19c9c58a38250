"""The processes of one replica. They act as one, and the loss of any ends them all."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._callbacks import on_broken

_POLL_PERIOD = 0.0005


def world_behind(group: dist.ProcessGroup | None) -> mw.World | None:
    """None for a group of another backend."""
    try:
        return mw.world_of(group)
    except ValueError:
        return None


def _device_for(group: dist.ProcessGroup) -> torch.device:
    """Chosen once, since the current device may change later and differs between threads."""
    if "cpu" in dist.get_backend_config(group):
        return torch.device("cpu")
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())


def await_work(work: dist.Work, meanwhile: Callable[[float], None] | None) -> None:
    """Calls `meanwhile(seconds waited)` now and then. Other backends break on a timed wait."""
    began = time.monotonic()
    while meanwhile is not None and not work.is_completed():
        time.sleep(_POLL_PERIOD)
        meanwhile(time.monotonic() - began)
    work.wait()


class Shards:
    """The groups inside a replica, of any backend. A replica of one process has none."""

    def __init__(self, world: mw.World) -> None:
        self._world = world
        self._spanning: list[tuple[dist.ProcessGroup, torch.device]] = []
        self._watched: list[mw.World] = []
        self.index, self.count = 0, 1

    def include(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Takes note of the groups along each dimension of a mesh. The largest is the replica."""
        groups = [group for group in groups if group.size() > 1]
        if (count := math.prod(group.size() for group in groups)) > self.count:
            self._spanning = [(group, _device_for(group)) for group in groups]
            self.count, self.index = count, 0
            for group in groups:
                self.index = self.index * group.size() + group.rank()
        for inner in map(world_behind, groups):
            if inner is not None and inner not in self._watched:
                self._watched.append(inner)
                on_broken(inner, self.drop_out)

    def most(
        self, values: Sequence[int], meanwhile: Callable[[float], None] | None = None
    ) -> list[int]:
        """The greatest of each value over the replica."""
        for group, device in self._spanning:
            tensor = torch.tensor(values, dtype=torch.int64, device=device)
            await_work(dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True), meanwhile)
            values = tensor.tolist()
        return list(values)

    def synchronize(self) -> None:
        for inner in self._watched:
            inner.synchronize()

    def drop_out(self, error: BaseException) -> None:
        """Frees all who might wait for this process, in its replica and in the others."""
        reason = f"its replica has dropped out: {error}"
        for each in (*self._watched, self._world):
            each.abort(reason)
        self._world.destroy()

    def drop_out_if_broken(self) -> None:
        """The callback that does so may be queued behind one of the program's that blocks."""
        if error := next(filter(None, (inner.error for inner in self._watched)), None):
            self.drop_out(error)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Surrounds what the shards do together. One that raises could never catch up."""
        try:
            yield
        except BaseException as error:
            if self.count > 1:
                self.drop_out(error)
            raise
