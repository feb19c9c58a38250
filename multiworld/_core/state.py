"""What Python keeps for each world, next to the C++ `World`."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from multiworld._c10d.groups import Backend, Group, OwnGroup
from multiworld._core.joining import JoinArguments
from multiworld._core.totals import Totals
from multiworld._options import Settings


class SubworldKey(NamedTuple):
    epoch: int
    ranks: tuple[int, ...]
    purpose: str  # Empty for a mesh dimension.


class WorldState:
    """A world's settings and process groups. The public `World` is a handle to one."""

    def __init__(self, group: Group, settings: Settings, scope: str) -> None:
        self.core = group.backend.world
        self.group = group
        self.settings = settings
        self.scope = scope
        self.joined_with = JoinArguments()  # The defaults, unless `join_world` made this world.
        # Objects of higher layers, which live until the world is destroyed.
        self.attachments: dict[str, Any] = {}

        # The epoch whose ranks torch's tables show. See epoch_sync.py.
        self.synced_epoch = self.core.epoch
        self.sync_lock = threading.RLock()
        self.is_syncing = False
        self.earlier_epochs = Totals({}, {})  # The sum of those before `synced_epoch`.
        self.renumberings = 0  # How many regroups have changed the size or a survivor's rank.
        self.reorderings = 0  # How many regroups have changed a survivor's rank.
        # Setting this to False saves each regroup a search of the heap for sharded objects.
        self.may_hold_shards = True
        # The group for mesh dimensions that span all members, by the value of `renumberings`.
        self.fixed_groups: dict[int, OwnGroup] = {}
        # The group that sharded objects were given at the last renumbering. It refuses every call.
        self.stale_group: OwnGroup | None = None

        # The worlds that are made from this one (subworlds.py). The core destroys them on time, so
        # they are listed here only to be found again, and to have their groups released.
        self.subworlds: dict[SubworldKey, WorldState] = {}
        self.subworld_lock = threading.RLock()  # Held while one is being created.
        self.subworld_purposes: set[str] = set()  # Of every sub-world begun, formed or not.
        self.dependents: list[WorldState] = []
        self.split_counts: Counter[str] = Counter()
        # The last split or merge: its store, its rank if it is a merge, and its backend.
        self.last_split: tuple[dist.Store, int | None, Backend] | None = None

        if isinstance(group, OwnGroup):
            group.on_destroyed = self.release

    @property
    def device(self) -> torch.device | None:
        index = self.group.backend.device
        return self.settings.device if index is None else torch.device("cuda", index)

    @property
    def is_subworld(self) -> bool:
        return isinstance(self.group, OwnGroup) and self.group.parent is not None

    def mesh_subworlds(self, epoch: int | None = None) -> list[WorldState]:
        """The sub-worlds of mesh dimensions: those of one epoch, or else all that are known."""
        known = list(self.subworlds.items())
        return [each for key, each in known if not key.purpose and epoch in (None, key.epoch)]

    def release(self) -> None:
        """Cleans up after the world has been destroyed. It may be called more than once."""
        self.release_groups()
        for dependent in list(self.dependents):
            dependent.release()
        self.attachments.clear()

    def release_groups(self) -> None:
        self.group.release()
        self.last_split = None
        self.release_fixed_groups()
        self.set_stale_group(None)
        self.release_subworlds()

    def release_fixed_groups(self) -> None:
        for key in list(self.fixed_groups):
            if group := self.fixed_groups.pop(key, None):
                group.release()

    def set_stale_group(self, group: OwnGroup | None) -> None:
        previous, self.stale_group = self.stale_group, group
        if previous is not None:
            previous.release()

    def release_subworlds(self, except_epoch: int | None = None) -> None:
        for key, subworld in list(self.subworlds.items()):
            if key.epoch != except_epoch:
                subworld.release()
