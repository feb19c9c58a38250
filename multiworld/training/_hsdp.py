"""HSDP: FSDP2 shards a model within each replica, and this module averages across replicas."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import multiworld as mw
from multiworld._c10d.private.training.fsdp import FsdpUnit
from multiworld.training._attempt import Attempt, AttemptGroup
from multiworld.training._configuration import Entries, NameOf
from multiworld.training._replica_group import world_or_none


class _ReplicateGroup(AttemptGroup):
    """Averages across replicas. It hides failures: a shard that raised would block its siblings."""

    def __init__(self, attempt: Attempt, applies_weight: bool) -> None:
        self._applies_weight = applies_weight  # True if no reduce-scatter runs to apply it.
        self._unit = 0, 0
        super().__init__(attempt)

    def set_unit(self, model: int, unit: int) -> None:
        """Identifies the FSDP2 unit whose gradients the next reduction carries."""
        self._unit = model, unit

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        self._attempt.reductions += 1
        self._attempt.record(*self._unit)
        if self._applies_weight:
            self._attempt.apply_weight(tensor)
        super().reduce_now(tensor, op)


class _LocalGroup(_ReplicateGroup):
    """A group of one, which FSDP2 gets as its replicate group if gradients stay in this replica."""

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        if self._applies_weight:
            self._attempt.apply_weight(tensor)


def _spans(world: mw.World, group: dist.ProcessGroup | None) -> bool:
    """Also accepts a dimension of `world.mesh()` that spans the world but is not `world.group`."""
    return group is world.group or (group is not None and world_or_none(group) is world)


def require_hsdp(modules: Iterable[nn.Module], world: mw.World) -> None:
    """Raises if `hsdp()` was forgotten: FSDP2 would run, but without weights or fault tolerance."""
    for unit in (unit for module in modules for unit in FsdpUnit.all_of(module)):
        if _spans(world, unit.replicate_group) and any(p.requires_grad for p in unit.parameters):
            raise RuntimeError("call replicas.hsdp(model) after fully_shard")


class Hsdp:
    """The `Averager` of a model that `fully_shard` has been applied to.

    Args:
        is_local: Whether to average the gradients only inside this replica.
    """

    def __init__(self, model: nn.Module, attempt: Attempt, *, is_local: bool = False) -> None:
        world = attempt.world
        self._units = units = FsdpUnit.all_of(model)
        sharded = {id(parameter) for unit in units for parameter in unit.parameters}
        if not sharded:
            raise ValueError("replicas.hsdp() needs a model that fully_shard has been applied to")
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and id(parameter) not in sharded:
                raise ValueError(f"fully_shard does not cover {name}, so nothing would average it")
        positions = {(unit.shard_group.rank(), unit.shard_group.size()) for unit in units}
        if len(positions) > 1:
            raise ValueError("all parts of the model must be sharded over the same ranks")
        if any(_spans(world, unit.shard_group) for unit in units):
            raise ValueError("shard the model inside its replica, not over the elastic world")
        replicating = [unit.replicate_group for unit in units if unit.replicate_group is not None]
        if not all(_spans(world, group) for group in replicating):
            raise ValueError("only the elastic dimension may replicate the model")
        if any(unit.replicate_group is None and unit.hooks[0] for unit in units):
            raise ValueError("replicas.hsdp() needs FSDP2's all-reduce hook, which is taken")

        self.position = positions.pop()  # This process's shard index, and the number of shards.
        meshes = {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}
        self.inner_groups = [
            [group for group in mesh.get_all_groups() if not _spans(world, group)]
            for mesh in sorted(meshes, key=lambda mesh: (mesh.ndim, str(mesh.mesh_dim_names)))
        ]
        kind = _LocalGroup if is_local else _ReplicateGroup
        across = kind(attempt, applies_weight=self.position[1] == 1)
        self._attempt, self._index = attempt, len(attempt.averagers)
        for index, unit in enumerate(units):
            begin = functools.partial(across.set_unit, self._index, index)
            unit.before_reduce_scatter(begin, attempt.apply_weight)
            unit.replicate_over(across)
        self._hooks = [unit.hooks for unit in units]

    def _describe(self, name_of: NameOf) -> Entries:
        label = f"HSDP {self._index}"
        positions = [[f"{g.rank()} of {g.size()}" for g in groups] for groups in self.inner_groups]
        yield f"this shard's place in the meshes of {label}", str(sorted(positions))
        for index, unit in enumerate(self._units):
            for key, value in unit.arguments().items():
                yield f"{key} of unit {index} of {label}", str(value)
            for slot, parameter in enumerate(unit.parameters):
                yield f"parameter {slot} in unit {index} of {label}", name_of(parameter)

    def _begin_attempt(self) -> None:
        if self._hooks != [unit.hooks for unit in self._units]:
            raise RuntimeError(
                "set_all_reduce_hook or set_custom_reduce_scatter has replaced what"
                " replicas.hsdp() installed, so the gradients would be wrong"
            )

    def _finish_attempt(self) -> None:
        """Checks the gradients. Buffers need no broadcast, since FSDP2 keeps them per process."""
        is_broken = bool(self._attempt.world.error)
        if not is_broken and any(unit.holds_unaveraged_gradients() for unit in self._units):
            raise ValueError(
                f"gradients of HSDP {self._index} were never averaged: the last backward of a step"
                " needs set_requires_gradient_sync(True) and set_requires_all_reduce(True)"
            )
        # FSDP2 reduces only the gradients that exist, which may differ between replicas.
        self._attempt.record(*(p.grad is None for unit in self._units for p in unit.parameters))

    def _discard_attempt(self) -> None:
        for unit in self._units:
            unit.clear_gradients()

    def _unreduced_gradients(self) -> list[torch.Tensor]:
        return [gradient for unit in self._units for gradient in unit.unreduced_gradients()]

    def _accumulating_parameters(self) -> list[torch.Tensor]:
        return [parameter for unit in self._units for parameter in unit.unsharded_parameters()]

    def _averaged_parameters(self) -> set[int]:
        """Returns all of them: FSDP2 assigns only averaged gradients to sharded parameters."""
        return {id(parameter) for unit in self._units for parameter in unit.parameters}

    def _is_bypassed(self) -> bool:
        return False  # `_finish_attempt` raises instead: a program cannot average what FSDP2 holds.
