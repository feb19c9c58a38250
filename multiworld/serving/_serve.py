"""The life of a worker: from its arguments, through its two threads, to its drain."""

import asyncio
import atexit
import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from multiworld.serving import _settings
from multiworld.serving._peers import Neighbours
from multiworld.serving._pool import TRIES
from multiworld.serving._registry import Member
from multiworld.serving._replica import Replica
from multiworld.serving._runner import Runner
from multiworld.serving._sigterm import on_sigterm

_WINDOW_PER_STAGE = 8
# How long Python's exit waits for the edges of a worker that runs on a daemon thread.
_EXIT_TIMEOUT = 5.0


def serve(
    name: str,
    fn: Callable[[Any], Any],
    store: str | dist.Store,
    *,
    stage: int = 0,
    stages: int = 1,
    max_pending: int | None = None,
    tries: int = TRIES,
    drain_timeout: float | timedelta = 30.0,
    **options: Any,
) -> None:
    """Runs one replica of one stage of the pipeline `name`, until SIGTERM has drained it.

    `fn` maps a payload to a payload, on this thread, one request at a time. It may run more than
    once for a request, here or in another replica. It may return a buffer that it reuses, since a
    tensor whose memory anything else still holds is copied.

    Args:
        store: Where the members meet, in any of the forms of `create_world`. No worker hosts it.
        stage: This replica's stage, from 0.
        stages: How many the pipeline has.
        max_pending: How many unanswered requests each caller may have here or beyond. The default
            is 8 for this stage and for each later one.
        tries: How many replicas of the next stage a request may be lost with before it is given up.
        drain_timeout: How long a drain may take. What is unanswered by then is retried elsewhere.
        **options: As for `create_world`, such as `heartbeat_timeout`, `secret` and `device`.

    Raises:
        ValueError: A setting is bad, the pipeline's live workers have another `stages`, or its
            record in the store has a format that this release cannot read.
        BrokenWorldError, RegroupError: `fn` raised it. Its requests go to the other replicas.
    """
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"fn must be a plain function from payload to payload, not {fn!r}")
    if _settings.integer("stage", stage, 0) >= _settings.integer("stages", stages, 1):
        raise ValueError(f"stage must be below stages, which is {stages}, not {stage}")
    window = _WINDOW_PER_STAGE * (stages - stage) if max_pending is None else max_pending
    window = _settings.integer("max_pending", window, 1)
    patience = _settings.seconds("drain_timeout", drain_timeout)
    settings = _settings.edge_settings(options)
    # Given to an edge, a device would start NCCL there even if only CPU tensors cross it.
    gpu = _gpu_for(settings.device)
    settings = dataclasses.replace(settings, device=None)

    runner = Runner(fn, stage, gpu)
    replica = Replica(runner, stage, stages, window, _settings.integer("tries", tries, 1))
    neighbours = Neighbours(
        _settings.name(name),
        store,
        Member.new(stage, stages),
        settings,
        attend_caller=replica.attend,
        attend_replica=replica.next_stage.attend if replica.next_stage else None,
    )
    drain, quit_now = _Flag(), _Flag()

    async def live() -> None:
        await drain.wait()
        neighbours.attend_caller = None
        await asyncio.wait([asyncio.create_task(replica.drain())], timeout=patience)

    async def run_edges() -> None:
        if gpu is not None and gpu != torch.cuda.current_device():
            torch.cuda.set_device(gpu)
        await neighbours.open()
        try:
            endings: list[asyncio.Future[Any]] = [neighbours.refusal]
            endings += asyncio.create_task(live()), asyncio.create_task(quit_now.wait())
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await neighbours.close()
        if neighbours.refusal.done():
            raise ValueError(neighbours.refusal.result())

    with on_sigterm(drain.set), _loop_beside(run_edges(), stop=quit_now.set, then=runner.stop):
        runner.work()


@contextlib.contextmanager
def _loop_beside(
    main: Coroutine[Any, Any, None], stop: Callable[[], None], then: Callable[[], None]
) -> Iterator[None]:
    """Runs `main` on another thread. The end of the block stops it, and raises its error."""
    errors: list[BaseException] = []
    exiting = False

    def run() -> None:
        try:
            asyncio.run(main)
        except BaseException as error:
            errors.append(error)
        if not exiting:
            then()

    def at_exit() -> None:
        """A daemon thread that returns from torch while Python exits aborts the process."""
        nonlocal exiting
        exiting = True
        stop()
        thread.join(_EXIT_TIMEOUT)

    thread = threading.Thread(target=run, name="mw-serve", daemon=True)
    thread.start()
    atexit.register(at_exit)
    try:
        yield
    finally:
        stop()
        thread.join()
        atexit.unregister(at_exit)
    if errors:
        raise errors[0]


class _Flag:
    """Any thread, or a signal handler, sets it for one event loop, which need not exist yet."""

    def __init__(self) -> None:
        self._set = False
        self._wake: Callable[[], object] = lambda: None

    def set(self) -> None:
        self._set = True
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._wake()

    async def wait(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(event.set)
        if not self._set:
            await event.wait()


def _gpu_for(device: torch.device | None) -> int | None:
    """The index of the GPU on which CUDA tensors are to arrive, if one has been chosen."""
    if device is None:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else None
    return torch.cuda.current_stream(device).device_index if device.type == "cuda" else None
