"""torch.distributed.checkpoint on any world, whether or not there is a default group.

Without a default group, torch's functions ignore `process_group=` and every member writes as rank
0. The functions here run torch's planners and storage over the world instead, so each side can load
the other's checkpoints. As in torch, the members exchange their plans as pickles.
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

# One thread per world, so that all members run their background saves in the same order.
_savers: weakref.WeakKeyDictionary[World, Executor] = weakref.WeakKeyDictionary()


def save(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_writer: dcp.StorageWriter | None = None,
    planner: dcp.SavePlanner | None = None,
) -> dcp.Metadata:
    """Saves like `dcp.save`. Every member calls it, and a failure on one raises on all.

    `dcp.load` reads what it writes. The members exchange their plans as pickles, as in torch.
    """
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    plain = _run_on_all(world, lambda: _to_state_dicts(state_dict))
    return _write(plain, world, writer, planner, _gpu_of(world))


def async_save(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_writer: dcp.StorageWriter | None = None,
    planner: dcp.SavePlanner | None = None,
) -> Future[dcp.Metadata]:
    """Copies the state to CPU memory, and saves the copy in the background.

    The members coordinate through a separate world, which has no `timeout`, so training on `world`
    can continue. Wait for the future before you destroy or regroup `world`. Unlike
    `dcp.async_save`, it makes no CUDA context on a GPU other than the world's.
    """
    writer = _storage(world, storage_writer, checkpoint_id, reader=False)
    copy = _run_on_all(world, lambda: _stage(_to_state_dicts(state_dict)))
    # The sub-world has no timeout, because a slow disk must not break the training world.
    ranks = tuple(range(world.size))
    subworld = wrap(subworlds.subworld(world._state, ranks, "checkpoint", use_timeout=False))
    saver = _savers.setdefault(subworld, ThreadPoolExecutor(1, "mw-checkpoint"))
    return saver.submit(_write, copy, subworld, writer, planner, _gpu_of(world))


def load(
    state_dict: _State,
    world: World,
    *,
    checkpoint_id: Location = None,
    storage_reader: dcp.StorageReader | None = None,
    planner: dcp.LoadPlanner | None = None,
) -> None:
    """Like `dcp.load`: fills `state_dict` in place. A failure on one member raises on all."""
    reader = _storage(world, storage_reader, checkpoint_id, reader=True)
    plain = _run_on_all(world, lambda: _to_state_dicts(state_dict))
    _read(plain, world, reader, planner)
    _run_on_all(world, lambda: _load_state_dicts(plain, state_dict))


def _gpu_of(world: World) -> int:
    """The index of this member's GPU, or -1 if it uses none."""
    if (device := world.device) is not None and device.type == "cuda" and device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else -1


def _storage(world: World, given: object, location: Location, *, reader: bool) -> Any:
    if not isinstance(world, World):
        raise TypeError(f"expected a multiworld.World, not {world!r}")
    if world._settings.transport == "fake":
        raise ValueError("a fake world has no peers to hold the other shards of a checkpoint")
    return _run_on_all(world, lambda: storage_for(given, location, reader=reader))


def _to_state_dicts(state: _State) -> _State:
    # All members must use the same order, because `state_dict()` may run collectives.
    return {
        key: state[key].state_dict() if isinstance(state[key], Stateful) else state[key]
        for key in sorted(state)
    }


def _load_state_dicts(plain: _State, state: _State) -> None:
    for key in sorted(state):
        if isinstance(state[key], Stateful):
            state[key].load_state_dict(plain[key])
        else:
            state[key] = plain[key]


def _stage(state: _State) -> _State:
    stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
    with contextlib.closing(stager):
        return cast(_State, stager.stage(state))


