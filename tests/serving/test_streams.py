"""Generators in the last stage: order, back-pressure, and resuming after a loss."""

import asyncio
import contextlib
import itertools
import os
import signal
import time

import pytest
import torch

from multiworld.serving import DeadlineError, GivenUpError, StageError, _pool
from multiworld.serving._connection import STREAM_WINDOW

from harness import HANG_TIMEOUT, Flags, die


def identity(payload):
    return payload


def count_to(end):
    yield from range(end)


async def read(stream):
    return [item async for item in stream]


def test_items_arrive_in_order_through_earlier_stages(stored):
    stored.stages = 2
    buffer = torch.zeros(300)

    def generate(count):
        for number in range(count):
            yield None if number == 3 else buffer.fill_(number)

    stored.add(0, lambda count: count * 10)
    stored.add(1, generate)

    async def main(client):
        streams = await asyncio.gather(*(read(client.stream(count)) for count in range(4)))
        return [[item if item is None else item.unique().item() for item in s] for s in streams]

    assert stored.run(main) == [[None if n == 3 else n for n in range(10 * k)] for k in range(4)]


def test_errors_come_after_the_items_before_them_and_misuse_is_named(stored):
    stored.stages = 2

    def failing(kind):
        yield 1
        yield {1} if kind == "unsendable" else 1 / 0

    stored.add(0, lambda kind: count_to(1) if kind == "early" else kind)
    stored.add(1, lambda kind: kind if kind == "plain" else failing(kind))

    async def main(client):
        for kind, text in ("raise", "ZeroDivisionError"), ("unsendable", "cannot hold a set"):
            stream = client.stream(kind)
            assert await anext(stream) == 1
            with pytest.raises(StageError, match=text) as caught:
                await anext(stream)
            assert caught.value.stage == 1
        with pytest.raises(StageError, match=r"stage 1 .* generator. Read it with stream\(\)"):
            await client.call("raise")
        with pytest.raises(StageError, match=r"stage 1 returned a str.* Use call\(\)"):
            await read(client.stream("plain"))
        with pytest.raises(StageError, match=r"stage 0 .* Only the last stage"):
            await read(client.stream("early"))
        return await client.call("plain")

    assert stored.run(main) == "plain"


def test_a_slow_reader_holds_back_its_own_generator_and_no_other(stored):
    stored.stages = 2
    made, closed = [0] * 6, []

    def generate(index):
        try:
            for made[index] in itertools.count(1):
                yield made[index]
        finally:
            closed.append(index)

    def last(request):
        if request == "long":
            return count_to(100)
        return (made, closed) if request == "report" else generate(request)

    stored.add(0, identity, max_pending=2)
    stored.add(1, last, max_pending=2)

    async def main(client):
        streams = [client.stream(index) for index in range(len(made))]
        assert [await anext(stream) for stream in streams] == [1] * len(made)
        assert await read(client.stream("long")) == list(range(100))
        assert max((await client.call("report"))[0]) <= 1 + stored.stages * STREAM_WINDOW + 1
        assert [await anext(streams[0]) for _ in range(50)] == list(range(2, 52))
        await streams.pop().aclose()
        streams.clear()  # The rest are merely dropped.
        while len((await client.call("report"))[1]) < len(made):
            await asyncio.sleep(0.01)

    stored.run(main)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_stream_outlives_more_replicas_than_its_tries(stored, stage):
    stored.stages = 2

    def generate(count):
        for number in range(count):
            yield {"number": number, "tensor": torch.full((number % 3 * 200,), number)}

    functions = identity, generate
    workers = [stored.add(stage, functions[stage], held=index > 0) for index in range(5)]
    stored.add(1 - stage, functions[1 - stage])

    async def main(client):
        numbers = []
        async for item in client.stream(150):
            assert torch.equal(item["tensor"], torch.full((len(numbers) % 3 * 200,), len(numbers)))
            numbers.append(item["number"])
            if len(numbers) % 30 == 1 and len(workers) > 1:
                stored.signal(workers.pop(0), signal.SIGKILL)
                workers[0].release()
        return numbers

    assert stored.run(main) == list(range(150))


@pytest.mark.parametrize("hangs", [False, True])
def test_the_timeout_bounds_each_repeated_item_and_not_the_whole_replay(stored, hangs):
    """The client's clock jumps by over half the timeout during each step of the replay."""
    stored.stages, count, timeout = 2, 4, 100 * HANG_TIMEOUT
    begun, may_end = Flags(count), Flags(count)

    def first_run(_):
        yield from range(count)
        time.sleep(timeout)

    def second_run(_):
        for number in range(count):
            begun.set(number)
            may_end.wait(number)
            yield number
        yield "new"

    stored.add(0, identity)
    first, second = stored.add(1, first_run), stored.add(1, second_run, held=True)

    async def main(client):
        stream, jumps, timers, expire_after = client.stream(None), [], [], _pool._expire_after
        for _ in range(count):
            await anext(stream)
        asyncio.get_running_loop().time = lambda: time.monotonic() + sum(jumps)
        _pool._expire_after = lambda *given: timers.append(expire_after(*given)) or timers[-1]
        rest = asyncio.create_task(read(stream))
        stored.signal(first, signal.SIGKILL)
        second.release()
        for step in range(count):
            await stored.until(lambda step=step: begun.is_set(step) and len(timers) > step)
            if hangs and step == 2:
                jumps.append(timeout)
                with pytest.raises(DeadlineError):
                    await rest
                return
            jumps.append(0.6 * timeout)
            may_end.set(step)
        assert await rest == ["new"]

    stored.run(main, timeout=timeout)


