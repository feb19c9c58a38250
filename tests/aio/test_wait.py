"""`mw.wait` and `mw.create_world_async`."""

import asyncio
import concurrent.futures
import contextlib
import random
import signal
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, blame, die, free_address, freeze, resources, results, until


def irecv(world, tensor, tag=0):
    return dist.irecv(tensor, group=world.group, group_src=1 - world.rank, tag=tag)


def isend(world, tensor, tag=0):
    return dist.isend(tensor, group=world.group, group_dst=1 - world.rank, tag=tag)


def test_every_kind_of_work(cluster, run, transport):
    async def main(world):
        total = torch.ones(2**19)
        await mw.wait(dist.all_reduce(total, group=world.group, async_op=True))
        assert total.eq(2).all()

        grid = torch.full((64, 8), float(world.rank))
        await mw.wait((isend if world.rank else irecv)(world, grid[:, 3]))
        assert grid.sum() == (512 if world.rank else 64)

        out, into = torch.tensor([world.rank]), torch.tensor([-1])
        pair = [
            dist.P2POp(start, tensor, group=world.group, group_peer=1 - world.rank)
            for start, tensor in [(dist.isend, out), (dist.irecv, into)]
        ]
        await asyncio.gather(*map(mw.wait, dist.batch_isend_irecv(pair)))
        assert into.item() == 1 - world.rank

        sparse = torch.eye(3).to_sparse()
        await mw.wait(dist.all_reduce(sparse, group=world.group, async_op=True))
        assert torch.equal(sparse.to_dense(), 2 * torch.eye(3))

        work = dist.barrier(world.group, async_op=True)
        await asyncio.gather(asyncio.create_task(mw.wait(work)), mw.wait(work))

    cluster.run_world(lambda world: run(main(world)), 2, transport=transport)


def test_work_that_is_done_does_not_yield_and_bad_arguments_are_named(cluster):
    def main():
        world = mw.create_world("dry", 1, 4, None, transport="fake")
        with pytest.raises(StopIteration):
            mw.wait(dist.all_reduce(torch.ones(1), group=world.group, async_op=True)).send(None)
        with pytest.raises(TypeError, match="async_op=True, not None"):
            mw.wait(dist.all_reduce(torch.ones(1), group=world.group))

    cluster.start(main).result()


def test_idle_waits_need_no_thread_and_leave_the_loop_asleep(cluster):
    posted = Flags()

    async def main(world):
        tensors = [torch.tensor([tag if world.rank else -1]) for tag in range(100)]
        await mw.wait((isend if world.rank else irecv)(world, torch.zeros(1)))
        if world.rank == 1:
            posted.wait()
            return await asyncio.gather(*(mw.wait(isend(world, t, t.item())) for t in tensors))
        threads = resources()["threads"]
        waits = asyncio.gather(*(mw.wait(irecv(world, t, tag)) for tag, t in enumerate(tensors)))
        await asyncio.sleep(0.05)
        start = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - start < 0.05
        assert resources()["threads"] <= threads
        posted.set()
        await waits
        assert [tensor.item() for tensor in tensors] == list(range(100))
        return None

    cluster.run_world(lambda world: asyncio.run(main(world)), 2)


def test_many_loops_at_once_and_in_sequence_leak_nothing(cluster, run):
    def main(world):
        async def echo(tag):
            for number in range(10):
                tensor = torch.tensor([number if world.rank else -1])
                for start in (isend, irecv) if world.rank else (irecv, isend):
                    await mw.wait(start(world, tensor, tag))
                assert tensor.item() == number

        def wave():
            with concurrent.futures.ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda tag: run(echo(tag)), range(4)))
            dist.barrier(world.group)
            return resources()["descriptors"]

        first = wave()
        assert [wave() for _ in range(3)] == [first] * 3
        dist.barrier(world.group)

    cluster.run_world(main, 2)


def test_a_death_ends_the_wait(cluster, run):
    waiting = Flags()

    async def main(world):
        if world.rank == 1:
            waiting.wait()
            die()
        asyncio.get_running_loop().call_soon(waiting.set)
        with pytest.raises(mw.BrokenWorldError) as caught:
            await mw.wait(irecv(world, torch.zeros(1)))
        return blame(caught.value)

    assert cluster.start_world(lambda world: run(main(world)), 2)[0].result() == ("exited", (1,))


async def by_wait_for(wait, delay):
    await asyncio.wait_for(wait, delay)


async def by_cancel(wait, delay):
    task = asyncio.create_task(wait)
    if delay:
        await asyncio.sleep(delay)
    task.cancel()
    await task


async def by_timeout(wait, delay):
    async with asyncio.timeout(delay):
        await wait
    await asyncio.sleep(0)  # No cancellation may be left over.
    assert asyncio.current_task().cancelling() == 0


CANCELLERS = [by_wait_for, by_cancel] + [by_timeout] * (sys.version_info >= (3, 11))