def _run_on_all(world: World, step: Callable[[], _T]) -> _T:
    """Runs `step` on every member. A failure anywhere raises everywhere."""
    errors: list[str | None] = [None] * world.size
    try:
        result = step()
    except (Exception, dcp.CheckpointException) as error:
        dist.all_gather_object(errors, f"{type(error).__name__}: {error}", world.group)
        raise
    dist.all_gather_object(errors, None, world.group)
    for rank, message in enumerate(errors):
        if message is not None:
            text = message.encode(errors="backslashreplace").decode()  # It may quote any path.
            raise RuntimeError(
                world._core.epoch.with_labels(
                    f"the checkpoint failed on rank {rank} of world {world.name!r}: {text}"
                )
            )
    return result


def _gather(world: World, value: object) -> list[Any]:
    values: list[Any] | None = [None] * world.size if world.rank == 0 else None
    dist.gather_object(value, values, group=world.group, group_dst=0)
    return values or []


def _exchange_plans(
    world: World, local_plan: Callable[[], _T], global_plan: Callable[[list[_T]], list[_T]]
) -> _T:
    """Rank 0 turns the members' local plans into final ones. Returns this member's."""
    local_plans = _gather(world, _run_on_all(world, local_plan))
    plans = _run_on_all(world, lambda: global_plan(local_plans) if world.rank == 0 else None)
    own: list[Any] = [None]
    dist.scatter_object_list(own, plans, group=world.group, group_src=0)
    return cast(_T, own[0])


def _optional(method: Callable[..., object], **keywords: object) -> dict[str, Any]:
    """Like torch, omits `keywords` for older storage classes, whose methods lack `**kwargs`."""
    return keywords if "kwargs" in inspect.signature(method).parameters else {}


def _write(
    state: _State, world: World, writer: dcp.StorageWriter, given: dcp.SavePlanner | None, gpu: int
) -> dcp.Metadata:
    planner, is_root = given or dcp.DefaultSavePlanner(), world.rank == 0
    metadata: list[Any] = [None]

    def local_plan() -> dcp.SavePlan:
        planner.set_up_planner(state, storage_meta=writer.storage_meta(), is_coordinator=is_root)
        set_up = writer.set_up_storage_writer
        set_up(is_root, **_optional(set_up, rank=world.rank, use_collectives=True))
        return writer.prepare_local_plan(planner.create_local_plan())

    def global_plan(local_plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        plans, metadata[0] = planner.create_global_plan(local_plans)
        return writer.prepare_global_plan(plans)

    # Torch's writer creates a context on the current GPU, and waits only for that GPU's copies.
    with torch.cuda.device(gpu):
        plan = _exchange_plans(world, local_plan, global_plan)
        written = _run_on_all(
            world, lambda: writer.write_data(planner.finish_plan(plan), planner).wait()
        )
        results = _gather(world, written)
        _run_on_all(world, lambda: writer.finish(metadata[0], results) if is_root else None)
        dist.broadcast_object_list(metadata, group=world.group, group_src=0)
    return cast(dcp.Metadata, metadata[0])


def _read_metadata(reader: dcp.StorageReader, rank: int) -> tuple[dcp.Metadata, bool]:
    """The flag is False for per-rank metadata, which `use_collectives=False` writes."""
    try:
        return reader.read_metadata(), True
    except Exception:
        with contextlib.suppress(Exception):  # If this fails too, raise the first error.
            return reader.read_metadata(rank=rank), False
        raise


def _read(
    state: _State, world: World, reader: dcp.StorageReader, given: dcp.LoadPlanner | None
) -> None:
    planner, is_root = given or dcp.DefaultLoadPlanner(), world.rank == 0

    def local_plan() -> dcp.LoadPlan:
        metadata, is_shared = _read_metadata(reader, world.rank)
        planner.set_up_planner(state, metadata, is_root)
        set_up = reader.set_up_storage_reader
        set_up(metadata, is_root, **_optional(set_up, rank=world.rank, use_collectives=is_shared))
        return reader.prepare_local_plan(planner.create_local_plan())

    def global_plan(local_plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return reader.prepare_global_plan(planner.create_global_plan(local_plans))

    plan = _exchange_plans(world, local_plan, global_plan)
    _run_on_all(world, lambda: reader.read_data(planner.finish_plan(plan), planner).wait())
