"""Shares out the batches of an `IterableDataset`.

If the stream has one partition, every process reads all of it and keeps its share. Otherwise each
reads only its own partitions, and all tell each other before a step how far these have come. So
everyone knows the size of the batch, and can take over the partitions of a process that dies.
"""

import copy
import dataclasses
import json
import math
import zlib
from array import array
from collections import Counter
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import data

import multiworld as mw
from multiworld.training._attempt import split
from multiworld.training._digest import samples_digest
from multiworld.training._partition import Chunk, Source
from multiworld.training._position import SAME_DATA, Cursor, Position
from multiworld.training._quorum import Quorum
from multiworld.training._readers import Busy, Readers
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._sampler import emptied

# How many samples of a split stream every process reads, to compare its stream with the others'.
_PROBED_SAMPLES = 2


class Share(NamedTuple):
    samples: list[Any]
    batch_size: int
    digest: int  # Of the global batch. It is never 0.


class _Report(NamedTuple):
    """What a process tells the others of one partition."""

    size: int  # Of the chunk.
    cursor: Cursor


def total_steps(position: Position | None, epochs: float) -> float:
    """Returns the step at which that many epochs end, or infinity while this is unknown."""
    if (position.epoch if position else 0) >= epochs:
        return 0
    if position and position.epoch + 1 == epochs and position.end_step is not None:
        return position.end_step
    return math.inf


