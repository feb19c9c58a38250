"""The loaders that Lightning's loops get in place of the program's own."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils import data

from multiworld.integrations._micro_batches import Layout, Order, is_stream, loader_like
from multiworld.integrations.lightning import _private
from multiworld.integrations.lightning._refusals import refusal
from multiworld.training._loaders import stateful_class, worker_options

_Loader = data.DataLoader[Any]


class StandIn:
    """Yields `batches()`, and has the settings of `loader`, which hooks may read."""

    def __init__(
        self, loader: _Loader, length: int | None, batches: Callable[[], Iterator[Any]]
    ) -> None:
        self.loader, self._length, self._batches = loader, length, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the stream has no length")
        return self._length

    def __getattr__(self, name: str) -> Any:
        # The step determines the position, so Lightning must not save the loader's own.
        if name == "loader" or name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)


def length_of(loader: _Loader) -> int | None:
    return None if is_stream(loader) and not isinstance(loader.dataset, Sized) else len(loader)


def is_ordinary(loader: object) -> bool:
    """Returns whether a new `DataLoader` with the same settings gives the same batches."""
    if not isinstance(loader, data.DataLoader):
        return False
    return type(loader).__iter__ is (stateful_class(loader) or data.DataLoader).__iter__


def is_divided(loader: object) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return isinstance(sampler, data.DistributedSampler)


def undivided(loader: _Loader) -> _Loader:
    """Returns a loader over all the evaluation data, if the program has divided them by rank."""
    if not is_divided(loader):
        return loader
    if loader.batch_size is None:
        raise refusal("a DistributedSampler inside a batch sampler", "give it all the data")
    return loader_like(loader, batch_size=loader.batch_size, drop_last=loader.drop_last)


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))  # `seed_everything` sets it.


def stock_order(trainer: Trainer, loader: _Loader) -> Order | None:
    """Returns the batches of Lightning's `DistributedSampler`, without the samples that it repeats.

    Returns None for a loader whose own sampler gives the order.
    """
    if is_stream(loader) or loader.batch_size is None:
        return None
    sampler, devices = loader.sampler, trainer.world_size
    size, count = loader.batch_size * devices, len(loader.dataset)  # type: ignore[arg-type]
    shuffle = not trainer.overfit_batches  # type: ignore[attr-defined]
    seed, used = global_seed(), count
    is_standard = type(sampler) in (data.RandomSampler, data.SequentialSampler)
    if type(sampler) is data.DistributedSampler:
        seed, shuffle = sampler.seed, sampler.shuffle
        used -= count % devices if sampler.drop_last else 0
    elif not (is_standard and _private.replaces_samplers(trainer)):
        return None
    used -= used % size if loader.drop_last else 0

    def order(epoch: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(seed + epoch)
        indices = torch.randperm(count, generator=generator).tolist() if shuffle else range(count)
        rounds = data.BatchSampler(indices[:used], size, drop_last=False)
        return [each[first::devices] for each in rounds for first in range(min(devices, len(each)))]

    return order


def rounds_per_epoch(loader: _Loader, order: Order | None, devices: int) -> int | None:
    """Returns how many batches each of the initial devices has in an epoch."""
    if (count := len(order(0)) if order else length_of(loader)) is None:
        return None
    drop_last = loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)
    return count // devices if drop_last else math.ceil(count / devices)


class _FirstSamples(data.IterableDataset[Any]):
    """The start of a stream. A loader's workers take turns, each with the samples of one step."""

    def __init__(self, stream: Any, count: int, per_step: int) -> None:
        self._stream, self._count, self._per_step = stream, count, per_step

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        info = data.get_worker_info()
        starts = range(0, self._count, self._per_step)
        own = starts[info.id :: info.num_workers] if info else starts
        count = sum(min(self._per_step, self._count - start) for start in own)
        return itertools.islice(self._stream, count)


def shortened_stream(loader: _Loader, rounds: int, layout: Layout) -> _Loader:
    """Returns a loader whose epoch ends after that many batches for each device."""
    size = loader.batch_size or 1
    stream = _FirstSamples(loader.dataset, rounds * layout.devices * size, layout.per_step * size)
    options: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    return data.DataLoader(
        stream, collate_fn=loader.collate_fn, **options, **worker_options(loader)
    )
