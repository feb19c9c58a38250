"""Tensors of one call that share memory: the result is right, or the call is refused."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import broken_by


def exchange(world, *pairs):
    """Runs a batch with the other rank. Each pair is isend or irecv, and a tensor."""
    peer = 1 - world.rank
    batch = [dist.P2POp(call, tensor, group=world.group, group_peer=peer) for call, tensor in pairs]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_tensor_that_is_listed_twice_is_reduced_once(cluster, stride):
    def main(world):
        tied, other = torch.full((4,), 1.0 + world.rank)[::stride], torch.ones(3)
        earlier = dist.all_reduce(tied, group=world.group, async_op=True)
        world.group.allreduce_coalesced([tied, other, tied, tied]).wait()
        earlier.wait()
        assert tied.eq(6).all()
        assert other.eq(2).all()

        # Only rank 0 lists one tensor twice, and rank 1 needs its contribution to both sums.
        first = torch.full((4,), 1.0 + world.rank)[::stride]
        second = first if world.rank == 0 else first * 10
        world.group.allreduce_coalesced([first, second]).wait()
        return first[0].item(), second[0].item()

    assert cluster.run_world(main, 2) == [(21, 21), (3, 21)]


def test_a_fake_world_reduces_a_repeated_tensor_once_too():
    with mw.create_world("fake", 0, 3, None, transport="fake") as world:
        world.group.allreduce_coalesced([tied := torch.ones(2), tied]).wait()
    assert tied.tolist() == [3, 3]


def test_overlapping_outputs_are_refused_and_harm_nothing(cluster):
    def main(world):
        group, data, two = world.group, torch.arange(8.0), torch.ones(2)
        calls = [
            lambda: group.allreduce_coalesced([data[:4], data[3:]]),
            lambda: group.allreduce_coalesced([data[::2], data[::3]]),
            lambda: group.allreduce([data, data]),
            lambda: dist.all_gather([data[:2], data[1:3]], two, group),
            lambda: dist.all_to_all([data[:2]] * 2, [two, two], group),
            lambda: dist.gather(two, [data[:2]] * 2, group=group, group_dst=world.rank),
            lambda: group.allgather_into_tensor_coalesced([data[:4], data[4:]], [two, data[:2]]),
            lambda: dist.recv(data.unfold(0, 3, 2), group=group, group_src=1 - world.rank),
            lambda: exchange(
                world, (dist.isend, two), (dist.irecv, data[:2]), (dist.irecv, data[1:3])
            ),
        ]
        for call in calls:
            with pytest.raises(ValueError, match="share memory"):
                call()
        assert data.tolist() == list(range(8))
        # The refused batch has sent nothing, and has left no receive pending.
        exchange(world, (dist.isend, torch.full((2,), 5.0 + world.rank)), (dist.irecv, two))
        return two[0].item(), world.error

    assert cluster.run_world(main, 2) == [(6, None), (5, None)]


def test_views_that_only_interleave_are_accepted(cluster):
    def main(world):
        matrix = torch.full((3, 4), 1.0 + world.rank)
        world.group.allreduce_coalesced([matrix[:, 0], matrix[:, 1:3]]).wait()
        assert matrix[0].tolist() == [3, 3, 3, 1 + world.rank]
        dist.all_gather([matrix[:, 0], matrix[:, 1]], matrix[:, 3], world.group)
        exchange(world, (dist.isend, matrix[:, 3]), (dist.irecv, matrix[:, 2]))
        return matrix.unique(dim=0).tolist()

    assert cluster.run_world(main, 2) == [[[1, 2, 2, 1]], [[1, 2, 1, 2]]]


def test_exactly_the_views_that_share_a_byte_are_refused():
    generator = random.Random(0)
    memory = torch.zeros(4096, dtype=torch.uint8)

    def any_view():
        shape = [generator.randint(1, 4) for _ in range(generator.randint(1, 3))]
        strides = [generator.randint(1, 14) for _ in shape]
        dtype = generator.choice([torch.uint8, torch.int16, torch.int64])
        return memory.view(dtype).as_strided(shape, strides, generator.randint(0, 6))

    def bytes_of(view):
        starts = torch.arange(len(memory))[:: view.itemsize].contiguous()
        used = starts.as_strided(view.shape, view.stride(), view.storage_offset()).flatten()
        return [start + byte for start in used.tolist() for byte in range(view.itemsize)]

    def is_refused(call, *arguments):
        try:
            call(*arguments).wait()
        except ValueError:
            return True
        return False

    def main(world):
        outcomes = set()
        for _ in range(2000):
            first, second = any_view(), any_view()
            if first.data_ptr() != second.data_ptr():  # Otherwise it may be one tensor, twice.
                shared = bool({*bytes_of(first)} & {*bytes_of(second)})
                # Torch's Python layer refuses mixed dtypes, so call the backend directly.
                assert is_refused(world._backend.allreduce_coalesced, [first, second]) == shared
                outcomes.add(shared)
            repeats = len({*bytes_of(first)}) < first.numel() * first.itemsize
            assert is_refused(world.group.allgather, [[first]], [first.clone()]) == repeats
        return outcomes

    assert mw.testing.run_ranks(main, 1) == [{False, True}]


@pytest.mark.parametrize("count", [4, 1 << 20])
def test_a_batch_sends_what_a_tensor_held_before_its_receive(cluster, transport, count):
    def main(world):
        own = torch.arange(count + 1.0) + 7 * world.rank
        theirs = torch.arange(count + 1.0) + 7 * (1 - world.rank)
        exchange(world, (dist.isend, data := own.clone()), (dist.irecv, data))
        assert data.equal(theirs)
        exchange(world, (dist.irecv, data := own.clone()), (dist.isend, data))
        assert data.equal(theirs)
        exchange(world, (dist.irecv, (data := own.clone())[1:]), (dist.isend, data[:-1]))
        assert data[1:].equal(theirs[:-1])

    cluster.run_world(main, 2, transport=transport)


def test_a_transfer_that_is_waited_for_inside_its_batch_starts(cluster):
    def main(world):
        data = torch.tensor([world.rank])
        with dist._coalescing_manager(world.group, torch.device("cpu")):
            if world.rank == 0:
                dist.recv(data, group=world.group, group_src=1)
            else:
                dist.send(data, group=world.group, group_dst=0)
            return data.item()

    assert cluster.run_world(main, 2) == [1, 1]


@pytest.mark.parametrize("same_thread", [True, False])
def test_a_batch_stays_in_the_epoch_that_opened_it(cluster, same_thread):
    """Rank 1 leaves while rank 0 has a batch open, and rank 2 becomes rank 1."""

    def main(world):
        def send(value):
            return dist.isend(torch.tensor([value]), group=world.group, group_dst=1)

        cpu, data = torch.device("cpu"), torch.zeros(1)
        dist.barrier(world.group)
        if world.rank == 1:
            return world.destroy()
        if world.rank == 0:
            world.group._start_coalescing(cpu)
            send(1.0)
        with ThreadPoolExecutor() as pool:
            while world.size == 3:
                world.regroup() if same_thread else pool.submit(world.regroup).result()
        if world.rank == 0:
            if same_thread:
                assert broken_by(world.group._end_coalescing(cpu).wait).epoch == 0
            else:
                assert broken_by(send, 1.0).epoch == 0
            dist.send(torch.tensor([2.0]), group=world.group, group_dst=1)
        else:
            dist.recv(data, group=world.group, group_src=0)
        return data.item()

    assert cluster.run_world(main, 3) == [0, None, 2]


def test_a_batch_that_an_exception_left_open_ends_with_its_epoch(cluster):
    def main(world):
        with (
            contextlib.suppress(KeyError),
            dist._coalescing_manager(world.group, torch.device("cpu")),
        ):
            raise KeyError
        world.abort()
        world.regroup()
        dist.all_reduce(data := torch.ones(1), group=world.group)
        return data.item()

    assert cluster.run_world(main, 2) == [2, 2]


def test_a_collective_in_a_batch_does_not_change_what_an_earlier_send_carries(cluster):
    def main(world):
        group, peer, cpu = world.group, 1 - world.rank, torch.device("cpu")
        sent, received = torch.tensor([world.rank + 1]), torch.tensor([0])
        with dist._coalescing_manager(group, cpu):
            dist.isend(sent, group=group, group_dst=peer)
            dist.irecv(received, group=group, group_src=peer)
            dist.broadcast(sent, group=group, group_src=0)
        world.synchronize()
        group._start_coalescing(cpu)
        dist.irecv(received, group=group, group_src=peer)
        with pytest.raises(ValueError, match="share memory"):
            dist.broadcast(received, group=group, group_src=0)
        return sent.item(), received.item()

    assert cluster.run_world(main, 2) == [(1, 2), (1, 1)]
