"""Streams, sessions, batches, replicas of several ranks and blocking clients, with CUDA tensors."""

import asyncio
import math
import signal

import pytest
import torch
import torch._dynamo  # Functional collectives need it, and it is slow to import in every rank.
from torch.distributed import _functional_collectives as functional

import multiworld as mw
from multiworld.serving import BlockingClient, Client, GivenUpError, serve, session_state

from gpu.support import CYCLES
from harness import HANG_TIMEOUT, Flags, die, free_address


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def drain(gpus, signalled, *others):
    signalled.signal(signal.SIGTERM)
    gpus.results([signalled, *others])


def test_streams_of_a_reused_buffer_resume_only_where_the_tensors_are_equal(gpus, store):
    relay, doomed, spare, client = range(4)
    has_died, must_die = Flags(), Flags()

    async def read():
        async with Client("p", store, timeout=HANG_TIMEOUT / 2) as pipeline:
            same, different = pipeline.stream(False), pipeline.stream(True)
            items = [await anext(same), await anext(different)]
            must_die.set()
            items += [item async for item in same]
            with pytest.raises(GivenUpError, match="did not begin with the same items"):
                [item async for item in different]
            assert all(item.is_cuda for item in items)
            return [item.unique().item() for item in items]

    def main(rank, device):
        def generate(depends_on_rank):
            buffer = torch.zeros(200, device=device)
            for number in range(22):
                if rank == doomed and must_die.is_set():
                    has_died.set()
                    die()
                torch.cuda._sleep(10**5)
                yield buffer.fill_(number + rank * depends_on_rank)

        if rank == client:
            return asyncio.run(read())
        if rank == spare:
            has_died.wait()
        function = bool if rank == relay else generate
        return serve("p", function, store, stage=int(rank != relay), stages=2)

    members = gpus.start_ranks(main, 4)
    assert gpus.results([members[client]]) == [[0, doomed, *range(1, 22)]]
    drain(gpus, members[relay])
    drain(gpus, members[spare])


def test_two_ranks_serve_batches_of_sessions(gpus, store):
    address = free_address()

    async def converse(pipeline, device, value):
        async with pipeline.session() as session:
            calls = (session.call(torch.full((4,), value, device=device)) for _ in range(2))
            return [answer.unique().item() for answer in await asyncio.gather(*calls)]

    async def call(device):
        async with Client("p", store, timeout=HANG_TIMEOUT / 2) as pipeline:
            return await asyncio.gather(*(converse(pipeline, device, each) for each in (1.0, 10.0)))

    def main(rank, device):
        def function(batch):
            assert [tensor.device for tensor in batch] == [device] * 2
            states = [session_state(index) for index in range(len(batch))]
            for state, tensor in zip(states, batch, strict=True):
                state["total"] = state.get("total", 0) + tensor * (rank + 1)
            totals = torch.stack([state["total"] for state in states])
            return list(functional.all_reduce(totals, "sum", world.group))

        if rank == 2:
            return asyncio.run(call(device))
        world = mw.create_world("tp", rank, 2, address, device=device)
        return serve("p", function, store, world=world, max_batch=2, max_wait=math.inf)

    leader, follower, client = gpus.start_ranks(main, 3)
    assert gpus.results([client]) == [[[3, 6], [30, 60]]]
    drain(gpus, follower, leader)


def test_a_rank_that_dies_before_its_collective_spoils_no_answer(gpus, store):
    address, has_died = free_address(), Flags()
    follower, spare, client = 1, 2, 3

    def main(rank, device):
        def function(tensor):
            if rank == follower and tensor.item() == 2:
                has_died.set()
                die()
            return functional.all_reduce(tensor, "sum", world.group) + 0

        if rank == client:
            with BlockingClient("p", store, timeout=HANG_TIMEOUT / 2) as pipeline:
                return [pipeline.call(torch.tensor([n], device=device)).item() for n in (1.0, 2.0)]
        if rank == spare:
            has_died.wait()
            return serve("p", lambda tensor: tensor * 2, store)
        world = mw.create_world("tp", rank, 2, address, device=device)
        with pytest.raises(mw.BrokenWorldError):
            serve("p", function, store, world=world)
        return None

    members = gpus.start_ranks(main, 4)
    assert gpus.results([members[client], members[0]]) == [[2, 4], None]
    drain(gpus, members[spare])


def test_a_blocking_client_sends_what_the_callers_stream_has_yet_to_compute(gpus, store):
    def main(rank, device):
        if rank == 0:
            return serve("p", lambda tensor: (tensor + step for step in range(2)), store)
        side, found = torch.cuda.Stream(), []
        with (
            BlockingClient("p", store, timeout=HANG_TIMEOUT / 2) as pipeline,
            torch.cuda.stream(side),
        ):
            for value in 10, 20:
                request = torch.zeros(200, device=device)
                torch.cuda._sleep(CYCLES)
                found += [
                    (item.device, (item + 0).unique().item())
                    for item in pipeline.stream(request.fill_(value))
                ]
        assert found == [(device, value) for value in (10, 11, 20, 21)]
        return None

    worker, caller = gpus.start_ranks(main, 2)
    gpus.results([caller])
    drain(gpus, worker)
