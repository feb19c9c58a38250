"""The partitions of a stream that one process reads, itself or in the loader's workers."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils import data

from multiworld.training._partition import Chunk, Source, pack
from multiworld.training._position import Cursor, Position

Busy = Callable[[], contextlib.AbstractContextManager[None]]


class _Partitions(data.IterableDataset[dict[int, Chunk]]):
    """Yields the chunks of some partitions, from `step` of the position's epoch on."""

    def __init__(self, source: Source, indices: Sequence[int], position: Position, step: int):
        self._source, self._indices, self._position, self._step = source, indices, position, step

    def __iter__(self) -> Iterator[dict[int, Chunk]]:
        partitions = {index: self._chunks(index) for index in self._indices}
        while True:
            yield {index: next(chunks) for index, chunks in partitions.items()}

    def _chunks(self, index: int) -> Iterator[Chunk]:
        known = self._position.cursors[index]
        while known.has_ended:
            yield Chunk([], known)
        for step, chunk in enumerate(
            self._source.read(index, self._position.epoch, known), known.steps
        ):
            if step >= self._step or not chunk.samples:
                yield chunk


class _Group:
    """Partitions that are read together. It keeps the last chunks, in case their step repeats."""

    def __init__(self, source: Source, indices: Sequence[int], position: Position, step: int):
        self._source = source
        self.step = step - 1  # That of `_chunks`.
        self._chunks: dict[int, Chunk] = {}
        partitions = _Partitions(source, indices, position, step)
        self._steps: Iterator[dict[int, Chunk]] = iter(partitions)
        if _worker_count(source):
            # The worker is alone in its loader, or the dataset would split each partition again.
            options = source.workers.copy()
            options["num_workers"] = 1
            loader = data.DataLoader(
                partitions,
                batch_size=None,
                collate_fn=pack,
                generator=torch.Generator().manual_seed(source.seed + position.epoch),
                **options,
            )
            self._steps = map(pickle.loads, loader)

    def read(self, position: Position, step: int) -> dict[int, Chunk]:
        while self.step < step:
            for index, (_, cursor) in self._chunks.items():  # Healing may have moved the position.
                known: Cursor = position.cursors[index]
                if cursor.steps == known.steps and not cursor.agrees_with(known):
                    raise self._source.mismatch(index, position.epoch, known)
            self._chunks, self.step = next(self._steps), self.step + 1
        return self._chunks


def _worker_count(source: Source) -> int:
    """A stream in one partition is read by a loader that has the workers itself."""
    return 0 if source.partitions == 1 else int(source.workers["num_workers"])


class Readers:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._groups: dict[tuple[int, Sequence[int]], _Group] = {}  # By epoch and partitions.

    def read(self, indices: range, position: Position, step: int, busy: Busy) -> dict[int, Chunk]:
        """Returns what these partitions give to that step of the position's epoch."""
        count = min(_worker_count(self._source) or len(indices), len(indices))
        keys = [(position.epoch, indices[first::count]) for first in range(count)]
        # This ends the old workers before the new ones start.
        self._groups = {k: g for k, g in self._groups.items() if k in keys and g.step <= step}
        new = [key for key in keys if key not in self._groups]
        try:
            # If a timeout dropped whoever catches up, it would drop each successor in turn.
            with busy() if new and step else contextlib.nullcontext():
                self._groups |= {key: _Group(self._source, key[1], position, step) for key in new}
                chunks = [self._groups[key].read(position, step) for key in keys]
        except BaseException:
            self.close()
            raise
        return {index: chunk for each in chunks for index, chunk in each.items()}

    def close(self) -> None:
        self._groups = {}
