"""Misconfigured workers, misused clients and bad requests, none of which may affect the rest."""

import asyncio
import json
import multiprocessing
import os
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import multiworld as mw
from multiworld._codec import payload as codec
from multiworld._discovery import pairs
from multiworld.serving import (
    DeadlineError,
    GivenUpError,
    StageError,
    _admission,
    _connection,
    _pool,
    serve,
)

from harness import HANG_TIMEOUT, Flags, client_of, die, free_address, memory, run_script, until

KEY = "multiworld/serving/p"


def listed(store):
    """The stage and the number of stages of each member."""
    record = store.compare_set(KEY, "-", "-")
    return [] if record == b"-" else [(s, n) for _, s, n, _ in json.loads(record)["members"]]


def wait_until_listed(pipeline, expected):
    def wait():
        store = client_of(pipeline.store)
        until(lambda: sorted(listed(store)) == expected)

    pipeline.cluster.start(wait).result()


def assert_raised(worker, pattern):
    with pytest.raises(pytest.fail.Exception, match=pattern):
        worker.result()


@pytest.fixture
def pipeline(pipeline):
    pipeline.store = pipeline.cluster.start_store()
    return pipeline


@pytest.mark.parametrize(("stage", "stages"), [(0, 1), (1, 3)])
def test_a_worker_with_another_number_of_stages_is_refused(pipeline, stage, stages):
    pipeline.stages = 2
    workers = [pipeline.add(0), pipeline.add(1)]
    mismatched, refused = pipeline.add(stage, stages=stages, held=True), Flags()

    async def main(client):
        async with pipeline.traffic(client, callers=2) as served_by:
            await served_by(*workers)
            mismatched.release()
            await asyncio.to_thread(refused.wait)
            await served_by(*workers)

    caller = pipeline.start(main)
    assert_raised(mismatched, f"ValueError: .* it has stages={stages}, .* first have stages=2")
    refused.set()
    caller.result()


def test_of_workers_that_race_only_those_of_one_length_remain(pipeline):
    workers = {
        stages: [pipeline.add(0, stages=stages, held=True) for _ in "ab"] for stages in (1, 2)
    }
    for worker in (*workers[1], *workers[2]):
        worker.release()
    losers = until(lambda: [n for n in workers if any(w.process.exitcode for w in workers[n])])
    for worker in workers[losers[0]]:
        assert_raised(worker, f"it has stages={losers[0]}")
    wait_until_listed(pipeline, [(0, 3 - losers[0])] * 2)


def test_the_entries_of_dead_workers_do_not_keep_out_another_length(pipeline, monkeypatch):
    monkeypatch.setattr(_admission, "_MIN_PROBE_TIMEOUT", 0)
    old = pipeline.add(1, stages=2)
    wait_until_listed(pipeline, [(1, 2)])
    old.kill()
    new = pipeline.add(heartbeat_timeout=0.5)
    assert pipeline.run(pipeline.path_of, timeout=20) == [new.process.pid]


def test_a_worker_that_joined_while_the_others_were_frozen_is_refused(pipeline, monkeypatch):
    monkeypatch.setattr(_admission, "_MIN_PROBE_TIMEOUT", 0)
    first = pipeline.add(0, stages=2)
    wait_until_listed(pipeline, [(0, 2)])
    first.signal(signal.SIGSTOP)
    first.wait_until_frozen()
    mismatched = pipeline.add(heartbeat_timeout=0.25)
    wait_until_listed(pipeline, [(0, 1)])
    first.signal(signal.SIGCONT)
    assert_raised(mismatched, "it has stages=1")
    wait_until_listed(pipeline, [(0, 2)])


def test_a_client_never_mixes_lengths_though_a_worker_registers_unchecked(pipeline):
    """A worker whose entry was lost registers again without the admission check."""
    pipeline.stages = 2
    workers, start = [pipeline.add(0), pipeline.add(1)], Flags()

    def unchecked():
        _admission.Admission.conflicts = lambda *_: []
        start.wait()
        serve("p", pipeline.stamp, pipeline.store)

    pipeline.cluster.start(unchecked)

    async def main(client):
        async with pipeline.traffic(client, callers=2) as served_by:
            await served_by(*workers)
            start.set()
            store = client_of(pipeline.store)
            await asyncio.to_thread(until, lambda: (0, 1) in listed(store))
            async with pipeline.client() as late:
                for _ in range(300):
                    with pytest.raises(DeadlineError) as caught:
                        await late.call(None, timeout=0.5)
                    if "stages=1 and stages=2" in str(caught.value):
                        break
            await served_by(*workers)
        return str(caught.value)

    assert "its workers disagree" in pipeline.run(main)


