"""Pipelines whose payloads are CUDA tensors."""

import asyncio
import functools
import itertools
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import multiworld as mw
from multiworld.serving import Client, StageError, serve

from gpu.support import nccl_threads, warm
from harness import HANG_TIMEOUT, Flags, die, free_address, until

needs_nccl = pytest.mark.skipif(
    os.environ.get("MULTIWORLD_TRANSPORT") == "host", reason="this run does without NCCL"
)


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def connect(store, **options):
    return Client("p", store, timeout=HANG_TIMEOUT / 2, **options)


def drain(gpus, workers):
    for worker in workers:
        worker.signal(signal.SIGTERM)
        gpus.results([worker])


async def until_set(flags, index):
    async def poll():
        while not flags.is_set(index):
            await asyncio.sleep(0.002)

    await asyncio.wait_for(poll(), HANG_TIMEOUT / 4)


def test_a_pipeline_loses_no_request_when_a_stage_dies(gpus, store):
    dying = Flags()
    stages, doomed, client = [0, 1, 1], 2, 3

    async def call_until_one_is_left(device):
        async with connect(store) as pipeline:

            async def call(number):
                sent = torch.full((number + 1,), number, device=device)
                assert torch.equal(await pipeline.call(sent), sent + 2)

            while not dying.is_set():
                await asyncio.gather(*map(call, range(8)))
            await asyncio.gather(*map(call, range(8)))
            return bool(nccl_threads())

    def main(rank, device):
        if rank == client:
            return asyncio.run(call_until_one_is_left(device))
        served = itertools.count()

        def stage(tensor):
            assert tensor.device == device
            if rank == doomed and next(served) == 5:
                dying.set()
                die()
            return tensor + 1

        return serve("p", stage, store, stage=stages[rank], stages=2)

    members = gpus.start_ranks(main, 4)
    assert gpus.results([members[client]]) == [os.environ.get("MULTIWORLD_TRANSPORT") != "host"]
    assert members[doomed].status() == -signal.SIGKILL
    drain(gpus, members[:doomed])


def test_transfers_do_not_wait_for_the_kernels_of_other_requests(gpus, store):
    """One request's kernels wait behind a receive in another world, until the client sends there.

    Meanwhile the previous answer must be sent, and the next request must arrive. That request must
    not reuse the memory of a tensor that the waiting kernels have yet to read.
    """
    address, flags = free_address(), Flags(4)
    before_began, client_is_blocked, stuck_returned, after_began = range(4)

    def stage(gate, device):
        kept, opening = [], torch.zeros(1, device=device)

        def function(request):
            name, tensor = request
            if name == "keep":
                kept[:] = [tensor]
            elif name == "before":
                flags.set(before_began)
                flags.wait(client_is_blocked)
            elif name == "stuck":
                dist.recv(opening, group=gate.group, group_src=1)
                result = kept.pop() + 1
                flags.set(stuck_returned)
                return result
            elif name == "after":
                flags.set(after_began)
            return kept[0] + 1 if tensor is None else tensor + 1

        serve("p", function, store)

    async def client(gate, device):
        tens, twenties = (torch.full((4,), value, device=device) for value in (10.0, 20.0))
        async with Client("p", store, timeout=HANG_TIMEOUT / 4) as pipeline:
            for _ in range(2):  # Only the first request arrives on the function's own stream.
                await pipeline.call(("keep", tens))
            before, stuck = (
                asyncio.create_task(pipeline.call((name, None))) for name in ("before", "stuck")
            )
            await until_set(flags, before_began)
            flags.set(client_is_blocked)  # A blocked loop keeps the first answer from being sent.
            flags.wait(stuck_returned)
            await before
            after = asyncio.create_task(pipeline.call(("after", twenties)))
            await until_set(flags, after_began)
            assert not stuck.done()
            dist.send(torch.zeros(1, device=device), group=gate.group, group_dst=0)
            return [(await each).unique().item() for each in (before, stuck, after)]

    def main(rank, device):
        warm(gate := mw.create_world("gate", rank, 2, address), device)
        return asyncio.run(client(gate, device)) if rank else stage(gate, device)

    worker, caller = gpus.start_ranks(main, 2)
    assert gpus.results([caller]) == [[11, 11, 21]]
    drain(gpus, [worker])


@pytest.mark.parametrize("route", ["auto", "host"])
def test_stages_on_a_given_device_serve_a_client_that_uses_none(gpus, store, route):
    """The kernels end after the function returns, and `device` is not the current device."""

    async def client():
        async with connect(store, transport=route) as pipeline:
            answers = await asyncio.gather(*(pipeline.call(torch.tensor([n])) for n in range(6)))
            with pytest.raises(StageError, match="too many levels of nesting"):
                await pipeline.call(None)
            return [each.item() for each in answers], torch.cuda.is_initialized()

    def main(rank, device):
        def first(request):
            if request is None:
                (cycle := [torch.ones(1, device=device)]).append(cycle)
                return cycle
            tensor = request.to(device)
            with torch.cuda.device(device):
                torch.cuda._sleep(10**7)
            return {"doubled": [tensor * 2]}

        def second(request):
            assert request["doubled"][0].device == device
            return (request["doubled"][0] + 1).cpu()

        if rank == 2:
            return asyncio.run(client())
        options = {"stage": rank, "stages": 2, "device": device, "transport": route}
        return serve("p", (first, second)[rank], store, **options)

    *workers, caller = gpus.start_ranks(main, 3, set_device=False)
    assert gpus.results([caller]) == [([1, 3, 5, 7, 9, 11], False)]
    drain(gpus, workers)


