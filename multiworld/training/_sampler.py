"""Batches that depend only on the step, so that no failure skips or repeats a sample."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils import data

from multiworld._checks import large_integer
from multiworld.training._attempt import split


class _Position(NamedTuple):
    step: int
    part: int
    parts: int


class Sampler(data.Sampler[list[int]]):
    """A `batch_sampler` for a `DataLoader` that `Replicas.batches` runs.

    It holds no state to heal or save: the step says which epoch and batch are next.

    Args:
        dataset: The dataset, or its length.
        batch_size: The global one. Each process loads its share.
        shuffle: Whether every epoch has an order of its own.
        seed: Of those orders. It must be the same on all replicas.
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
        self._order = -1, torch.empty(0, device="cpu")
        self._start: _Position | None = None

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        whole, rest = divmod(self._samples, self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def global_batch(self, step: int) -> list[int]:
        """The indices that all replicas together train on in that step."""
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
            # Nothing can be collated from no samples, so one is loaded and then cut off.
            yield batch[split(len(batch), start.part, start.parts)] or batch[:1]

    def __repr__(self) -> str:
        return (
            f"Sampler({self._samples}, {self._batch_size}, shuffle={self._shuffle},"
            f" seed={self._seed}, drop_last={self._drop_last})"
        )


class Feed:
    """Lets a loader fetch ahead, and restarts it when it has fetched the wrong batches."""

    def __init__(self, loader: "data.DataLoader[Any]") -> None:
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, Sampler):
            raise TypeError("the loader's batch_sampler must be a multiworld.training.Sampler")
        if not getattr(loader, "in_order", True):
            raise ValueError("the loader must keep its batches in order")
        self.sampler, self._loader = sampler, loader
        self._batches: Iterator[Any] = iter(())
        self._next: _Position | None = None

    def fetch(self, step: int, part: int, parts: int) -> Any:
        position = _Position(step, part, parts)
        if position != self._next or step % len(self.sampler) == 0:
            self._batches = iter(())  # Its workers end before the new ones start.
            self.sampler._start = position
            try:
                self._batches = iter(self._loader)
            finally:
                self.sampler._start = None
        self._next = position._replace(step=step + 1)
        batch = next(self._batches)
        return batch if part < len(self.sampler.global_batch(step)) else _emptied(batch)


def _emptied(batch: Any) -> Any:
    """A collated batch of one sample, without it."""
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch[:0] if getattr(batch, "ndim", 0) else batch
    if len(batch) == 1 and not isinstance(batch[0], torch.Tensor | Mapping | list | tuple):
        return batch[:0]  # What cannot be stacked is collated as a list of samples.
    fields = [_emptied(each) for each in batch]
    return batch._make(fields) if hasattr(batch, "_make") else type(batch)(fields)
