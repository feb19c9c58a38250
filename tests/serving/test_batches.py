"""Functions that take a list of payloads."""

import asyncio
import math
import os
import signal

import pytest
import torch

from multiworld.serving import GivenUpError, StageError, session_state

from harness import die


def test_one_client_fills_a_large_batch_through_an_earlier_stage(stored):
    stored.stages = 2
    stored.add(0, torch.tensor)

    def double(tensors):
        return [(row, len(tensors)) for row in torch.stack(tensors) * 2]

    stored.add(1, double, max_batch=40, max_wait=math.inf)

    async def main(client):
        answers = await asyncio.gather(*map(client.call, range(120)))
        return [(row.item(), size) for row, size in answers]

    assert stored.run(main) == [(2 * number, 40) for number in range(120)]


@pytest.mark.parametrize("max_wait", [0, 0.05])
def test_a_lone_request_waits_no_longer_than_max_wait(stored, max_wait):
    stored.add(0, lambda batch: [len(batch)] * len(batch), max_batch=8, max_wait=max_wait)
    assert stored.run(lambda client: client.call(None)) == 1


def test_an_error_in_the_list_fails_only_its_own_request(stored):
    def function(batch):
        if "raise" in batch:
            raise KeyError("the whole batch")
        if "short" in batch:
            return batch[1:]
        if "no list" in batch:
            return torch.zeros(3)
        special = {"error": ValueError("just this one"), "unsendable": {1}}
        return [special.get(each, each) for each in batch]

    stored.add(0, function, max_batch=3, max_wait=math.inf)

    async def main(client):
        async def outcomes(*batch):
            found = await asyncio.gather(*map(client.call, batch), return_exceptions=True)
            return [str(each) if type(each) is StageError else each for each in found]

        error, fine, unsendable = await outcomes("error", 1, "unsendable")
        assert error.startswith("stage 0 raised ValueError: just this one")
        assert (fine, "cannot hold a set" in unsendable) == (1, True)
        for fault, text in [
            ("raise", "the whole batch"),
            ("short", "each of its 3 payloads, not a list of 2"),
            ("no list", "not a Tensor"),
        ]:
            assert all(text in each for each in await outcomes(1, fault, 2))

    stored.run(main)


def test_each_payload_has_its_own_session(stored):
    def function(batch):
        if batch[0] is None:
            return session_state()
        for index, value in enumerate(batch):
            session_state(index).setdefault("seen", []).append(value)
        return [session_state(index)["seen"] for index in range(len(batch))]

    stored.add(0, function, max_batch=3, max_wait=math.inf)

    async def converse(client, name):
        async with client.session() as session:
            *_, seen = await asyncio.gather(*(session.call(f"{name}{n}") for n in range(3)))
            with pytest.raises(StageError, match=r"call session_state\(index\)"):
                await session.call(None)
            return seen

    async def main(client):
        return await asyncio.gather(*(converse(client, name) for name in "abc"))

    assert stored.run(main) == [[f"{name}{n}" for n in range(3)] for name in "abc"]


def test_a_list_of_generators_streams_while_the_next_batch_fills(stored):
    def function(batch):
        return [iter(range(count)) for count in batch]

    stored.add(0, function, max_batch=2, max_wait=math.inf)

    async def main(client):
        one, two, late = map(client.stream, (30, 40, 1))
        assert await asyncio.gather(anext(one), anext(two)) == [0, 0]
        waiting = asyncio.ensure_future(anext(late))
        rest = [[item async for item in one], [item async for item in two]]
        assert await asyncio.gather(waiting, anext(client.stream(1))) == [0, 0]
        return rest

    assert stored.run(main) == [list(range(1, 30)), list(range(1, 40))]


def test_a_fatal_request_takes_none_of_its_batch_with_it(stored):
    def function(batch):
        return die() if "poison" in batch else [os.getpid()] * len(batch)

    options = {"max_batch": 4, "max_wait": math.inf}
    workers = [stored.add(0, function, held=index > 0, **options) for index in range(3)]

    async def main(client):
        return await asyncio.gather(*map(client.call, [1, "poison", 2, 3]), return_exceptions=True)

    caller = stored.start(main, tries=2)
    for index in range(2):
        assert workers[index].status() == -signal.SIGKILL
        workers[index + 1].release()
    assert list(map(type, caller.result())) == [int, GivenUpError, int, int]
