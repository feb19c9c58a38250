"""Sends and receives."""

import random
import threading

import pytest
import torch
import torch.distributed as dist

from multiworld._extension import C

from harness import Flags, memory, until

SIZES = [0, 1, 1000, 2**18, 2**18 + 1, 2**21]  # In floats, around the limit for eager sends.


def numbered(number, count):
    return torch.arange(count, dtype=torch.float32) + number


def test_tags_match_in_any_order_and_each_tag_keeps_its_order(cluster, transport):
    chance = random.Random(0)
    messages = [(number, chance.randrange(-1, 4), chance.choice(SIZES)) for number in range(60)]

    def main(world):
        group = world.group
        if world.rank == 0:
            works = [dist.isend(numbered(n, size), 1, group, tag) for n, tag, size in messages]
            for work in works:
                work.wait()
            return
        for number, tag, size in sorted(messages, key=lambda message: -message[1]):
            dist.recv(tensor := torch.empty(size), 0, group, tag)
            assert torch.equal(tensor, numbered(number, size))

    cluster.run_world(main, 2, transport=transport)


def test_any_source_names_the_sender(cluster, transport):
    def main(world):
        if world.rank > 0:
            for size in (1, 2**19):
                dist.send(numbered(world.rank, size), 0, world.group, tag=size)
            return None
        sources = []
        for size in (1, 1, 1, 2**19, 2**19, 2**19):
            sources.append(dist.recv(tensor := torch.empty(size), group=world.group, tag=size))
            assert torch.equal(tensor, numbered(sources[-1], size))
        return sorted(sources)

    assert cluster.run_world(main, 4, transport=transport)[0] == [1, 1, 2, 2, 3, 3]


def test_a_batch_may_exchange_with_everyone_and_with_itself(cluster, transport):
    def main(world):
        for size in SIZES:
            inboxes = [torch.empty(size) for _ in range(3)]
            batch = [
                dist.P2POp(op, tensor, group=world.group, group_peer=peer)
                for peer in range(3)
                for op, tensor in (
                    (dist.isend, numbered(10 * world.rank + peer, size)),
                    (dist.irecv, inboxes[peer]),
                )
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            for peer in range(3):
                assert torch.equal(inboxes[peer], numbered(10 * peer + world.rank, size))

    cluster.run_world(main, 3, transport=transport)


def test_messages_and_collectives_do_not_hold_each_other_up(cluster, transport):
    def main(world):
        group, large, small = world.group, torch.ones(2**22), torch.ones(1)
        if world.rank == 0:
            pending = dist.isend(large.clone(), 1, group)
            dist.barrier(group)
            pending.wait()
            pending = dist.all_reduce(large, group=group, async_op=True)
            dist.send(small, 1, group)
            pending.wait()
        else:
            dist.barrier(group)
            dist.recv(large, 0, group)
            dist.recv(small, 0, group)
            dist.all_reduce(large, group=group)
        assert (large == 2).all()

    cluster.run_world(main, 2, transport=transport)


def test_a_sender_waits_once_the_receivers_buffer_is_full(cluster, transport):
    flags = Flags(2)

    def main(world):
        group, count = world.group, 2**16
        if world.rank == 0:
            flags.wait(0)
            works = [dist.isend(numbered(n, count), 1, group) for n in range(400)]
            dist.send(torch.ones(1), 1, group, tag=1)
            assert 0 < sum(work.is_completed() for work in works) <= 16
            flags.set(1)
            return [work.wait() for work in works].count(True)
        before = memory()
        flags.set(0)
        dist.recv(torch.empty(1), 0, group, tag=1)
        assert memory() - before < 16 * 2**20
        flags.wait(1)
        for number in range(400):
            dist.recv(tensor := torch.empty(count), 0, group)
            assert torch.equal(tensor, numbered(number, count))
        return None

    assert cluster.run_world(main, 2, transport=transport)[0] == 400


def test_small_sends_never_need_a_posted_receive_while_the_receiver_keeps_up(cluster, transport):
    def main(world):
        peer, tensor = 1 - world.rank, torch.empty(2**17)
        for number in range(100):
            dist.send(numbered(number, len(tensor)), peer, world.group)
            dist.recv(tensor, peer, world.group)
            assert tensor[0] == number

    cluster.run_world(main, 2, transport=transport)


def test_a_cancelled_receive_drops_no_message(cluster, transport):
    posted = Flags()

    def main(world):
        if world.rank == 0:
            posted.wait()
            for number in range(99):
                dist.send(torch.tensor([number]), 1, world.group)
            return None
        tensors = [torch.tensor([-1]) for _ in range(100)]
        works = [dist.irecv(tensor, 0, world.group) for tensor in tensors]
        assert C.cancel(works[40])
        posted.set()
        until(lambda: all(work.is_completed() for work in works))
        assert not C.cancel(works[0])
        return [tensor.item() for tensor in tensors]

    received = cluster.run_world(main, 2, transport=transport)[1]
    assert received == [*range(40), -1, *range(40, 99)]


def test_threads_share_a_world(cluster, transport):
    def main(world):
        peer, finished = 1 - world.rank, []

        def exchange(tag):
            tensor = torch.zeros(1 + tag * 40_000)
            for turn in range(200):
                if turn % 2 == world.rank:
                    dist.send(tensor + 1, peer, world.group, tag)
                else:
                    dist.recv(tensor, peer, world.group, tag)
                    assert (tensor == turn + 1).all()
            finished.append(tag)

        threads = [threading.Thread(target=exchange, args=(tag,)) for tag in range(4)]
        for thread in threads:
            thread.start()
        for _ in range(200):
            dist.all_reduce(tensor := torch.ones(1000), group=world.group)
            assert (tensor == 2).all()
        for thread in threads:
            thread.join()
        return sorted(finished)

    assert cluster.run_world(main, 2, transport=transport) == [[0, 1, 2, 3]] * 2


def test_the_128_lowest_tags_are_reserved(cluster):
    def main(world):
        group, lowest, data = world.group, -(2**31), torch.ones(1)
        for tag in lowest, lowest + 63, lowest + 64, lowest + 127:
            for start in group.send, group.recv:
                with pytest.raises(ValueError, match=f"tag {tag} is reserved"):
                    start([data], 0, tag)
        group.send([data * 5], 0, lowest + 128).wait()
        group.recv([data], 0, lowest + 128).wait()
        return data.item()

    assert cluster.run_world(main, 1) == [5]
