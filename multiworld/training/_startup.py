"""Keeps a new replica from blocking the others before its first step."""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

import multiworld as mw
from multiworld.training._callbacks import on_broken


@contextlib.contextmanager
def leaving_on_error(world: mw.World) -> Iterator[None]:
    """Leaves the world if a start-up check raises, or the others would wait for this replica."""
    try:
        yield
    except Exception:
        if world.size > 1:
            world.destroy()
        raise


class BackgroundRegroup:
    """Takes part in regroups while the program starts up, if the replica may have several shards.

    The program may be blocked in a collective with a shard that has not been admitted yet. That
    admission can depend on another new replica, which in turn needs this world to regroup.
    """

    def __init__(self, world: mw.World, replica: mw.World | None) -> None:
        self._world = world
        # Held during a regroup, here or by the caller. It is reentrant for signal handlers' sake.
        self.lock = threading.RLock()
        self._is_active = True
        self._eviction: mw.EvictedError | None = None
        group = replica.group if replica else dist.group.WORLD
        if group is not None and group is not world.group and group.size() > 1:
            on_broken(world, self._regroup)

    def _regroup(self, _: mw.BrokenWorldError) -> None:
        # Only an eviction is final. After another error, the first step regroups again.
        with self.lock, contextlib.suppress(mw.RegroupError, ValueError):
            try:
                if self._is_active and self._world.error:
                    self._world.regroup()
            except mw.EvictedError as error:
                self._eviction = error

    def stop(self) -> None:
        """Waits for a regroup that is under way. Raises if this process has been evicted."""
        self._is_active = False
        with self.lock:
            if self._eviction is not None:
                raise self._eviction
