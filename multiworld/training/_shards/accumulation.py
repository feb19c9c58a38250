"""Refuses gradients that one step leaves for a later one to apply.

A snapshot holds no gradients, so a change of members would lose them unnoticed. Gradients that are
merely left over, as after a step that a scaler has skipped, are allowed if the program clears them.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from multiworld._c10d.private.training.fsdp import FsdpUnit
from multiworld._codec.manifest import local_shard
from multiworld.training._attempt import remove_hooks
from multiworld.training._shards.zero import parameters_of

_REFUSAL = (
    "gradients of an earlier step are still being accumulated, but a change of members would lose"
    " them: run all micro-batches and optimizer.step() in one attempt, or clear the gradients"
)


class AccumulationGuard:
    """Watches the gradients of each optimizer that the previous step has not stepped."""

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], units: Sequence[FsdpUnit]
    ) -> None:
        self._optimizers, self._units = optimizers, units
        self._stepped: set[torch.optim.Optimizer] = set()  # Since the last attempt began.
        # The gradients that earlier steps have left, by the id of their parameter.
        self._left: dict[int, weakref.ref[torch.Tensor]] = {}
        self._hooks: list[RemovableHandle] = []

    def begin_attempt(self) -> None:
        self.stop()
        if any(unit.holds_unaveraged_gradients() for unit in self._units):
            raise ValueError(_REFUSAL)  # No `zero_grad` clears these.
        self._hooks += (each.register_step_pre_hook(self._on_step) for each in self._optimizers)
        idle = (each for each in self._optimizers if each not in self._stepped)
        parameters = [parameter for each in idle for parameter in parameters_of(each)]
        self._left = {id(p): weakref.ref(p.grad) for p in parameters if p.grad is not None}
        self._stepped.clear()
        if self._left:
            for unit in self._units:
                self._check_before_backward(unit.unsharded_parameters(), unit.parameters)
            for parameter in parameters:
                self._check_before_backward([parameter], [parameter])

    def stop(self) -> None:
        remove_hooks(self._hooks)

    def _check_before_backward(
        self, tensors: Iterable[torch.Tensor], parameters: Sequence[torch.Tensor]
    ) -> None:
        """After a backward, nothing shows whether a gradient had been set to zero in place."""
        hook = functools.partial(self._forget_cleared, parameters)
        self._hooks += (each.register_hook(hook) for each in tensors if each.requires_grad)

    def _forget_cleared(self, parameters: Sequence[torch.Tensor], *_: object) -> None:
        for parameter in parameters:
            if (left := self._left.get(id(parameter))) is not None:
                gradient = parameter.grad
                if gradient is None or gradient is not left() or not local_shard(gradient).any():
                    del self._left[id(parameter)]

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._stepped.add(optimizer)
        if self._left:
            self._forget_cleared(parameters := parameters_of(optimizer))
            if any(id(each) in self._left for each in parameters):
                raise ValueError(_REFUSAL)
