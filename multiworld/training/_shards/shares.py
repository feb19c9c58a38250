"""Finds which ranks take different samples, and weights their gradients by their shares."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from multiworld._c10d.private.training.fsdp import FsdpUnit
from multiworld._c10d.private.training.group import PythonGroup
from multiworld.training._attempt import Attempt, remove_hooks
from multiworld.training._configuration import Entries, NameOf, named_parameters
from multiworld.training._shards.accumulation import AccumulationGuard
from multiworld.training._shards.state import ShardedState


class _WeightingGroup(PythonGroup):
    """Weights the gradients of a unit with one shard, for which FSDP2 runs no reduce-scatter."""

    def __init__(self, group: dist.ProcessGroup, attempt: Attempt) -> None:
        self._group, self._attempt = group, attempt
        super().__init__()

    def rank(self) -> int:
        return self._group.rank()

    def size(self) -> int:
        return self._group.size()

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        self._attempt.apply_weight(tensor)
        dist.all_reduce(tensor, op, self._group)


def _position(groups: Iterable[dist.ProcessGroup | None]) -> tuple[int, int]:
    index, count = 0, 1
    for group in groups:
        if group is not None:
            index, count = index * group.size() + group.rank(), count * group.size()
    return index, count


class Shares:
    """The `Averager` of a sharded state. FSDP2, DDP or the program itself does the averaging."""

    def __init__(self, state: ShardedState, attempt: Attempt) -> None:
        self._attempt, modules = attempt, state.modules()
        # A module may be in the state both alone and inside another.
        units = (unit for module in modules for unit in FsdpUnit.all_of(module))
        self._units = list({tuple(map(id, unit.parameters)): unit for unit in units}.values())
        sharded = {id(parameter) for unit in self._units for parameter in unit.parameters}
        parameters = [*named_parameters(state.entries).values(), *state.parameters()]
        self._others = list({id(p): p for p in parameters if id(p) not in sharded}.values())
        self._hooks: list[RemovableHandle] = []
        self._guard = AccumulationGuard(state.optimizers(), self._units)

        trained = [unit for unit in self._units if any(p.requires_grad for p in unit.parameters)]
        wrappers = (each for root in modules for each in root.modules())
        self._positions = {_position([u.replicate_group, u.shard_group]) for u in trained} | {
            _position([each.process_group])
            for each in wrappers
            if isinstance(each, DistributedDataParallel)
        } or self._unwrapped_positions(attempt.world.rank, attempt.world.size)
        for unit in self._units:
            unit.before_reduce_scatter(lambda: None, attempt.apply_weight)
            if unit.shard_group.size() == 1 and unit.replicate_group is not None:
                unit.replicate_over(_WeightingGroup(unit.replicate_group, attempt))

    def position(self) -> tuple[int, int]:
        """Returns this rank's place among those that take different samples, and their number.

        The next backward's gradients are weighted, including those of layers that have just been
        unfrozen.
        """
        if len(self._positions) != 1:
            raise ValueError(
                "share() cannot tell which ranks take the same samples: all models must be averaged"
                " by fully_shard or DDP, over the same ranks"
            )
        remove_hooks(self._hooks)
        self._hooks += (p.register_hook(self._weighted) for p in self._others if p.requires_grad)
        return next(iter(self._positions))

    def _unwrapped_positions(self, rank: int, size: int) -> set[tuple[int, int]]:
        """Returns the data position of a state that has neither FSDP2 nor DDP.

        Under tensor parallelism alone, every rank takes the whole batch. Without DTensors, each
        rank takes a share, and the program averages the gradients itself.
        """
        spans = {each.device_mesh.size() for each in self._others if isinstance(each, DTensor)}
        return {(rank, size)} if not spans else {(0, 1)} if spans == {size} else set()

    def _weighted(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            self._attempt.apply_weight(gradient := gradient.clone())  # Autograd may share it.
        return gradient

    def _describe(self, name_of: NameOf) -> Entries:
        return iter(())

    def _begin_attempt(self) -> None:
        remove_hooks(self._hooks)
        self._guard.begin_attempt()

    def _finish_attempt(self) -> None:
        remove_hooks(self._hooks)

    def _discard_attempt(self) -> None:
        remove_hooks(self._hooks)
        self._guard.stop()

    def _unreduced_gradients(self) -> list[torch.Tensor]:
        return [gradient for unit in self._units for gradient in unit.unreduced_gradients()]

    def _accumulating_parameters(self) -> list[torch.Tensor]:
        return [*(p for unit in self._units for p in unit.unsharded_parameters()), *self._others]

    def _averaged_parameters(self) -> set[int]:
        return set()  # Unused, since the step has been applied before the ranks vote.

    def _is_bypassed(self) -> bool:
        return False
