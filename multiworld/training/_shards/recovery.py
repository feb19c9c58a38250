"""Gives new members a state: from the mirrors, or else from a checkpoint, or else as it is built.

Nothing that a recovery reads is changed before it has ended. If a death interrupts it, the next
one starts over from what the survivors then hold.
"""

import logging
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import multiworld as mw
from multiworld.training._quorum import Quorum
from multiworld.training._shards.builds import Builds
from multiworld.training._shards.founders import are_founders_alike
from multiworld.training._shards.load import load_mirrors
from multiworld.training._shards.majority import most_common
from multiworld.training._shards.messages import gather
from multiworld.training._shards.mirrors import Mirrors
from multiworld.training._shards.placement import (
    Census,
    Holding,
    select_safest,
    select_source,
    take_census,
)
from multiworld.training._shards.state import ShardedState
from multiworld.training._shards.upkeep import ShardUpkeep
from multiworld.training._spares import is_unhealed_spare

# The version of all that the members send after their first message, which `_is_alike` sends.
_FORMAT = 1

_log = logging.getLogger("multiworld.training")


class _Report(NamedTuple):
    """What a member tells the others before a recovery. The order is the wire format."""

    host: str
    reached: int
    is_spare: bool
    has_committed: bool
    holdings: list[Any]


class Recovered(NamedTuple):
    step: int
    is_from_mirrors: bool


def _host() -> str:
    """Identifies the running kernel, as the core does, so containers share their host."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


class Recovery:
    def __init__(
        self,
        world: mw.World,
        quorum: Quorum,
        state: ShardedState,
        mirrors: Mirrors,
        upkeep: ShardUpkeep,
        settings: str,
    ) -> None:
        self._world, self._quorum, self._state = world, quorum, state
        self._mirrors, self._upkeep, self._settings = mirrors, upkeep, settings
        self._builds = Builds(state)
        self.reached = 0  # The furthest step that any member is known to have been at.

    def run(self, has_committed: bool) -> Recovered | None:
        """Builds and fills the state. Returns None if a member that differs must go first.

        Raises:
            ValueError: This process differs from the others.
            RegroupError: Some shards are gone, and there is no checkpoint.
        """
        world, mirrors, began = self._world, self._mirrors, time.monotonic()
        if not self._is_alike():
            return None
        own = _Report(
            _host(), self.reached, is_unhealed_spare(world), has_committed, mirrors.holdings()
        )
        reports = [_Report(*each) for each in gather(world, own)]
        self.reached = max(each.reached for each in reports)
        self._upkeep.start_over(self.reached)
        snapshots = take_census(
            [[Holding(tuple(serial), *rest) for serial, *rest in r.holdings] for r in reports]
        )
        source, keep = select_source(snapshots), None
        # A spare joins a run that is under way, and must not start it again from nothing.
        has_trained = self.reached > 0 or all(each.is_spare for each in reports)
        resumes = source is None and self._must_resume(snapshots, has_trained)
        if not self._builds.run([bool(each.holdings) for each in reports]):
            return None
        if source:
            kept = mirrors.find(source.serial)
            load_mirrors(world, self._state, source, kept.parts if kept else {})
            proven = {rank for rank, each in enumerate(reports) if each.has_committed}
            step, keep = source.step, select_safest(snapshots, proven).serial
            _log.info(
                "resharded step %d of world %r from %d parts to %d in %.3f s",
                *(step, world.name, len(source.holders), world.size, time.monotonic() - began),
            )
        elif resumes:
            step = self._upkeep.restore()
        elif are_founders_alike(self._state):
            step = 0
        else:
            return None
        mirrors.start_over([each.host for each in reports], self._quorum.labels, keep)
        self.reached = max(self.reached, step)
        return Recovered(step, source is not None)

    def _is_alike(self) -> bool:
        """Returns whether all members have the same format and settings. One that differs raises.

        Members that hold shards decide, so that newcomers cannot outvote a run. Every release must
        send this message as it is.
        """
        own = f"version {_FORMAT} of the protocol of Shards", self._settings
        answers = gather(self._world, [bool(self._mirrors.holdings()), *own])
        expected = most_common([each[1:] for each in answers], [each[0] for each in answers])
        for here, there in zip(own, expected, strict=True):
            if here != there:
                raise ValueError(
                    f"this process cannot train in world {self._world.name!r}: it has {here}, but"
                    f" the others have {there}"
                )
        return all(each[1:] == expected for each in answers)

    def _must_resume(self, snapshots: Sequence[Census], has_trained: bool) -> bool:
        """Returns whether there is a checkpoint. Raises if there is none, but the run needs one."""
        has_checkpoint = self._upkeep.has_checkpoint()
        if has_trained and not has_checkpoint:
            self._world.destroy()
            raise mw.RegroupError(
                f"{self._describe_loss(snapshots)}, and there is no checkpoint. Give Shards more"
                " `copies`, or `checkpoints` to resume from"
            )
        if has_trained:
            _log.warning("%s, so the run resumes from a checkpoint", self._describe_loss(snapshots))
        return has_checkpoint

    def _describe_loss(self, snapshots: Sequence[Census]) -> str:
        name = self._world.name
        if not snapshots:
            return f"all shards of world {name!r} are gone, with every member that held them"
        nearest = min(snapshots, key=lambda each: len(each.lost))
        kept, lost = self._mirrors.find(nearest.serial), nearest.lost
        names = [f"{part} ({kept.labels[part]})" if kept else str(part) for part in lost]
        return (
            f"of the {len(nearest.holders)} shards that world {name!r} had at step {nearest.step},"
            f" these are gone with all their mirrors: {', '.join(names)}"
        )