def test_a_worker_of_release_0_3_0_with_another_length_misleads_no_newcomer(pipeline):
    pipeline.stages = 2
    workers = [pipeline.add(0), pipeline.add(1)]
    wait_until_listed(pipeline, [(0, 2), (1, 2)])

    def register_as_that_release_does():
        store = client_of(pipeline.store)
        while (0, 1) not in listed(store):
            record = json.loads(old := store.get(KEY))
            record["members"].append(["0123456789abcdef", 0, 1, time.time() + HANG_TIMEOUT])
            store.compare_set(KEY, old, json.dumps(record))

    pipeline.cluster.start(register_as_that_release_does).result()
    assert_raised(pipeline.add(0, stages=1), "it has stages=1, .* first have stages=2")
    assert pipeline.run(pipeline.path_of) == [worker.process.pid for worker in workers]


def test_a_record_in_a_newer_format_refuses_a_new_worker_and_is_left_alone(pipeline):
    record, written = b'{"format": 2, "members": []}', Flags()
    running, late = pipeline.add(), pipeline.add(held=True)

    async def main(client):
        await pipeline.path_of(client)
        client_of(pipeline.store).set(KEY, record)
        late.release()
        await asyncio.to_thread(written.wait)
        await pipeline.path_of(client)

    caller = pipeline.start(main)
    assert_raised(late, "ValueError: .* is in format 2, not in format 1")
    written.set()
    caller.result()
    running.signal(signal.SIGTERM)
    running.result()
    assert pipeline.cluster.start(lambda: client_of(pipeline.store).get(KEY)).result() == record


def test_a_dead_workers_connection_to_a_member_that_has_left_leaves_no_record(pipeline):
    worker = pipeline.add()

    async def main(client):
        await pipeline.path_of(client)
        store = client_of(pipeline.store)
        (dead,) = (i for i, stage, _, _ in json.loads(store.get(KEY))["members"] if stage == 0)
        stale, other = (f"multiworld/world/serving/p/left-{each}" for each in (dead, "alive"))
        store.multi_set([stale, other], ["record"] * 2)
        pipeline.signal(worker, signal.SIGKILL)
        await asyncio.to_thread(until, lambda: not store.check([stale]))
        return store.check([other])

    assert pipeline.run(main)


def test_settings_are_read_once_and_a_bad_one_raises_at_the_call(pipeline, monkeypatch):
    monkeypatch.setenv("MULTIWORLD_MIN_SIZE", "3")
    pipeline.add(0, lambda value: os.environ.update(MULTIWORLD_SECRET="changed") or value)

    async def main(client):
        assert await client.call(1) == 1
        async with pipeline.client() as second:  # It connects after the change.
            assert await second.call(2) == 2
        os.environ["MULTIWORLD_SOCKET_IFNAME"] = "nosuch0"
        for call in (pipeline.client, lambda: serve("p", abs, pipeline.store)):
            with pytest.raises(ValueError, match=r"MULTIWORLD_SOCKET_IFNAME.*nosuch0"):
                call()

    pipeline.run(main, arbiter="majority")


@pytest.fixture
def unchecked_dtypes(monkeypatch):
    """A missing dtype then stands for a lack of memory, which no sender can foresee."""
    monkeypatch.setattr(_connection, "dtypes_except", lambda names: set())


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + 2**29, resource.RLIM_INFINITY))


def lack_a_dtype():
    del codec._DTYPES[b"int16"]


@pytest.mark.parametrize(
    ("limit", "receiver", "cause"),
    [
        (cap_memory, "stage 0", "allocate memory"),
        (lack_a_dtype, "stage 1", "dtype that this torch lacks"),
        (lack_a_dtype, "client", "dtype that this torch lacks"),
    ],
)
@pytest.mark.usefixtures("unchecked_dtypes")
def test_a_payload_that_its_receiver_cannot_accept_fails_alone(pipeline, limit, receiver, cause):
    pipeline.stages = 2

    def stage(name):
        return lambda value: limit() if isinstance(value, str) and value == name else value

    pipeline.add(0, stage("stage 0"))
    pipeline.add(1, stage("stage 1"))

    async def main(client):
        await client.call(receiver)
        if receiver == "client":
            limit()
        # The large tensor is never written, so it takes no physical memory.
        size = 2**29 if limit is cap_memory else 1
        calls = list(map(client.call, [0, 1, torch.empty(size, dtype=torch.int16), 2, 3, 4]))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return outcomes.pop(2), outcomes

    error, others = pipeline.run(main, tries=1)
    assert others == [0, 1, 2, 3, 4]
    assert (type(error), error.stage) == (StageError, int(receiver == "stage 1"))
    assert cause in str(error)