@pytest.mark.parametrize("place", ["cuda", "pinned"])
def test_a_function_may_return_a_buffer_that_a_late_kernel_fills(gpus, store, place):
    async def client():
        async with connect(store) as pipeline:
            answers = await asyncio.gather(*map(pipeline.call, range(1, 9)))
            return [each.unique().item() for each in answers]

    def main(rank, device):
        if rank:
            return asyncio.run(client())
        options = {"device": device} if place == "cuda" else {"pin_memory": True}
        buffer = torch.zeros(1000, **options)

        def function(number):
            torch.cuda._sleep(10**7)
            return buffer.copy_(torch.full((1000,), number + 0.0, device=device), non_blocking=True)

        return serve("p", function, store)

    worker, caller = gpus.start_ranks(main, 2)
    assert gpus.results([caller]) == [list(range(1, 9))]
    drain(gpus, [worker])


@pytest.mark.virtual
def test_a_kernel_that_fails_after_the_function_has_returned_is_the_stages_error(gpus, store):
    async def client():
        async with connect(store) as pipeline:
            with pytest.raises(StageError, match=r"stage 0 raised .*CUDA error"):
                await pipeline.call(1)
            return await pipeline.call(0)

    def main(rank, device):
        import virtual_gpu

        def function(fails):
            result = torch.ones(1, device=device) if fails else "answered"
            virtual_gpu.set("cuda_failed", fails)
            return result

        return asyncio.run(client()) if rank else serve("p", function, store)

    worker, caller = gpus.start_ranks(main, 2)
    assert gpus.results([caller]) == ["answered"]
    drain(gpus, [worker])


@needs_nccl
def test_a_request_on_a_device_that_its_replica_cannot_use_fails_alone(gpus, store):
    async def client(device):
        async with connect(store, tries=1) as pipeline, pipeline.session() as session:
            await session.call(0)
            calls = map(pipeline.call, [torch.ones(1, device=device), -1])
            error, *others = await asyncio.gather(*calls, return_exceptions=True)
            others.append(await session.call(-2))
        assert isinstance(error, StageError)
        assert "NCCL, which the receiver cannot use" in str(error)
        return others

    def main(rank, device):
        return asyncio.run(client(device)) if rank else serve("p", abs, store, transport="host")

    worker, caller = gpus.start_ranks(main, 2)
    assert gpus.results([caller]) == [[1, 2]]
    drain(gpus, [worker])


@needs_nccl
@pytest.mark.parametrize("made", ["before", "by the function"])
def test_a_result_whose_kernels_were_aborted_is_never_an_answer(gpus, store, made):
    """The follower dies after the function has returned, so the function sees no error."""
    address, returned = free_address(), Flags()
    follower, spare, client = 1, 2, 3

    async def call(device):
        async with connect(store) as pipeline:
            return [(await pipeline.call(torch.ones(1, device=device))).item() for _ in range(2)]

    def main(rank, device):
        if rank == client:
            return asyncio.run(call(device))
        if rank == spare:
            returned.wait()
            return serve("p", lambda tensor: tensor * 2, store)

        @functools.cache
        def group():
            warm(world := mw.create_world("tp", rank, 2, address), device)
            dist.all_reduce(torch.ones(1, device=device), group=world.group)
            torch.cuda.synchronize()
            return world.group

        if rank == follower or made == "before":
            group()
        if rank == follower:
            returned.wait()
            die()

        def function(tensor):
            result = functional.all_reduce(tensor, "sum", group()) + 0
            returned.set()
            return result

        return serve("p", function, store)

    members = gpus.start_ranks(main, 4)
    assert gpus.results([members[client]]) == [[2, 2]]
    drain(gpus, [members[spare]])


@needs_nccl
def test_a_worker_ends_though_a_results_kernel_waits_behind_a_receive(gpus, store):
    address, ended = free_address(), Flags()

    async def client():
        async with connect(store) as pipeline:
            call = asyncio.create_task(pipeline.call(None))
            await until_set(ended, 0)
            call.cancel()

    def main(rank, device):
        warm(gate := mw.create_world("gate", rank, 2, address), device)
        if rank == 1:
            asyncio.run(client())
            return bool(until(lambda: gate.error or gate.departed))

        def function(_):
            dist.recv(tensor := torch.zeros(1, device=device), group=gate.group, group_src=1)
            os.kill(os.getpid(), signal.SIGTERM)
            return tensor + 1

        serve("p", function, store, drain_timeout=0.2)
        ended.set()
        # A thread that still waited for the kernel would hold up Python's exit.
        left = [thread.name for thread in threading.enumerate() if "mw-serve" in thread.name]
        gate.abort()
        return left

    assert gpus.results(gpus.start_ranks(main, 2)[:1]) == [[]]


@needs_nccl
def test_a_kernel_that_never_ends_is_a_hang_though_the_function_has_returned(gpus, store):
    address, ended = free_address(), Flags()

    async def client():
        async with connect(store) as pipeline:
            call = asyncio.create_task(pipeline.call(None))
            await until_set(ended, 0)
            call.cancel()

    def main(rank, device):
        warm(gate := mw.create_world("gate", rank, 2, address), device)
        if rank == 1:
            asyncio.run(client())
            return until(lambda: bool(gate.error or gate.departed))

        def function(_):
            dist.recv(tensor := torch.zeros(1, device=device), group=gate.group, group_src=1)
            return tensor + 1

        with pytest.raises(TimeoutError, match="hang_timeout of 2 s"):
            serve("p", function, store, hang_timeout=2)
        ended.set()
        return gate.abort()

    gpus.results(gpus.start_ranks(main, 2)[::-1])
