"""torch.distributed.checkpoint on any world, whether or not there is a default group.

With none, torch's own functions ignore `process_group=`: every member writes as rank 0. These run
torch's planners and storage over the world instead, so the files are torch's and either side loads
the other's. As in torch, plans travel between the members as pickles.
"""

import concurrent.futures as _futures
import contextlib as _contextlib
import inspect as _inspect
import typing as _typing
import weakref as _weakref
from collections.abc import Callable as _Callable

import torch.distributed as _dist
from torch.distributed import checkpoint as _dcp
from torch.distributed.checkpoint import staging as _staging
from torch.distributed.checkpoint.stateful import Stateful as _Stateful

from multiworld import _parts
from multiworld._torch_private import checkpoint as _private
from multiworld._world import World as _World

__all__ = ["async_save", "load", "save"]

_T = _typing.TypeVar("_T")
_State = dict[str, _typing.Any]

# One thread per world, so that all members run their saves in one order.
_savers: "_weakref.WeakKeyDictionary[_World, _futures.Executor]" = _weakref.WeakKeyDictionary()


def save(
    state_dict: _State,
    world: _World,
    *,
    checkpoint_id: _private.Location = None,
    storage_writer: _dcp.StorageWriter | None = None,
    planner: _dcp.SavePlanner | None = None,
) -> _dcp.Metadata:
    """As `dcp.save`. Every member calls it, and if it fails on one, it raises on all."""
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    return _write(_together(world, lambda: _unwrapped(state_dict)), world, writer, planner)


def async_save(
    state_dict: _State,
    world: _World,
    *,
    checkpoint_id: _private.Location = None,
    storage_writer: _dcp.StorageWriter | None = None,
    planner: _dcp.SavePlanner | None = None,
) -> "_futures.Future[_dcp.Metadata]":
    """Copies the state to CPU memory, and saves the copy in the background.

    The members coordinate through a world of their own, so training on `world` can go on.
    """
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    copy = _together(world, lambda: _copied(_unwrapped(state_dict)))
    # The world's deadline suits a step of training. A slow disk must not break it.
    aside = _parts.part(world, tuple(range(world.size)), "checkpoint", patient=True)
    saver = _savers.setdefault(aside, _futures.ThreadPoolExecutor(1, "mw-checkpoint"))
    return saver.submit(_write, copy, aside, writer, planner)


def load(
    state_dict: _State,
    world: _World,
    *,
    checkpoint_id: _private.Location = None,
    storage_reader: _dcp.StorageReader | None = None,
    planner: _dcp.LoadPlanner | None = None,
) -> None:
    """As `dcp.load`: fills `state_dict` in place. If it fails on one member, it raises on all."""
    reader = _storage(world, storage_reader, checkpoint_id, reader=True)
    plain = _together(world, lambda: _unwrapped(state_dict))
    _read(plain, world, reader, planner)
    _together(world, lambda: _put_back(plain, state_dict))


def _storage(
    world: _World, given: object, location: _private.Location, *, reader: bool
) -> _typing.Any:
    if not isinstance(world, _World):
        raise TypeError(f"expected a multiworld.World, not {world!r}")
    if world._settings.transport == "fake":
        raise ValueError("a fake world has nobody to hold the other shards of a checkpoint")
    return _together(world, lambda: _private.storage_for(given, location, reader=reader))


def _unwrapped(state: _State) -> _State:
    # Sorted, since `state_dict()` may run collectives.
    return {
        key: state[key].state_dict() if isinstance(state[key], _Stateful) else state[key]
        for key in sorted(state)
    }


def _put_back(plain: _State, state: _State) -> None:
    for key in sorted(state):
        if isinstance(state[key], _Stateful):
            state[key].load_state_dict(plain[key])
        else:
            state[key] = plain[key]


def _copied(state: _State) -> _State:
    stager = _staging.DefaultStager(_staging.StagingOptions(False, False, False, False))
    try:
        return _typing.cast(_State, stager.stage(state))
    finally:
        stager.close()


