"""FSDP2 inside each replica, and an average of its gradient shards across them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import multiworld as mw
from multiworld._c10d.private.training import FsdpUnit
from multiworld.training._attempt import Attempt
from multiworld.training._configuration import Entries, NameOf
from multiworld.training._shards import world_behind
from multiworld.training._world_group import WorldGroup


class _ReplicateGroup(WorldGroup):
    """The world, without its errors: a shard that left backward early would strand the others."""

    def __init__(self, world: mw.World, attempt: Attempt, weighs: bool) -> None:
        self._weighs = weighs
        self._unit = 0, 0
        super().__init__(world, attempt)

    def expect(self, model: int, unit: int) -> None:
        """Says whose gradients the next reduction holds."""
        self._unit = model, unit

    def reduce_now(self, tensor: torch.Tensor, op: Any) -> None:
        self._attempt.reductions += 1
        self._attempt.record(*self._unit)
        if self._weighs:
            self._attempt.weigh(tensor)
        with self._attempt.tolerating_failure():
            dist.all_reduce(tensor, op, self._world.group)


def _is_of(world: mw.World, group: dist.ProcessGroup | None) -> bool:
    """A dimension of `world.mesh()` may span the world without being `world.group`."""
    return group is world.group or (group is not None and world_behind(group) is world)


def require_hsdp(modules: Iterable[nn.Module], world: mw.World) -> None:
    """On the elastic mesh FSDP2 would run without it, but weight no share and bear no failure."""
    for unit in (unit for module in modules for unit in FsdpUnit.all_of(module)):
        if _is_of(world, unit.replicate_group) and any(p.requires_grad for p in unit.parameters):
            raise RuntimeError("call replicas.hsdp(model) after fully_shard")


class Hsdp:
    def __init__(self, model: nn.Module, world: mw.World, attempt: Attempt) -> None:
        self._units = units = FsdpUnit.all_of(model)
        sharded = {id(parameter) for unit in units for parameter in unit.parameters}
        if not sharded:
            raise ValueError("replicas.hsdp() needs a model that fully_shard has been applied to")
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and id(parameter) not in sharded:
                raise ValueError(f"fully_shard does not cover {name}, so nothing would average it")
        places = {(unit.shard_group.rank(), unit.shard_group.size()) for unit in units}
        if len(places) > 1:
            raise ValueError("all parts of the model must be sharded over the same ranks")
        if any(_is_of(world, unit.shard_group) for unit in units):
            raise ValueError("shard the model inside its replica, not over the elastic world")
        replicating = [unit.replicate_group for unit in units if unit.replicate_group is not None]
        if not all(_is_of(world, group) for group in replicating):
            raise ValueError("only the elastic dimension may replicate the model")
        if any(unit.replicate_group is None and unit.hooks[0] for unit in units):
            raise ValueError("replicas.hsdp() needs FSDP2's all-reduce hook, which is taken")

        self.place = places.pop()
        meshes = {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}
        self.inner_groups = [
            [group for group in mesh.get_all_groups() if not _is_of(world, group)]
            for mesh in sorted(meshes, key=lambda mesh: (mesh.ndim, str(mesh.mesh_dim_names)))
        ]
        across = _ReplicateGroup(world, attempt, weighs=self.place[1] == 1)
        self._world, self._attempt, self._index = world, attempt, len(attempt.averagers)
        for index, unit in enumerate(units):
            begin = functools.partial(across.expect, self._index, index)
            unit.before_reduce_scatter(begin, attempt.weigh)
            unit.replicate_over(across)
        self._hooks = [unit.hooks for unit in units]

    def _describe(self, name_of: NameOf) -> Entries:
        title = f"HSDP {self._index}"
        places = [[f"{g.rank()} of {g.size()}" for g in groups] for groups in self.inner_groups]
        yield f"this shard's place in the meshes of {title}", str(sorted(places))
        for index, unit in enumerate(self._units):
            for key, value in unit.arguments().items():
                yield f"{key} of unit {index} of {title}", str(value)
            for place, parameter in enumerate(unit.parameters):
                yield f"parameter {place} in unit {index} of {title}", name_of(parameter)

    def _begin_attempt(self) -> None:
        if self._hooks != [unit.hooks for unit in self._units]:
            raise RuntimeError(
                "set_all_reduce_hook or set_custom_reduce_scatter has replaced what"
                " replicas.hsdp() installed, so the gradients would be wrong"
            )

    def _finish_attempt(self) -> None:
        """FSDP2 leaves buffers to each process."""
        if not self._world.error and any(unit.holds_unaveraged_gradients() for unit in self._units):
            raise ValueError(
                f"gradients of HSDP {self._index} were never averaged: the last backward of a step"
                " needs set_requires_gradient_sync(True) and set_requires_all_reduce(True)"
            )
        # FSDP2 reduces only the gradients that exist, which may differ between replicas.
        self._attempt.record(*(p.grad is None for unit in self._units for p in unit.parameters))

    def _forget_attempt(self) -> None:
        for unit in self._units:
            unit.forget_gradients()

    def _unreduced_gradients(self) -> list[torch.Tensor]:
        return [gradient for unit in self._units for gradient in unit.unreduced_gradients()]

    def _accumulating_parameters(self) -> list[torch.Tensor]:
        return [parameter for unit in self._units for parameter in unit.unsharded_parameters()]

    def _averaged_parameters(self) -> set[int]:
        """A shard gets no gradient but an average."""
        return {id(parameter) for unit in self._units for parameter in unit.parameters}

    def _is_bypassed(self) -> bool:
        """`_finish_attempt` raises instead, since a program cannot average what FSDP2 holds."""
        return False
