"""What programs written for pymultiworld 0.2.3 rely on."""

import asyncio
import contextlib
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.communicator import BrokenWorldException, WorldCommunicator
from multiworld.manager import WorldManager

from harness import Flags, die, free_address, free_port, results, until


@pytest.fixture
def port():
    return free_port()


async def joined(rank, size, port, name="w", **arguments):
    manager = WorldManager()
    await manager.initialize_world(name, rank, size, port=port, **arguments)
    return manager, manager.communicator


def start(cluster, main, size):
    return cluster.start_ranks(lambda rank: asyncio.run(main(rank)), size)


@pytest.mark.parametrize("backend", ["gloo", "nccl", "multiworld"])
def test_every_operation_takes_ranks_of_the_world(cluster, backend):
    port, address = free_port(), free_address()

    async def main(outer):
        dist.init_process_group("multiworld", f"tcp://{address}", rank=outer, world_size=3)
        rank = (outer + 1) % 3
        manager, c = await joined(rank, 3, port, "", backend=backend)
        assert isinstance(c, WorldCommunicator)

        def mine():
            return torch.tensor([rank + 1.0])

        def blanks():
            return [torch.zeros(1) for _ in range(3)]

        await c.send(mine(), (rank + 1) % 3)
        await c.recv(tensor := mine(), (rank - 1) % 3)
        assert tensor == (rank - 1) % 3 + 1
        await c.broadcast(tensor := mine(), 1)
        assert tensor == 2
        await c.all_reduce(tensor := mine(), dist.ReduceOp.MAX, "")
        assert tensor == 3
        await c.reduce(tensor := mine(), 2, world_name="")
        assert rank != 2 or tensor == 6
        await c.all_gather(tensors := blanks(), mine())
        assert torch.cat(tensors).tolist() == [1, 2, 3]
        await c.gather(mine(), gathered := blanks() if rank == 0 else None)
        assert rank != 0 or torch.cat(gathered).tolist() == [1, 2, 3]
        await c.scatter(tensor := torch.zeros(1), tensors if rank == 1 else None, src=1)
        assert tensor == mine()
        manager.cleanup()
        assert [world.name for world in mw.worlds()] == ["default_pg"]

    results(start(cluster, main, 3))


def test_many_worlds_at_once_and_one_breaks_alone_while_the_loop_is_blocked(cluster, monkeypatch):
    monkeypatch.setenv("MULTIWORLD_HEARTBEAT_TIMEOUT", "1")
    ports, ready = [[free_port() for _ in range(6)] for _ in range(2)], Flags()

    async def main(process):
        manager, rank = WorldManager(enable_monitor=True), min(process, 1)
        c = manager.communicator
        await asyncio.gather(
            *(
                manager.initialize_world(f"{worker}.{n}", rank, 2, "gloo", "127.0.0.1", port, 30)
                for worker in ([process] if process else [1, 2])
                for n, port in enumerate(ports[worker - 1])
            )
        )
        if process == 2:
            ready.wait()
            die()
        if process == 1:
            time.sleep(1.5)
            return await c.send(torch.ones(1), 0, "1.0")
        assert not c.is_broken("2.3")
        ready.set()
        until(lambda: c.is_broken("2.3"))
        with pytest.raises(BrokenWorldException, match="rank 1 exited"):
            await c.all_reduce(torch.ones(1), world_name="2.3")
        await c.recv(tensor := torch.zeros(1), 1, "1.0")
        until(lambda: c.is_broken("1.5"))  # Its peer has left.
        await manager.initialize_world("2.3", 0, 1, port=ports[1][3])
        return tensor.item(), c.is_broken("2.3")

    assert results(start(cluster, main, 3)[:2]) == [(1, False), None]


def test_removing_a_world_ends_its_receive_and_frees_its_name(cluster, port):
    receiving = Flags(2)

    async def main(rank):
        manager, c = await joined(rank, 2, port)
        with pytest.raises(ValueError, match="already exists"):
            await manager.initialize_world("w", rank, 2, port=port)
        await c.all_reduce(torch.ones(1), world_name="w")
        receive = asyncio.create_task(c.recv(torch.zeros(1), 1 - rank, "w"))
        await asyncio.sleep(0)
        receiving.barrier(rank)
        if rank == 0:
            manager.remove_world("w")
        with pytest.raises(BrokenWorldException):
            await receive
        if rank == 1:
            manager.remove_world("w")

        assert c.is_broken("w")
        assert c.is_broken("never heard of")
        with pytest.raises(BrokenWorldException, match="removed"):
            await c.send(torch.ones(1), 0, "w")
        with pytest.raises(ValueError, match="does not exist"):
            manager.remove_world("w")
        await manager.initialize_world("w", rank, 2, port=port)
        await c.all_reduce(tensor := torch.ones(1), world_name="w")
        return tensor.item()

    assert results(start(cluster, main, 2)) == [2, 2]


