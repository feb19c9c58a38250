"""Keeps a new replica from holding up the others before its first step."""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

import multiworld as mw
from multiworld.training._callbacks import on_broken


@contextlib.contextmanager
def leaving_on_error(world: mw.World) -> Iterator[None]:
    """Surrounds the checks before a first step. The others would wait for one that fails them."""
    try:
        yield
    except Exception:
        if world.size > 1:
            world.destroy()
        raise


class BackgroundRegroup:
    """Takes part in regroups while the program starts up, if the replica may have other processes.

    The program may be waiting in a collective for one of those that has not been admitted yet. Its
    admission can depend on another new replica, which in turn needs this world to regroup.
    """

    def __init__(self, world: mw.World, replica: mw.World | None) -> None:
        self._world = world
        self._lock = threading.RLock()  # Held during a regroup. A signal handler may enter again.
        self._is_active = True
        self._eviction: mw.EvictedError | None = None
        group = replica.group if replica else dist.group.WORLD
        if group is not None and group is not world.group and group.size() > 1:
            on_broken(world, self._regroup)

    def _regroup(self, _: mw.BrokenWorldError) -> None:
        # After any other failure, the first step regroups again and reports it.
        with self._lock, contextlib.suppress(mw.RegroupError, ValueError):
            try:
                if self._is_active and self._world.error:
                    self._world.regroup()
            except mw.EvictedError as error:
                self._eviction = error

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Surrounds code that regroups for itself."""
        with self._lock:
            yield

    def stop(self) -> None:
        """Waits for a regroup that is under way. Raises if this process has been evicted."""
        self._is_active = False
        with self._lock:
            if self._eviction is not None:
                raise self._eviction
