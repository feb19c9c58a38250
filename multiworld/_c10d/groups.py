"""The dist.ProcessGroup of a world, and its entries in torch's tables.

Like every lock in this package, the locks here are reentrant: a signal handler runs on the thread
that it interrupts, and may make any public call.
"""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from multiworld._c10d import ranks
from multiworld._c10d.private import tables
from multiworld._c10d.private.backends import make_group, serves_cpu
from multiworld._extension import C

Backend = C.ProcessGroupMultiWorld
StoreSpec = str | dist.Store | None

_override_lock = threading.RLock()
_overrides: list[dist.ProcessGroup] = []  # Guarded by _override_lock.


def is_default_overridden() -> bool:
    """Whether some thread is inside a `World.as_default()` block."""
    return bool(_overrides)


@contextlib.contextmanager
def override_default(group: dist.ProcessGroup) -> Iterator[None]:
    # Waiting for the lock could deadlock: its holder's peers may be waiting for this thread's.
    if not _override_lock.acquire(blocking=False):
        raise RuntimeError("a process has one default group, and another thread has set it")
    with contextlib.ExitStack() as stack:
        stack.callback(_override_lock.release)
        if dist.group.WORLD is not group:
            stack.enter_context(tables.default_override(group))
            _overrides.append(group)
            stack.callback(_overrides.pop)
        yield


class Group(abc.ABC):
    """Gives access to the process group around one backend."""

    def __init__(self, backend: Backend, store: StoreSpec) -> None:
        self.backend = backend
        self._store = store
        # Takes a tensor and an op. Returns False, having done nothing, if torch must make the call.
        self.try_all_reduce: Callable[[object, object], bool] | None = None

    @abc.abstractmethod
    def get(self) -> dist.ProcessGroup: ...

    @property
    def store(self) -> str | dist.Store:
        """The store for sub-worlds. Torch's is never cached, so its port closes with its group."""
        return self.get().get_group_store() if self._store is None else self._store

    def bind_all_reduce(self) -> Callable[[object, object], bool]:
        """Sets `try_all_reduce`. That must wait until torch has finished making the group."""
        if serves_cpu(self.backend, self.get()):
            self.try_all_reduce = C.direct_all_reduce(self.backend, tables.open_batches())
        else:
            self.try_all_reduce = lambda tensor, op: False
        return self.try_all_reduce

    def global_ranks(self) -> list[int]:
        """The number by which `src=` and `dst=` name each member, in rank order."""
        return tables.global_ranks(self.get()) or ranks.global_ranks(self.backend.world.epoch)

    def release(self) -> None:
        """Drops what the group holds on to. It may be called more than once."""
        self._store = None


class OwnGroup(Group):
    """A group that this package makes. It is independent of any default group.

    `get()` registers it in torch's tables. The group of a mesh dimension has a `parent`: the group
    of the mesh's world, and this group's members as ranks of that one.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        store: StoreSpec = None,
        parent: tuple[Group, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__(backend, store)
        self.parent = parent
        # Called when `destroy_process_group` has destroyed the world.
        self.on_destroyed: Callable[[], None] = self.release
        self._group = make_group(backend, name, backend.world.name)
        self._rank_table = ranks.RankTable(backend.world, self._compute_global_ranks)
        self._lock = threading.RLock()
        self._released = False

    def _compute_global_ranks(self) -> list[int]:
        if self.parent is None:
            return ranks.global_ranks(self.backend.world.epoch)
        parent, members = self.parent
        global_ranks = parent.global_ranks()
        return [global_ranks[rank] for rank in members]

    def get(self) -> dist.ProcessGroup:
        if is_dynamo_compiling():  # It cannot trace a lock.
            return self._group
        with self._lock:
            if not self._released:
                tables.register(self._group, self._rank_table, self._on_unregistered)
                if self._released:  # A signal handler has released it meanwhile.
                    tables.unregister(self._group)
        return self._group

    def _on_unregistered(self) -> None:
        """Torch has destroyed this group, or has cleared all its tables with the default group."""
        if self.backend.world.destroyed:
            self.on_destroyed()
            return
        with self._lock:
            # Another thread may have registered it while torch was clearing, leaving some entries.
            if not self._released:
                tables.unregister(self._group)
        self.get()

    def release(self) -> None:
        with self._lock:
            was_released, self._released = self._released, True
            if not was_released:
                tables.unregister(self._group)
        self.on_destroyed = self.release
        super().release()


class TorchGroup(Group):
    """The group that `init_process_group`, `new_group` or a split puts around our backend.

    Torch owns its table entries. `name` is None if torch has yet to name the group.
    """

    def __init__(self, backend: Backend, name: str | None, store: StoreSpec = None) -> None:
        super().__init__(backend, store)
        self._name = name
        self._group: dist.ProcessGroup | None = None

    def get(self) -> dist.ProcessGroup:
        if self._group is None:
            self._group = (
                tables.group_of_backend(self.backend)
                if self._name is None
                else tables.group_named(self._name)
            )
        return self._group

    def set(self, group: dist.ProcessGroup) -> None:
        """Needed after `ProcessGroup.split_group`, which does not register its result's name."""
        self._group = group
