"""One try at a step, as the code that averages gradients sees it."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch.utils.hooks import RemovableHandle

import multiworld as mw
from multiworld.training._configuration import Entries, NameOf


def split(total: int, index: int, count: int) -> slice:
    """One of `count` consecutive parts. The first ones take the remainder."""
    each, extra = divmod(total, count)
    start = index * each + min(index, extra)
    return slice(start, start + each + (index < extra))


def _rescale(tensor: torch.Tensor, factor: float) -> None:
    if factor == 0:
        tensor.zero_()  # The mean of no samples is NaN.
    elif factor != 1:
        tensor.mul_(factor)


def _zeroed(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def remove_hooks(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class Averager(Protocol):
    """Averages one model's gradients over the replicas. Users hold these, hence the names."""

    def _describe(self, name_of: NameOf) -> Entries:
        """All that decides which of its gradients are averaged with which of another replica."""

    def _begin_attempt(self) -> None:
        """An attempt begins, perhaps with other members."""

    def _finish_attempt(self) -> None:
        """The last chance to communicate before the vote."""

    def _forget_attempt(self) -> None:
        """The attempt is dropped."""

    def _unreduced_gradients(self) -> Iterable[torch.Tensor]:
        """What has been accumulated here and not yet weighted."""

    def _accumulating_parameters(self) -> Iterable[torch.Tensor]:
        """The tensors in whose gradients a backward accumulates."""

    def _averaged_parameters(self) -> set[int]:
        """The ids of the parameters whose gradients it has averaged in this attempt."""

    def _is_bypassed(self) -> bool:
        """Whether a backward of this attempt has run through its model after its last average."""


class Attempt:
    """Its weight turns the plain average of all processes' gradients into the batch's mean."""

    def __init__(self, world: mw.World) -> None:
        self._world = world
        self.averagers: list[Averager] = []
        self.is_open = False
        self._zeroing_hooks: list[RemovableHandle] = []  # See `_reweigh`.
        self.reset()

    def reset(self) -> None:
        remove_hooks(self._zeroing_hooks)
        self.batch_size, self._weight = 0, 1.0
        self.reductions = 0  # How many averages over the replicas have begun.
        self.digest = 0  # Of what they averaged, in which order.
        self.has_unaveraged = False  # As of the last call of `unaveraged`.
        self._unweighed: set[int] = set()  # Sizes of the batches that await a backward.
        self._confused: set[int] = set()  # Those that one backward took a single weight for.

    def begin(self) -> None:
        self.is_open = True
        self.reset()
        for each in self.averagers:
            each._begin_attempt()

    def finish(self) -> None:
        # Also if they divide alike now, or the first change of members would end the run.
        if self._confused:
            raise ValueError(
                f"batches of {sorted(self._confused)} samples were shared out for one backward,"
                " which can weight only one: follow each share() with its backward, and share out"
                " what is only evaluated under torch.no_grad()"
            )
        for each in self.averagers:
            each._finish_attempt()

    def record(self, *what: int) -> None:
        """Notes what is averaged. Two reductions of one size match even if they should not."""
        self.digest = zlib.crc32(repr(what).encode(), self.digest)

    def unaveraged(self, trained: Sequence[tuple[str, torch.Tensor]]) -> list[int]:
        """The indices of the parameters with gradients that were not averaged in this attempt."""
        averaged = set[int]().union(*(each._averaged_parameters() for each in self.averagers))
        indices = [
            index
            for index, (_, parameter) in enumerate(trained)
            if id(parameter) not in averaged and parameter.grad is not None
        ]
        self.has_unaveraged = bool(indices)
        return indices

    def is_bypassed(self) -> bool:
        return any(each._is_bypassed() for each in self.averagers)

    def forget(self) -> None:
        remove_hooks(self._zeroing_hooks)
        for each in self.averagers:
            each._forget_attempt()

    def share(self, total: int, index: int, count: int) -> slice:
        mine = split(total, index, count)
        if self.is_open and total:
            self.batch_size += total
            held = [gradient for each in self.averagers for gradient in each._unreduced_gradients()]
            if held:  # A backward has run, without averaging.
                self._unweighed.clear()
            if torch.is_grad_enabled():
                self._unweighed.add(total)
            elif self._unweighed:  # An evaluation, between another share and its backward.
                return mine
            self._reweigh((mine.stop - mine.start) * count / total, held)
        return mine

    def weigh(self, gradients: torch.Tensor) -> None:
        """Prepares them for a plain average."""
        if len(self._unweighed) > 1:
            self._confused |= self._unweighed
        self._unweighed.clear()
        _rescale(gradients, self._weight)

    def _reweigh(self, weight: float, held: list[torch.Tensor]) -> None:
        """Micro-batches may be split unlike each other, yet their sum is weighted only once."""
        remove_hooks(self._zeroing_hooks)
        if weight == self._weight:
            return
        if held and weight == 0:
            # A weight of zero would erase the held gradients, so the empty share's own are zeroed
            # instead. It has some if a term of the loss reads the parameters directly.
            self._zeroing_hooks += (
                parameter.register_hook(_zeroed)
                for each in self.averagers
                for parameter in each._accumulating_parameters()
                if parameter.requires_grad
            )
            return
        for gradient in held:
            _rescale(gradient, self._weight / weight)
        self._weight = weight

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        """Holds back an error of the broken world, since `commit()` will then say no."""
        try:
            yield
        except RuntimeError:  # Futures wrap what their callbacks raise.
            if not (self.is_open and self._world.error):
                raise
