"""The dist.ProcessGroup of a world: one that we make, or one that torch made."""

import abc
import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from multiworld._c10d import private, ranks
from multiworld._c10d.private import tables
from multiworld._extension import C

Backend = C.ProcessGroupMultiWorld | C.FakeBackend
Meeting = str | dist.Store | None

_standing_in = threading.RLock()
_stand_ins: list[dist.ProcessGroup] = []  # Guarded by _standing_in.


def default_is_stand_in() -> bool:
    return bool(_stand_ins)


class Group(abc.ABC):
    """A world's group, and what the worlds that are made from its members need."""

    def __init__(self, backend: Backend, store: Meeting) -> None:
        self.backend = backend
        self.core = backend.world
        self._store = store
        # Held while a part forms. Like every lock of this package it is reentrant, because a
        # signal handler runs on the thread that it interrupts and may make any public call.
        self.founding = threading.RLock()
        # Worlds, with the epoch that they are of, by purpose and ranks.
        self.parts: dict[tuple[str, tuple[int, ...]], tuple[int, Any]] = {}
        # The group of the mesh dimensions that span all members. The key is `renumberings`.
        self.fixed: dict[int, OwnGroup] = {}
        self.renumberings = 0  # How many regroups have changed the size or a survivor's rank.
        self.reorderings = 0  # How many have changed a survivor's rank.
        # The group, which refuses every call, that sharded objects got at the last renumbering.
        self.retired: OwnGroup | None = None
        # False spares each regroup a search of the heap for objects sharded over the group.
        self.may_hold_shards = True
        self.splits: Counter[str] = Counter()
        self._dependents: list[Any] = []
        # The last split or merge: its store, what else tells it from the next, and its backend.
        self.last_made: tuple[dist.Store, object, Backend] | None = None

    @abc.abstractmethod
    def get(self) -> dist.ProcessGroup: ...

    @property
    def store(self) -> str | dist.Store:
        """Where parts meet. Torch's store is not kept, since its port must go with its group."""
        return self.get().get_group_store() if self._store is None else self._store

    def labels(self) -> list[int]:
        """What `src=` and `dst=` call the members, by rank."""
        return private.global_ranks(self.get()) or ranks.labels(self.core.epoch)

    def adopt(self, world: Any) -> None:
        """Destroys that world with this one. Unlike a part, it outlasts regroups."""
        self._dependents.append(world)
        if self.core.destroyed:
            world.destroy()

    def release(self) -> None:
        self._store = self.last_made = None
        self.release_fixed()
        self.retire(None)
        self.end_parts()
        for world in list(self._dependents):
            world.destroy()

    def release_fixed(self) -> None:
        for key in list(self.fixed):
            if fixed := self.fixed.pop(key, None):
                fixed.release()

    def retire(self, group: "OwnGroup | None") -> None:
        previous, self.retired = self.retired, group
        if previous is not None:
            previous.release()

    def mesh_parts(self) -> list[Any]:
        """Not those with a purpose of their own, such as a checkpoint in the background."""
        return [part for (purpose, _), (_, part) in list(self.parts.items()) if not purpose]

    def end_parts(self) -> None:
        for _, part in list(self.parts.values()):
            part.destroy()

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        if self.core.destroyed:
            raise ValueError(f"world {self.core.name!r} has been destroyed")
        group = self.get()
        # Waiting could deadlock: the other thread's peers may be waiting for this thread's.
        if not _standing_in.acquire(blocking=False):
            raise RuntimeError("a process has one default group, and another thread has set it")
        with contextlib.ExitStack() as stack:
            stack.callback(_standing_in.release)
            if dist.group.WORLD is not group:
                stack.enter_context(private.standing_in(group))
                _stand_ins.append(group)
                stack.callback(_stand_ins.pop)
            yield


class OwnGroup(Group):
    """The group of a world from `create_world`. It is independent of any default group.

    The first `get()` enters it in torch's tables.
    `whole` is the world that this one is a part of, with its members' ranks there.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        store: Meeting = None,
        whole: tuple[Group, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__(backend, store)
        self._group = private.make_group(backend, name, self.core.name)
        self._whole = whole
        self._ranks = ranks.RankTable(self.core, self._labels)
        self._lock = threading.RLock()
        self._released = False

    def _labels(self) -> list[int]:
        if self._whole is None:
            return ranks.labels(self.core.epoch)
        whole, members = self._whole
        labels = whole.labels()
        return [labels[rank] for rank in members]

    def get(self) -> dist.ProcessGroup:
        with self._lock:
            if not self._released:
                private.enlist(self._group, self._ranks, self._dropped)
                if self._released:  # By a signal handler, meanwhile.
                    private.delist(self._group)
        return self._group

    def _dropped(self) -> None:
        """Torch has destroyed this group, or has emptied its tables with the default group."""
        if self._whole is not None and self._whole[0].core.destroyed:
            self.core.destroy()
        if self.core.destroyed:
            self.release()
            return
        with self._lock:
            if not self._released:  # Another thread may have entered it while torch was clearing.
                private.delist(self._group)
        self.get()

    def release(self) -> None:
        with self._lock:
            was_released, self._released = self._released, True
            if not was_released:
                private.delist(self._group)
        super().release()


class TorchGroup(Group):
    """The group that `init_process_group`, `new_group` or a split puts around our backend.

    Its entries in torch's tables are torch's, and go with `destroy_process_group`. `name` is None
    where torch has yet to choose it.
    """

    def __init__(self, backend: Backend, name: str | None, store: Meeting = None) -> None:
        super().__init__(backend, store)
        self._name = name
        self._group: dist.ProcessGroup | None = None

    def get(self) -> dist.ProcessGroup:
        if self._group is None:
            self._group = (
                tables.group_around(self.backend)
                if self._name is None
                else private.group_named(self._name)
            )
        return self._group

    def recognize(self, group: dist.ProcessGroup) -> None:
        """The method `ProcessGroup.split_group` gives its result no name to be found by."""
        self._group = group
