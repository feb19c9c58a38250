"""Healthy pipelines: discovery, routing, back-pressure, errors and deadlines."""

import asyncio
import collections
import contextlib
import functools
import gc
import pickle
import threading
import time
import weakref

import pytest
import torch

import multiworld as mw
from multiworld.serving import (
    Client,
    DeadlineError,
    GivenUpError,
    ServingError,
    SessionLostError,
    StageError,
    serve,
)

from harness import Flags, client_of, free_address


@pytest.mark.parametrize("store", ["file", "last"])
def test_members_start_in_any_order(pipeline, tmp_path, store):
    pipeline.stages = 3
    if store == "file":
        pipeline.store = f"file://{tmp_path}/store"
    workers = [pipeline.add(stage, held=stage != 2) for stage in (2, 0, 1)]
    calling = Flags()
    if store == "last":
        pipeline.start_store(after=calling)

    async def main(client):
        call = asyncio.create_task(pipeline.path_of(client))
        calling.set()
        for worker in workers[1:]:
            assert not (await asyncio.wait([call], timeout=0.1))[0]
            worker.release()
        return await call

    assert pipeline.run(main) == [workers[index].process.pid for index in (1, 2, 0)]


def test_a_pipeline_in_one_process_with_the_callers_thread_settings(pipeline):
    store = torch.distributed.HashStore()
    pipeline.store = store

    def worker(stage):
        with torch.no_grad():
            serve("p", lambda seen: [*seen, torch.is_grad_enabled()], store, stage=stage, stages=2)

    async def main(client):
        for stage in range(2):
            threading.Thread(target=worker, args=(stage,), daemon=True).start()
        return await client.call([]), mw.worlds()

    assert pipeline.run(main) == ([False, False], [])


def test_an_error_goes_to_its_caller_and_breaks_nothing(pipeline):
    pipeline.stages = 3
    pipeline.start_store()

    def flaky(stage, payload):
        if payload == ("raise", stage):
            raise KeyError("no such word \udc80")
        return {object()} if payload == ("invalid", stage) else payload

    for stage in range(3):
        pipeline.add(stage, functools.partial(flaky, stage))

    async def main(client):
        payloads = [(kind, stage) for kind in ("raise", "invalid", "fine") for stage in range(3)]
        calls = map(client.call, [*payloads, {1}, None])
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for stage in range(3):
            raised, invalid, fine = outcomes[stage:9:3]
            assert type(raised) is type(invalid) is StageError
            assert raised.stage == invalid.stage == stage
            assert pickle.loads(pickle.dumps(raised)).stage == stage
            assert str(raised).startswith(f"stage {stage} raised KeyError: 'no such word")
            assert "in flaky" in str(raised)
            assert "cannot hold a set" in str(invalid)
            assert fine == ("fine", stage)
        assert isinstance(outcomes[9], TypeError)
        assert outcomes[10] is None

    pipeline.run(main)


@pytest.mark.parametrize("absent", [0, 1, 2])
def test_calls_wait_for_a_stage_and_the_deadline_names_it(pipeline, absent):
    pipeline.stages = 3
    pipeline.start_store()
    workers = [pipeline.add(stage, held=stage == absent) for stage in range(3)]

    async def main(client):
        waiting = asyncio.create_task(pipeline.path_of(client))
        while True:  # The earlier stages may still be starting.
            with pytest.raises(DeadlineError, match=r"within 0.1 s: stage \d has no") as caught:
                await client.call(None, timeout=0.1)
            assert isinstance(caught.value, TimeoutError)
            assert caught.value.stage <= absent
            if caught.value.stage == absent:
                break
        workers[absent].release()
        return await waiting

    assert pipeline.run(main) == [worker.process.pid for worker in workers]


