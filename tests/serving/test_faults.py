"""Pipelines whose workers, clients and store fail, leave and join."""

import asyncio
import concurrent.futures
import itertools
import logging
import random
import signal
import sys
import time

import pytest

from multiworld._discovery import registry
from multiworld.serving import DeadlineError, GivenUpError

from harness import Flags, client_of, die, resources, until


def is_gone(worker):
    with open(f"/proc/{worker.process.pid}/stat") as stat:
        return stat.read().rsplit(")", 1)[1].split()[0] == "Z"


async def eventually(condition):
    await asyncio.to_thread(until, condition)


def keys_in(store):
    return sorted(key for key in store.list_keys() if "serving" in key)


def test_under_traffic_add_a_worker_drain_one_and_kill_one(pipeline, transport):
    pipeline.stages, pipeline.options = 3, {"transport": transport}
    pipeline.start_store()
    ends = [pipeline.add(0), pipeline.add(2)]
    drained, killed, added = pipeline.add(1), pipeline.add(1), pipeline.add(1, held=True)

    async def main(client):
        async with pipeline.traffic(client) as served_by:
            await served_by(*ends, drained, killed)
            added.release()
            await served_by(added, drained, killed)
            pipeline.signal(drained, signal.SIGTERM)
            await eventually(lambda: is_gone(drained))
            await served_by(added, killed)
            pipeline.signal(killed, signal.SIGKILL)
            await eventually(lambda: is_gone(killed))
            await served_by(added)

    pipeline.run(main)
    assert drained.result() is None


def test_every_worker_of_every_stage_is_replaced_under_two_clients(pipeline):
    pipeline.stages = 3
    pipeline.start_store()
    rng = random.Random(0)
    stages = rng.sample([0, 1, 2] * 3, 9)
    alive = {stage: [pipeline.add(stage) for _ in range(2)] for stage in range(3)}
    spares = [pipeline.add(stage, held=True) for stage in stages]

    async def main(client):
        async with pipeline.client() as other, pipeline.traffic(other), pipeline.traffic(client):
            await pipeline.path_of(client)
            for stage, spare in zip(stages, spares, strict=True):
                pipeline.signal(alive[stage].pop(0), signal.SIGKILL)
                alive[stage].append(spare)
                spare.release()
                await asyncio.sleep(rng.uniform(0, 0.3))
                await pipeline.path_of(client)

    pipeline.run(main)


def test_a_frozen_worker_loses_its_requests_and_serves_again_when_it_wakes(pipeline):
    pipeline.stages, pipeline.options = 2, {"heartbeat_timeout": 1}
    pipeline.start_store()
    first, frozen, other = pipeline.add(0), pipeline.add(1), pipeline.add(1)

    async def main(client):
        async with pipeline.traffic(client) as served_by:
            await served_by(first, frozen, other)
            pipeline.signal(frozen, signal.SIGSTOP)
        async with pipeline.traffic(client) as served_by:
            await served_by(other)
            pipeline.signal(frozen, signal.SIGCONT)
            await served_by(frozen)

    pipeline.run(main)


@pytest.mark.parametrize(("end", "stage"), [(die, 1), (sys.exit, 0)])
def test_a_poison_request_is_given_up_and_those_queued_with_it_are_not(pipeline, end, stage):
    pipeline.stages = 2
    pipeline.start_store()

    def fragile(payload):
        time.sleep(0.005)
        return end() if payload == "poison" else pipeline.stamp(payload)

    workers = [pipeline.add(stage, fragile) for _ in range(4)]
    pipeline.add(1 - stage, lambda payload: payload if payload == "poison" else fragile(payload))

    async def main(client):
        async with pipeline.traffic(client, callers=16) as served_by:
            await served_by(*workers)
            with pytest.raises(GivenUpError, match=f"after 3 tries.* stage {stage} ") as caught:
                await client.call("poison")
        await eventually(lambda: sum(map(is_gone, workers)) >= 3)
        return caught.value.stage

    assert pipeline.run(main) == stage
    assert sum(worker.process.is_alive() for worker in workers) == 1


def test_a_request_outlasts_more_deaths_than_its_tries_if_it_was_only_queued(pipeline):
    pipeline.start_store()

    def fragile(payload):
        time.sleep(0.05)
        return die() if payload == "poison" else payload

    workers = [pipeline.add(0, fragile, held=index > 0) for index in range(4)]

    async def main(client):
        await client.call(None)
        calls = asyncio.gather(*map(client.call, ["poison", 1, 2]), return_exceptions=True)
        for dying, spare in itertools.pairwise(workers):
            await eventually(lambda dying=dying: is_gone(dying))
            spare.release()
        return await calls

    poison, *others = pipeline.run(main)
    assert (type(poison), others) == (GivenUpError, [1, 2])


