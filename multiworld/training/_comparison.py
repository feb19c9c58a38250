"""Compares samples of the weights, and summaries of the gradients, between replicas.

Different hardware rounds differently, so the comparison has a tolerance. It needs only the maximum
and the minimum of each number, and one all_reduce with MAX yields both.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from multiworld._codec.manifest import local_shard

# Each step samples this many parameters, and this many elements of each.
_PARAMETERS, _ELEMENTS = 2, 8

# The changes of a weight may differ by this fraction of the largest change in its sample.
_CHANGE_TOLERANCE = 0.1
# A gradient's norm and sum may differ by this fraction of their magnitude.
_GRADIENT_TOLERANCE = 1e-3
# Weights and gradients may also differ by this many units in the last place.
_ROUNDING_ULPS = 4

POSITIONS = 128  # The exclusive upper bound of `Difference.position`.
_ABSENT = -math.inf  # The identity of MAX.


class Measurement(NamedTuple):
    """One number on this replica. It is left out of the comparison unless it is finite."""

    name: str = ""  # The parameter's name.
    value: float = math.nan
    tolerance: float = 0


class Difference(NamedTuple):
    name: str
    position: int  # This replica's value, scaled from 1 (minimum) to 127 (maximum). 0 if absent.
    excess: float  # The spread between the replicas, divided by the tolerance.


def _sortable(bits: Iterable[int]) -> list[int]:
    """Maps the bits of doubles to integers that sort as the doubles do. It is its own inverse."""
    return [each if each >= 0 else each ^ (2**63 - 1) for each in bits]


def encode(measurements: Sequence[Measurement]) -> list[int]:
    """Encodes for an all_reduce with MAX. The tolerances are reduced too, so that all agree."""
    numbers: list[float] = []
    for _, value, tolerance in measurements:
        numbers += (value, -value, tolerance) if math.isfinite(value + tolerance) else [_ABSENT] * 3
    return _sortable(array("q", array("d", numbers).tobytes()))


def differences(own: Sequence[Measurement], reduced: Sequence[int]) -> list[Difference | None]:
    """Returns how the replicas differ in each measurement, or None if within its tolerance."""
    numbers = array("d", array("q", _sortable(reduced)).tobytes())
    found: list[Difference | None] = []
    for index, (name, value, _) in enumerate(own):
        high, minus_low, tolerance = numbers[3 * index : 3 * index + 3]
        if (spread := high + minus_low) > tolerance:
            fraction = (value + minus_low) / spread
            position = 1 + round(fraction * (POSITIONS - 2)) if 0 <= fraction <= 1 else 0
            found.append(Difference(name, position, spread / (tolerance or math.ulp(0))))
        else:
            found.append(None)
    return found


def largest(found: Sequence[Difference | None]) -> Difference | None:
    return max(filter(None, found), key=lambda each: each.excess, default=None)


def find_drift(found: Sequence[Difference | None]) -> Difference | None:
    """Returns the largest difference in the first parameter with two or more differing elements.

    One element is not enough: rounding can flip a gradient's sign, which some optimizers follow.
    """
    samples = (found[start : start + _ELEMENTS] for start in range(0, len(found), _ELEMENTS))
    return next((largest(sample) for sample in samples if sum(map(bool, sample)) > 1), None)


def _real_values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _rounding(tensor: torch.Tensor) -> float:
    return _ROUNDING_ULPS * torch.finfo(tensor.dtype).eps


def measure_gradients(parameters: Sequence[tuple[str, torch.Tensor]]) -> list[Measurement]:
    """Measures the norm and the sum of each gradient. A missing gradient counts as zero."""
    pending = []
    for name, parameter in parameters:
        gradient = torch.zeros(1, device="cpu") if parameter.grad is None else parameter.grad
        gradient = _real_values(local_shard(gradient))
        wide = torch.promote_types(gradient.dtype, torch.float32)
        pair = torch.linalg.vector_norm(gradient, dtype=wide), gradient.sum(dtype=wide)
        pending.append((name, torch.stack(pair), max(_GRADIENT_TOLERANCE, _rounding(gradient))))
    measured = []
    for name, stacked, fraction in pending:  # A second loop, so the host waits for a GPU only once.
        norm, total = stacked.tolist()
        measured += [Measurement(name, x, fraction * (norm + abs(total))) for x in (norm, total)]
    return measured


def _sample(parameter: torch.Tensor) -> torch.Tensor | None:
    """Copies some evenly spaced elements. The shape alone selects them, as strides may differ."""
    tensor = local_shard(parameter)
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return None
    if not (tensor := _real_values(tensor)).is_floating_point() or not tensor.numel():
        return None
    while tensor.ndim > 1:
        tensor = tensor.diagonal() if min(tensor.shape[:2]) > 1 else tensor.flatten(0, 1)
    stride = max(tensor.numel() // _ELEMENTS, 1)
    return tensor.reshape(-1)[: stride * _ELEMENTS : stride].clone()


class DriftDetector:
    """Measures how each step changes the weights, to find replicas that update them differently.

    The weights themselves cannot be compared, because rounding errors add up in them. The sampled
    parameters rotate from step to step.
    """

    def __init__(self) -> None:
        self._step = -1
        self._before: list[tuple[str, torch.Tensor, torch.Tensor | None]] = []
        self._changes: list[tuple[str, torch.Tensor | None, torch.Tensor | None]] = []

    def observe(self, step: int, parameters: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Samples the weights. Call it after the step's backward.

        Between steps the weights may validly differ, as when one replica merges LoRA adapters.
        """
        if step == self._step:
            return
        watched = self._before if step == self._step + 1 else []
        self._changes = [(name, before, _sample(each)) for name, each, before in watched]
        indices = range(step * _PARAMETERS, (step + 1) * _PARAMETERS) if parameters else ()
        chosen = [parameters[index % len(parameters)] for index in indices]
        self._step, self._before = step, [(name, each, _sample(each)) for name, each in chosen]

    def measurements(self) -> list[Measurement]:
        """Returns the previous step's changes of the sampled weights, padded to a fixed length."""
        measured = [Measurement()] * (_PARAMETERS * _ELEMENTS)
        for index, (name, before, after) in enumerate(self._changes):
            if before is None or after is None:
                continue
            pairs = list(zip(before.tolist(), after.tolist(), strict=False))
            slack = _CHANGE_TOLERANCE * max(abs(new - old) for old, new in pairs)
            magnitude = max(torch.finfo(after.dtype).tiny, *(abs(old) for old, _ in pairs))
            tolerance = slack + _rounding(after) * magnitude
            for slot, (old, new) in enumerate(pairs, index * _ELEMENTS):
                measured[slot] = Measurement(name, new - old, tolerance)
        return measured