def test_requests_avoid_a_replica_that_is_busy_even_with_another_clients_work(pipeline, no_stalls):
    pipeline.start_store()
    unblock = Flags()
    pipeline.add(0, lambda _: unblock.wait())
    free = pipeline.add(0, lambda _: "free", held=True)

    def other_loads(client):
        return [each.status.other_load for each in client._pool._replicas if each.is_usable()]

    async def main(client):
        async with pipeline.client() as other:
            # There are several, since the free replica's status may still count a finished call.
            blockers = asyncio.gather(*(other.call(None) for _ in range(6)))
            await pipeline.until(lambda: other_loads(client) == [6])
            free.release()
            await pipeline.until(lambda: len(other_loads(client)) == len(other_loads(other)) == 2)
            served = [await each.call(None) for each in [client] * 10 + [other] * 10]
            unblock.set()
            await blockers
            return set(served)

    assert pipeline.run(main) == {"free"}


def test_a_full_replica_holds_requests_back_and_a_new_one_takes_them(pipeline, no_stalls):
    pipeline.start_store()
    unblock = Flags()

    def slow(payload):
        unblock.wait()
        return "slow"

    pipeline.add(0, lambda payload: payload and slow(payload), max_pending=3)
    newcomer = pipeline.add(0, lambda payload: "new", held=True)

    async def main(client):
        await client.call(None)
        calls = [asyncio.create_task(client.call(True)) for _ in range(50)]
        await asyncio.sleep(0)
        newcomer.release()
        await asyncio.gather(*calls[3:])
        unblock.set()
        return collections.Counter(await asyncio.gather(*calls))

    assert pipeline.run(main) == {"slow": 3, "new": 47}


def test_a_call_that_times_out_is_not_run_and_frees_its_slot(pipeline, when_queued):
    pipeline.stages = 2
    pipeline.start_store()
    # That request reaches the last stage after all the cancellations.
    unblock, ran = when_queued("LAST"), []

    def last(payload):
        if payload == "BLOCK":
            unblock.wait()
        ran.append(payload)
        return list(ran)

    pipeline.add(0, str.upper, max_pending=5)
    pipeline.add(1, last, max_pending=4)

    async def main(client):
        await client.call("first")
        blocked = asyncio.create_task(client.call("block"))
        for _ in range(3):
            late = [client.call("late", timeout=0.05) for _ in range(6)]
            for error in await asyncio.gather(*late, return_exceptions=True):
                assert isinstance(error, DeadlineError)
                assert str(error).endswith("its replicas are busy")
        return (await asyncio.gather(blocked, client.call("last")))[1]

    assert pipeline.run(main) == ["FIRST", "BLOCK", "LAST"]


@pytest.mark.parametrize("case", ["answered", "raised", "invalid", "late"])
def test_tensors_are_freed_without_the_garbage_collector(pipeline, case):
    pipeline.stages = 2
    pipeline.start_store()
    seen = weakref.WeakValueDictionary()

    def tracked(tensor):
        storage = tensor.untyped_storage()
        seen[id(storage)] = storage
        return tensor

    def stage(last, payload):
        gc.disable()
        if isinstance(payload, int):
            return payload + len(seen)
        tracked(payload)
        if last and case == "raised":
            raise MemoryError
        time.sleep(0.03 * (last and case == "late"))
        return [payload, object()] if last and case == "invalid" else payload

    for index in range(2):
        pipeline.add(index, functools.partial(stage, index == 1))

    async def main(client):
        gc.disable()
        await client.call(0)
        for _ in range(3):
            with contextlib.suppress(ServingError):
                await client.call(tracked(torch.ones(1)), timeout=0.01 if case == "late" else None)
        for _ in range(1000):
            if (held := (await client.call(0), len(seen))) == (0, 0):
                break
            await asyncio.sleep(0.01)
        return held

    assert pipeline.run(main) == (0, 0)


def test_a_broken_connection_is_freed_without_the_garbage_collector(stored):
    """Its world keeps the messages that have arrived and were never received."""

    def all_worlds():
        return {each for each in gc.get_objects() if type(each) is mw.World}

    inherited, worlds = all_worlds(), weakref.WeakSet()  # Earlier tests may have left some.

    def stage(request):
        if request == "break" and gc.isenabled():  # A retry of this request breaks nothing.
            gc.disable()
            worlds.update(all_worlds() - inherited)
            assert len(worlds) == 2  # One to the client, and one to the next stage.
            for world in worlds:
                world.abort("the test breaks it")
        return len(worlds)

    stored.stages = 2
    stored.add(0, stage)
    stored.add(1, lambda count: count)

    async def main(client):
        await client.call("break")
        for _ in range(500):
            if (held := await client.call("count")) == 0:
                break
            await asyncio.sleep(0.01)
        return held

    assert stored.run(main) == 0


