"""The loop of `Replicas.batches`, which gives each attempt its share of the step's batch."""

import contextlib
import math
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from multiworld._checks import large_integer
from multiworld.training._attempt import Attempt
from multiworld.training._loaders import with_sampler
from multiworld.training._quorum import Quorum
from multiworld.training._readers import Busy
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._sampler import Prefetcher
from multiworld.training._startup import leaving_on_error
from multiworld.training._state import State
from multiworld.training._stream import Stream, total_steps


class Loop(NamedTuple):
    """The methods of `Replicas` that a loop over batches calls."""

    steps: Callable[[Callable[[], float]], Generator[int, None, None]]
    commit: Callable[[], bool]
    busy: Busy
    data_position: Callable[[], tuple[int, int]]


class Batches:
    def __init__(
        self, shards: ReplicaGroup, quorum: Quorum, state: State, attempt: Attempt
    ) -> None:
        self._shards, self._quorum, self._state, self._attempt = shards, quorum, state, attempt
        self._stream: Stream | None = None  # Kept, so that another loop need not find its place.
        self._splits_streams = True

    def keep_streams_whole(self) -> None:
        """Has every process read all of a stream, since partitions communicate in every step."""
        if self._stream is not None:
            raise RuntimeError("call diloco() before batches()")
        self._splits_streams = False

    def iterate(
        self, loop: Loop, loader: "data.DataLoader[Any]", epochs: int | None, partitions: int | None
    ) -> Iterator[Any]:
        count = math.inf if epochs is None else large_integer("epochs", epochs)
        # With a `Sampler`, the loader may be any iterable that has it as its `batch_sampler`.
        if not (
            isinstance(loader, data.DataLoader) and isinstance(loader.dataset, data.IterableDataset)
        ):
            if partitions is not None:
                raise ValueError("only a loader over an IterableDataset has partitions")
            prefetcher = Prefetcher(with_sampler(loader))
            self._require_only_source(repr(prefetcher.sampler))
            return self._sampled(loop, prefetcher, count)
        if not self._splits_streams:
            if partitions not in (None, 1):
                raise ValueError(
                    f"partitions must be 1 after diloco(), not {partitions!r}: the readers of"
                    " several would have to communicate in every step"
                )
            partitions = 1
        stream = Stream(loader, partitions, self._attempt.world, self._shards, self._quorum)
        self._require_only_source(stream.source.layout)
        if self._stream is None or self._stream.loader is not loader:
            self._stream = stream
        return self._streamed(loop, self._stream, count)

    def _require_only_source(self, source: str) -> None:
        if (first := self._state.settings.setdefault("the sampler", source)) != source:
            raise ValueError(
                f"this run's steps are those of {first}, so {source} would skip samples: for"
                " several phases, use steps() and share()"
            )

    def _sampled(self, loop: Loop, prefetcher: Prefetcher, epochs: float) -> Iterator[Any]:
        sampler, attempt = prefetcher.sampler, self._attempt
        # Without `closing`, the traceback of a loader's error would keep the attempt open.
        with contextlib.closing(loop.steps(lambda: epochs * len(sampler))) as steps:
            for step in steps:
                indices = sampler.global_batch(step)
                attempt.share(len(indices), *loop.data_position())
                # The samples may be augmented at random, so only their indices are compared.
                attempt.data = zlib.crc32(repr(indices).encode()) + 1
                yield prefetcher.fetch(step, *loop.data_position())

    def _streamed(self, loop: Loop, stream: Stream, epochs: float) -> Iterator[Any]:
        tracker, attempt = self._state.stream, self._attempt
        with contextlib.closing(loop.steps(lambda: total_steps(tracker.latest, epochs))) as steps:
            for step in steps:
                rank, size = loop.data_position()
                with self._shards.in_lockstep(), leaving_on_error(attempt.world):
                    position, share = stream.fetch(
                        tracker.position, step, epochs, (rank, size), loop.busy
                    )
                if share is None:
                    tracker.move_to(position)
                    self._quorum.abort("the stream has no batch for this attempt")
                    loop.commit()
                    continue
                attempt.weigh(len(share.samples), share.batch_size, size)
                attempt.data = share.digest
                tracker.propose(position)
                yield stream.collate(share.samples)
        stream.readers.close()
