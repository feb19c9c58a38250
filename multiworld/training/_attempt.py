"""One attempt at a step, and the interface between it and the DDP and HSDP wrappers."""

import contextlib
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

import multiworld as mw
from multiworld._c10d.private.training.group import PythonGroup
from multiworld.training._configuration import Entries, NameOf


def split(total: int, index: int, count: int) -> slice:
    """Returns part `index` of `count` consecutive parts. The first parts take the remainder."""
    each, extra = divmod(total, count)
    start = index * each + min(index, extra)
    return slice(start, start + each + (index < extra))


def _rescale(tensor: torch.Tensor, factor: float) -> None:
    if factor == 0:
        tensor.zero_()  # A mean over no samples is NaN, which multiplying would keep.
    elif factor != 1:
        tensor.mul_(factor)


def _zeroed(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def remove_hooks(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class Averager(Protocol):
    """Averages a model's gradients. The methods are private because users hold the DDP wrapper."""

    def _describe(self, name_of: NameOf) -> Entries:
        """Yields the configuration that decides which gradients are averaged with which."""

    def _begin_attempt(self) -> None:
        """Prepares for an attempt. The members may have changed since the last one."""

    def _finish_attempt(self) -> None:
        """Runs any communication that must precede the vote."""

    def _discard_attempt(self) -> None:
        """Frees what a dropped attempt has accumulated."""

    def _unreduced_gradients(self) -> Iterable[torch.Tensor]:
        """Returns the gradients that have accumulated locally and are not weighted yet."""

    def _accumulating_parameters(self) -> Iterable[torch.Tensor]:
        """Returns the tensors whose `grad` a backward accumulates into."""

    def _averaged_parameters(self) -> set[int]:
        """Returns the ids of the parameters whose gradients this attempt has averaged."""

    def _is_bypassed(self) -> bool:
        """Returns whether a backward has run through the model since its last average."""


class Attempt:
    """Weights the gradients of the current attempt, and records which of them are averaged.

    Shares of a batch may be uneven, so each process scales its gradients by the relative size of
    its share. The plain average over all processes is then the mean over the batch.
    """

    def __init__(self, world: mw.World) -> None:
        self.world = world
        self.averagers: list[Averager] = []
        self.is_open = False
        # The data positions of the processes that average their gradients, unless all do.
        self.averaged_with: range | None = None
        self._zeroing_hooks: list[RemovableHandle] = []  # See `_set_weight`.
        self.reset()

    def reset(self) -> None:
        remove_hooks(self._zeroing_hooks)
        self.batch_size, self._weight = 0, 1.0
        self.data = 0  # A digest of the global batch, if `batches()` has loaded it.
        self.reductions = 0  # How many averages over the replicas have started.
        self.digest = 0  # Identifies what they averaged, and in which order.
        self.waited = 0.0  # The seconds for which the host has waited for averages.
        self.has_unaveraged = False  # Set by `find_unaveraged`.
        self._pending_sizes: set[int] = set()  # The sizes of the batches that await a backward.
        self._conflicting_sizes: set[int] = set()  # Different sizes that shared one backward.

    def begin(self) -> None:
        self.is_open = True
        self.reset()
        for each in self.averagers:
            each._begin_attempt()

    def finish(self) -> None:
        # Raise even if the weights happen to be equal: with other members they would not be.
        if self._conflicting_sizes:
            raise ValueError(
                f"batches of {sorted(self._conflicting_sizes)} samples were shared out for one"
                " backward, which can weight only one: follow each share() with its backward, and"
                " share out what is only evaluated under torch.no_grad()"
            )
        for each in self.averagers:
            each._finish_attempt()

    def discard(self) -> None:
        remove_hooks(self._zeroing_hooks)
        for each in self.averagers:
            each._discard_attempt()

    def record(self, *identifiers: int) -> None:
        """Adds to the digest. The backend cannot tell apart two reductions of the same size."""
        self.digest = zlib.crc32(repr(identifiers).encode(), self.digest)

    def find_unaveraged(self, trained: Sequence[tuple[str, torch.Tensor]]) -> list[int]:
        """Returns the indices of the parameters whose gradients this attempt has not averaged."""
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

    def share(self, total: int, index: int, count: int) -> slice:
        """Returns this process's share of a batch, and sets the weight for the next backward."""
        mine = split(total, index, count)
        self.weigh(mine.stop - mine.start, total, count)
        return mine

    def weigh(self, own: int, total: int, count: int) -> None:
        """Sets the weight for `own` samples, of a batch of `total` that `count` processes share."""
        if self.is_open and total:
            self.batch_size += total
            unreduced = [grad for each in self.averagers for grad in each._unreduced_gradients()]
            if unreduced:  # The earlier batches have had their backward, without an average.
                self._pending_sizes.clear()
            if torch.is_grad_enabled():
                self._pending_sizes.add(total)
            elif self._pending_sizes:  # An evaluation must not change a pending batch's weight.
                return
            if group := self.averaged_with:
                first, last = split(total, group[0], count), split(total, group[-1], count)
                total, count = max(last.stop - first.start, 1), len(group)
            self._set_weight(own * count / total, unreduced)

    def scale(self, weight: float) -> None:
        """Sets the weight for the next backward directly, instead of by a share of a batch."""
        if weight != self._weight:
            unreduced = [grad for each in self.averagers for grad in each._unreduced_gradients()]
            self._set_weight(weight, unreduced)

    def apply_weight(self, gradients: torch.Tensor) -> None:
        """Scales the gradients in place, just before they are averaged."""
        if len(self._pending_sizes) > 1:
            self._conflicting_sizes |= self._pending_sizes
        self._pending_sizes.clear()
        _rescale(gradients, self._weight)

    def _set_weight(self, weight: float, unreduced: list[torch.Tensor]) -> None:
        """Rescales earlier micro-batches' gradients, since only the last weight will be applied."""
        remove_hooks(self._zeroing_hooks)
        if weight == self._weight:
            return
        if unreduced and weight == 0:
            # A weight of zero would erase those gradients, so zero the empty share's own instead.
            # An empty share has gradients if a term of the loss reads the parameters directly.
            self._zeroing_hooks += (
                parameter.register_hook(_zeroed)
                for each in self.averagers
                for parameter in each._accumulating_parameters()
                if parameter.requires_grad
            )
            return
        for gradient in unreduced:
            _rescale(gradient, self._weight / weight)
        self._weight = weight

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        """Suppresses the errors of a broken world, which `commit()` reports by returning False."""
        began = time.perf_counter()
        try:
            yield
        except RuntimeError:  # A future wraps the errors of its callbacks in this type.
            if not (self.is_open and self.world.error):
                raise
        finally:
            self.waited += time.perf_counter() - began


class AttemptGroup(PythonGroup):
    """The base of the groups given to DDP and FSDP2. Its rank and size follow the world's."""

    def __init__(self, attempt: Attempt) -> None:
        self._world, self._attempt = attempt.world, attempt
        super().__init__()

    def rank(self) -> int:
        return self._world.rank

    def size(self) -> int:
        return self._world.size

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        with self._attempt.tolerating_failure():
            dist.all_reduce(tensor, op, self._world.group)
