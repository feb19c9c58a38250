"""`Replicas`, the public interface of fault-tolerant training."""

import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import multiworld as mw
from multiworld._c10d.private.training.fsdp import FsdpUnit
from multiworld._c10d.private.training.rollback import BufferSnapshot, reset_scaler
from multiworld._checks import Seconds, integer, large_integer
from multiworld.training._attempt import Attempt, Averager
from multiworld.training._batches import Batches, Loop
from multiworld.training._checkpoints import Checkpoints
from multiworld.training._ddp import ElasticDDP
from multiworld.training._device import bind_to_state
from multiworld.training._diloco.outer import Outer
from multiworld.training._diloco.progress import LocalProgress
from multiworld.training._diloco.schedule import Schedule
from multiworld.training._drain import Drain, Signals
from multiworld.training._hsdp import Hsdp, require_hsdp
from multiworld.training._loop import StepLoop
from multiworld.training._mesh import MeshRoot, create_mesh
from multiworld.training._progress import Outcome, Progress
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._startup import BackgroundRegroup, leaving_on_error
from multiworld.training._state import State
from multiworld.training._status import SyncState
from multiworld.training._upkeep import Upkeep
from multiworld.training._watchdog import Watchdog

_FORMAT, _STREAM_FORMAT = 1, 2
_LOCAL_DDP_OPTIONS = "device_ids", "output_device"  # These may differ between replicas.

_Model = TypeVar("_Model", bound=nn.Module)


def _truth(ok: object) -> bool:
    """Refuses what is true or false by accident, such as a loss, or None from a missing return."""
    value = ok.item() if hasattr(ok, "item") and math.prod(getattr(ok, "shape", ())) == 1 else ok
    if not isinstance(value, bool):
        raise TypeError(f"ok must be a bool, or a tensor of one bool, not {ok!r}")
    return value


