"""One try at a step, as the code that averages gradients sees it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

import multiworld as mw


def split(total: int, index: int, count: int) -> slice:
    """One of `count` consecutive parts. The first ones take the remainder."""
    each, extra = divmod(total, count)
    start = index * each + min(index, extra)
    return slice(start, start + each + (index < extra))


def rescale(tensor: torch.Tensor, factor: float) -> None:
    if factor == 0:
        tensor.zero_()  # The mean of no samples is NaN.
    elif factor != 1:
        tensor.mul_(factor)


class Averager(Protocol):
    """Averages one model's gradients over the replicas. Users hold these, hence the names."""

    def _begin_attempt(self) -> None:
        """An attempt begins, perhaps with other members."""

    def _finish_attempt(self) -> None:
        """The last chance to communicate before the vote."""

    def _forget_attempt(self) -> None:
        """The attempt is dropped."""

    def _unreduced_gradients(self) -> Iterable[torch.Tensor]:
        """What has been accumulated here and not yet weighted."""


class Attempt:
    """`weight` turns the plain average of all processes' gradients into the mean over the batch."""

    def __init__(self, world: mw.World) -> None:
        self._world = world
        self.averagers: list[Averager] = []
        self.is_open = False
        self.batch_size = 0
        self.weight = 1.0

    def begin(self) -> None:
        self.is_open, self.batch_size, self.weight = True, 0, 1.0
        for each in self.averagers:
            each._begin_attempt()

    def finish(self) -> None:
        for each in self.averagers:
            each._finish_attempt()

    def forget(self) -> None:
        for each in self.averagers:
            each._forget_attempt()

    def share(self, total: int, index: int, count: int) -> slice:
        mine = split(total, index, count)
        if self.is_open and total:
            self.batch_size += total
            self._reweigh((mine.stop - mine.start) * count / total)
        return mine

    def _reweigh(self, weight: float) -> None:
        """Micro-batches may be split unlike each other, yet their sum is weighted only once."""
        if weight == self.weight:
            return
        held = [gradient for each in self.averagers for gradient in each._unreduced_gradients()]
        if held and weight == 0:
            return  # An empty share adds nothing to them.
        for gradient in held:
            rescale(gradient, self.weight / weight)
        self.weight = weight

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        """Holds back an error of the broken world, since `commit()` will then say no."""
        try:
            yield
        except RuntimeError:  # Futures wrap what their callbacks raise.
            if not (self.is_open and self._world.error):
                raise