def test_sigterm_finishes_what_was_accepted_and_runs_nothing_twice(pipeline):
    pipeline.start_store()
    running, is_draining, runs = Flags(), Flags(), itertools.count()

    def count_runs(_):
        running.set()
        is_draining.wait()
        return next(runs)

    worker = pipeline.add(0, count_runs)

    async def main(client):
        calls = asyncio.gather(*(client.call(None) for _ in range(8)))
        await eventually(lambda: running.is_set() and not client._pool._waiting)
        pipeline.signal(worker, signal.SIGTERM)
        await eventually(lambda: client._pool.missing_stage == 0)
        is_draining.set()
        assert await calls == list(range(8))
        await eventually(lambda: is_gone(worker))
        with pytest.raises(DeadlineError, match="stage 0 has no replica"):
            await client.call(None, timeout=0.1)

    pipeline.run(main)
    assert worker.result() is None


def test_a_drain_is_held_up_by_neither_a_blocked_client_nor_a_stuck_stage(pipeline):
    pipeline.stages = 2
    pipeline.start_store()
    first = pipeline.add(0, lambda payload: payload, drain_timeout=0.2)
    second = pipeline.add(0, lambda payload: payload, held=True)
    unblock, stuck = Flags(), Flags()
    pipeline.add(1, lambda payload: payload and (stuck.set(), unblock.wait(), payload)[2])

    async def main(client):
        call = asyncio.create_task(client.call("stuck"))
        await eventually(stuck.is_set)
        pipeline.signal(first, signal.SIGTERM)
        await eventually(lambda: is_gone(first))
        unblock.set()
        second.release()
        assert await call == "stuck"
        pipeline.signal(second, signal.SIGTERM)
        until(lambda: is_gone(second), 20)

    pipeline.run(main)
    assert first.result() is second.result() is None


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_traffic_outlives_the_store_and_newcomers_join_when_it_is_back(pipeline, fault):
    pipeline.stages = 2
    store, restart = pipeline.start_store(), Flags()
    pipeline.start_store(after=restart)
    first, killed, drained, kept = [pipeline.add(stage) for stage in (0, 1, 1, 1)]
    added = pipeline.add(1, held=True)

    async def main(client):
        async with pipeline.traffic(client) as served_by:
            await served_by(first, killed, drained, kept)
            pipeline.signal(store, fault)
            pipeline.signal(killed, signal.SIGKILL)
            pipeline.signal(drained, signal.SIGTERM)
            added.release()
            await eventually(lambda: is_gone(drained))
            await served_by(kept)
            restart.set() if fault == signal.SIGKILL else pipeline.signal(store, signal.SIGCONT)
            await served_by(added, kept)

    pipeline.run(main)
    assert drained.result() is None


def test_nothing_piles_up_in_the_store_or_in_a_worker(pipeline, monkeypatch):
    monkeypatch.setattr(registry, "LEASE", 1.5)
    pipeline.stages = 2
    pipeline.start_store()

    def count(payload):
        return resources()

    def run_client(end):
        async def main():
            logging.disable()
            async with pipeline.client() as client:
                held = await client.call(None)
                end()
                return held

        return pipeline.cluster.start(lambda: asyncio.run(main()))

    # Both ends of a connection die, and no member sees it.
    doomed = [pipeline.add(0, count), pipeline.add(1, lambda payload: payload)]
    run_client(lambda: None).result()
    for worker in doomed:
        worker.signal(signal.SIGSTOP)
    for worker in doomed:
        worker.kill()

    def wait_for_keys(keys):
        return lambda: until(lambda: len(keys_in(client_of(pipeline.store))) == keys)

    workers = [pipeline.add(0, count), pipeline.add(1, lambda payload: payload)]
    run_client(lambda: None).result()
    pipeline.cluster.start(wait_for_keys(2)).result()
    before = run_client(lambda: None).result()
    for client in [run_client(end) for end in [die, lambda: None] * 4]:
        client.status()
    pipeline.cluster.start(wait_for_keys(2)).result()
    assert run_client(lambda: None).result()["descriptors"] <= before["descriptors"] + 2

    for worker in workers:
        worker.signal(signal.SIGTERM)
        worker.result()
    pipeline.cluster.start(wait_for_keys(0)).result()


def test_a_client_leaves_nothing_behind_though_its_closing_is_cancelled(pipeline):
    pipeline.start_store()
    pipeline.add()
    unblock = Flags()

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        client = await pipeline.client().__aenter__()
        await pipeline.path_of(client)
        loop.run_in_executor(None, unblock.wait)
        closing = asyncio.create_task(client.__aexit__())
        while not (await asyncio.wait([closing], timeout=0.01))[0]:
            closing.cancel()
        unblock.set()
        store = client_of(pipeline.store)
        await eventually(lambda: keys_in(store) == ["multiworld/serving/p"])
        await eventually(lambda: b",-1," not in store.get("multiworld/serving/p"))

    pipeline.cluster.start(lambda: asyncio.run(main())).result()


def test_ctrl_c_ends_a_worker_in_mid_request_and_another_answers(pipeline):
    pipeline.start_store()
    running = Flags()
    stuck = pipeline.add(0, lambda payload: (running.set(), time.sleep(600)))
    spare = pipeline.add(0, lambda payload: "spare", held=True)

    async def main(client):
        call = asyncio.create_task(client.call(None))
        await eventually(running.is_set)
        pipeline.signal(stuck, signal.SIGINT)
        spare.release()
        return await call

    assert pipeline.run(main) == "spare"
    with pytest.raises(pytest.fail.Exception, match="KeyboardInterrupt"):
        stuck.result()