@pytest.mark.parametrize("cancel", CANCELLERS)
@pytest.mark.parametrize("size", [1, 2**19])
def test_receives_that_are_cancelled_at_any_moment_lose_nothing(cluster, cancel, size):
    was_cancelled = Flags()

    async def main(world):
        rng, abandoned = random.Random(world.rank), []
        for number in range(60):
            if world.rank == 1:
                was_cancelled.wait()  # Otherwise a late receiver might never have to wait.
                time.sleep(rng.choice([0, 0.001, 0.003]))
                isend(world, torch.full((size,), number)).wait()
                continue
            while True:
                tensor = torch.full((size,), -1)
                try:
                    await cancel(mw.wait(irecv(world, tensor)), rng.choice([0, 1e-4, 1e-3]))
                    break
                except (asyncio.TimeoutError, asyncio.CancelledError):
                    abandoned = [*abandoned[-10:], tensor]
                    was_cancelled.set()
            assert tensor.eq(number).all()
            assert all(each[0] == each[-1] == -1 for each in abandoned)
        dist.barrier(world.group)
        return len(abandoned)

    assert cluster.run_world(lambda world: asyncio.run(main(world)), 2)[0] > 0


def test_a_message_that_has_begun_to_arrive_is_delivered_and_then_the_task_is_cancelled(cluster):
    cancelled = Flags(2)

    async def main(world):
        tensor, received = torch.full((2**20,), world.rank), []
        dist.all_reduce(torch.ones(1), group=world.group)
        if world.rank == 1:
            isend(world, torch.ones(1), 1).wait()
            work = isend(world, tensor)
            isend(world, torch.ones(1), 1).wait()
            freeze()
            return work.wait()

        async def consume():
            await mw.wait(irecv(world, tensor))
            received.append(tensor.sum().item())
            await asyncio.Event().wait()

        for _ in range(2):
            irecv(world, torch.ones(1), 1).wait()
        cancelled.wait(1)
        task = asyncio.create_task(consume())
        await asyncio.sleep(0)
        for _ in range(2):
            task.cancel()
            assert not (await asyncio.wait([task], timeout=0.02))[0]
        cancelled.set(0)
        await asyncio.wait([task])
        return task.cancelled(), received

    receiver, sender = cluster.start_world(lambda world: asyncio.run(main(world)), 2)
    sender.wait_until_frozen()
    cancelled.set(1)
    cancelled.wait(0)
    sender.signal(signal.SIGCONT)
    assert results([receiver, sender])[0] == (True, [2**20])


def test_other_work_goes_on_when_its_wait_is_cancelled(cluster):
    was_cancelled = Flags()

    async def main(world):
        if world.rank == 1:
            was_cancelled.wait()
        tensor = torch.ones(1)
        work = dist.all_reduce(tensor, group=world.group, async_op=True)
        if world.rank == 0:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(mw.wait(work), 0.01)
            was_cancelled.set()
        await mw.wait(work)
        return tensor.item()

    assert cluster.run_world(lambda world: asyncio.run(main(world)), 2) == [2, 2]


def test_more_joins_at_once_than_the_executor_has_threads(cluster, run):
    address = free_address()

    async def main(rank):
        names = [f"w{number}" for number in range(40)][:: -1 if rank else 1]
        worlds = await asyncio.gather(*(mw.create_world_async(n, rank, 2, address) for n in names))
        assert [mw.get_world(name) for name in names] == worlds
        barriers = [dist.barrier(world.group, async_op=True) for world in worlds]
        await asyncio.gather(*map(mw.wait, barriers))

    cluster.run_ranks(lambda rank: run(main(rank)), 2)


def test_a_cancelled_join_frees_its_name_and_port(cluster, run):
    address = free_address()
    host, port = address.split(":")

    async def main():
        for size, delay in [(2, 0), (2, 0.001), (2, 0.1)] + [(1, n / 2000) for n in range(8)]:
            join = asyncio.create_task(mw.create_world_async("w", 0, size, address))
            await asyncio.sleep(delay)
            join.cancel()
            await asyncio.sleep(0)
            join.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                (await join).destroy()
            assert mw.worlds() == []
            socket.create_server((host, int(port))).close()
        until(lambda: threading.active_count() == 1)
        return (await mw.create_world_async("w", 0, 1, address)).size

    assert cluster.start(lambda: run(main())).result() == 1


def test_a_join_raises_what_create_world_does_and_may_be_unlisted(cluster):
    address = free_address()

    async def main():
        with pytest.raises(ValueError, match="rank must be 0 to 1"):
            await mw.create_world_async("w", 2, 2, address)
        with pytest.raises(TypeError, match="heartbeat"):
            await mw.create_world_async("w", 0, 2, address, heartbeat=1)
        with pytest.raises(mw.JoinError, match="rank 1 never came"):
            await mw.create_world_async("w", 0, 2, address, join_timeout=0.1)
        with pytest.raises(ConnectionError, match=address):
            mw.connect_store(address)

        joins = [mw.create_world_async("w", rank, 2, address, listed=False) for rank in (0, 1)]
        ends = await asyncio.gather(*joins)
        assert mw.worlds() == []
        await mw.Channel(ends[0], 1).send("hello")
        assert await mw.Channel(ends[1], 0).recv() == "hello"
        assert mw.connect_store(address).check(["multiworld/world/w"])

    cluster.start(lambda: asyncio.run(main())).result()
