"""Refuses gradients that one step leaves for a later one to apply.

A snapshot holds no gradients, so a change of members would lose them unnoticed. Gradients that are
merely left over, as most are after a step, are allowed if the program clears them.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from multiworld._c10d.private.training.fsdp import FsdpUnit
from multiworld._codec.manifest import local_shard
from multiworld.training._attempt import remove_hooks
from multiworld.training._shards.zero import parameters_of

_REFUSAL = (
    "gradients of an earlier step are still being accumulated, but a change of members would lose"
    " them: run all micro-batches and optimizer.step() in one attempt, or clear the gradients"
)

_Gradients = dict[int, weakref.ref[torch.Tensor]]  # By the id of their parameter.


def _gradients_of(parameters: Iterable[torch.Tensor]) -> _Gradients:
    return {id(each): weakref.ref(each.grad) for each in parameters if each.grad is not None}


def _has_closure(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    return any(map(callable, (*arguments, *keywords.values())))


class AccumulationGuard:
    """Watches the gradients that an attempt begins with, until the program has cleared them.

    It leaves out those that an optimizer has applied and that no backward has ever written. The
    program fills these itself, as it does for master weights, and need not clear them.
    """

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], units: Sequence[FsdpUnit]
    ) -> None:
        self._optimizers, self._units = optimizers, units
        self._reached: set[int] = set()  # The ids of the parameters that a backward has reached.
        self._applied: _Gradients = {}  # The other parameters' gradients, as of their last step.
        self._left: _Gradients = {}  # Those of earlier steps that have not been cleared.
        self._hooks: list[RemovableHandle] = []

    def begin_attempt(self) -> None:
        self.stop()
        if any(unit.holds_unaveraged_gradients() for unit in self._units):
            raise ValueError(_REFUSAL)  # No `zero_grad` clears these.
        parameters: list[torch.Tensor] = []
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))
            parameters += parameters_of(optimizer)
        self._hooks += (
            each.register_post_accumulate_grad_hook(lambda p: self._reached.add(id(p)))
            for each in parameters
            if each.requires_grad and each.is_leaf and id(each) not in self._reached
        )
        watched = [each for each in parameters if each.grad is not None and self._is_watched(each)]
        self._applied.clear()
        self._left = _gradients_of(watched)
        if watched:
            self._check_before_backward(watched)

    def stop(self) -> None:
        remove_hooks(self._hooks)

    def _is_watched(self, parameter: torch.Tensor) -> bool:
        applied = self._applied.get(id(parameter))
        return id(parameter) in self._reached or applied is None or applied() is not parameter.grad

    def _check_before_backward(self, parameters: Sequence[torch.Tensor]) -> None:
        """After a backward, nothing shows whether a gradient had been set to zero in place."""
        tensors = list(parameters)
        for unit in self._units:
            if any(id(each) in self._left for each in unit.parameters):
                tensors += unit.unsharded_parameters()
        # The attempt may unfreeze a parameter, but a frozen one accepts no hook.
        frozen = [p for p in tensors if not p.requires_grad and p.is_floating_point()]
        for each in frozen:
            each.requires_grad_(True)
        self._hooks.append(
            register_multi_grad_hook(
                tensors, lambda _: self._forget_cleared(parameters), mode="any"
            )
        )
        for each in frozen:
            each.requires_grad_(False)

    def _forget_cleared(self, parameters: Sequence[torch.Tensor]) -> None:
        for parameter in parameters:
            if (left := self._left.get(id(parameter))) is not None:
                gradient = parameter.grad
                if gradient is None or gradient is not left() or not local_shard(gradient).any():
                    self._left.pop(id(parameter), None)

    def _before_step(self, optimizer: torch.optim.Optimizer, *call: Any) -> None:
        if not _has_closure(*call):  # A closure clears the gradients inside the step.
            self._require_cleared(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._require_cleared(optimizer)
        parameters = parameters_of(optimizer)
        self._applied |= _gradients_of(each for each in parameters if id(each) not in self._reached)

    def _require_cleared(self, optimizer: torch.optim.Optimizer) -> None:
        if self._left:
            self._forget_cleared(parameters := parameters_of(optimizer))
            if any(id(each) in self._left for each in parameters):
                raise ValueError(_REFUSAL)
