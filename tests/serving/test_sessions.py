"""Sessions: one replica in each stage, state that is freed, losses and drains."""

import asyncio
import contextlib
import os
import signal
import threading
import weakref

import pytest
import torch

from multiworld._codec import payload as codec
from multiworld.serving import (
    DeadlineError,
    ServingError,
    SessionLostError,
    StageError,
    serve,
    session_state,
)

from harness import Flags, die


def remember(payload):
    """Takes a value and a list, to which it adds this process and all values of the session."""
    value, path = payload
    (seen := session_state().setdefault("seen", [])).append(value)
    return value, [*path, (os.getpid(), seen)]


async def visit(session, value, **options):
    """Returns each stage's process, and each stage's memory of the session."""
    return tuple(zip(*(await session.call((value, []), **options))[1], strict=True))


def test_a_session_keeps_to_its_replicas_and_runs_its_calls_in_order(stored):
    stored.stages = 2
    workers = [stored.add(stage, remember, max_pending=2) for stage in (0, 0, 1, 1)]

    async def converse(client, name):
        values = [f"{name}{number}" for number in range(6)]
        async with client.session() as session:
            answers = await asyncio.gather(*(visit(session, value) for value in values))
        assert [seen for _, seen in answers] == [(values[: n + 1],) * 2 for n in range(6)]
        (pids,) = {pids for pids, _ in answers}
        return pids

    async def main(client):
        used = set()
        async with stored.client() as other:
            while used != {worker.process.pid for worker in workers}:
                talks = [converse(each, name) for each in (client, other) for name in "abcde"]
                used = used.union(*await asyncio.gather(*talks))

    stored.run(main)


@pytest.mark.parametrize(("stage", "moment"), [(0, "idle"), (1, "idle"), (1, "running")])
def test_a_session_is_lost_with_a_replica_and_a_new_one_works(stored, stage, moment):
    stored.stages = 2
    doomed = stored.add(stage, lambda p: die() if p[0] == "running" else remember(p))
    spare = stored.add(stage, remember, held=True)
    stored.add(1 - stage, remember)

    async def main(client):
        async with client.session() as session:
            await visit(session, "first")
            spare.release()
            if moment == "idle":
                stored.signal(doomed, signal.SIGKILL)
            calls = visit(session, moment), visit(session, "queued")
            errors = await asyncio.gather(*calls, return_exceptions=True)
            errors += await asyncio.gather(visit(session, "later"), return_exceptions=True)
        assert [(type(each), each.stage) for each in errors] == [(SessionLostError, stage)] * 3
        async with client.session() as session:
            return await visit(session, "again")

    pids, seen = stored.run(main)
    assert (pids[stage], seen) == (spare.process.pid, (["again"], ["again"]))


def test_a_session_that_has_had_no_answer_moves_to_another_replica(stored):
    spare = stored.add(0, remember, held=True)
    stored.add(0, lambda _: (spare.release(), die()))

    async def main(client):
        async with client.session() as session:
            return await asyncio.gather(visit(session, 1), visit(session, 2))

    assert stored.run(main)[1] == ((spare.process.pid,), ([1, 2],))


@pytest.mark.parametrize("end", ["closed", "dropped", "killed", "frozen"])
def test_state_is_freed_in_every_stage_on_the_functions_thread(stored, end):
    stored.stages, freed = 2, Flags(2)

    class Cache:
        def __init__(self, stage):
            thread = threading.current_thread()
            weakref.finalize(
                self, lambda: threading.current_thread() is thread and freed.set(stage)
            )

    for stage in range(2):
        options = {"heartbeat_timeout": 1} if (end, stage) == ("frozen", 0) else {}
        stored.add(stage, lambda _, s=stage: session_state().update(cache=Cache(s)), **options)

    async def main(client):
        session = await client.session().__aenter__()
        await session.call(None)
        assert end == "frozen" or not (freed.is_set(0) or freed.is_set(1))
        if end == "closed":
            await session.__aexit__()
        elif end == "dropped":
            del session
        else:
            os.kill(os.getpid(), signal.SIGKILL if end == "killed" else signal.SIGSTOP)
        await asyncio.to_thread(freed.wait)

    caller = stored.start(main, **({"heartbeat_timeout": 1} if end == "frozen" else {}))
    freed.wait()
    assert end in ("killed", "frozen") or caller.result() is None


def test_a_call_that_has_been_sent_runs_in_every_stage_though_it_times_out(stored):
    stored.stages = 2
    go_on = Flags()
    stored.add(0, lambda payload: (payload[0] == "slow" and go_on.wait(), remember(payload))[1])
    stored.add(1, remember)

    async def main(client):
        async with client.session() as session:
            await visit(session, "first")
            with pytest.raises(DeadlineError, match="its replicas are busy"):
                await visit(session, "slow", timeout=0.05)
            with pytest.raises(DeadlineError, match="an earlier call or stream of this session"):
                await visit(session, "never sent", timeout=0.05)
            go_on.set()
            return (await visit(session, "last"))[1]

    assert stored.run(main) == (["first", "slow", "last"],) * 2


def test_a_stream_has_its_sessions_state_and_is_lost_with_it(stored):
    stored.stages = 2

    def generate(name):
        try:
            while True:
                yield session_state().setdefault("name", name)
        finally:
            session_state()["closed"] = True

    stored.add(0, lambda payload: payload)
    last = stored.add(1, lambda name: generate(name) if name else session_state())

    async def main(client):
        async with client.session() as one, client.session() as two:
            other = two.stream("two")
            async for item in one.stream("one"):
                assert (item, await anext(other)) == ("one", "two")
                break
            assert await one.call(None) == {"name": "one", "closed": True}
            stored.signal(last, signal.SIGKILL)
            with pytest.raises(SessionLostError, match="stage 1"):
                await anext(item async for item in other if item != "two")

    stored.run(main)


