"""Work that the replicas divide among themselves between two steps, such as an evaluation.

A framework does such work in the middle of its own code, where a newcomer cannot enter. So the
replicas regroup after a failure, but heal nobody: they name their task in a status exchange, and
whoever names none waits in that exchange until the task is over.

Each replica computes some of the parts, and sends the results to the others. The parts of one that
dies are divided again. A replica goes on only after an exchange in which all had every result.

Replicas work together only on tasks of the same name, so a name must say all that the results
depend on. Tasks are not counted, because some replicas may do one that the others leave out.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import multiworld as mw
from multiworld._codec.digest import memory_of
from multiworld._codec.manifest import Builder, describe
from multiworld.training._progress import Progress
from multiworld.training._quorum import Quorum
from multiworld.training._status import Status
from multiworld.training._transfer import Peer

# Returns one result for each of the given parts: plain data and CPU tensors.
Work = Callable[[Sequence[int]], Sequence[Any]]

# The lowest bits of `Status.task`. The others are a digest of the name.
_HAS_BEGUN, _NEEDS_ALL, _IS_TASK = 1, 2, 4


class Tasks:
    """Runs such tasks. Each replica must have a single process."""

    def __init__(self, world: mw.World, quorum: Quorum, progress: Progress) -> None:
        self._world, self._quorum, self._progress = world, quorum, progress

    def share_out(self, name: str, parts: int | None, work: Work) -> list[Any]:
        """Returns the results of all parts. With `parts=None`, each replica has one of its own."""
        if self._world._settings.transport == "fake":
            return list(work(range(parts or 1)))
        digest = hashlib.sha256(repr((name, parts)).encode()).digest()
        task = int.from_bytes(digest[:7], "big") << 3 | _IS_TASK | _NEEDS_ALL * (parts is None)
        own: dict[int, bytearray] = {}
        if parts is None:
            own[0] = encode(work([0])[0])
        known: dict[int, bytearray] | None = None  # All results, or nothing.
        while True:
            try:
                peers = self._meet(task, len(own), known is not None)
            except mw.RegroupError as error:
                if known is None or isinstance(error, mw.EvictedError):
                    raise
                peers = {}
            if known is not None and all(each.task_is_done for each in peers.values()):
                return [decode(known.pop(part)) for part in sorted(known)]
            known, task = None, task | _HAS_BEGUN
            if (gathered := self._gather(peers, own)) is None:
                continue
            known = {
                rank if parts is None else part: result
                for rank, results in gathered.items()
                for part, result in results.items()
            }
            if missing := sorted(set(range(parts or 0)) - known.keys()):
                known = None
                if mine := missing[list(peers).index(self._quorum.rank) :: len(peers)]:
                    own.update(zip(mine, map(encode, work(mine)), strict=True))

    def _meet(self, task: int, results: int, is_done: bool) -> dict[int, Status]:
        """Waits for this task's turn, and returns the statuses of its replicas, by rank."""
        progress = self._progress
        self._quorum.needs_sync = True  # The exchange may admit a newcomer.

        def own() -> Status:
            status = progress._own_status(False)
            return status._replace(task=task, task_results=results, task_is_done=is_done)

        while True:
            statuses = self._quorum.exchange_status(own)
            if any(each.ready for each in statuses):
                continue  # Those that have yet to finish their commit are about to come.
            if self._quorum.rank in (ranks := select_turn(statuses)):
                return {rank: statuses[rank] for rank in ranks}

    def _gather(
        self, peers: Mapping[int, Status], own: dict[int, bytearray]
    ) -> dict[int, dict[int, bytearray]] | None:
        """Returns the results that each of `peers` has computed, or None if the world broke."""
        quorum, known = self._quorum, dict[int, dict[int, bytearray]]()

        def transfer() -> None:
            for source, status in peers.items():
                if source == quorum.rank:
                    known[source] = own
                    for rank in peers if own else ():
                        if rank != source:
                            _send(quorum.peer(rank), own)
                elif status.task_results:
                    known[source] = _receive(quorum.peer(source), status.task_results)

        return known if quorum.try_on_all_shards(transfer, "a task's results were lost") else None


def select_turn(statuses: Sequence[Status]) -> list[int]:
    """Returns the ranks that work on their task now, while those at other tasks wait."""
    groups: dict[int, list[int]] = {}
    for rank, each in enumerate(statuses):
        if each.task:
            groups.setdefault(each.task & ~_HAS_BEGUN, []).append(rank)
    for ranks in groups.values():
        if begun := [rank for rank in ranks if statuses[rank].task & _HAS_BEGUN]:
            # Those that have only missed a task's last exchange must not meet its repetition.
            return begun if all(statuses[rank].task_is_done for rank in begun) else ranks
    # The few are the likeliest to have an extra task, and can join the others once it is done.
    return groups[min(groups, key=lambda task: (task & _NEEDS_ALL, len(groups[task])))]


def _send(peer: Peer, results: dict[int, bytearray]) -> None:
    peer.send(torch.tensor([(part, len(each)) for part, each in results.items()], device="cpu"))
    for each in results.values():
        peer.send(torch.frombuffer(each, dtype=torch.uint8))


def _receive(peer: Peer, count: int) -> dict[int, bytearray]:
    sizes = peer.recv(torch.empty(count, 2, dtype=torch.int64, device="cpu"))
    results = {part: bytearray(size) for part, size in sizes.tolist()}
    for each in results.values():
        peer.recv(torch.frombuffer(each, dtype=torch.uint8))
    return results


def encode(result: object) -> bytearray:
    """Returns a line of JSON, followed by the bytes of the tensors."""
    tensors: list[torch.Tensor] = []
    line = json.dumps(describe(result, "the result", tensors)).encode()
    return bytearray().join([line, b"\n", *map(memory_of, tensors)])


def decode(encoded: bytearray) -> Any:
    start, builder = encoded.index(b"\n") + 1, Builder((), None)
    result = builder.build(json.loads(encoded[:start]), None, "the result")
    remaining = torch.frombuffer(encoded, dtype=torch.uint8)[start:]
    for each in builder.tensors:
        if each.nbytes:
            each.view(-1).view(torch.uint8).copy_(remaining[: each.nbytes])
            remaining = remaining[each.nbytes :]
    return result
