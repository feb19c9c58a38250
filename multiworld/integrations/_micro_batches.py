"""Cuts a step's global batch into the micro-batches of the stock framework, and loads them.

A run that began with n replicas divides its data as the framework would for n *devices*, however
many replicas are alive. In each step, each device has one micro-batch for every round of gradient
accumulation. Replicas divide the micro-batches and never cut one, so the gradient is the stock
run's for any loss, and a survivor needs no more memory than before.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils import data

from multiworld.training._loaders import worker_options

# Returns the indices of each micro-batch of an epoch: round by round, and device by device.
Order = Callable[[int], Sequence[Sequence[Any]]]


class MicroBatch(NamedTuple):
    inputs: Any  # What the loader's `collate_fn` has returned.
    number: int  # Within the step.
    device: int
    # The fraction of its round's samples that it holds. 0 marks a stand-in, which a replica without
    # a micro-batch runs in order to take part in DDP's reductions.
    fraction: float


class Place(NamedTuple):
    epoch: int
    steps_before: int  # Within the epoch.
    is_last: bool


class Layout(NamedTuple):
    devices: int
    accumulation: int
    seed: int
    has_buffers: bool = False

    @property
    def per_step(self) -> int:
        return self.devices * self.accumulation

    def seed_for(self, *key: object) -> int:
        return zlib.crc32(repr((self.seed, *key)).encode())

    def numbers(self, count: int, rank: int, size: int) -> Sequence[int]:
        """Returns which of a step's `count` micro-batches a replica runs.

        The model keeps the buffers of rank 0, so that replica gets all those of device 0.
        """
        if size == self.devices or not self.has_buffers:
            return range(rank, count, size)
        first, others = range(0, count, self.devices), [n for n in range(count) if n % self.devices]
        extra = max(math.ceil(count / size) - len(first), 0)
        return others[extra + rank - 1 :: size - 1] if rank else sorted([*first, *others[:extra]])

    def load(
        self, step: int, sizes: Sequence[int], rank: int, size: int, load: Callable[[int], Any]
    ) -> list[MicroBatch]:
        """Loads one replica's micro-batches of a step, whose numbers of samples are `sizes`."""
        batches, numbers = [], self.numbers(len(sizes), rank, size)
        for number in numbers or [0]:
            device = number % self.devices
            in_round = sum(sizes[number - device : number - device + self.devices])
            fraction = sizes[number] / in_round if numbers else 0
            torch.default_generator.manual_seed(self.seed_for("load", step, number))
            batches.append(MicroBatch(load(number), number, device, fraction))
        return batches


class Source(Protocol):
    def load(self, step: int, rank: int, size: int) -> tuple[list[MicroBatch], int]:
        """Returns that replica's micro-batches, and the number of all in the step."""

    def place(self, step: int) -> Place:
        """For a stream, `step` must be the one that was prepared or run last."""


def is_stream(loader: "data.DataLoader[Any]") -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def loader_like(loader: "data.DataLoader[Any]", **options: Any) -> "data.DataLoader[Any]":
    """Returns a loader with the dataset and the settings of `loader`, except for `options`."""
    own = {name: getattr(loader, name) for name in ("collate_fn", "pin_memory")}
    return data.DataLoader(loader.dataset, **own | worker_options(loader) | options)


def default_order(loader: "data.DataLoader[Any]", seed: int) -> Order:
    """Follows the loader's own sampler, and makes its order depend on the epoch alone."""
    batches: Any = loader.batch_sampler
    if batches is None:
        raise ValueError("the loader needs a batch_size or a batch_sampler")
    sampler = getattr(batches, "sampler", None)
    generator = getattr(sampler, "generator", None)
    own_seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None

    def order(epoch: int) -> list[list[Any]]:
        for each in batches, sampler:
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        if generator is not None and own_seed is not None:
            generator.manual_seed((own_seed + epoch) % 2**64)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + epoch)
            return [list(each) for each in batches]

    return order


