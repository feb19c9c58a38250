"""A worker: its function runs on the calling thread, and its connections on an event loop."""

import asyncio
import atexit
import contextlib
import dataclasses
import inspect
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from multiworld._checks import integer, seconds
from multiworld._notices import notify_drained
from multiworld._signals import on_signal
from multiworld.serving._peers import PeerManager
from multiworld.serving._pool import TRIES
from multiworld.serving._record import Member
from multiworld.serving._replica import Replica
from multiworld.serving._runner import Runner
from multiworld.serving._settings import connection_settings, pipeline_name

_WINDOW_PER_STAGE = 8
# How long Python's exit waits for a worker on a daemon thread to close its connections.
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
        stages: The number of stages in the pipeline.
        max_pending: How many unanswered requests each caller may have at this replica or at later
            stages. The default is 8 for this stage, plus 8 for each later one.
        tries: How many replicas of the next stage one request may take down before it is given up.
        drain_timeout: How long a drain may take. Unanswered requests are then retried elsewhere.
        **options: As for `create_world`, such as `heartbeat_timeout`, `secret` and `device`.

    Raises:
        ValueError: A setting is bad, the pipeline's live workers have another `stages`, or its
            record in the store has a format that this release cannot read.
        BrokenWorldError, RegroupError: `fn` raised it. Its requests go to the other replicas.
    """
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"fn must be a plain function from payload to payload, not {fn!r}")
    stage = integer("stage", stage, lowest=0, highest=None)
    stages = integer("stages", stages, lowest=1, highest=None)
    if stage >= stages:
        raise ValueError(f"stage must be below stages, which is {stages}, not {stage}")
    window = _WINDOW_PER_STAGE * (stages - stage) if max_pending is None else max_pending
    window = integer("max_pending", window, lowest=1, highest=None)
    tries = integer("tries", tries, lowest=1, highest=None)
    drain_seconds = seconds("drain_timeout", drain_timeout, shortest=0)
    settings = connection_settings(options)
    # A connection with a device would start NCCL even if it carried only CPU tensors.
    gpu = _gpu_for(settings.device)
    settings = dataclasses.replace(settings, device=None)

    runner = Runner(fn, stage, gpu)
    replica = Replica(runner, stage, stages, window, tries)
    peers = PeerManager(
        pipeline_name(name),
        store,
        Member.new(stage, stages),
        settings,
        handle_caller=replica.handle,
        handle_replica=replica.next_stage.handle if replica.next_stage else None,
    )
    drain, stop = _ThreadSafeEvent(), _ThreadSafeEvent()

    async def drain_on_request() -> None:
        await drain.wait()
        peers.handle_caller = None
        await asyncio.wait([asyncio.create_task(replica.drain())], timeout=drain_seconds)

    async def run_connections() -> None:
        if gpu is not None and gpu != torch.cuda.current_device():
            torch.cuda.set_device(gpu)
        await peers.open()
        try:
            endings: list[asyncio.Future[Any]] = [peers.refusal]
            endings += map(asyncio.create_task, (drain_on_request(), stop.wait()))
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await peers.close()
        if peers.refusal.done():
            raise ValueError(peers.refusal.result())

    try:
        with (
            on_signal(signal.SIGTERM, drain.set),
            _loop_thread(run_connections(), stop.set, runner.stop),
        ):
            runner.run_jobs()
    finally:
        notify_drained()  # Serving is never finished, so `multiworld run` must replace this worker.


@contextlib.contextmanager
def _loop_thread(
    main: Coroutine[Any, Any, None], stop: Callable[[], None], on_end: Callable[[], None]
) -> Iterator[None]:
    """Runs `main`, then `on_end`, on a thread. Leaving the block stops it and raises its error."""
    errors: list[BaseException] = []
    exiting = False

    def run() -> None:
        try:
            asyncio.run(main)
        except BaseException as error:
            errors.append(error)
        if not exiting:
            on_end()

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


class _ThreadSafeEvent:
    """An event that any thread or signal handler may set, even before the waiter's loop exists."""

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
