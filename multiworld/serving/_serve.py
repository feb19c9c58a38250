"""A worker: its function runs on the calling thread, and its connections on an event loop."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
import math
import signal
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._checks import Seconds, integer, seconds
from multiworld._notices import notify_drained, notify_hung
from multiworld._signals import on_signal
from multiworld.serving._function import Action, StageFunction
from multiworld.serving._lockstep import Lockstep
from multiworld.serving._loop_thread import ThreadSafeEvent, loop_thread
from multiworld.serving._peers import PeerManager
from multiworld.serving._pool import TRIES
from multiworld.serving._record import Member
from multiworld.serving._replica import MAX_SESSIONS, Replica
from multiworld.serving._runner import Runner
from multiworld.serving._settings import connection_settings, pipeline_name
from multiworld.serving._streams import gpu_for, use_gpu

_log = logging.getLogger("multiworld.serving")


def serve(
    name: str,
    fn: Callable[[Any], Any],
    store: str | dist.Store,
    *,
    stage: int = 0,
    stages: int = 1,
    max_pending: int | None = None,
    tries: int = TRIES,
    drain_timeout: Seconds = 30.0,
    max_batch: int | None = None,
    max_wait: Seconds = 0.0,
    max_sessions: int = MAX_SESSIONS,
    world: mw.World | None = None,
    hang_timeout: Seconds | None = None,
    **options: Any,
) -> None:
    """Runs one replica of one stage of the pipeline `name`, until SIGTERM has drained it.

    `fn` maps a payload to a payload, on this thread, one request at a time. In the last stage it
    may be a generator of payloads, which clients read with `stream`. It may run more than once for
    a request, here or in another replica. It may return a buffer that it reuses, since a tensor
    whose memory anything else still holds is copied.

    Args:
        store: Where the members meet, in any of the forms of `create_world`. No worker hosts it.
        stage: This replica's stage, from 0.
        stages: The number of stages in the pipeline.
        max_pending: How many unanswered requests each caller may have at this replica or at later
            stages. The default is 8 for this stage and for each later one, plus twice the
            `max_batch` of each.
        tries: How many replicas of the next stage one request may take down before it is given up.
        drain_timeout: How long a drain may wait for requests, streams and sessions.
        max_batch: If given, `fn` takes a list of up to this many payloads, and returns a list of
            their results. An exception in that list fails only its own request.
        max_wait: How long a request may wait for its batch to fill.
        max_sessions: How many sessions this replica keeps at once, for all its callers. An open
            stream outside a session counts as one. A further session or stream goes to another
            replica. If all replicas are full, it raises `StageError` at once, unless it is a stream
            that is being resumed after a failure.
        world: The ranks of this replica, which all make this call. Each runs `fn` on every request,
            and rank 0 answers. If one fails or is told to drain, all do.
        hang_timeout: How long one run of `fn`, or one step of its generator, may take. The CUDA
            kernels that compute its result may then take as long again. A replica that passes this
            limit leaves the pipeline, as if it had died.
        **options: As for `create_world`, such as `heartbeat_timeout`, `secret` and `device`.

    Raises:
        ValueError: A setting is bad, the pipeline's live workers have another `stages`, or its
            record in the store has a format that this release cannot read.
        BrokenWorldError, RegroupError: `fn` raised it, or `world` broke. The requests go to the
            other replicas.
        TimeoutError: `fn` returned after `hang_timeout`.
    """
    name = pipeline_name(name)
    stage = integer("stage", stage, lowest=0, highest=None)
    stages = integer("stages", stages, lowest=1, highest=None)
    if stage >= stages:
        raise ValueError(f"stage must be below stages, which is {stages}, not {stage}")
    if max_pending is not None:
        max_pending = integer("max_pending", max_pending, lowest=1, highest=None)
    tries = integer("tries", tries, lowest=1, highest=None)
    max_sessions = integer("max_sessions", max_sessions, lowest=1, highest=None)
    drain_limit = seconds("drain_timeout", drain_timeout, shortest=0)
    hang_limit = math.inf if hang_timeout is None else seconds("hang_timeout", hang_timeout)
    max_batch, wait_limit = _batch_limits(max_batch, max_wait)
    is_last, batched = stage + 1 == stages, max_batch is not None
    _check_function(fn, is_last, batched)
    settings = connection_settings(options)
    gpu = _choose_gpu(settings.device, world)
    # A connection with a device would start NCCL even if it carried only CPU tensors.
    settings = dataclasses.replace(settings, device=None)

    drain = ThreadSafeEvent()
    function = StageFunction(fn, stage, is_last, batched, gpu, world)
    ranks = None if world is None else Lockstep(world, function, drain)
    perform = (ranks or function).run
    runner = Runner(perform, stage, max_batch or 1, wait_limit)
    replica = Replica(runner, stage, stages, max_pending, tries, max_batch, max_sessions)
    peers = PeerManager(
        name,
        store,
        Member.new(stage, stages),
        settings,
        handle_caller=replica.handle,
        handle_replica=replica.next_stage.handle if replica.next_stage else None,
    )
    worker = _Worker(name, replica, peers, world, gpu, drain, drain_limit, hang_limit)

    with contextlib.ExitStack() as stack:
        # Serving is never finished, so `multiworld run` must replace this worker.
        stack.callback(notify_drained)
        stack.enter_context(on_signal(signal.SIGTERM, drain.set))
        if ranks is not None:
            shared = {"name": name, "stage": stage, "stages": stages, "max_batch": max_batch}
            ranks.check_arguments(shared)
            stack.enter_context(ranks.aborting_on_error())
            if function.rank:
                ranks.follow()
                return
        with loop_thread("mw-serve", worker.run(), worker.stop.set, runner.stop):
            runner.run_jobs()
        perform(Action.STOP, [], [])


@dataclasses.dataclass
class _Worker:
    """Opens a replica's connections on the event loop, and closes them when the replica ends."""

    name: str
    replica: Replica
    peers: PeerManager
    world: mw.World | None
    gpu: int | None
    drain: ThreadSafeEvent
    drain_timeout: float
    hang_timeout: float
    stop: ThreadSafeEvent = dataclasses.field(default_factory=ThreadSafeEvent)

    async def run(self) -> None:
        use_gpu(self.gpu)
        await self.peers.open()
        hang = asyncio.create_task(self.replica.watch(self.hang_timeout))
        try:
            endings: list[asyncio.Future[Any]] = [self.peers.refusal, hang]
            endings += map(asyncio.create_task, (self._drain_on_request(), self.stop.wait()))
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await self.peers.close()
        if self.peers.refusal.done():
            raise ValueError(self.peers.refusal.result())
        if hang.done():
            raise self._give_up()

    async def _drain_on_request(self) -> None:
        await self.drain.wait()
        self.peers.handle_caller = None
        await asyncio.wait([asyncio.create_task(self.replica.drain())], timeout=self.drain_timeout)

    def _give_up(self) -> TimeoutError:
        """Reports the hang to the log, the other ranks and the launcher. `fn` may never return."""
        reason = f"fn has run for longer than its hang_timeout of {self.hang_timeout:g} s"
        _log.error("this replica has left pipeline %r: %s", self.name, reason)
        if self.world is not None:
            self.world.abort(reason)
        notify_hung()
        return TimeoutError(reason)