class IndexedSource:
    """Loads ahead from an indexed dataset, and restarts when a step repeats or members change."""

    def __init__(
        self,
        loader: "data.DataLoader[Any]",
        layout: Layout,
        order: Order | None,
        compare: Callable[[int], None],
    ) -> None:
        self._layout, self._compare = layout, compare
        self._order = order or default_order(loader, layout.seed)
        self._drop_last = getattr(loader.batch_sampler, "drop_last", False)
        self._epoch, self.indices = 0, self._batches_of(0)
        self.steps_per_epoch = math.ceil(len(self.indices) / layout.per_step)
        if not self.steps_per_epoch:
            raise ValueError(f"the training data have no batch for {layout.devices} devices")
        self._planned: list[Sequence[Any]] = []  # This replica's, until the end of the epoch.
        self._generator = torch.Generator()
        self._loader = loader_like(
            loader,
            batch_sampler=self._planned,
            persistent_workers=loader.persistent_workers,
            generator=self._generator,
        )
        self._fetched: Iterator[Any] = iter(())
        self._next: tuple[int, int, int] | None = None

    def place(self, step: int) -> Place:
        epoch, index = divmod(step, self.steps_per_epoch)
        return Place(epoch, index, index + 1 == self.steps_per_epoch)

    def load(self, step: int, rank: int, size: int) -> tuple[list[MicroBatch], int]:
        epoch, index, _ = self.place(step)
        if (step, rank, size) != self._next or index == 0:
            self._restart(epoch, index, rank, size)
        self._next = step + 1, rank, size
        batches = self._step(index)
        self._compare(zlib.crc32(repr(batches).encode()))
        sizes = list(map(len, batches))
        return self._layout.load(step, sizes, rank, size, lambda _: next(self._fetched)), len(sizes)

    def _batches_of(self, epoch: int) -> Sequence[Sequence[Any]]:
        batches = self._order(epoch)
        surplus = len(batches) % self._layout.devices if self._drop_last else 0
        return batches[: len(batches) - surplus]

    def _step(self, index: int) -> Sequence[Sequence[Any]]:
        count = self._layout.per_step
        return self.indices[index * count : (index + 1) * count]

    def _restart(self, epoch: int, first: int, rank: int, size: int) -> None:
        self._fetched = iter(())  # This ends the old workers before the new ones start.
        if epoch != self._epoch:
            self._epoch, self.indices = epoch, self._batches_of(epoch)
        if math.ceil(len(self.indices) / self._layout.per_step) != self.steps_per_epoch:
            raise ValueError(
                f"epoch {epoch} has another number of steps than the first, which had"
                f" {self.steps_per_epoch}: a step must determine its epoch"
            )
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        steps = map(self._step, range(first, self.steps_per_epoch))
        numbers = self._layout.numbers
        self._planned[:] = [
            each[n] for each in steps for n in numbers(len(each), rank, size) or [0]
        ]
        self._generator.manual_seed(self._layout.seed_for("workers", epoch, first, rank))
        self._fetched = iter(self._loader)


def stream_loader(loader: "data.DataLoader[Any]", layout: Layout) -> "data.DataLoader[Any]":
    """Returns a loader of each step's samples, which are not collated yet."""
    if loader.batch_size is None:
        raise ValueError("the loader of an IterableDataset needs a batch_size")
    return loader_like(
        loader,
        batch_size=loader.batch_size * layout.per_step,
        drop_last=loader.drop_last,
        collate_fn=list,
        pin_memory=False,
    )


class StreamSource:
    """Every replica reads the whole stream, and collates its own micro-batches."""

    def __init__(
        self,
        loader: "data.DataLoader[Any]",
        layout: Layout,
        samples: Callable[[], list[Any]],
        position: Callable[[], Any],
    ) -> None:
        self._loader, self._layout = loader, layout
        self._samples, self._position = samples, position

    def place(self, step: int) -> Place:
        position = self._position()
        if position is None:
            return Place(0, step, False)
        if step < position.first_step:  # A skip has moved the stream on to the next epoch.
            return Place(position.epoch - 1, 0, True)
        return Place(position.epoch, step - position.first_step, position.end_step == step + 1)

    def load(self, step: int, rank: int, size: int) -> tuple[list[MicroBatch], int]:
        loader, samples = self._loader, self._samples()
        batches = list(data.BatchSampler(samples, loader.batch_size or 1, drop_last=False))
        sizes = list(map(len, batches))
        mine = self._layout.load(step, sizes, rank, size, lambda n: loader.collate_fn(batches[n]))
        return mine, len(sizes)
