"""What a replica that was a spare needs between its admission and its first step."""

import logging
import threading
import time

import torch.distributed as dist

import multiworld as mw
from multiworld._core.spares import may_have_spares, must_give_way
from multiworld._notices import notify_evicted
from multiworld.training._replica_group import world_or_none

# The least time between two checks, in seconds. It grows, since a start-up may take minutes.
_CHECK_PERIOD = 0.5

_HEALED = "healed"  # The key of a world's attachment.

_log = logging.getLogger("multiworld.training")


def is_unhealed_spare(world: mw.World) -> bool:
    """Once healed, a spare is a member like any other, and may start a later run of its world."""
    return world._core.was_spare and _HEALED not in world._state.attachments


def mark_healed(world: mw.World) -> None:
    world._state.attachments[_HEALED] = True


class AdmissionWatch:
    """Ends the deadlock of two spare replicas that have each been admitted to only some worlds.

    It leaves the world if this process's replica must give way to the other. It checks in the
    background, since the program may be blocked in any collective of its replica.
    """

    def __init__(self, world: mw.World) -> None:
        self._world = world
        self._is_over = threading.Event()
        self._eviction: mw.EvictedError | None = None

    def start(self, replica: mw.World | None) -> None:
        world = self._world
        group = replica.group if replica else dist.group.WORLD
        has_shards = group is not None and group is not world.group and group.size() > 1
        if has_shards and may_have_spares(world._state):
            arguments = world._state.group.store, replica or world_or_none(group)
            threading.Thread(target=self._run, args=arguments, name="mw-admit", daemon=True).start()

    def stop(self) -> None:
        """Call this once every process of the replica is a member."""
        self._is_over.set()

    def raise_if_evicted(self) -> None:
        if self._eviction is not None:
            raise self._eviction

    def _run(self, address: str | dist.Store, replica: mw.World | None) -> None:
        world, began = self._world, time.monotonic()
        store, findings = None, 0
        # One finding is not enough, because a record lags a moment behind a regroup.
        while findings < 2:
            pause = 0 if findings else (time.monotonic() - began) / 4
            if self._is_over.wait(max(pause, _CHECK_PERIOD)) or world._core.destroyed:
                return
            try:
                store = mw.connect_store(address) if store is None else store
                findings = findings + 1 if must_give_way(world._state, store) else 0
            except (OSError, ValueError, RuntimeError):  # The store may come back.
                store, findings = None, 0
        if self._is_over.is_set():  # The replica became complete while the store was being read.
            return
        reason = (
            f"this replica has left world {world.name!r} and gives way to another, since each of"
            " the two had processes that were members and others that were still spares"
        )
        _log.warning("%s", reason)
        epoch = world._core.epoch
        own_id = epoch.members()[epoch.rank][0]
        world.destroy()
        notify_evicted(own_id)
        self._eviction = mw.EvictedError(reason)
        if replica is not None:
            replica.abort(reason)
