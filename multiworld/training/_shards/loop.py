"""`Shards`, the public interface of training whose state is sharded over the members."""

import contextlib
from collections.abc import Callable, Generator, Iterator, MutableMapping
from typing import Any

import multiworld as mw
from multiworld._checks import Seconds, integer, large_integer
from multiworld.training._attempt import Attempt
from multiworld.training._checkpoints import Checkpoints
from multiworld.training._drain import Drain, Signals
from multiworld.training._loop import StepLoop
from multiworld.training._quorum import Quorum
from multiworld.training._replica_group import ReplicaGroup
from multiworld.training._shards.changes import ChangeGuard
from multiworld.training._shards.progress import ShardProgress
from multiworld.training._shards.state import Build, ShardedState
from multiworld.training._shards.upkeep import ShardUpkeep
from multiworld.training._watchdog import Watchdog


class Shards(StepLoop[ShardProgress]):
    """Drives one rank's loop over a sharded model while other ranks fail and join. Not thread-safe.

    Args:
        world: The world over which the state is sharded.
        build: Takes a mesh of one dimension over the members, and returns the state: a dict of
            objects with `state_dict` and `load_state_dict`, tensors, and plain data. It is called
            anew for every membership, and must make the model itself in every call.
            The mesh is on GPUs if the world has a CUDA `device`.
            DTensors and the state of a `ZeroRedundancyOptimizer` are resharded. For any other
            value, rank r gets that of the old rank `r % old_size`. These are refused: parameters
            that differ between ranks but are not DTensors, DTensors that differ between sub-meshes,
            partial DTensors, keys that are added later, trained parameters that only an optimizer
            holds, and ZeRO's `overlap_with_ddp`.
        copies: How many other ranks keep a copy of each rank's shards in host memory, and so how
            many may die at once. In a world with too few ranks, every rank keeps a copy.
        every: The number of steps between two snapshots, which renew those copies. After a failure,
            the run goes back to the latest snapshot that is complete.
        checkpoints: Where to save the state, and to resume from if some shards are gone. A world
            of any size can resume.
        step_timeout: How long this rank may keep the others waiting before they drop it. The time
            of a recovery, and so of `build`, does not count.
        drain_on: A signal, or several, on which this rank leaves after the next step. It first
            hands its shards to the others, so any number of ranks may leave together.

    All members must have the same `copies`, `every`, period of checkpoints and model. One that
    differs raises `ValueError` from `steps()` and leaves. If shards are gone and there is no
    checkpoint, `steps()` raises a `RegroupError` that names them.

    If the state has changed since the previous loop ended, `steps()` raises `ValueError`, because a
    recovery would undo the change. The process stays in the world, and may go on once it has put
    the old values back. This check reads the rank's shards at the end of a loop, and again at the
    start of the next.
    """

    def __init__(
        self,
        world: mw.World,
        build: Build,
        *,
        copies: int = 1,
        every: int = 1,
        checkpoints: Checkpoints | None = None,
        step_timeout: Seconds | None = None,
        drain_on: Signals = None,
    ) -> None:
        if not isinstance(world, mw.World):
            raise TypeError(f"world must be a multiworld.World, not {world!r}")
        if not callable(build):
            raise TypeError(f"build must be a function that takes a mesh, not {build!r}")
        copies, every = integer("copies", copies, lowest=1), large_integer("every", every, lowest=1)
        mw.world_of(world.group)  # Raises if it has been destroyed.
        self._state, attempt = ShardedState(world, build), Attempt(world)
        # Every process votes for itself, as a replica of one process does.
        quorum = Quorum(world, ReplicaGroup(world), Watchdog(world, step_timeout))
        upkeep = ShardUpkeep(world, quorum, self._state, checkpoints, Drain(drain_on))
        progress = ShardProgress(quorum, self._state, attempt, upkeep, copies, every)
        super().__init__(world, quorum, upkeep, attempt, progress)
        self._may_attempt, self._changes = False, ChangeGuard(self._state)
        self._loop: object = None  # Identifies the loop over the steps that is running.
        self._drain.listen()

    @property
    def state(self) -> MutableMapping[str, Any]:
        """What `build` has returned for the present members.

        Raises:
            RuntimeError: No loop has built it yet, or the last was left after a failed attempt.
        """
        if self._state.is_built and self._loop is None and not self._progress.is_valid:
            raise RuntimeError(
                "the loop was left before it had recovered from a failure, so the state may mix two"
                " steps: run the loop over shards.steps() again, which restores it. To stop early,"
                " break only after an attempt that has increased shards.step"
            )
        if not self._state.is_built:
            raise RuntimeError(
                "there is no state until shards.steps() has built it: set it up inside build()"
            )
        return self._state.entries

    @property
    def rank(self) -> int:
        """This process's rank in the mesh that `build` has last been given."""
        return self._world.rank

    @property
    def size(self) -> int:
        """The number of ranks over which the state is sharded."""
        return self._world.size

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Encloses the work of one step. A peer's failure ends the block, and does not raise.

        If every rank has come to the end of the block, `step` has grown by one afterwards.
        Otherwise the state is invalid until the loop's next iteration has restored it.

        Raises:
            ValueError: This rank passed `share` a batch size that differs from most ranks', and has
                left the world. Or an optimizer of the state was about to apply gradients of an
                earlier step, which no snapshot holds.
        """
        if not self._may_attempt:
            raise RuntimeError("attempt() must be entered once for each step of shards.steps()")
        self._may_attempt = is_committed = False
        try:
            with self._progress.surviving_failure():
                yield
                is_committed = self._progress.commit(self._began)
        finally:
            self._attempt.is_open = False
            self._attempt.reset()
            if not is_committed:
                self._drop_attempt()
            self._stats.begin_work()

    def __repr__(self) -> str:
        return f"<Shards {self._world.name!r}: {self.rank} of {self.size}, step {self.step}>"

    def _steps(self, total: Callable[[], float]) -> Generator[int, None, None]:
        self._loop = loop = object()
        try:
            with contextlib.suppress(GeneratorExit):  # The program may leave the loop early.
                yield from super()._steps(total)
        finally:
            if self._loop is loop:
                self._loop = None
        if not self._drain.has_left:
            self._changes.end_loop(self.step, total(), self._progress.is_valid)

    def _start_loop(self) -> None:
        self._changes.start_loop()
        if self._world.error:  # Even a run that has finished gets its state back.
            self._quorum.check_membership()

    def _sync(self) -> bool:
        self._progress.sync()
        return True

    def _before_step(self) -> None:
        self._progress.before_step()

    def _attempt_step(self) -> Generator[int, None, None]:
        if self._quorum.needs_sync:  # The world broke while a snapshot or a checkpoint began.
            return
        try:
            self._attempt.begin()
            self._may_attempt = True
            yield self.step
            if self._may_attempt:
                if not self._world.error:
                    raise RuntimeError(f"step {self.step} ended without shards.attempt()")
                self._drop_attempt()
        except GeneratorExit:
            self._progress.mirrors.join()
            raise
        finally:
            self._may_attempt = self._attempt.is_open = False

    def _drop_attempt(self) -> None:
        self._count_drop()
        self._progress.drop()

    def _data_position(self) -> tuple[int, int]:
        if self._progress.shares is None:
            raise RuntimeError("call share() inside shards.steps(), which builds the state")
        return self._progress.shares.position()