def test_a_drain_waits_for_a_session_and_gives_it_no_other(stored):
    stored.stages = 2
    stored.add(0, remember)
    draining, spare = stored.add(1, remember, drain_timeout=600), stored.add(1, remember, held=True)

    async def pid_of_a_new_session(client):
        async with client.session() as session:
            return (await visit(session, None))[0][1]

    async def main(client):
        async with client.session() as session:
            await visit(session, 1)
            stored.signal(draining, signal.SIGTERM)
            spare.release()
            while [await pid_of_a_new_session(client) for _ in "abc"] != [spare.process.pid] * 3:
                pass
            await asyncio.sleep(1.2)  # Longer than a drain waits for a caller without a session.
            assert (await visit(session, 2))[1] == ([1, 2], [1, 2])
        await asyncio.to_thread(ended.wait)

    ended = Flags()
    caller = stored.start(main)
    assert draining.result() is None
    ended.set()
    caller.result()


def test_a_drain_ends_a_session_at_its_limit(stored):
    worker = stored.add(0, lambda payload: payload, drain_timeout=0.1)

    async def main(client):
        async with client.session() as session:
            await session.call(None)
            stored.signal(worker, signal.SIGTERM)
            await asyncio.to_thread(ended.wait)
            with pytest.raises(SessionLostError):
                await session.call(None)

    ended = Flags()
    caller = stored.start(main)
    assert worker.result() is None
    ended.set()
    caller.result()


def test_an_error_keeps_the_session_and_misuse_is_named(stored):
    go_on = Flags()
    stored.add(0, lambda payload: go_on.wait() if payload == "wait" else remember(payload))
    with pytest.raises(RuntimeError, match="inside the fn"):
        session_state()

    async def main(client):
        with pytest.raises(StageError, match="this request is in no session"):
            await client.call((1, []))
        async with client.session() as session:
            await visit(session, 1)
            with pytest.raises(StageError, match="TypeError"):
                await session.call(None)
            assert (await visit(session, 2))[1] == ([1, 2],)
            pending = [asyncio.create_task(session.call("wait")) for _ in range(2)]
            await asyncio.sleep(0)
        for call in pending:
            with pytest.raises(ServingError, match="the session has been closed"):
                await call
        go_on.set()
        with pytest.raises(RuntimeError, match="inside its `with` block"):
            await session.call(None)

    stored.run(main)


@pytest.mark.parametrize("receiver", [0, 1, "client"])
def test_a_payload_that_its_receiver_cannot_accept_ends_no_session(stored, receiver):
    def limit(member):
        if member == receiver:
            del codec._DTYPES[b"int16"]

    def work(stage):
        def function(payload):
            is_odd = payload[0] == "odd" and stage == int(receiver == "client")
            return torch.ones(1, dtype=torch.int16) if is_odd else remember(payload)

        limit(stage)
        serve("p", function, stored.store, stage=stage, stages=2)

    async def main():
        limit("client")
        async with stored.client() as client, client.session() as one, client.session() as other:
            await asyncio.gather(visit(one, 1), visit(other, 1))
            with pytest.raises(StageError, match=r"release of torch lacks torch\.int16"):
                await visit(one, torch.ones(1, dtype=torch.int16) if receiver == 0 else "odd")
            return (await visit(one, 2))[1][1], (await visit(other, 2))[1]

    stored.cluster.start_ranks(work, 2)
    assert stored.cluster.start(lambda: asyncio.run(main())).result() == ([1, 2], ([1, 2], [1, 2]))


def test_a_request_goes_to_the_replica_that_has_its_dtype(stored):
    def lacking():
        del codec._DTYPES[b"int16"]
        serve("p", stored.stamp, stored.store)

    workers = [stored.cluster.start(lacking), stored.add()]

    async def main(client):
        while len({(await client.call((0, [])))[1][0] for _ in range(4)}) < 2:
            pass
        calls = [client.call((torch.ones(1, dtype=torch.int16), [])) for _ in range(4)]
        return {path[0] for _, path in await asyncio.gather(*calls)}

    assert stored.run(main) == {workers[1].process.pid}


@pytest.mark.parametrize("full", [0, 1])
def test_a_session_past_the_limit_goes_to_another_replica_or_is_refused(stored, full):
    stored.stages = 2
    stored.add(1 - full, remember)
    workers = [stored.add(full, remember, max_sessions=limit) for limit in (1, 3)]

    async def main(client):
        used = set()
        while len(used) < 2:
            async with client.session() as session:
                used.add((await visit(session, 0))[0][full])
        async with contextlib.AsyncExitStack() as stack:
            first, *others, late = [
                await stack.enter_async_context(client.session()) for _ in range(5)
            ]
            pids = [(await visit(each, 1))[0][full] for each in (first, *others)]
            with pytest.raises(StageError, match="reached its max_sessions") as caught:
                await visit(late, 1)
            assert caught.value.stage == full
            assert (await visit(first, 2))[1] == ([1, 2], [1, 2])
            await first.__aexit__()
            assert (await visit(late, 2))[1][full] == [2]
        return [pids.count(worker.process.pid) for worker in workers]

    assert stored.run(main) == [1, 3]
