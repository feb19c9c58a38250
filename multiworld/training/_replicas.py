"""The training loop's one object."""

import contextlib
import logging
import math
from collections.abc import Generator, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld._c10d.private.training import BufferSnapshot, forget_unscaling
from multiworld._checks import large_integer
from multiworld.training._attempt import Attempt, Averager
from multiworld.training._ddp import ElasticDDP
from multiworld.training._device import bind_to_state
from multiworld.training._hsdp import Hsdp, require_hsdp
from multiworld.training._mesh import Family, make_family
from multiworld.training._progress import Progress
from multiworld.training._quorum import Quorum
from multiworld.training._sampler import Feed
from multiworld.training._shards import Shards
from multiworld.training._startup import BackgroundRegroup, leaving_on_error
from multiworld.training._state import State
from multiworld.training._status import Standing

_FORMAT = 1
_OWN_DDP_OPTIONS = "device_ids", "output_device"

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger("multiworld.training")


class Replicas:
    """The replicas of one training run, as one of them sees it. Use it from one thread.

    Args:
        world: Its members are the replicas. If a replica has several processes, each joins a world
            with the same shard of the others.
        state: What a newcomer needs: objects with `state_dict` and `load_state_dict`, tensors, and
            plain data. The mapping is kept, not copied, and may grow until the first step.
        replica: The processes of this replica, if they are not the default group.
    """

    def __init__(
        self,
        world: mw.World,
        state: MutableMapping[str, Any] | None = None,
        *,
        replica: mw.World | None = None,
    ) -> None:
        if not isinstance(world, mw.World):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if not isinstance(state, MutableMapping | None):
            raise TypeError(f"state must be a dict, not a {type(state).__name__}")
        if not isinstance(replica, mw.World | None) or replica is world:
            raise TypeError(f"replica must be another multiworld.World, not {replica!r}")
        for each in (world, replica or world):
            mw.world_of(each.group)  # Raises if it has been destroyed.
        self._world, self._replica = world, replica
        world._state.may_hold_shards = False  # Models and state sharded over it are refused.
        self._state = State({} if state is None else state)
        self._shards = Shards(world)
        self._quorum = Quorum(world, self._shards)
        self._attempt = Attempt(world)
        self._progress = Progress(world, self._shards, self._quorum, self._state, self._attempt)
        self._buffers = BufferSnapshot(())
        self._meshes: list[Family] = []
        self._fsdp_place: tuple[int, int] | None = None
        self._total: float = 0
        self._epoch = -1  # Of the last attempt.
        if replica is not None:
            self._shards.include([replica.group])
        self._background = BackgroundRegroup(world, replica)

    @property
    def state(self) -> MutableMapping[str, Any]:
        return self._state.entries

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._progress.step

    @property
    def rank(self) -> int:
        """This replica's place among those present, the same on all its shards during a step."""
        return self._quorum.rank

    @property
    def size(self) -> int:
        return self._world.size

    def ddp(self, model: nn.Module, **options: Any) -> DistributedDataParallel:
        """Wraps `model` in torch's DDP, with its `options`. It needs no peer."""
        self._require_new(model)
        ddp = ElasticDDP(model, self._world, self._attempt, **options)
        common = sorted(each for each in options.items() if each[0] not in _OWN_DDP_OPTIONS)
        self._state.settings[f"DDP {len(self._state.models)}"] = repr(common)
        self._include(model, ddp)
        return ddp

    def hsdp(self, model: _Model) -> _Model:
        """Makes a model that `fully_shard` has been applied to average over the replicas."""
        self._require_new(model)
        hsdp = Hsdp(model, self._world, self._attempt)
        if self._fsdp_place not in (None, hsdp.place):
            raise ValueError("all models must be sharded over the same ranks")
        self._fsdp_place = hsdp.place
        for groups in hsdp.inner_groups:
            self._shards.include(groups)
        self._include(model, hsdp)
        return model

    def mesh(
        self,
        device_type: str,
        mesh_shape: Sequence[int],
        mesh_dim_names: Sequence[str],
        replicate_dim: int = 0,
    ) -> DeviceMesh:
        """A mesh whose `replicate_dim` is the world, whatever size `mesh_shape` gives it.

        The other dimensions divide this replica, whose processes must all call it.
        """
        arguments = device_type, mesh_shape, mesh_dim_names, replicate_dim
        with self._background.paused():
            family = make_family(self._world, self._quorum, self._shards, self._replica, *arguments)
        self._meshes.append(family)
        return family.root

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Yields the number of the next step until `total` are committed, or for ever.

        In between it regroups and heals. A step that did not commit comes again.

        Raises:
            ValueError: This replica's state does not match the others'. It has left the world.
            RegroupError: As from `World.regroup`, or all who held the state are gone.
        """
        return self._steps(math.inf if total is None else large_integer("total", total))

    def batches(self, loader: "DataLoader[Any]", epochs: int | None = None) -> Iterator[Any]:
        """As `steps`, but yields this process's shares from a loader that has a `Sampler`."""
        feed = Feed(loader)
        sampler = feed.sampler
        first = self._state.settings.setdefault("the sampler", repr(sampler))
        if first != repr(sampler):
            raise ValueError(
                f"this run's steps are those of {first}, so {sampler} would skip samples: for"
                " several phases, use steps() and share()"
            )
        total = None if epochs is None else large_integer("epochs", epochs) * len(sampler)

        def shares() -> Iterator[Any]:
            # If the loader raises, the traceback would keep the attempt open.
            with contextlib.closing(self._steps(math.inf if total is None else total)) as steps:
                for step in steps:
                    self.share(len(sampler.global_batch(step)))
                    yield feed.fetch(step, *self._place())

        return shares()

    def share(self, batch_size: int) -> slice:
        """This process's part of a global batch. It is empty if there are too few samples.

        If the loss is the mean over that part, the gradient is that of the mean over the batch.
        """
        return self._attempt.share(large_integer("batch_size", batch_size), *self._place())

    def commit(self) -> bool:
        """Whether to apply the gradients. Every replica that survives gets the same answer.

        If not, the buffers are as before the attempt, and the gradients are None.

        Raises:
            ValueError: Gradients were never averaged, or this replica did not do as the others did.
        """
        if not self._attempt.is_open:
            raise RuntimeError("commit() must be called once for each step of replicas.steps()")
        self._attempt.is_open = committed = False
        try:
            with self._shards.in_step():
                committed = self._progress.decide(is_last=self.step + 1 >= self._total)
        finally:
            if not committed:
                self._drop()
        return committed

    def state_dict(self) -> dict[str, int]:
        """What a checkpoint needs besides `state`."""
        return {"format": _FORMAT, "step": self.step}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Sets the step to start from. The state of live replicas, if any, still goes first."""
        if self._progress.standing != Standing.NEW:
            raise RuntimeError("load a checkpoint before the first step")
        if state_dict.get("format") != _FORMAT:
            raise ValueError(
                f"this state has format {state_dict.get('format')!r}, but this release of"
                f" multiworld reads format {_FORMAT}"
            )
        self._progress.step = large_integer("step", state_dict["step"])

    def __repr__(self) -> str:
        return f"<Replicas {self._world.name!r}: {self.rank} of {self.size}, step {self.step}>"

    def _require_new(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if model in self._state.models:
            raise ValueError("this model's gradients are averaged already")
        if self._progress.standing != Standing.NEW:
            raise RuntimeError("call ddp() and hsdp() before the first step")

    def _include(self, model: nn.Module, averager: Averager) -> None:
        self._state.models.append(model)
        self._state.describers.append(averager._describe)
        self._attempt.averagers.append(averager)

    def _place(self) -> tuple[int, int]:
        """Among all processes that take different samples."""
        shard, shards = self._fsdp_place or (0, 1)
        return self.rank * shards + shard, self.size * shards

    def _steps(self, total: float) -> Generator[int, None, None]:
        if self._attempt.is_open:
            raise RuntimeError("another loop over the steps has not committed its step")
        if self._progress.standing == Standing.NEW:
            with self._shards.in_step():
                self._background.stop()
            with leaving_on_error(self._world):
                if self._fsdp_place is None:
                    require_hsdp(self._state.modules(), self._world)
                bind_to_state(self._world, self._state)
        self._total, self._progress.trained = total, self._state.trained()
        self._buffers = BufferSnapshot(self._state.modules())
        while self._await_step():
            # A newcomer has none, and optimizers treat a gradient of zero unlike a missing one.
            if self._epoch != self._world.epoch:
                self._epoch = self._world.epoch
                self._forget_gradients()
            self._buffers.take()
            try:
                self._attempt.begin()
                yield self.step
                if self._attempt.is_open:
                    if not self._world.error:
                        raise RuntimeError(f"step {self.step} ended without replicas.commit()")
                    self.commit()
            finally:
                if self._attempt.is_open:
                    self._attempt.is_open = False
                    self._drop()

    def _await_step(self) -> bool:
        """Whether there is another step. If so, all replicas present hold the same state."""
        while True:
            if self.step < self._total:
                self._quorum.look_for_change()
            if not self._quorum.unsettled:
                return self.step < self._total
            try:
                with self._shards.in_step():
                    self._progress.settle()
            except mw.RegroupError:
                if self._progress.standing == Standing.CURRENT and self.step >= self._total:
                    return False  # It needs the others no longer.
                raise

    def _drop(self) -> None:
        _log.info("dropped an attempt at step %d", self.step)
        self._shards.drop_out_if_broken()
        if not self._quorum.unsettled:
            self._quorum.give_up("a replica left in the middle of a step")
        self._buffers.restore()
        self._attempt.forget()
        self._forget_gradients()
        for value in self.state.values():
            if isinstance(value, torch.amp.GradScaler):
                forget_unscaling(value)

    def _forget_gradients(self) -> None:
        for parameter in *self._state.parameters(), *(p for _, p in self._progress.trained):
            parameter.grad = None