def test_a_join_can_be_cancelled_removed_or_time_out(cluster, port):
    async def main(_):
        manager = WorldManager()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(manager.initialize_world("w", 0, 2, port=port), 0.1)
        socket.create_server(("127.0.0.1", port)).close()
        with pytest.raises(mw.JoinError, match="rank 1 never came"):
            await manager.initialize_world("w", 0, 2, port=port, timeout=0.1)
        for arguments, text in [({}, "-1"), ({"port": port, "backend": "mpi"}, "backend must be")]:
            with pytest.raises(ValueError, match=text):
                await manager.initialize_world("w", 0, 2, **arguments)

        join = asyncio.create_task(manager.initialize_world("w", 0, 2, port=port))
        await asyncio.sleep(0.05)
        manager.remove_world("w")
        await manager.initialize_world("w", 0, 1, port=port, timeout=1)
        with pytest.raises(mw.JoinError, match="removed while it formed"):
            await join
        return manager.communicator.is_broken("w")

    assert results(start(cluster, main, 1)) == [False]


def test_the_join_timeout_does_not_bound_a_receive_and_a_cancelled_one_loses_nothing(cluster):
    port, present, cancelled = free_port(), Flags(2), Flags()

    async def main(rank):
        present.barrier(rank)
        _, c = await joined(rank, 2, port, timeout=1)
        if rank == 1:
            cancelled.wait()
            await asyncio.sleep(1.2)  # Longer than the join's timeout.
            return await c.send(torch.ones(1), 0, "w")
        abandoned, tensor = torch.zeros(1), torch.zeros(1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(c.recv(abandoned, 1, "w"), 0.001)
        cancelled.set()
        await c.recv(tensor, None, "w")
        return abandoned.item(), tensor.item()

    assert results(start(cluster, main, 2))[0] == (0, 1)


def test_a_task_whose_calls_never_wait_does_not_starve_the_others(cluster, port):
    async def main(_):
        (_, c), order = await joined(0, 1, port), []

        async def work(name):
            for _ in range(3):
                await c.all_reduce(torch.ones(1), world_name="w")
                order.append(name)

        await asyncio.gather(work("a"), work("b"))
        return "".join(order)

    assert results(start(cluster, main, 1)) == ["ababab"]


def test_a_receiving_task_can_be_cancelled_though_its_messages_never_run_out(cluster, port):
    async def main(rank):
        (_, c), received = await joined(rank, 2, port), []

        async def consume():
            while len(received) < 50:
                await c.recv(tensor := torch.tensor(-1), 1, "w")
                received.append(tensor.item())

        for number in range(50 * rank):
            await c.send(torch.tensor(number), 0, "w")
        await c.all_reduce(torch.ones(1), world_name="w")
        if rank == 0:
            task = asyncio.create_task(consume())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (task.cancelled(), received) == (True, [0])
            await consume()
        return received

    assert results(start(cluster, main, 2))[0] == list(range(50))


def test_a_name_is_free_at_once_however_many_joins_of_it_were_removed(cluster, port):
    async def main(_):
        manager, removed = WorldManager(), []
        for pause in (0.06, 0):
            removed.append(asyncio.create_task(manager.initialize_world("w", 0, 2, port=port)))
            await asyncio.sleep(pause)
            manager.remove_world("w")
        await manager.initialize_world("w", 0, 1, port=port)
        return [type(each) for each in await asyncio.gather(*removed, return_exceptions=True)]

    assert results(start(cluster, main, 1)) == [[mw.JoinError] * 2]


def test_a_broken_world_is_freed_and_its_error_is_kept(cluster, monkeypatch):
    monkeypatch.setenv("MULTIWORLD_MIN_SIZE", "3")  # A manager's worlds must ignore it.
    port, joined_both = free_port(), Flags(2)

    def port_is_free():
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    async def main(rank):
        manager, c = await joined(rank, 2, port)
        joined_both.barrier(rank)
        if rank == 1:
            die()
        until(lambda: not mw.worlds() and port_is_free(), 20)
        assert c.is_broken("w")
        with pytest.raises(BrokenWorldException, match="rank 1 exited"):
            await c.broadcast(torch.ones(1), 0, "w")
        manager.remove_world("w")
        with pytest.raises(ValueError, match="does not exist"):
            manager.remove_world("w")

    start(cluster, main, 2)[0].result()


@pytest.mark.parametrize("caller", ["signal handler", "thread"])
def test_cleanup_from_outside_the_loop_ends_a_pending_join(cluster, caller, port):
    async def main(_):
        manager = WorldManager()
        join = asyncio.create_task(manager.initialize_world("w", 0, 2, port=port, timeout=600))
        await asyncio.sleep(0)
        if caller == "thread":
            threading.Timer(0.1, manager.cleanup).start()
        else:
            signal.signal(signal.SIGALRM, lambda *_: manager.cleanup())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(mw.JoinError, match="removed while it formed"):
            await join

    results(start(cluster, main, 1))
