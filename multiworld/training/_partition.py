"""Reads one partition of a stream from any step on, and checks that it is what the run has read.

The partitions take turns to give the stream's next sample, and a global batch is a fixed number of
turns. So what a partition gives to a step depends neither on the others nor on who reads it.
"""

import copy
import io
import itertools
import json
import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from multiworld._checks import large_integer
from multiworld._codec.digest import memory_of
from multiworld._codec.manifest import Builder, describe
from multiworld.training._digest import samples_digest
from multiworld.training._loaders import seed_of, stateful_class, worker_options
from multiworld.training._position import SAME_DATA, Cursor, Snapshot
from multiworld.training._sampler import require_order

# Each partition keeps a file open, and perhaps a shuffle buffer.
_MAX_DEFAULT_PARTITIONS = 32
# A snapshot is trusted once at least this many samples after it have matched their digest.
_VERIFIED_SAMPLES = 16

_log = logging.getLogger("multiworld.training")


class Chunk(NamedTuple):
    """What a partition gives to one step, and the place after that."""

    samples: list[Any]
    cursor: Cursor


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        is_dense = type(obj) is torch.Tensor and obj.layout == torch.strided
        if is_dense and obj.untyped_storage().nbytes() > obj.nbytes:
            return obj.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # Not its storage.
        return NotImplemented


def pack(value: object) -> bytes:
    """Packs samples in a loader's worker for its own parent, without a descriptor per tensor."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unchanged(value: Any) -> Any:
    return value


def default_partitions(shards: int, batch_size: int) -> int:
    """Returns a large count that divides the shards evenly, so that the partitions end together."""
    most = min(shards, batch_size, _MAX_DEFAULT_PARTITIONS)
    return min(range(most, most // 2, -1), key=lambda count: -shards % count)


class Source:
    """The program's stream, and how it is cut into partitions and batches."""

    def __init__(self, loader: "data.DataLoader[Any]", partitions: int | None) -> None:
        if loader.batch_size is None:
            raise ValueError(
                "a stream's loader needs a batch_size, which is that of a global batch"
            )
        require_order(loader)
        dataset: Any = loader.dataset
        self.dataset = dataset
        self.batch_size, self.drop_last = loader.batch_size, bool(loader.drop_last)
        self.workers, self.seed = worker_options(loader), seed_of(loader)
        stateful = stateful_class(loader)
        self.loader_class: Any = stateful or data.DataLoader
        self.snapshot_every = getattr(loader, "snapshot_every_n_steps", 0) if stateful else 0
        shards = getattr(self.dataset, "num_shards", None)
        self.has_shards = isinstance(shards, int) and callable(getattr(self.dataset, "shard", None))
        shards = max(self.dataset.num_shards, 1) if self.has_shards else 1
        if partitions is None:
            partitions = default_partitions(shards, self.batch_size)
        self.partitions = large_integer("partitions", partitions, lowest=1)
        if self.partitions > min(shards, self.batch_size):
            raise ValueError(
                f"partitions must be at most the stream's number of shards, {shards}, and its"
                f" batch size, {self.batch_size}, but is {partitions}"
            )
        # The workers of a stream in one partition decide its order.
        order = f"workers={max(loader.num_workers, 1)}, " if self.partitions == 1 else ""
        self.layout = (
            f"a stream (batch_size={self.batch_size}, shards={shards},"
            f" partitions={self.partitions}, {order}drop_last={self.drop_last})"
        )

    def turns(self, index: int, step: int) -> int:
        """Returns how many samples a partition gives to that step of an epoch."""
        first = step * self.batch_size
        return len(range((index - first) % self.partitions, self.batch_size, self.partitions))

    def partition(self, index: int, epoch: int, *, is_copy: bool = False) -> Any:
        """Returns a partition's dataset. Without shards, it is the program's own, or a copy."""
        if not self.has_shards:
            dataset = copy.copy(self.dataset) if is_copy else self.dataset
        else:
            dataset = self.dataset.shard(self.partitions, index)
            if dataset is self.dataset or not isinstance(dataset, data.IterableDataset):
                raise TypeError(
                    "the stream's shard() must return a new IterableDataset, since one process"
                    " may read several partitions"
                )
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        return dataset

    def first_samples(self, count: int) -> list[Any]:
        """Returns the start of the first partition that is not empty, in the first epoch."""
        for index in range(self.partitions):
            if samples := list(itertools.islice(self.partition(index, 0), count)):
                return samples
        return []

    def read(self, index: int, epoch: int, known: Cursor) -> Iterator[Chunk]:
        """Yields the chunks that follow `known`, and then empty ones without end."""
        reader = self._seek(index, epoch, known) if known.snapshot else None
        if reader is None:
            reader = _Reader(self, index, epoch, None)
            if not reader.reaches(known):
                raise self.mismatch(index, epoch, known)
        while True:
            yield reader.next_chunk()

    def mismatch(self, index: int, epoch: int, known: Cursor) -> ValueError:
        name = f"partition {index} of the stream" if self.partitions > 1 else "the stream"
        return ValueError(
            f"{name} gives other samples here than it gave to the first {known.steps} steps of"
            f" epoch {epoch}. {SAME_DATA}"
        )

    def _seek(self, index: int, epoch: int, known: Cursor) -> "_Reader | None":
        try:
            if (reader := _Reader(self, index, epoch, known.snapshot)).reaches(known):
                if not self.has_shards:
                    self.dataset = reader.dataset  # Its state may matter to later epochs.
                return reader
            problem = "other samples followed, as they do if it omits a shuffle buffer"
        except Exception as error:  # A fault of the stream itself is raised by the next reader.
            problem = repr(error)
        _log.warning(
            "reading partition %d of the stream from its start, since the loader's state did not"
            " restore it: %s",
            index,
            problem,
        )
        return None