@pytest.mark.usefixtures("unchecked_dtypes")
def test_a_request_that_one_replica_cannot_accept_goes_to_another(pipeline):
    def lacking(payload):
        codec._DTYPES.pop(b"int16", None)
        return pipeline.stamp(payload)

    workers = [pipeline.add(0, lacking), pipeline.add()]

    async def main(client):
        async with pipeline.traffic(client, callers=2) as served_by:
            await served_by(*workers)
        calls = [client.call((torch.ones(1, dtype=torch.int16), [])) for _ in range(4)]
        return {path[0] for _, path in await asyncio.gather(*calls)}

    assert pipeline.run(main) == {workers[1].process.pid}


@pytest.mark.usefixtures("unchecked_dtypes")
def test_a_request_that_kills_replicas_on_arrival_takes_no_other_with_it(pipeline):
    """This stands for the OOM poison, which ends a process whose memory a payload fills."""

    def start_worker():
        class Fatal(bytes):
            __hash__ = bytes.__hash__

            def __eq__(self, name):
                die()

        del codec._DTYPES[b"int16"]
        codec._DTYPES[Fatal(b"int16")] = torch.int16
        serve("p", abs, pipeline.store)

    async def main():
        async with pipeline.client(tries=2) as client:
            calls = map(client.call, [torch.ones(1, dtype=torch.int16), -1, -2])
            return await asyncio.gather(*calls, return_exceptions=True)

    caller = pipeline.cluster.start(lambda: asyncio.run(main()))
    while caller.process.is_alive():
        worker = pipeline.cluster.start(start_worker)
        until(lambda worker=worker: not (worker.process.is_alive() and caller.process.is_alive()))
    poison, *others = caller.result()
    assert (type(poison), others) == (GivenUpError, [1, 2])


@pytest.mark.parametrize("style", ["blocking", "functional", "wrapped"])
def test_a_replica_whose_world_breaks_retires_and_another_answers(pipeline, style):
    address, spare = free_address(), pipeline.add(0, lambda tensor: "spare", held=True)

    def forward(world, tensor):
        if style == "functional":
            return {"sum": functional.all_reduce(tensor, "sum", world.group)}
        try:
            dist.all_reduce(tensor, group=world.group)
        except mw.BrokenWorldError as error:
            if style == "wrapped":
                raise RuntimeError("the forward pass failed") from error
            raise
        return {"sum": tensor}

    def member(rank):
        world = mw.create_world("tp", rank, 2, address)
        if rank == 0:
            serve("p", lambda tensor: forward(world, tensor), pipeline.store)
        dist.all_reduce(torch.ones(1), group=world.group)
        last.wait()
        die()

    async def main(client):
        answer = (await client.call(torch.ones(1)))["sum"]
        assert (type(answer), answer.item()) == (torch.Tensor, 2)
        calls = asyncio.gather(*(client.call(torch.ones(1)) for _ in range(4)))
        last.set()
        spare.release()
        return await calls

    last = Flags()
    leader, _ = pipeline.cluster.start_ranks(member, 2)
    assert pipeline.run(main) == ["spare"] * 4
    assert_raised(leader, "BrokenWorldError: .*rank 1 exited")


@pytest.mark.usefixtures("no_stalls")
def test_a_replica_that_fails_every_request_gets_few_until_it_recovers(pipeline, monkeypatch):
    monkeypatch.setattr(_pool, "_MIN_EJECTION", 0.5)
    broken, hold, recovered = Flags(), Flags(), Flags()

    def healthy(payload):
        if payload == "held":
            hold.wait()
        return payload if payload == "held" else pipeline.stamp(payload)

    def failing(payload):
        if broken.is_set() and not recovered.is_set():
            raise RuntimeError("an illegal memory access was encountered")
        return healthy(payload)

    workers = [pipeline.add(0, fn, max_pending=2) for fn in (healthy, failing)]

    async def main(client):
        async with pipeline.traffic(client, callers=2) as served_by:
            await served_by(*workers)
        broken.set()
        # The healthy replica is full, so only the failing one has room for the rest.
        calls = [asyncio.create_task(client.call("held")) for _ in range(100)]
        await pipeline.until(lambda: sum(call.done() for call in calls) >= 3)
        await asyncio.sleep(0.3)  # Time to draw most of the others, if it were not avoided.
        hold.set()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        recovered.set()
        async with pipeline.traffic(client, callers=2) as served_by:
            await served_by(*workers)
        return outcomes.count("held")

    assert 50 < pipeline.run(main) <= 97


