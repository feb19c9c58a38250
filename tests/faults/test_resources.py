"""Resource usage grows neither with the number of worlds nor with the size of a tensor."""

import signal
import threading
import time

import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, broken_by, client_of, die, free_address, memory, resources, until


def test_500_worlds_leave_nothing_behind(cluster):
    address, warm_up, total = free_address(), 40, 500

    def talk(world):
        dist.all_reduce(torch.ones(100), group=world.group)
        (dist.send if world.rank else dist.recv)(torch.ones(100), 1 - world.rank, world.group)

    def join(number, rank):
        transport = "tcp" if number % 4 < 2 else "auto"
        return mw.create_world(f"w{number}", rank, 2, address, transport=transport)

    def peer(first):
        with join(first, 1) as world:
            talk(world)
        world = join(first + 1, 1)
        talk(world)
        dist.recv(torch.empty(1), 0, world.group)
        die()

    def main():
        anchor = mw.create_world("anchor", 0, 1, address)
        store = client_of(address)
        kept = []
        for number in range(total):
            if number == warm_up:
                before, used, keys = resources(), memory(), store.num_keys()
            world = join(number, 0)
            talk(world)
            if number % 2:
                pending = dist.irecv(torch.empty(1), 1, world.group)
                dist.send(torch.ones(1), 1, world.group)
                kept += [pending, broken_by(pending.wait)]
            kept += [world, world.group]
            world.destroy()
        until(lambda: all(now <= before[kind] for kind, now in resources().items()))
        assert store.num_keys() <= keys
        assert mw.worlds() == [anchor]
        return (memory() - used) / (total - warm_up)

    hub = cluster.start(main)
    for first in range(0, total, 2):
        assert cluster.start(peer, first).status() == -signal.SIGKILL
    assert hub.result() < 24 * 1024  # Allows for the objects in `kept`.


def test_idle_worlds_add_no_thread_or_descriptor_and_use_no_cpu(cluster):
    address, counted = free_address(), Flags(2)

    def main(rank):
        first = mw.create_world("first", rank, 2, address)
        dist.barrier(first.group)
        before = resources()
        for number in range(200):
            mw.create_world(f"w{number}", rank, 2, address)
        until(lambda: all(now <= before[kind] for kind, now in resources().items()))
        counted.barrier(rank)

        receives = [dist.irecv(torch.empty(1), 1 - rank, first.group) for _ in range(100)]
        threading.Thread(target=receives[0].wait).start()
        time.sleep(0.3)
        start = time.process_time()
        time.sleep(2)
        used = time.process_time() - start
        for _ in receives:
            dist.send(torch.ones(1), 1 - rank, first.group)
        assert all(work.wait() for work in receives)
        return used

    # A spinning thread would use whole seconds.
    assert max(cluster.run_ranks(main, 2)) < 0.2


def test_a_tensor_past_2_gib_starves_no_heartbeat_and_no_other_world(cluster, transport):
    address, count = free_address(), 2**31 + 7

    def main(rank):
        big, small = (
            mw.create_world(name, rank, 2, address, transport=transport, heartbeat_timeout=2)
            for name in ("big", "small")
        )
        pattern = (torch.arange(2**20 + 1) % 127).to(torch.uint8)
        tensor = torch.empty(count, dtype=torch.uint8)
        pieces = tensor.split(len(pattern))
        if rank == 0:
            for piece in pieces:
                piece.copy_(pattern[: len(piece)])

        (dist.recv if rank else dist.send)(tensor, 1 - rank, big.group)
        finished = dist.all_reduce(tensor, group=big.group, async_op=True).get_future()
        rounds, done = 0, 0
        while done != 2:
            dist.all_reduce(done := torch.tensor([int(finished.done())]), group=small.group)
            rounds += 1
        finished.wait()
        assert all(torch.equal(piece, 2 * pattern[: len(piece)]) for piece in pieces)
        return rounds

    assert min(cluster.run_ranks(main, 2, hang_timeout=240)) > 10