class Replicas(StepLoop[Progress]):
    """Drives one replica's training loop while other replicas fail and join. Not thread-safe.

    Make it right after `join_world`, before any collective inside the replica, since it takes part
    in regroups from then on. Give every process the same options. Before the first step it binds
    the world to a GPU: that of the averaged models, or else the world's `device`, or else that of
    the first CUDA parameter in `state`.

    A newcomer copies `state`, the step and the averaged models from one live replica, its donor. It
    first compares the keys, the tensors' shapes, dtypes and sharding, which parameters are frozen
    or tied, the classes of optimizers and schedulers, DDP's options and the sampler. It receives
    each parameter's present `requires_grad`, but no other setting. So compute any setting that
    changes, such as a dropout rate, from the step. Training pauses during the copy, so the world's
    `timeout` must be longer than the copy takes.

    Args:
        world: The world whose members are the replicas. If a replica has several processes, each
            joins its own world, with the same shard of the other replicas, and all in one store.
        state: What a newcomer must copy. The mapping is kept, and may grow until the first step. An
            object is copied through `state_dict` and `load_state_dict`, and a tensor, dict, list or
            set in place. Any other entry is replaced, so read it as `state["tokens"]`. All must
            consist of dense tensors, numbers, strings, bytes, None, dtypes and containers of these,
            with at most 256 MiB besides the tensors. Nothing is pickled.
        replica: The world of this replica's processes, if they are not the default group.
        step_timeout: How long this replica may keep the others waiting, in a collective or a
            regroup, before they drop it. Make it longer than a step and than `heartbeat_timeout`.
            It does not count start-up, copying the state to a newcomer, saving, `busy()`, a wait
            for a single message, or a GPU that hangs after the step's last collective. Only the
            world's `timeout` bounds these. If the world has none, `join_timeout` bounds a wait in a
            regroup.
        checkpoints: Where to save the state, and to resume from if no live replica holds it.
        skip_after: Skip a step once it has cost this many replicas. Every replica that is lost,
            other than by a drain, counts against the step that is next to commit, so the loss of a
            host with two replicas counts twice. Nothing is counted if all die at once. Once a step
            has cost two, the state before it is saved to `checkpoints`. `diloco` refuses this
            option.
        drain_on: A signal, or several, on which this replica leaves after the next commit. The
            replicas wait 0.25 s for more signals, so that a whole job stops at one step, and the
            last to leave save a checkpoint. The handler needs the main thread, and is installed
            until a loop ends.
    """

    def __init__(
        self,
        world: mw.World,
        state: MutableMapping[str, Any] | None = None,
        *,
        replica: mw.World | None = None,
        step_timeout: Seconds | None = None,
        checkpoints: Checkpoints | None = None,
        skip_after: int | None = None,
        drain_on: Signals = None,
    ) -> None:
        if not isinstance(world, mw.World):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if not isinstance(state, MutableMapping | None):
            raise TypeError(f"state must be a dict, not a {type(state).__name__}")
        if not isinstance(replica, mw.World | None) or replica is world:
            raise TypeError(f"replica must be another multiworld.World, not {replica!r}")
        for each in (world, replica or world):
            mw.world_of(each.group)  # Raises if it has been destroyed.
        self._replica = replica
        world._state.may_hold_shards = False  # Models and state sharded over it are refused.
        self._state = State({} if state is None else state)
        self._shards = ReplicaGroup(world)
        watchdog, drain = Watchdog(world, step_timeout), Drain(drain_on)
        quorum, attempt = Quorum(world, self._shards, watchdog), Attempt(world)
        parts = world, self._shards, quorum, self._state
        upkeep = Upkeep(*parts, checkpoints, skip_after, drain)
        super().__init__(world, quorum, upkeep, attempt, Progress(*parts, attempt, upkeep))
        self._use_progress(self._progress)
        self._buffers = BufferSnapshot(())
        self._meshes: list[MeshRoot] = []
        self._fsdp_position: tuple[int, int] | None = None
        self._batches = Batches(self._shards, self._quorum, self._state, self._attempt)
        self._epoch = -1  # The epoch of the last attempt.
        if replica is not None:
            self._shards.add_mesh([replica.group])
        self._background = BackgroundRegroup(world, replica)
        self._quorum.admission.start(replica)
        self._drain.listen()

    @property
    def state(self) -> MutableMapping[str, Any]:
        """The mapping that was given as `state`. It may grow until the first step."""
        return self._state.entries

    @property
    def rank(self) -> int:
        """This replica's rank among the live ones. During a step, all its shards agree on it."""
        return self._progress.place[0]

    @property
    def size(self) -> int:
        """The number of live replicas."""
        return self._progress.place[1]

    def ddp(self, model: nn.Module, **options: Any) -> DistributedDataParallel:
        """Wraps `model` in torch's DDP, which gets `options`. This call does not communicate.

        It refuses `process_group`, `device_mesh`, `init_sync`, `mixed_precision`,
        `skip_all_reduce_unused_params` and the delayed all_reduce. A comm hook must keep nothing
        from step to step, so those of PowerSGD and post-local SGD are refused too.

        The first replica's buffers are broadcast in `commit()` and not in forward, so one replica
        can evaluate alone under `no_grad`. A parameter is averaged from the first forward in which
        it requires a gradient. To freeze one later, pass `find_unused_parameters=True`.
        """
        self._check_new_model(model)
        ddp = ElasticDDP(model, self._attempt, **options)
        common = sorted(each for each in options.items() if each[0] not in _LOCAL_DDP_OPTIONS)
        self._state.settings[f"DDP {len(self._state.models)}"] = repr(common)
        self._add_model(model, ddp)
        return ddp

    def hsdp(self, model: _Model) -> _Model:
        """Averages `model`'s gradients over the replicas. Call it after `fully_shard`.

        The model may be sharded over any mesh inside the replica. This call takes FSDP2's
        all-reduce hook and wraps its reduce-scatter, so call `set_custom_reduce_scatter` first.

        A process that is still in `join_world` is not told if another process of its replica dies,
        and waits until `join_timeout` or until its launcher ends it. If the shards' worlds admit
        different spares, the spare that came later leaves with `EvictedError` or
        `BrokenWorldError`.
        """
        self._check_new_model(model)
        self._add_sharded_model(model, Hsdp(model, self._attempt))
        return model

    def diloco(
        self,
        model: _Model,
        *,
        every: int,
        outer: torch.optim.Optimizer | None = None,
        fragments: int = 1,
        delay: int = 0,
        bits: int | None = None,
    ) -> _Model:
        """Has each replica step on its own, and average its changes to `model` only in rounds.

        A *round* averages how far each replica's parameters have moved from the *global*
        parameters, which are equal on all replicas, and updates the global ones by that average.

        Call it instead of `ddp` or `hsdp`, after any `fully_shard` and before `batches`. It does
        not communicate. All replicas count equally in an average, whatever their shares. A
        parameter is sent from the step that first trains it, and then has a global copy on its
        device. `checkpoints` hold these copies, but `state_dict` does not.

        Every loop ends with a round over the whole model, without delay. All replicas then have
        the same parameters, and the first one's persistent buffers. After leaving a loop by
        `break`, run `for _ in replicas.steps(replicas.step): pass` on every replica for that round.

        The loop raises `ValueError`, and this replica leaves, if its parameters are not finite. The
        same happens if it differs from the majority in these arguments, in the learning rate of
        `outer`, in the trained parameters, in the data of `batches` or in the loop's last step.

        Args:
            model: All that is trained, so pass several models as one `nn.ModuleList`. It is
                returned as it is.
            every: The number of steps between two rounds of a parameter.
            outer: An optimizer over the model's parameters, which gets the average as its gradient.
                It need not be in `state`, and raises `RuntimeError` if the program steps it.
                Parameters that it lacks are simply averaged. With None all are, which is LocalSGD.
            fragments: Into how many parts to split the model, at most `every`. In order of
                decreasing size, each parameter goes to the fragment that is smallest so far.
                Fragment `p` starts its first round at step `every + p * every // fragments`.
            delay: For how many steps a round runs in the background, less than `every`. The
                fragment then becomes the mean of its own and its new global values. Above
                `every // fragments`, a round also waits for the transfers of later ones.
            bits: 8 sends one byte per value, and a scale per 128 values. The average then takes two
                transfers: each replica receives one part of everyone's values, sums it in float32,
                and sends the sum back. So the step halfway through a `delay` waits for the first
                transfer.
        """
        self._check_new_model(model)
        if self._state.models:
            raise ValueError("diloco() replaces ddp() and hsdp(), and cannot be used beside them")
        if self._upkeep.losses.has_limit:
            raise ValueError(
                "skip_after cannot be used with diloco(), after which a failure repeats no step"
            )
        if bits is not None and integer("bits", bits, lowest=0, highest=None) != 8:
            raise ValueError(f"bits must be 8 or None, not {bits}")
        schedule = Schedule(every, fragments, delay)
        state = Outer(model, outer, schedule.fragments)
        self._batches.keep_streams_whole()
        if FsdpUnit.all_of(model):
            self._add_sharded_model(model, Hsdp(model, self._attempt, is_local=True))
        else:
            self._state.models.append(model)
        self._state.extras["<diloco>"] = state
        if outer is not None:
            self._state.extras["<outer optimizer>"] = outer
        self._state.settings["diloco()"] = f"({schedule}, bits={bits})"
        _, data_shards = self._fsdp_position or (0, 1)
        self._use_progress(LocalProgress(self._progress, schedule, state, bits, data_shards))
        return model

    def mesh(
        self,
        device_type: str,
        mesh_shape: Sequence[int],
        mesh_dim_names: Sequence[str],
        replicate_dim: int = 0,
    ) -> DeviceMesh:
        """Creates a mesh whose `replicate_dim` is the world, whatever size `mesh_shape` gives it.

        The other dimensions divide this replica. All of its processes must make this call.

        The mesh's sizes, ranks and coordinates follow the membership, while its hash and equality
        never change. A slice without the replicate dimension is an ordinary mesh. A dimension that
        is flattened with it has only `all_reduce`. State that is sharded along it is refused. A
        pickled mesh loads once the process has made one of the same shape and names, on a world of
        the same name.
        """
        arguments = device_type, mesh_shape, mesh_dim_names, replicate_dim
        with self._background.lock:  # `create_mesh` does its own regrouping.
            owner = create_mesh(self._world, self._quorum, self._shards, self._replica, *arguments)
        self._meshes.append(owner)
        return owner.root

    def batches(
        self, loader: "DataLoader[Any]", epochs: int | None = None, *, partitions: int | None = None
    ) -> Iterator[Any]:
        """Like `steps`, but yields this process's share of each batch.

        A run has one loader. A `StatefulDataLoader` over a dataset with an index is given a
        `Sampler`, seeded by its `generator` or with 0. Other samplers are refused.

        For a stream, this call makes loaders of its own with the same settings, so do not put
        `loader` in `state`. It reads one step ahead, calls the dataset's `set_epoch` if there is
        one, and runs `collate_fn` in this process. Workers must split a stream without shards among
        themselves, and all replicas need the same number of them. Samples are compared bit by bit
        before `collate_fn`. They may consist of tensors, arrays, images, numbers, strings, bytes,
        paths, dates, containers and dataclasses.

        A stream with `num_shards` and `shard` is split into partitions, which take turns to give
        the next sample. Hugging Face's `shuffle`, `take` and `skip` act on each partition, and
        `shuffle` may merge shards unless it has `max_buffer_input_shards=1`. A partition that has
        ended loses its turns, so an epoch's last batches may be smaller. A process that takes over
        a partition reads it from the start of the epoch, unless a `StatefulDataLoader` has recorded
        the partition's exact position as plain data. Such states are sent in every step, so keep
        them small.

        Args:
            loader: One with a `Sampler`, one over an `IterableDataset`, or a `StatefulDataLoader`.
                Its batch size is global.
            epochs: When to end, counted from the start of the run.
            partitions: Into how many parts to split a stream that has shards, for the whole run. It
                is at most the number of shards and the batch size, and by default also at most 32.
                Shares are even only if the number of processes divides it. With 1, every process
                reads everything, and `drop_last` keeps all batches full.

        Raises:
            ValueError: This replica's loader or samples differ from the others', or a stream has
                changed from one pass to the next. All raise if there is no majority in the first
                step, as when each replica has split the stream by its rank.
        """
        loop = Loop(self._steps, self.commit, self.busy, self._data_position)
        return self._batches.iterate(loop, loader, epochs, partitions)

    def commit(self, ok: bool | torch.Tensor = True) -> bool:
        """Returns whether to apply the gradients. Every surviving replica gets the same answer.

        If it is False, the modules' buffers have been rolled back and the gradients are None.
        Change anything else only once it has returned True.

        It compares the global batch size, which gradients were averaged, and how a sample of the
        weights has changed. If replicas differ, those that disagree with the majority leave. Only
        the replicas with the most commits count towards that majority, so newcomers cannot outvote
        a run. Gradients that the program has averaged itself must agree within 0.1%. If a backward
        passes through a model that this step does not update, such as a GAN's discriminator, freeze
        that model or clear its gradients before this call.

        Args:
            ok: If any process passes False, all get False, and the step is skipped, not repeated.
                After `diloco`, that concerns only the processes of this replica. A peer's failure
                can leave gradients partly averaged, so to skip steps with large gradients, pass
                `is_small or bool(world.error)`. A failure then repeats the step instead.

        Raises:
            ValueError: This replica differs from the others, and has left the world. Or the attempt
                is dropped, because gradients were never averaged or one backward had shares of two
                batch sizes.
            RegroupError: A regroup failed, or this replica was evicted.
            BrokenWorldError: The world was destroyed, another process of this replica has failed,
                or 21 epochs in a row have failed among the same members.
        """
        if not self._attempt.is_open:
            raise RuntimeError("commit() must be called once for each step of replicas.steps()")
        ok, outcome = _truth(ok), Outcome.DROPPED
        self._attempt.is_open = False
        try:
            with self._shards.in_lockstep():
                outcome = self._progress.commit(ok)
        finally:
            if outcome == Outcome.DROPPED:
                self._drop_attempt()
            elif outcome == Outcome.SKIPPED:
                self._roll_back()
            self._stats.begin_work()
        return outcome == Outcome.COMMITTED

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs besides `state`: the step, and a stream's position."""
        # With a stream, "format" is the pair (2, position), and otherwise 1.
        # The keys never change, since torch's checkpoints load only the keys that they are given.
        position = self._state.stream.state_dict()
        stored = _FORMAT if position is None else (_STREAM_FORMAT, position)
        return {"format": stored, "step": self.step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets the step to start from. The state of any live replica still takes priority."""
        if self._progress.sync_state != SyncState.NEW:
            raise RuntimeError("load a checkpoint before the first step")
        stored, position = state_dict.get("format"), None
        version, *rest = stored if isinstance(stored, tuple | list) and stored else [stored]
        if version == _STREAM_FORMAT and rest:
            position = str(rest[0])
        elif version != _FORMAT:
            raise ValueError(
                f"this state has format {version!r}, but this release of multiworld reads format"
                f" {_FORMAT}, and format {_STREAM_FORMAT} with a stream's position"
            )
        step = large_integer("step", state_dict["step"])
        self._state.stream.load_state_dict(position)
        self._progress.step = step

    def __repr__(self) -> str:
        return f"<Replicas {self._world.name!r}: {self.rank} of {self.size}, step {self.step}>"

    def _check_new_model(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if model in self._state.models:
            raise ValueError("this model's gradients are averaged already")
        if self._progress.sync_state != SyncState.NEW:
            raise RuntimeError("call ddp() and hsdp() before the first step, and diloco() too")
        if isinstance(self._progress, LocalProgress):
            raise ValueError(
                "diloco() takes the only model of a run: give it an nn.ModuleList of several"
            )

    def _use_progress(self, progress: Progress) -> None:
        self._progress = progress
        proxy = weakref.proxy(progress)  # A cycle would keep the state's memory.
        self._state.stream.step = lambda: proxy.step

    def _add_sharded_model(self, model: nn.Module, hsdp: Hsdp) -> None:
        if self._fsdp_position not in (None, hsdp.position):
            raise ValueError("all models must be sharded over the same ranks")
        self._fsdp_position = hsdp.position
        for groups in hsdp.inner_groups:
            self._shards.add_mesh(groups)
        self._add_model(model, hsdp)

    def _add_model(self, model: nn.Module, averager: Averager) -> None:
        self._state.models.append(model)
        self._state.describers.append(averager._describe)
        self._attempt.averagers.append(averager)

    def _data_position(self) -> tuple[int, int]:
        shard, shards = self._fsdp_position or (0, 1)
        return self.rank * shards + shard, self.size * shards

    def _must_sync(self) -> bool:
        if isinstance(self._progress, LocalProgress):
            return self._progress.end_due_round()
        return super()._must_sync()

    def _before_step(self) -> None:
        if isinstance(self._progress, LocalProgress):
            self._progress.before_step()
        else:
            super()._before_step()

    def _start_loop(self) -> None:
        if self._progress.sync_state == SyncState.NEW:
            self._start_up()
        self._progress.trained = self._state.trained_parameters()
        self._buffers = BufferSnapshot(self._state.modules())

    def _start_up(self) -> None:
        with self._shards.in_lockstep():
            self._background.stop()
        with leaving_on_error(self._world):
            if self._fsdp_position is None:
                require_hsdp(self._state.modules(), self._world)
            bind_to_state(self._world, self._state)

    def _attempt_step(self) -> Generator[int, None, None]:
        # A newcomer has no gradients, and optimizers treat a zero one unlike a missing one.
        if self._epoch != self._world.epoch:
            self._epoch = self._world.epoch
            self._clear_gradients()
        self._buffers.take()
        try:
            self._attempt.begin()
            yield self.step
            if self._attempt.is_open:
                if not self._world.error:
                    raise RuntimeError(f"step {self.step} ended without replicas.commit()")
                # A local step is never repeated, since the world stays broken until the round ends.
                self.commit(ok=not isinstance(self._progress, LocalProgress))
        finally:
            if self._attempt.is_open:
                self._attempt.is_open = False
                self._drop_attempt()

    def _sync(self) -> bool:
        """Returns False if the others are lost, and this replica no longer needs them."""
        progress, began = self._progress, time.monotonic()
        try:
            with self._shards.in_lockstep():
                progress.sync()
        except mw.RegroupError as error:
            if progress.sync_state != SyncState.CURRENT:
                raise
            if not isinstance(error, mw.EvictedError):
                self._upkeep.save_alone(self.step)
            if not progress.is_finished:
                if not self._drain.state:
                    raise
                self._upkeep.leave()
            return False
        if self._epoch not in (-1, self._world.epoch):
            self._stats.seconds_lost += time.monotonic() - began
        return True

    def _drop_attempt(self) -> None:
        self._count_drop()
        self._shards.drop_out_if_broken()
        if not self._quorum.needs_sync:
            self._quorum.abort("a replica left in the middle of a step")
        self._roll_back()

    def _roll_back(self) -> None:
        self._buffers.restore()
        self._attempt.discard()
        self._clear_gradients()
        for value in self.state.values():
            if isinstance(value, torch.amp.GradScaler):
                reset_scaler(value)

    def _clear_gradients(self) -> None:
        for parameter in *self._state.parameters(), *(p for _, p in self._progress.trained):
            parameter.grad = None
