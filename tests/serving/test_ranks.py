"""Replicas of several ranks."""

import asyncio
import itertools
import math
import signal
import time

import pytest
import torch

from multiworld.serving import SessionLostError, StageError, _lockstep, serve, session_state

from harness import Flags, die, results


def summing(world):
    def function(tensor):
        world.all_reduce(total := tensor * (world.rank + 1))
        return total if world.rank == 0 else object()

    return function


def assert_raised(member, pattern):
    with pytest.raises(pytest.fail.Exception, match=pattern):
        member.result()


@pytest.mark.parametrize("signalled", [0, 2])
def test_every_rank_runs_every_request_and_all_drain_together(stored, signalled):
    def member(world):
        def function(request):
            tensors = request["flags"], request["scalar"], request["empty"]
            assert [each.dtype for each in tensors] == [torch.bool, torch.bfloat16, torch.float32]
            return summing(world)(request["flags"].sum() + request["scalar"].long())

        serve("p", function, stored.store, world=world)
        world.all_reduce(size := torch.ones(1))  # The world is as good as before.
        return size.item()

    async def main(client):
        def request(n):
            scalar = torch.tensor(1, dtype=torch.bfloat16)
            flags = torch.ones(n, 100, dtype=torch.bool)
            return {"flags": flags, "scalar": scalar, "empty": torch.ones(0, 2)}

        answers = await asyncio.gather(*(client.call(request(n)) for n in range(10)))
        return [each.item() for each in answers]

    ranks = stored.cluster.start_world(member, 3)
    assert stored.run(main) == [6 * (100 * n + 1) for n in range(10)]
    ranks[signalled].signal(signal.SIGTERM)
    assert results(ranks) == [3, 3, 3]


@pytest.mark.parametrize(("victim", "moment"), [(0, "running"), (1, "running"), (1, "idle")])
def test_the_replica_falls_as_one_and_another_answers(stored, victim, moment):
    def make(world):
        return lambda x: die() if x.item() == 2 and world.rank == victim else summing(world)(x)

    ranks, spare = stored.add_ranks(2, make), stored.add(0, lambda x: x * 3, held=True)
    fallen = Flags()

    async def main(client):
        await client.call(torch.tensor(1))
        if moment == "idle":
            stored.signal(ranks[victim], signal.SIGKILL)
            await asyncio.to_thread(fallen.wait)
        calls = asyncio.gather(*(client.call(torch.tensor(2)) for _ in range(4)))
        await asyncio.to_thread(fallen.wait)
        spare.release()
        return {each.item() for each in await calls}

    caller = stored.start(main)
    assert_raised(ranks[1 - victim], f"BrokenWorldError: .*rank {victim} exited")
    fallen.set()
    assert caller.result() == {6}


def test_an_error_on_any_rank_fails_its_request_and_the_replica_goes_on(stored):
    def make(world):
        def generate():
            yield from range(2 + world.rank)

        def function(failing):
            if failing == "uneven":
                return generate()
            if world.rank in failing:
                raise KeyError(world.rank)
            return "fine"

        return function

    stored.add_ranks(3, make)

    async def main(client):
        for failing in [0], [2], [1, 2], [0, 1, 2]:
            rank = failing[0]
            text = rf"stage 0 \(rank {rank}\) \[rank {rank} is '.+'\] raised KeyError: {rank}"
            with pytest.raises(StageError, match=text):
                await client.call(failing)
        text = r"ended on rank 0, but yielded another item on rank 1 \[rank 0 is '.*rank 1 is '"
        with pytest.raises(StageError, match=text):
            [item async for item in client.stream("uneven")]
        return await client.call([])

    assert stored.run(main) == "fine"


@pytest.mark.parametrize("wait", ["in a collective", "in a receive"])
def test_a_rank_that_raises_while_the_others_wait_for_it_ends_the_replica(
    stored, monkeypatch, wait
):
    monkeypatch.setattr(_lockstep, "_FAILURE_TIMEOUT", 0.2)
    spare = stored.add(0, lambda _: "spare", held=True)

    def make(world):
        def function(tensor):
            spare.release()
            if world.rank == 1:
                raise MemoryError("no room for the cache")
            if wait == "in a receive":
                torch.distributed.recv(tensor, group=world.group, group_src=1)
            return summing(world)(tensor)

        return function

    leader, follower = stored.add_ranks(2, make)
    assert stored.run(lambda client: client.call(torch.ones(1))) == "spare"
    assert_raised(leader, "BrokenWorldError")
    assert_raised(follower, "no room for the cache")


def test_sessions_batches_and_streams_together(stored):
    def make(world):
        def generate(count):
            for _ in range(count):
                yield add(session_state(), 1)

        def add(state, value):
            state["total"] = state.get("total", 0) + value
            return summing(world)(torch.tensor(state["total"]))

        def one(index, kind, value):
            if kind == "fail":
                return KeyError(value) if world.rank else None
            return generate(value) if kind == "stream" else add(session_state(index), value)

        return lambda batch: [one(index, *request) for index, request in enumerate(batch)]

    _, follower = stored.add_ranks(2, make, max_batch=2, max_wait=math.inf)

    async def read(stream):
        return [item.item() async for item in stream]

    async def main(client):
        async with client.session() as a, client.session() as b:
            calls = a.call(("add", 10)), b.call(("fail", 0))
            total, error = await asyncio.gather(*calls, return_exceptions=True)
            assert (total.item(), type(error)) == (30, StageError)
            streams = await asyncio.gather(*(read(each.stream(("stream", 2))) for each in (a, b)))
            assert streams == [[33, 36], [3, 6]]
            stored.signal(follower, signal.SIGKILL)
            with pytest.raises(SessionLostError):
                await a.call(("add", 1))

    stored.run(main)


def test_ranks_that_disagree_all_raise(stored):
    def member(world):
        text = r"rank 0 has max_batch=1 and rank 1 has max_batch=2 \[rank 0 is '.*rank 1 is '"
        with pytest.raises(ValueError, match=text):
            serve("p", abs, stored.store, world=world, max_batch=1 + world.rank)
        world.all_reduce(torch.ones(1))

    stored.cluster.run_world(member, 2)


def test_a_replica_that_is_refused_ends_on_every_rank(stored):
    stored.add(0, abs)
    stored.run(lambda client: client.call(1))
    leader, follower = stored.add_ranks(2, summing, stages=2)
    assert_raised(leader, "ValueError: .* it has stages=2")
    assert_raised(follower, "BrokenWorldError: .* it has stages=2")


def test_an_idle_replica_keeps_its_world_busy_so_that_no_timeout_passes(stored):
    def member(world):
        def function(_):
            return world.stats()["collectives"]

        serve("p", function, stored.store, world=world)

    async def main(client):
        counts = [await client.call(None) for _ in range(4)]
        per_call = min(later - earlier for earlier, later in itertools.pairwise(counts))
        while (count := await client.call(None)) - counts[-1] <= per_call:
            counts.append(count)
            await asyncio.sleep(0.3)

    stored.cluster.start_world(member, 2)
    stored.run(main)


def test_a_rank_that_passes_the_hang_timeout_ends_the_replica(stored):
    spare = stored.add(0, abs, held=True)

    def make(world):
        return lambda _: time.sleep(600 * world.rank)

    leader, _ = stored.add_ranks(2, make, hang_timeout=1)
    caller = stored.start(lambda client: client.call(-1))
    assert_raised(leader, "hang_timeout of 1 s")
    spare.release()
    assert caller.result() == 1