def _together(world: _World, step: _Callable[[], _T]) -> _T:
    """Runs `step` on every member. A failure anywhere raises everywhere."""
    problems: list[str | None] = [None] * world.size
    try:
        result = step()
    except (Exception, _dcp.CheckpointException) as error:
        _dist.all_gather_object(problems, f"{type(error).__name__}: {error}", world.group)
        raise
    _dist.all_gather_object(problems, None, world.group)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise RuntimeError(
                f"the checkpoint failed on rank {rank} of world {world.name!r}: {problem}"
            )
    return result


def _gathered(world: _World, value: object) -> list[_typing.Any]:
    values = [None] * world.size if world.rank == 0 else None
    _dist.gather_object(value, values, group=world.group, group_dst=0)
    return values or []


def _own_plan(
    world: _World, propose: _Callable[[], _T], decide: _Callable[[list[_T]], list[_T]]
) -> _T:
    """Every member proposes a plan, and rank 0 decides on each one's."""
    proposals = _gathered(world, _together(world, propose))
    plans = _together(world, lambda: decide(proposals) if world.rank == 0 else None)
    own: list[_typing.Any] = [None]
    _dist.scatter_object_list(own, plans, group=world.group, group_src=0)
    return _typing.cast(_T, own[0])


def _accepted(method: _Callable[..., object], **keywords: object) -> dict[str, _typing.Any]:
    """Torch passes these only to storage that has `**kwargs`, since older classes have not."""
    return keywords if "kwargs" in _inspect.signature(method).parameters else {}


def _write(
    state: _State, world: _World, writer: _dcp.StorageWriter, given: _dcp.SavePlanner | None
) -> _dcp.Metadata:
    planner, leads = given or _dcp.DefaultSavePlanner(), world.rank == 0
    metadata: list[_typing.Any] = [None]

    def propose() -> _dcp.SavePlan:
        planner.set_up_planner(state, storage_meta=writer.storage_meta(), is_coordinator=leads)
        set_up = writer.set_up_storage_writer
        set_up(leads, **_accepted(set_up, rank=world.rank, use_collectives=True))
        return writer.prepare_local_plan(planner.create_local_plan())

    def decide(proposals: list[_dcp.SavePlan]) -> list[_dcp.SavePlan]:
        plans, metadata[0] = planner.create_global_plan(proposals)
        return writer.prepare_global_plan(plans)

    plan = _own_plan(world, propose, decide)
    written = _together(world, lambda: writer.write_data(planner.finish_plan(plan), planner).wait())
    results = _gathered(world, written)
    _together(world, lambda: writer.finish(metadata[0], results) if leads else None)
    _dist.broadcast_object_list(metadata, group=world.group, group_src=0)
    return _typing.cast(_dcp.Metadata, metadata[0])


def _metadata(reader: _dcp.StorageReader, rank: int) -> tuple[_dcp.Metadata, bool]:
    """Also says whether it is common to all. A save with `use_collectives=False` has one each."""
    try:
        return reader.read_metadata(), True
    except Exception:
        with _contextlib.suppress(Exception):  # The first error is the one that explains.
            return reader.read_metadata(rank=rank), False
        raise


def _read(
    state: _State, world: _World, reader: _dcp.StorageReader, given: _dcp.LoadPlanner | None
) -> None:
    planner, leads = given or _dcp.DefaultLoadPlanner(), world.rank == 0

    def propose() -> _dcp.LoadPlan:
        metadata, common = _metadata(reader, world.rank)
        planner.set_up_planner(state, metadata, leads)
        set_up = reader.set_up_storage_reader
        set_up(metadata, leads, **_accepted(set_up, rank=world.rank, use_collectives=common))
        return reader.prepare_local_plan(planner.create_local_plan())

    plan = _own_plan(
        world, propose, lambda plans: reader.prepare_global_plan(planner.create_global_plan(plans))
    )
    _together(world, lambda: reader.read_data(planner.finish_plan(plan), planner).wait())