@pytest.mark.parametrize("difference", ["an early number", "a tensor", "shorter"])
def test_two_different_runs_are_never_spliced(stored, difference):
    stored.stages = 2

    def generate(is_second):
        def run(_):
            yield int(is_second and difference == "an early number")
            yield torch.tensor([0.0, is_second and difference == "a tensor"])
            yield from range(1 if is_second and difference == "shorter" else 100)

        return run

    stored.add(0, identity)
    first, second = stored.add(1, generate(False)), stored.add(1, generate(True), held=True)

    async def main(client):
        stream = client.stream(None)
        for _ in range(5):
            await anext(stream)
        stored.signal(first, signal.SIGKILL)
        second.release()
        with pytest.raises(GivenUpError, match="did not begin with the same items") as caught:
            await read(stream)
        return caught.value.stage

    assert stored.run(main) == 1


def test_a_stream_that_kills_its_replicas_is_given_up_and_its_neighbour_is_not(stored):
    def generate(fatal):
        for number in range(60):
            yield die() if number == fatal else number

    workers = [stored.add(0, generate, held=index > 0) for index in range(4)]

    async def main(client):
        innocent = client.stream(None)
        assert await anext(innocent) == 0
        with pytest.raises(GivenUpError, match="given up after 3 tries"):
            await read(client.stream(20))
        return await read(innocent)

    caller = stored.start(main)
    for dying, spare in itertools.pairwise(workers):
        assert dying.status() == -signal.SIGKILL
        spare.release()
    assert caller.result() == list(range(1, 60))


def test_the_timeout_bounds_each_item_and_closes_the_generator(stored):
    go_on, closed = Flags(), Flags()

    def generate(_):
        with contextlib.ExitStack() as stack:
            stack.callback(closed.set)
            yield "first"
            go_on.wait()
            yield from itertools.count()

    stored.add(0, lambda request: request and generate(request))

    async def main(client):
        await client.call(None)
        with pytest.raises(DeadlineError, match=r"within 0\.2 s"):
            await read(client.stream(True, timeout=0.2))
        go_on.set()
        async with contextlib.aclosing(client.stream(True)) as stream:
            assert await anext(stream) == "first"
        await stored.until(closed.is_set)

    stored.run(main)


def test_a_drain_lets_a_stream_end_where_it_began(stored):
    worker = stored.add(0, lambda count: (os.getpid() for _ in range(count)))
    spare = stored.add(0, lambda count: iter(["spare"]), held=True)

    async def main(client):
        stream = client.stream(40)
        await anext(stream)
        stored.signal(worker, signal.SIGTERM)
        spare.release()
        while await read(client.stream(1)) != ["spare"]:
            pass
        return await read(stream)

    assert stored.run(main) == [worker.process.pid] * 39
    assert worker.result() is None


def test_a_generator_keeps_its_modes_to_itself(stored):
    def modes():
        dtype = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), dtype == torch.bfloat16

    contexts = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]

    def generate(index):
        with contexts[index]():
            for _ in range(20):
                yield modes()
        yield modes()

    stored.add(0, lambda index: modes() if index is None else generate(index))

    async def main(client):
        streams = [client.stream(index) for index in range(3)]
        rounds = []
        for _ in range(21):
            rounds.append([*[await anext(each) for each in streams], await client.call(None)])
        return rounds

    plain = True, False, False
    inside = [(False, False, False), (False, True, False), (True, False, True), plain]
    assert stored.run(main) == [inside] * 20 + [[plain] * 4]


@pytest.mark.parametrize("full", [0, 1])
def test_streams_outside_sessions_count_against_max_sessions(stored, full):
    stored.stages = 2
    for stage, fn in enumerate([identity, count_to]):
        stored.add(stage, fn, max_sessions=2 if stage == full else 3)

    async def main(client):
        async with client.session() as session:
            inside = session.stream(1000)
            assert await anext(inside) == 0
            for _ in range(3):  # A stream that has ended or was closed leaves its place at once.
                assert await read(client.stream(2)) == [0, 1]
                async with contextlib.aclosing(client.stream(1000)) as held:
                    assert await anext(held) == 0
                    with pytest.raises(StageError, match="reached its max_sessions") as caught:
                        await read(client.stream(2))
                    assert caught.value.stage == full
            return await anext(inside)

    assert stored.run(main) == 1