class Stream:
    def __init__(
        self,
        loader: "data.DataLoader[Any]",
        partitions: int | None,
        world: mw.World,
        shards: ReplicaGroup,
        quorum: Quorum,
    ) -> None:
        self.loader, self.source = loader, Source(loader, partitions)
        self._world, self._shards, self._quorum = world, shards, quorum
        self.readers = Readers(self.source)
        self._example: list[Any] = []  # A sample, which gives an empty share its form.
        self._probe = ""

    def fetch(
        self,
        position: Position | None,
        step: int,
        epochs: float,
        place: tuple[int, int],
        busy: Busy,
    ) -> tuple[Position, Share | None]:
        """Returns the position after the step, and the share of this (rank, size).

        There is no share if the world has broken, or if the epochs have ended before this step.
        """
        position = self._checked(position, step)
        (rank, size), count = place, self.source.partitions
        mine = range(rank % count, count, size)
        while step < total_steps(position, epochs):
            if (end := position.end_step) is not None and step >= end:
                position = position.at_start_of(position.epoch + 1, end)
            chunks = self.readers.read(mine, position, step - position.first_step, busy)
            if (exchanged := self._exchange(position, chunks)) is None:
                break
            position, batch_size = exchanged
            if batch_size:
                samples = [sample for index in mine for sample in chunks[index].samples]
                self._example = samples[:1] or self._example
                # Several processes read one partition only if there are too few.
                part = split(len(samples), rank // count, len(range(rank % count, size, count)))
                return position, Share(samples[part], batch_size, self._digest(position, chunks))
            if position.end_step == position.first_step:
                raise ValueError(f"the stream has no batch in epoch {position.epoch}")
        return position, None

    def collate(self, samples: list[Any]) -> Any:
        inputs = samples or self._example
        if self.loader.collate_fn is not data.default_collate:
            inputs = _copied(inputs)  # It may change them, and a repeated step needs them again.
        (batch,) = data.DataLoader[Any](
            [inputs],  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=self.loader.collate_fn,
            pin_memory=self.loader.pin_memory,
            generator=torch.Generator(),
        )
        return batch if samples else emptied(batch)

    def _checked(self, position: Position | None, step: int) -> Position:
        source = self.source
        if source.partitions > 1 and not self._probe:
            first, again = (source.first_samples(_PROBED_SAMPLES) for _ in range(2))
            if samples_digest(first) != samples_digest(again):
                raise ValueError(f"the stream differs from one pass to the next. {SAME_DATA}")
            self._probe, self._example = samples_digest(first), first[:1]
        if position is None:
            return Position(source.layout, 0, 0, (Cursor(),) * source.partitions)
        if (position.layout, len(position.cursors)) != (source.layout, source.partitions):
            raise ValueError(
                f"this run has read {position.layout}, so {source.layout} would skip samples"
            )
        if step < position.first_step + max(each.steps for each in position.cursors):
            raise ValueError(f"the stream's position is past step {step}: save the two together")
        return position

    def _digest(self, position: Position, chunks: dict[int, Chunk]) -> int:
        """Uses this process's own cursors, so that readers of one partition are compared."""
        cursors = dict(enumerate(position.cursors)) | {i: c.cursor for i, c in chunks.items()}
        compared = self._probe, position[:3], [each[:3] for each in cursors.values()]
        return zlib.crc32(repr(compared).encode()) + 1

    def _exchange(
        self, position: Position, chunks: dict[int, Chunk]
    ) -> tuple[Position, int] | None:
        """Returns the position and the batch size from all partitions, or None after a failure."""
        reports = {i: _Report(len(each.samples), each.cursor) for i, each in chunks.items()}
        if self.source.partitions > 1:
            own = json.dumps([position.epoch, position.first_step, list(reports.items())])
            if (texts := self._all_gather(own.encode())) is None:
                return None
            messages = [json.loads(each) for each in texts if each]
            # After a skipped step, some may not have learnt that its epoch has ended.
            epochs = {(epoch, first_step) for epoch, first_step, _ in messages}
            if len(epochs) > 1:
                is_latest = (position.epoch, position.first_step) == max(epochs)
                return position if is_latest else position.at_start_of(*max(epochs)), 0
            reports = _combined([pair for *_, pairs in messages for pair in pairs])
        absent = _Report(0, Cursor(has_ended=True))  # Nobody reads the others' in a fake world.
        complete = [reports.get(index, absent) for index in range(self.source.partitions)]
        cursors = tuple(each.cursor for each in complete)
        return position._replace(cursors=cursors), sum(each.size for each in complete)

    def _all_gather(self, text: bytes) -> list[bytes] | None:
        """Gathers a text in ASCII from every shard of every replica, by two reductions."""
        words = array("q", text + b" " * (-len(text) % 8)).tolist()
        lengths = [0] * (self._world.size * self._shards.count)
        # The remainder matters only if another thread regroups, and then the reduction fails.
        slot = (self._quorum.rank * self._shards.count + self._shards.index) % len(lengths)
        lengths[slot] = len(words)
        if (counts := self._max(lengths)) is None:
            return None
        before, after = [0] * sum(counts[:slot]), [0] * sum(counts[slot + 1 :])
        if (joined := self._max(before + words + after)) is None:
            return None
        remaining, texts = memoryview(array("q", joined)), []
        for count in counts:
            texts.append(remaining[:count].tobytes())
            remaining = remaining[count:]
        return texts

    def _max(self, numbers: list[int]) -> list[int] | None:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if not self._quorum.try_on_all_shards(
            lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX, self._world.group),
            "an exchange of the stream's position failed",
        ):
            return None
        return self._shards.max(tensor.tolist())


def _copied(value: Any) -> Any:
    """Like `deepcopy`, which would copy the whole storage of each view, and is slow on tokens."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list | tuple):
        items = value if set(map(type, value)) <= {int, float} else map(_copied, value)
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        result: Any = copy.copy(value)
        result.update({key: _copied(each) for key, each in value.items()})
        return result
    if dataclasses.is_dataclass(value):
        result = copy.copy(value)
        for field in dataclasses.fields(value):  # It may be frozen.
            object.__setattr__(result, field.name, _copied(getattr(value, field.name)))
        return result
    return value if isinstance(value, memoryview) else copy.deepcopy(value)


def _combined(pairs: list[Any]) -> dict[int, _Report]:
    """Returns for each partition what most of its readers report. The vote finds the others.

    In a tie the lowest rank wins, as it does in the vote.
    """
    reports = [(index, _Report(size, Cursor.from_json(cursor))) for index, (size, cursor) in pairs]
    counts = Counter((index, each.cursor[:3]) for index, each in reports)
    reports.reverse()  # Of equal counts, the last report stays in the dictionary.
    return dict(sorted(reports, key=lambda pair: counts[pair[0], pair[1].cursor[:3]]))