class _Reader:
    """One pass over a partition. It reads a step ahead, so that it knows which one is the last."""

    def __init__(self, source: Source, index: int, epoch: int, start: Snapshot | None) -> None:
        self._source, self._index = source, index
        # A state that turns out to be inexact must not stay in the program's dataset.
        self.dataset = source.partition(index, epoch, is_copy=start is not None)
        options: dict[str, Any] = {"batch_size": None, "collate_fn": unchanged}
        if source.partitions == 1:
            options = source.workers | {"batch_size": source.batch_size}
            options["drop_last"] = source.drop_last
            options["collate_fn"] = pack if options["num_workers"] else unchanged
        generator = torch.Generator().manual_seed(source.seed + epoch)
        self._loader = source.loader_class(self.dataset, generator=generator, **options)
        self._cursor = Cursor(start.steps, start.digest, False, start) if start else Cursor()
        self._newest = start  # The snapshot that the cursor gets once it can be verified.
        self._samples_since_newest = 0
        self._takes_snapshots = bool(source.snapshot_every)
        if start:
            self._loader.load_state_dict(_decode(start.state))
        self._items: Iterator[Any] = iter(self._loader)
        self._ahead = self._take(self._cursor.steps)

    def reaches(self, known: Cursor) -> bool:
        """Reads up to `known`, and returns whether the samples were the same."""
        while self._cursor.steps < known.steps and not self._cursor.has_ended:
            self.next_chunk()
        return self._cursor.agrees_with(known)

    def next_chunk(self) -> Chunk:
        samples, (steps, digest, _, snapshot) = self._ahead, self._cursor
        if samples:
            steps, digest = steps + 1, samples_digest(samples, digest)
            self._samples_since_newest += len(samples)
            if self._is_snapshot_due(steps):
                snapshot, self._newest = self._newest, self._snapshot(steps, digest)
                self._samples_since_newest = 0
            self._ahead = self._take(steps)
            if steps == 1 and self._loader.num_workers > 1:
                _require_split_workers(samples, self._ahead)
        self._cursor = Cursor(steps, digest, not self._ahead, snapshot if self._ahead else None)
        return Chunk(samples, self._cursor)

    def _take(self, step: int) -> list[Any]:
        if self._source.partitions == 1:
            item: Any = next(self._items, [])
            samples: list[Any] = pickle.loads(item) if isinstance(item, bytes) else item
            return samples
        turns = self._source.turns(self._index, step)
        samples = list(itertools.islice(self._items, turns))
        if len(samples) < turns:
            self._items = iter(())  # Some iterators start over after their end.
            return [] if self._source.drop_last else samples
        return samples

    def _is_snapshot_due(self, steps: int) -> bool:
        return (
            self._takes_snapshots
            and self._samples_since_newest >= _VERIFIED_SAMPLES
            and steps % self._source.snapshot_every == 0
        )

    def _snapshot(self, steps: int, digest: str) -> Snapshot | None:
        state, tensors = self._loader.state_dict(), list[torch.Tensor]()
        try:
            tree = describe(state, "the loader's state", tensors)
        except TypeError as error:
            _log.warning("a newcomer will have to read the stream from its start: %s", error)
            self._takes_snapshots = False
            return None
        return Snapshot(steps, digest, json.dumps([tree, [memory_of(t).hex() for t in tensors]]))


def _decode(state: str) -> Any:
    (tree, contents), builder = json.loads(state), Builder((), None)
    value = builder.build(tree, None, "the loader's state")
    for tensor, content in zip(builder.tensors, contents, strict=True):
        if content:
            flat = torch.frombuffer(bytearray.fromhex(content), dtype=tensor.dtype)
            tensor.copy_(flat.view(tensor.shape))
    return value


def _require_split_workers(first: list[Any], second: list[Any]) -> None:
    """Raises if two workers began with the same batch, unless all its samples are equal."""
    is_varied = len({samples_digest([each]) for each in first}) > 1
    if is_varied and samples_digest(first) == samples_digest(second):
        raise ValueError(
            "each of the loader's workers reads the whole stream, which would repeat every sample:"
            " split it by get_worker_info(), or use at most one worker"
        )
