"""Averages a vector over a world while the program goes on with its steps.

Only the program's thread issues the collectives, and all replicas do so at the same steps. So they
keep their order among any that the program issues itself.
"""

from collections.abc import Callable, Generator
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.training._diloco.quantization import BLOCK, dequantize, quantize

# Yields whenever it has started a collective that it needs next, and returns the sum.
_Sum = Generator[None, None, torch.Tensor]


def _start(collective: Callable[..., Any], world: mw.World, *tensors: object) -> dist.Work:
    work: dist.Work = collective(*tensors, group=world.group, async_op=True)
    return work


def _exact_sum(values: torch.Tensor, world: mw.World) -> _Sum:
    work = _start(dist.all_reduce, world, total := values.clone())
    yield
    work.wait()
    return total


def _quantized_sum(values: torch.Tensor, world: mw.World) -> _Sum:
    """Has each member add up one part in float32, so that a value is rounded only twice."""
    size = world.size
    padded = torch.nn.functional.pad(values, (0, -len(values) % (size * BLOCK)))
    sent = quantize(padded.view(size, len(padded) // (size * BLOCK), BLOCK))
    del padded
    work = _start(dist.all_to_all_single, world, parts := torch.empty_like(sent), sent)
    yield
    work.wait()
    work = _start(dist.all_gather, world, list(parts), quantize(dequantize(parts).sum(0)))
    yield
    work.wait()
    return dequantize(parts).flatten()[: len(values)]


class Exchange:
    """This member's part in one average. It keeps its values, so that it can start over.

    Args:
        contributes: If False, the values are zeros that do not count in the average.
    """

    def __init__(
        self, world: mw.World, values: torch.Tensor, contributes: bool, is_quantized: bool
    ) -> None:
        self._world, self._values, self._contributes = world, values, contributes
        has_blocks = is_quantized and len(values) > 0
        self._sum, self._phases = (_quantized_sum, 2) if has_blocks else (_exact_sum, 1)
        self.reset()

    def reset(self) -> None:
        """Forgets all communication, since the members may have changed."""
        # The generator must not refer to this object, since a cycle would keep the tensors alive.
        self._run = _average(self._sum, self._values, self._contributes, self._world)
        self._started = 0  # How many phases have started.
        self._is_broken = False

    def advance(self, fraction: float) -> None:
        """Starts the phases that are due once that fraction of the round has passed.

        Only `finish` reports a failure, so that the steps until then are not disturbed.
        """
        due = min(1 + int(fraction * self._phases), self._phases)
        try:
            while not self._is_broken and self._started < due:
                next(self._run)
                self._started += 1
        except mw.BrokenWorldError:
            self._is_broken = True

    def finish(self) -> torch.Tensor | None:
        """Returns the average, or None if no member has contributed."""
        if self._is_broken:
            raise mw.BrokenWorldError("an average failed", self._world.name, self._world.epoch)
        try:
            while True:
                next(self._run)
        except StopIteration as stop:
            average: torch.Tensor | None = stop.value
            return average


def _average(
    add_up: Callable[[torch.Tensor, mw.World], _Sum],
    values: torch.Tensor,
    contributes: bool,
    world: mw.World,
) -> Generator[None, None, torch.Tensor | None]:
    # The count comes first and is on the CPU, where a peer's different call is noticed at once.
    count = torch.tensor([contributes], dtype=torch.int64, device="cpu")
    work = _start(dist.all_reduce, world, count)
    total = yield from add_up(values, world)
    work.wait()
    return total.div_(int(count)) if count > 0 else None