def test_a_function_retires_its_replica_with_system_exit(pipeline):
    spare = pipeline.add(0, abs, held=True)

    def retire(_):
        spare.release()
        raise SystemExit

    pipeline.add(0, retire)
    assert pipeline.run(lambda client: client.call(-1)) == 1


def test_bad_requests_never_eject_the_last_replica(pipeline, monkeypatch):
    monkeypatch.setattr(_pool, "_MIN_EJECTION", HANG_TIMEOUT)
    monkeypatch.setattr(_pool, "_MAX_EJECTION", HANG_TIMEOUT)
    pipeline.add(0, abs)

    async def main(client):
        *errors, answer = await asyncio.gather(
            *map(client.call, [None] * 20 + [-1]), return_exceptions=True
        )
        return set(map(type, errors)), answer

    assert pipeline.run(main) == ({StageError}, 1)


def test_a_client_refuses_another_event_loop_at_once(pipeline):
    pipeline.add(0, abs)

    async def from_a_thread(client):
        await client.call(0)
        for call in (client.call(-1, timeout=2), client.__aexit__()):
            with pytest.raises(RuntimeError, match="belongs to another event loop"):
                await asyncio.to_thread(asyncio.run, call)
        return await client.call(-1)

    def after_its_loop():
        client = asyncio.run(pipeline.client().__aenter__())
        with pytest.raises(RuntimeError, match="loop that opened this Client has closed"):
            asyncio.run(client.call(-1, timeout=2))
        until(lambda: "mw-registry" not in [thread.name for thread in threading.enumerate()])
        asyncio.run(client.__aexit__())
        return listed(client_of(pipeline.store))

    assert pipeline.run(from_a_thread) == 1
    assert pipeline.cluster.start(after_its_loop).result() == [(0, 1)]


def test_processes_that_a_stage_forks_end_on_sigterm(pipeline):
    def stage(pause):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(HANG_TIMEOUT,))
        child.start()
        time.sleep(pause)
        child.terminate()
        child.join(HANG_TIMEOUT / 8)
        child.kill()
        return child.exitcode

    async def main(client):
        return [await client.call(pause) for pause in (0, 0, 0.2)]

    worker = pipeline.add(0, stage)
    assert pipeline.run(main) == [-signal.SIGTERM] * 3
    worker.signal(signal.SIGTERM)
    assert worker.result() is None


EXIT_WITH_DAEMONS = """
import asyncio, sys, threading, time
from multiworld._discovery import registry
from multiworld.serving import Client, serve

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

registry._POLL_PERIOD = 0
threading.Thread(target=serve, args=("p", abs, sys.argv[1]), daemon=True).start()
loop = asyncio.new_event_loop()
client = loop.run_until_complete(Client("p", sys.argv[1]).__aenter__())
print(loop.run_until_complete(client.call(-1)))
sys.slow_exit = SlowExit()
"""


def test_python_exits_cleanly_with_an_open_client_and_a_worker_on_a_daemon_thread(pipeline):
    ended = run_script(EXIT_WITH_DAEMONS, pipeline.store)
    assert (ended.returncode, ended.stdout) == (0, "1\n"), ended.stderr
    assert pipeline.cluster.start(lambda: listed(client_of(pipeline.store))).result() == []


def test_aborts_for_other_reasons_do_not_count_as_refusals_of_a_request(pipeline):
    def worker():
        worlds, create = [], pairs.create_from_settings

        async def observed(*arguments, **keywords):
            worlds.append(await create(*arguments, **keywords))
            return worlds[-1]

        def stage(value):
            if len(worlds) < 3:
                worlds[-1].abort("it is out of descriptors")
            return value

        pairs.create_from_settings = observed
        serve("p", stage, pipeline.store)

    pipeline.cluster.start(worker)
    assert pipeline.run(lambda client: client.call("fine")) == "fine"
