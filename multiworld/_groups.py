"""The dist.ProcessGroup of a world: one that we make, or one that torch made."""

import threading

import torch.distributed as dist

from multiworld import _torch_private
from multiworld._extension import C
from multiworld._ranks import RankTable


class OwnGroup:
    """The group of a world from `create_world`. It is independent of any default group."""

    def __init__(self, backend: C.ProcessGroupMultiWorld, name: str) -> None:
        self._group = _torch_private.make_group(backend, name, backend.world.name)
        self._ranks = RankTable(backend.world)
        self._lock = threading.Lock()
        self._released = False
        self.get()

    def get(self) -> dist.ProcessGroup:
        with self._lock:
            # Destroying the default group empties torch's tables, so this may be needed again.
            if not self._released:
                _torch_private.enlist(self._group, self._ranks)
        return self._group

    def release(self) -> None:
        with self._lock:
            if not self._released:
                _torch_private.delist(self._group)
            self._released = True


class TorchGroup:
    """The group that `init_process_group` or `new_group` puts around our backend."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._group: dist.ProcessGroup | None = None

    def get(self) -> dist.ProcessGroup:
        if self._group is None:
            self._group = _torch_private.group_named(self._name)
        return self._group

    def release(self) -> None:
        """Its entries are torch's, and go with `destroy_process_group`."""
