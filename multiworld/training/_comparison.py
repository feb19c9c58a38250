"""Numbers that stand for a replica's weights and gradients, and their comparison between replicas.

Replicas on different hardware round differently, so the comparison has a tolerance. It needs only
the greatest and the least of each number, which one all_reduce with MAX yields.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from multiworld._codec.manifest import local_shard

# In each step, this many parameters are sampled, at this many elements each.
_PARAMETERS, _ELEMENTS = 2, 8

# A change of weights may differ by this fraction of the greatest change in its sample.
_CHANGE_TOLERANCE = 0.1
# A gradient's norm and sum may differ by this fraction of their size.
_GRADIENT_TOLERANCE = 1e-3
# Either may also differ by this many units in the last place.
_ROUNDING = 4

POSITIONS = 128  # `position` is always below it.
_ABSENT = -math.inf  # It loses every MAX.


def _sortable(bits: Iterable[int]) -> list[int]:
    """Turns the bits of doubles into integers that sort as the doubles do, and back."""
    return [each if each >= 0 else each ^ (2**63 - 1) for each in bits]


class Reading(NamedTuple):
    """One number on this replica. It takes no part in the comparison unless it is finite."""

    name: str = ""  # Of the parameter.
    value: float = math.nan
    tolerance: float = 0


class Difference(NamedTuple):
    name: str
    position: int  # Of this replica's value, from 1 at the least. It is 0 if there is none.
    excess: float  # The spread over the tolerance.


def encode(readings: Sequence[Reading]) -> list[int]:
    """For an all_reduce with MAX. With the greatest tolerance, all reach the same conclusion."""
    numbers: list[float] = []
    for _, value, tolerance in readings:
        numbers += (value, -value, tolerance) if math.isfinite(value + tolerance) else [_ABSENT] * 3
    return _sortable(array("q", array("d", numbers).tobytes()))


def differences(readings: Sequence[Reading], reduced: Sequence[int]) -> list[Difference | None]:
    """For each reading, how the replicas differ in it, if by more than rounding explains."""
    numbers = array("d", array("q", _sortable(reduced)).tobytes())
    found: list[Difference | None] = []
    for index, (name, own, _) in enumerate(readings):
        most, minus_least, tolerance = numbers[3 * index : 3 * index + 3]
        if (spread := most + minus_least) > tolerance:
            fraction = (own + minus_least) / spread
            position = 1 + round(fraction * (POSITIONS - 2)) if 0 <= fraction <= 1 else 0
            found.append(Difference(name, position, spread / (tolerance or math.ulp(0))))
        else:
            found.append(None)
    return found


def greatest(found: Sequence[Difference | None]) -> Difference | None:
    return max(filter(None, found), key=lambda each: each.excess, default=None)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _rounding(tensor: torch.Tensor) -> float:
    return _ROUNDING * torch.finfo(tensor.dtype).eps


def gradient_readings(parameters: Sequence[tuple[str, torch.Tensor]]) -> list[Reading]:
    """The norm and the sum of each gradient. A missing one counts as zero."""
    pending = []
    for name, parameter in parameters:
        gradient = parameter.grad
        gradient = (
            torch.zeros(1, device="cpu") if gradient is None else _real(local_shard(gradient))
        )
        wide = torch.promote_types(gradient.dtype, torch.float32)
        pair = torch.linalg.vector_norm(gradient, dtype=wide), gradient.sum(dtype=wide)
        pending.append((name, torch.stack(pair), max(_GRADIENT_TOLERANCE, _rounding(gradient))))
    readings = []
    for name, stacked, fraction in pending:  # Apart, so that the host waits for a GPU only once.
        norm, total = stacked.tolist()
        readings += [Reading(name, each, fraction * (norm + abs(total))) for each in (norm, total)]
    return readings


def _sample(parameter: torch.Tensor) -> torch.Tensor | None:
    """A copy of some evenly spaced elements, chosen by shape alone since layouts may differ."""
    tensor = local_shard(parameter)
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return None
    if not (tensor := _real(tensor)).is_floating_point() or not tensor.numel():
        return None
    while tensor.ndim > 1:
        tensor = tensor.diagonal() if min(tensor.shape[:2]) > 1 else tensor.flatten(0, 1)
    stride = max(tensor.numel() // _ELEMENTS, 1)
    return tensor.reshape(-1)[: stride * _ELEMENTS : stride].clone()


class DriftDetector:
    """Finds replicas whose weights change differently, whatever the reason.

    It compares one step's change and not the weights, in which rounding errors add up. Each step
    samples other parameters.
    """

    def __init__(self) -> None:
        self._step = -1
        self._before: list[tuple[str, torch.Tensor, torch.Tensor | None]] = []
        self._changes: list[tuple[str, torch.Tensor | None, torch.Tensor | None]] = []

    def observe(self, step: int, parameters: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Samples the weights that a step's gradients belong to.

        Earlier they may rightly differ: one replica may have merged LoRA adapters to evaluate.
        """
        if step == self._step:
            return
        watched = self._before if step == self._step + 1 else []
        self._changes = [(name, before, _sample(each)) for name, each, before in watched]
        indices = range(step * _PARAMETERS, (step + 1) * _PARAMETERS) if parameters else ()
        chosen = [parameters[index % len(parameters)] for index in indices]
        self._step, self._before = step, [(name, each, _sample(each)) for name, each in chosen]

    def readings(self) -> list[Reading]:
        """How the last step changed the sampled weights. Their number is always the same."""
        readings = [Reading()] * (_PARAMETERS * _ELEMENTS)
        for index, (name, before, after) in enumerate(self._changes):
            if before is None or after is None:
                continue
            pairs = list(zip(before.tolist(), after.tolist(), strict=False))
            slack = _CHANGE_TOLERANCE * max(abs(new - old) for old, new in pairs)
            size = max(torch.finfo(after.dtype).tiny, *(abs(old) for old, _ in pairs))
            tolerance = slack + _rounding(after) * size
            for place, (old, new) in enumerate(pairs, index * _ELEMENTS):
                readings[place] = Reading(name, new - old, tolerance)
        return readings

    @staticmethod
    def drift(found: Sequence[Difference | None]) -> Difference | None:
        """One element alone does not count: rounding can flip the sign that some optimizers use."""
        for start in range(0, len(found), _ELEMENTS):
            if sum(map(bool, sample := found[start : start + _ELEMENTS])) > 1:
                return greatest(sample)
        return None