def _check_function(fn: object, is_last: bool, batched: bool) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"fn must be a plain function from payload to payload, not {fn!r}")
    if inspect.isgeneratorfunction(fn) and not is_last:
        raise ValueError("only the last stage's fn may be a generator")
    if inspect.isgeneratorfunction(fn) and batched:
        raise ValueError(
            "with max_batch, fn cannot be a generator. Have it return a list with a generator for"
            " each payload"
        )


def _batch_limits(max_batch: object, max_wait: Seconds) -> tuple[int | None, float]:
    is_zero = not max_wait and isinstance(max_wait, int | Seconds)
    wait = 0.0 if is_zero else seconds("max_wait", max_wait, shortest=0)
    if max_batch is not None:
        return integer("max_batch", max_batch, lowest=1), wait
    if wait:
        raise ValueError("max_wait is how long a batch may take to fill, so it needs max_batch")
    return None, wait


def _choose_gpu(device: torch.device | None, world: mw.World | None) -> int | None:
    if world is None:
        return gpu_for(device)
    if not isinstance(world, mw.World):
        raise TypeError(f"world must be a multiworld.World, not {world!r}")
    if world._settings.transport == "fake":
        raise ValueError("a replica cannot be a fake world")
    gpu = gpu_for(device or world.device)
    if world.device is not None and world.device.type == "cuda" and gpu != world.device.index:
        raise ValueError(f"device must be that of world, which is {world.device}, not {device}")
    return gpu