def test_closing_a_client_ends_its_calls(pipeline):
    pipeline.start_store()
    running = Flags()
    pipeline.add(0, lambda _: (running.set(), time.sleep(600)), max_pending=1)

    async def main(_):
        async with pipeline.client() as client:
            calls = [asyncio.create_task(client.call(1)) for _ in range(2)]
            await pipeline.until(running.is_set)
        for call in calls:
            with pytest.raises(ServingError, match="closed during the call"):
                await call
        with pytest.raises(RuntimeError, match="inside its `async with`"):
            await client.call(0)

    pipeline.run(main)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ("no store", "no store answers"),
        ("secret", "secret"),
        ("format", "is in format 2, not in format 1"),
    ],
)
def test_the_deadline_error_says_why_no_replica_is_connected(pipeline, problem, reason):
    if problem != "no store":
        pipeline.start_store()
    if problem == "secret":
        pipeline.add(secret="another")

    async def main(_):
        if problem == "format":
            client_of(pipeline.store).set("multiworld/serving/p", '{"format": 2}')
        async with pipeline.client() as client:
            for _ in range(200):
                with pytest.raises(DeadlineError) as caught:
                    await client.call(None, timeout=0.1)
                if reason in str(caught.value):
                    return True
        return str(caught.value)

    assert pipeline.run(main) is True


def test_bad_arguments_are_named(cluster):
    async def coroutine(payload):
        return payload

    def generator(payload):
        yield payload

    async def async_generator(payload):
        yield payload

    async def enter(client):
        async with client:
            pytest.fail("it opened")

    def main():
        nowhere = free_address()
        for arguments, kind, text in [
            ({"fn": None}, TypeError, "fn must be"),
            ({"fn": coroutine}, TypeError, "plain function"),
            ({"fn": async_generator}, TypeError, "plain function"),
            ({"fn": generator, "stages": 2}, ValueError, "only the last stage"),
            ({"fn": generator, "max_batch": 2}, ValueError, "a generator for each payload"),
            ({"max_batch": 0}, ValueError, "max_batch"),
            ({"max_batch": 2, "max_wait": -1}, ValueError, "max_wait"),
            ({"max_batch": 2, "max_wait": None}, TypeError, "max_wait"),
            ({"max_wait": 0.1}, ValueError, "needs max_batch"),
            ({"world": "tp"}, TypeError, "world must be"),
            ({"world": mw.create_world("f", 0, 2, None, transport="fake")}, ValueError, "fake"),
            ({"hang_timeout": 0}, ValueError, "hang_timeout"),
            ({"stage": 1}, ValueError, "below stages"),
            ({"stage": "0"}, TypeError, "stage must be an integer"),
            ({"max_pending": 0}, ValueError, "max_pending"),
            ({"name": "n" * 201}, ValueError, "200 bytes"),
            ({"store": "nowhere"}, ValueError, "store must be"),
            ({"store": "nowhere", "device": " CPU "}, ValueError, "store must be"),
            ({"heartbeat_timeout": 0}, ValueError, "heartbeat_timeout"),
            ({"timeout": 1}, TypeError, "set by its Client"),
            ({"min_size": 3}, ValueError, "min_size cannot be 3"),
            ({"colour": 1}, TypeError, "colour"),
        ]:
            with pytest.raises(kind, match=text):
                serve(**{"name": "p", "fn": abs, "store": nowhere} | arguments)
        with pytest.raises(ValueError, match="timeout must be positive"):
            Client("p", nowhere, timeout=0)
        with pytest.raises(TypeError, match="store must be"):
            asyncio.run(enter(Client("p", 5)))

    cluster.start(main).result()


def test_a_pickled_error_keeps_its_stage_and_names_no_private_module():
    for kind in ServingError, StageError, GivenUpError, SessionLostError, DeadlineError:
        copy = pickle.loads(data := pickle.dumps(kind("why", 2)))
        assert (type(copy), str(copy), copy.stage) == (kind, "why", 2)
        assert b"._" not in data
