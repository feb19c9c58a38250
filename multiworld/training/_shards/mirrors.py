"""The snapshots that a rank keeps in host memory: of its own shards, and of some other ranks'.

A snapshot has one *part* per rank, and a *mirror* is another rank's copy of a part. A snapshot is
safe only once every mirror has arrived, so the previous one is kept until then, and its memory is
reused for the next. A rank therefore holds two snapshots, each with this rank's part and `copies`
mirrors. After a change of members, the previous one is kept until a step has committed.
"""

import dataclasses
import threading
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._host_memory import HostMemory
from multiworld.training._shards.messages import as_tensor, encode, exchange, room_for_text
from multiworld.training._shards.placement import Holding, Serial, place_mirrors
from multiworld.training._shards.state import ShardedState
from multiworld.training._snapshot import Snapshot

# Seconds between two checks of whether all mirrors have arrived. One long wait for a message would
# hide from `step_timeout` whom the ranks wait for.
_POLL_PERIOD = 0.02


class Part(NamedTuple):
    manifest: bytearray  # As JSON.
    memory: HostMemory


@dataclasses.dataclass
class Kept:
    """This rank's share of one snapshot."""

    serial: Serial
    step: int
    labels: Sequence[str]  # Of the ranks that took it.
    own: Snapshot
    # Those that have arrived whole, by their owners' ranks. The transfer's thread adds them.
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)


class Mirrors:
    """All ranks call `start` and `finish` together, since these communicate."""

    def __init__(self, world: mw.World, state: ShardedState, copies: int) -> None:
        self._world, self._state = world, state
        self._copies = 0 if world._settings.transport == "fake" else copies
        self._kept: list[Kept] = []  # Oldest first.
        self._hosts: Sequence[Hashable] = ()
        self._labels: Sequence[str] = ()
        self._holders: list[list[int]] = []
        self._count = 0  # The snapshots that have been started in this epoch.
        self._thread: threading.Thread | None = None  # Set until all ranks' transfers have ended.
        self._error: Exception | None = None  # What has ended that thread.

    @property
    def latest_step(self) -> int | None:
        """The step of the last snapshot that the present members have started."""
        return self._kept[-1].step if self._count else None

    def holdings(self) -> list[Holding]:
        return [Holding(k.serial, k.step, len(k.labels), sorted(k.parts)) for k in self._kept]

    def find(self, serial: Serial) -> Kept | None:
        return next((each for each in self._kept if each.serial == serial), None)

    def start_over(
        self, hosts: Sequence[Hashable], labels: Sequence[str], keep: Serial | None
    ) -> None:
        """Prepares for new members, and makes room for their first snapshot."""
        self._kept = [each for each in self._kept if each.serial == keep]
        self._hosts, self._labels, self._count = hosts, labels, 0
        self._holders = place_mirrors(hosts, self._copies)

    def start(self, step: int, leaving: Collection[int] = ()) -> None:
        """Copies this rank's shards to host memory, and sends them in the background."""
        self.finish()
        world, rank = self._world, self._world.rank
        holders = place_mirrors(self._hosts, self._copies, leaving) if leaving else self._holders
        owners = [owner for owner, ranks in enumerate(holders) if rank in ranks]
        own, spare = self._recycle(owners)
        manifest = self._state.capture(own)
        self._kept.append(kept := Kept((world.epoch, self._count), step, self._labels, own))
        self._count += 1
        arguments = kept, manifest, rank, holders[rank], owners, spare
        self._thread = threading.Thread(
            target=self._run, args=arguments, name="mw-mirror", daemon=True
        )
        self._thread.start()

    def finish(self) -> None:
        """Returns once every rank has all its mirrors of the last snapshot."""
        while self._thread is not None:
            self._thread.join(_POLL_PERIOD)
            is_running = torch.tensor(int(self._thread.is_alive()), device="cpu")
            if self._error is not None:
                raise self._error
            self._world.all_reduce(is_running, dist.ReduceOp.MAX)
            if not is_running:
                self._thread = None

    def forget_earlier_members(self) -> None:
        """Frees the snapshot of an earlier membership. Call it once a step has committed.

        Until then, any number of newcomers may turn out to be wrong, and leave with their parts.
        """
        self._kept = [each for each in self._kept if each.serial[0] == self._kept[-1].serial[0]]

    def join(self) -> None:
        """Waits until this rank's transfers have ended, well or not. Others need not call it."""
        if self._thread is not None:
            self._thread.join()

    def abandon(self) -> None:
        """Ends the transfers of an epoch that is over. Raises if this process made them fail."""
        self.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None and not isinstance(error, mw.BrokenWorldError):
            raise error

    def _recycle(self, owners: Collection[int]) -> tuple[Snapshot, dict[int, HostMemory]]:
        if len(self._kept) < 2:
            return Snapshot(), {}
        old = self._kept.pop(0)
        return old.own, {owner: part.memory for owner, part in old.parts.items() if owner in owners}

    def _run(self, *arguments: Any) -> None:
        try:
            self._transfer(*arguments)
        except Exception as error:
            self._error = error.with_traceback(None)  # Its frames would keep the buffers alive.
            self._world.abort(f"a snapshot could not be mirrored: {error!r}")

    def _transfer(
        self,
        kept: Kept,
        manifest: dict[str, Any],
        rank: int,
        holders: list[int],
        owners: list[int],
        spare: dict[int, HostMemory],
    ) -> None:
        world, epoch = self._world, kept.serial[0]
        own = Part(encode(manifest), kept.own.memory)
        kept.own.wait()
        kept.parts[rank] = own

        header = torch.tensor([len(own.manifest), own.memory.size], device="cpu")
        headers = {owner: [torch.empty_like(header)] for owner in owners}
        exchange(world, epoch, dict.fromkeys(holders, (header,)), headers)
        parts = {}
        for owner in owners:
            length, size = headers[owner][0].tolist()
            if owner not in spare or spare[owner].size != size:
                spare[owner] = HostMemory(size)  # Its pages are not there until they are written.
            parts[owner] = Part(room_for_text(length), spare.pop(owner))
        incoming = {owner: _tensors_of(part) for owner, part in parts.items()}
        exchange(world, epoch, dict.fromkeys(holders, _tensors_of(own)), incoming)
        kept.parts.update(parts)


def _tensors_of(part: Part) -> list[torch.Tensor]:
    return [as_tensor(part.manifest), part.memory.as_bytes()]
