"""Replicas whose function does not return."""

import asyncio
import ctypes
import os
import time

import pytest

from multiworld.serving import DeadlineError, _pool, _replica, _requests, session_state

from harness import HANG_TIMEOUT, Flags


async def use_all(client, workers):
    seen = set()
    while seen != {worker.process.pid for worker in workers}:
        seen.update(await asyncio.gather(*(client.call(None) for _ in range(4))))


def test_queued_requests_and_new_sessions_move_on_and_the_replica_can_recover(stored, monkeypatch):
    monkeypatch.setattr(_replica, "STALL_TIME", 0.1)
    hangs, recover = Flags(), Flags()

    def function(payload):
        if payload == "hang":
            hangs.set()
            recover.wait()
        if payload == "count":
            session_state()["count"] = session_state().get("count", 0) + 1
            return os.getpid(), session_state()["count"]
        return os.getpid()

    stored.stages = 2
    stored.add(0, lambda payload: payload)
    hung, other = stored.add(1, function), stored.add(1, function, held=True)

    async def main(client):
        hanging = asyncio.create_task(client.call("hang"))
        await stored.until(hangs.is_set)
        async with client.session() as session:
            queued = asyncio.gather(session.call("count"), *(client.call(None) for _ in range(30)))
            other.release()
            assert await queued == [(other.process.pid, 1)] + [other.process.pid] * 30
            recover.set()
            assert await hanging == hung.process.pid
            await use_all(client, [hung, other])
            assert await session.call("count") == (other.process.pid, 2)

    stored.run(main)


def test_streams_whose_generators_have_not_begun_move_on(stored, when_queued, monkeypatch):
    monkeypatch.setattr(_replica, "STALL_TIME", 0.1)
    all_queued, hangs = when_queued("last"), Flags()

    def generate(payload):
        if payload == "hang":
            hangs.set()
            time.sleep(600)
        yield os.getpid()

    # The first request holds the others back, so all generators exist before the first one runs.
    stored.add(0, lambda payload: generate(payload) if payload else all_queued.wait())
    other = stored.add(0, generate, held=True)

    async def read(stream):
        return [item async for item in stream]

    async def main(client):
        async with client.session() as session:
            streams = client.stream("hang"), session.stream("next"), client.stream("last")
            first, hanging, *queued = map(
                asyncio.create_task, [client.call(None), *map(read, streams)]
            )
            await first
            await stored.until(hangs.is_set)
            other.release()
            assert await asyncio.gather(*queued) == [[other.process.pid]] * 2
            hanging.cancel()

    stored.run(main)


def test_a_run_that_outlasts_its_deadline_counts_as_a_hang_at_once(stored, monkeypatch):
    monkeypatch.setattr(_replica, "STALL_TIME", 10 * HANG_TIMEOUT)
    hangs = Flags()
    stored.add(0, lambda _: (hangs.set(), time.sleep(600)))
    other = stored.add(0, abs, held=True)

    async def main(client):
        while not hangs.is_set():
            with pytest.raises(DeadlineError):
                await client.call(None, timeout=0.1)
        calls = asyncio.gather(*(client.call(-1) for _ in range(20)))
        other.release()
        return await calls

    assert stored.run(main) == [1] * 20


def test_a_function_that_hangs_with_the_gil_draws_no_more_requests(stored, monkeypatch):
    monkeypatch.setattr(_requests, "STALL_TIME", 0.4)
    monkeypatch.setattr(_pool, "_SILENCE_PERIOD", 0.1)
    hangs = Flags()

    def hang(_):
        hangs.set()
        while True:
            ctypes.PyDLL(None).sleep(600)

    stored.add(0, hang)
    other = stored.add(0, abs, held=True)

    async def main(client):
        hanging = asyncio.create_task(client.call(None))
        await stored.until(hangs.is_set)
        other.release()
        replicas = client._pool._replicas
        await stored.until(lambda: [r.is_usable() and r.is_healthy() for r in replicas] == [0, 1])
        answers = await asyncio.gather(*(client.call(-1) for _ in range(6)))
        hanging.cancel()
        return answers

    assert stored.run(main) == [1] * 6


def test_the_only_replica_is_used_however_slow_it_is(stored, monkeypatch):
    monkeypatch.setattr(_replica, "STALL_TIME", 0)
    stored.add(0, lambda seconds: time.sleep(seconds) or seconds, max_pending=2)

    async def main(client):
        return await asyncio.gather(*map(client.call, [0.6, 0, 0, 0]))

    assert stored.run(main) == [0.6, 0, 0, 0]


def test_after_the_hang_timeout_a_stream_resumes_elsewhere_and_serve_raises(stored):
    resumed = Flags()
    spare = stored.add(0, lambda count: iter(range(count)), held=True)

    def generate(count):
        spare.release()
        yield from range(3)
        resumed.wait()

    hung = stored.add(0, generate, hang_timeout=1)

    async def main(client):
        return [item async for item in client.stream(6)]

    assert stored.run(main) == list(range(6))
    resumed.set()
    with pytest.raises(pytest.fail.Exception, match=r"TimeoutError: .* hang_timeout of 1 s"):
        hung.result()
