"""Runs the members of a real world as threads of one process."""

import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from multiworld._c10d.private import versions
from multiworld._checks import integer
from multiworld._core import registry
from multiworld._core.creation import create
from multiworld._errors import BrokenWorldError
from multiworld._extension import C
from multiworld._options import Settings
from multiworld._world import World, worlds, wrap

_T = TypeVar("_T")
_runs = itertools.count()


def run_ranks(
    fn: Callable[[World], _T], size: int, *, name: str = "test", **options: Any
) -> list[_T]:
    """Runs `fn(world)` on `size` threads that form a real world, and returns the results by rank.

    Each thread has its own `get_world` and `worlds`, as a process would, and its worlds are
    destroyed when `fn` returns. If `fn` raises, that rank's worlds are aborted, so that the others
    do not wait for it, and the first cause is raised here once all have ended.

    The threads share torch's global state. So give each its own `torch.Generator`, and avoid
    `as_default()`. A rank that waits for a failed one in `create_world` waits until `join_timeout`.

    Args:
        fn: What each rank does.
        size: The number of ranks.
        name: The world's name.
        **options: Keyword arguments of `create_world`. `MULTIWORLD_MIN_SIZE` does not apply.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    size = integer("size", size, lowest=1)
    settings = Settings.of({"min_size": 1} | options)
    versions.prepare_for_dtensors()
    store, run = dist.HashStore(), next(_runs)
    scopes = [f"[{run}.{rank}]" for rank in range(size)]
    results: dict[int, _T] = {}
    epochs: dict[int, C.Epoch] = {}  # The first of each rank that has joined.
    failures: list[tuple[int, BaseException]] = []
    # Thread.join() is avoided, because Ctrl-C in it can mark a running thread as ended.
    ended = [threading.Event() for _ in scopes]

    def run_rank(rank: int) -> None:
        with registry.within(scopes[rank]):
            try:
                state = create(name, rank, size, store, settings)
                epochs[rank] = state.core.epoch
                results[rank] = fn(wrap(state))
            except BaseException as error:
                failures.append((rank, error))
                _abort(scopes[rank], f"it raised {type(error).__name__}")
            finally:
                for world in worlds():
                    world.destroy()
                ended[rank].set()

    try:
        for rank in range(size):
            threading.Thread(
                target=run_rank, args=(rank,), name=f"rank {rank}", daemon=True
            ).start()
        for event in ended:
            event.wait()
    except BaseException:
        for scope in scopes:
            _abort(scope, "run_ranks was interrupted")
        raise
    if failures:
        rank, error = min(failures, key=lambda each: isinstance(each[1], BrokenWorldError))
        if hasattr(error, "add_note"):  # Python 3.10 has no notes.
            note = f"raised on rank {rank} of {size}"
            error.add_note(epochs[rank].with_labels(note) if rank in epochs else note)
        raise error
    return [results[rank] for rank in range(size)]


def _abort(scope: str, reason: str) -> None:
    with registry.within(scope):
        for world in worlds():
            world.abort(reason)
