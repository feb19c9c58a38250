"""torch.distributed.checkpoint on any world, whether or not there is a default group.

With none, torch's own functions ignore `process_group=`: every member writes as rank 0. These run
torch's planners and storage over the world instead, so the files are torch's and either side loads
the other's. As in torch, plans travel between the members as pickles.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.stateful import Stateful

from multiworld._c10d.private.checkpoint import Location, storage_for
from multiworld._core import subworlds
from multiworld._world import World, wrap

_T = TypeVar("_T")
_State = dict[str, Any]

# One thread per world, so that all members run their saves in one order.
_savers: weakref.WeakKeyDictionary[World, Executor] = weakref.WeakKeyDictionary()


def save(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_writer: dcp.StorageWriter | None = None,
    planner: dcp.SavePlanner | None = None,
) -> dcp.Metadata:
    """As `dcp.save`. Every member calls it, and if it fails on one, it raises on all."""
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    plain = _together(world, lambda: _unwrapped(state_dict))
    return _on_gpu(_gpu_of(world), lambda: _write(plain, world, writer, planner))


def async_save(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_writer: dcp.StorageWriter | None = None,
    planner: dcp.SavePlanner | None = None,
) -> Future[dcp.Metadata]:
    """Copies the state to CPU memory, and saves the copy in the background.

    The members coordinate through a world of their own, so training on `world` can go on.
    """
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    copy = _together(world, lambda: _copied(_unwrapped(state_dict)))
    # The world's deadline suits a step of training. A slow disk must not break it.
    ranks = tuple(range(world.size))
    aside = wrap(subworlds.subworld(world._state, ranks, "checkpoint", use_timeout=False))
    saver = _savers.setdefault(aside, ThreadPoolExecutor(1, "mw-checkpoint"))
    return saver.submit(_on_gpu, _gpu_of(world), lambda: _write(copy, aside, writer, planner))


def load(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_reader: dcp.StorageReader | None = None,
    planner: dcp.LoadPlanner | None = None,
) -> None:
    """As `dcp.load`: fills `state_dict` in place. If it fails on one member, it raises on all."""
    reader = _storage(world, storage_reader, checkpoint_id, reader=True)
    plain = _together(world, lambda: _unwrapped(state_dict))
    _read(plain, world, reader, planner)
    _together(world, lambda: _put_back(plain, state_dict))


def _gpu_of(world: World) -> int:
    """The index of this member's GPU, or -1 if it uses none."""
    if (device := world.device) is not None and device.type == "cuda" and device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else -1


def _on_gpu(index: int, step: Callable[[], _T]) -> _T:
    """Torch's writer makes a context on the current GPU, and waits only for that one's copies."""
    with torch.cuda.device(index):
        return step()


def _storage(world: World, given: object, location: Location, *, reader: bool) -> Any:
    if not isinstance(world, World):
        raise TypeError(f"expected a multiworld.World, not {world!r}")
    if world._settings.transport == "fake":
        raise ValueError("a fake world has nobody to hold the other shards of a checkpoint")
    return _together(world, lambda: storage_for(given, location, reader=reader))


def _unwrapped(state: _State) -> _State:
    # Sorted, since `state_dict()` may run collectives.
    return {
        key: state[key].state_dict() if isinstance(state[key], Stateful) else state[key]
        for key in sorted(state)
    }


def _put_back(plain: _State, state: _State) -> None:
    for key in sorted(state):
        if isinstance(state[key], Stateful):
            state[key].load_state_dict(plain[key])
        else:
            state[key] = plain[key]


def _copied(state: _State) -> _State:
    stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
    try:
        return cast(_State, stager.stage(state))
    finally:
        stager.close()


def _together(world: World, step: Callable[[], _T]) -> _T:
    """Runs `step` on every member. A failure anywhere raises everywhere."""
    problems: list[str | None] = [None] * world.size
    try:
        result = step()
    except (Exception, dcp.CheckpointException) as error:
        dist.all_gather_object(problems, f"{type(error).__name__}: {error}", world.group)
        raise
    dist.all_gather_object(problems, None, world.group)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise RuntimeError(
                f"the checkpoint failed on rank {rank} of world {world.name!r}: {problem}"
            )
    return result


def _gathered(world: World, value: object) -> list[Any]:
    values: list[Any] | None = [None] * world.size if world.rank == 0 else None
    dist.gather_object(value, values, group=world.group, group_dst=0)
    return values or []


def _own_plan(
    world: World, propose: Callable[[], _T], decide: Callable[[list[_T]], list[_T]]
) -> _T:
    """Every member proposes a plan, and rank 0 decides on each one's."""
    proposals = _gathered(world, _together(world, propose))
    plans = _together(world, lambda: decide(proposals) if world.rank == 0 else None)
    own: list[Any] = [None]
    dist.scatter_object_list(own, plans, group=world.group, group_src=0)
    return cast(_T, own[0])


def _accepted(method: Callable[..., object], **keywords: object) -> dict[str, Any]:
    """Torch passes these only to storage that has `**kwargs`, since older classes have not."""
    return keywords if "kwargs" in inspect.signature(method).parameters else {}


def _write(
    state: _State, world: World, writer: dcp.StorageWriter, given: dcp.SavePlanner | None
) -> dcp.Metadata:
    planner, leads = given or dcp.DefaultSavePlanner(), world.rank == 0
    metadata: list[Any] = [None]

    def propose() -> dcp.SavePlan:
        planner.set_up_planner(state, storage_meta=writer.storage_meta(), is_coordinator=leads)
        set_up = writer.set_up_storage_writer
        set_up(leads, **_accepted(set_up, rank=world.rank, use_collectives=True))
        return writer.prepare_local_plan(planner.create_local_plan())

    def decide(proposals: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        plans, metadata[0] = planner.create_global_plan(proposals)
        return writer.prepare_global_plan(plans)

    plan = _own_plan(world, propose, decide)
    written = _together(world, lambda: writer.write_data(planner.finish_plan(plan), planner).wait())
    results = _gathered(world, written)
    _together(world, lambda: writer.finish(metadata[0], results) if leads else None)
    dist.broadcast_object_list(metadata, group=world.group, group_src=0)
    return cast(dcp.Metadata, metadata[0])


def _metadata(reader: dcp.StorageReader, rank: int) -> tuple[dcp.Metadata, bool]:
    """Also says whether it is common to all. A save with `use_collectives=False` has one each."""
    try:
        return reader.read_metadata(), True
    except Exception:
        with contextlib.suppress(Exception):  # The first error is the one that explains.
            return reader.read_metadata(rank=rank), False
        raise


def _read(
    state: _State, world: World, reader: dcp.StorageReader, given: dcp.LoadPlanner | None
) -> None:
    planner, leads = given or dcp.DefaultLoadPlanner(), world.rank == 0

    def propose() -> dcp.LoadPlan:
        metadata, common = _metadata(reader, world.rank)
        planner.set_up_planner(state, metadata, leads)
        set_up = reader.set_up_storage_reader
        set_up(metadata, leads, **_accepted(set_up, rank=world.rank, use_collectives=common))
        return reader.prepare_local_plan(planner.create_local_plan())

    plan = _own_plan(
        world, propose, lambda plans: reader.prepare_global_plan(planner.create_global_plan(plans))
    )
    _together(world, lambda: reader.read_data(planner.finish_plan(plan), planner).wait())
