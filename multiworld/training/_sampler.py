"""Batches that depend only on the step, so that no failure skips or repeats a sample."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils import data

from multiworld._checks import large_integer
from multiworld.training._attempt import split


class _Position(NamedTuple):
    step: int
    rank: int  # Among the `size` processes that divide the batch.
    size: int


class Sampler(data.Sampler[list[int]]):
    """A `batch_sampler` for a `DataLoader` that `Replicas.batches` runs.

    It has no state to heal or save, since the step number determines the epoch and the batch.

    Args:
        dataset: The dataset, or its length.
        batch_size: The global batch size. Each process loads only its share.
        shuffle: Whether to shuffle the samples anew in every epoch.
        seed: The seed for shuffling. It must be the same on all replicas.
        drop_last: Whether to leave out an epoch's last batch if it is short.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        samples = len(dataset) if isinstance(dataset, Sized) else dataset
        self._batch_size = large_integer("batch_size", batch_size, lowest=1)
        fewest = self._batch_size if drop_last else 1
        self._samples = large_integer("the dataset's length", samples, lowest=fewest)
        self._seed = large_integer("seed", seed)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._order = -1, torch.empty(0, device="cpu")  # The last epoch used, and its permutation.
        self._start: _Position | None = None  # Set only while `Prefetcher` starts the loader.

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        full, rest = divmod(self._samples, self._batch_size)
        return full + (rest > 0 and not self._drop_last)

    def global_batch(self, step: int) -> list[int]:
        """Returns the indices that all replicas together train on in that step."""
        epoch, index = divmod(large_integer("step", step), len(self))
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._samples)
        if not self._shuffle:
            return list(range(start, stop))
        if self._order[0] != epoch:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            self._order = epoch, torch.randperm(self._samples, generator=generator, device="cpu")
        return self._order[1][start:stop].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        if self._start is None:
            raise RuntimeError("iterate over replicas.batches(loader), not over the loader itself")
        return self._rest_of_epoch(self._start)

    def _rest_of_epoch(self, start: _Position) -> Iterator[list[int]]:
        for step in range(start.step, (start.step // len(self) + 1) * len(self)):
            batch = self.global_batch(step)
            # An empty share cannot be collated, so it loads one sample that `Prefetcher` removes.
            yield batch[split(len(batch), start.rank, start.size)] or batch[:1]

    def __repr__(self) -> str:
        return (
            f"Sampler({self._samples}, {self._batch_size}, shuffle={self._shuffle},"
            f" seed={self._seed}, drop_last={self._drop_last})"
        )


def require_order(loader: "data.DataLoader[Any]") -> None:
    if not getattr(loader, "in_order", True):
        raise ValueError("the loader must keep its batches in order")


class Prefetcher:
    """Lets a loader fetch ahead, and restarts it when a step repeats or the members change."""

    def __init__(self, loader: "data.DataLoader[Any]") -> None:
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, Sampler):
            raise TypeError(
                "the loader's batch_sampler must be a multiworld.training.Sampler, unless it is a"
                " DataLoader over an IterableDataset, or a StatefulDataLoader"
            )
        require_order(loader)
        self.sampler, self._loader = sampler, loader
        self._batches: Iterator[Any] = iter(())
        self._next: _Position | None = None

    def fetch(self, step: int, rank: int, size: int) -> Any:
        position = _Position(step, rank, size)
        if position != self._next or step % len(self.sampler) == 0:
            self._batches = iter(())  # This ends the old workers before the new ones start.
            self.sampler._start = position
            try:
                self._batches = iter(self._loader)
            finally:
                self.sampler._start = None
        self._next = position._replace(step=step + 1)
        batch = next(self._batches)
        return batch if rank < len(self.sampler.global_batch(step)) else emptied(batch)


def emptied(batch: Any) -> Any:
    """Removes the sample from a collated batch of one, and keeps the batch's structure."""
    if isinstance(batch, Mapping):
        return {key: emptied(value) for key, value in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch[:0] if getattr(batch, "ndim", 0) else batch
    if len(batch) == 1 and not isinstance(batch[0], torch.Tensor | Mapping | list | tuple):
        return batch[:0]  # Values that cannot be stacked are collated as a list of samples.
    fields = [emptied(each) for each in batch]
    return batch._make(fields) if hasattr(batch, "_make") else type(batch)(fields)
