"""Collectives among real processes on several pretended hosts."""

import hashlib
import itertools
import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import multiworld as mw

from faults.calls import CALLS
from harness import Flags, blame, broken_by, die, free_address, memory, results, until

pytestmark = pytest.mark.slow

SMALL, MEDIUM = 3, 20_011  # Elements per rank.


@pytest.fixture
def start_world(cluster, pretend_host):
    """Runs `function(world)` in each member, on the host that `hosts` gives for its rank."""

    def start(function, hosts):
        address = free_address()

        def main(rank):
            pretend_host(hosts[rank])
            with mw.create_world("w", rank, len(hosts), address) as world:
                return function(world)

        return cluster.start_ranks(main, len(hosts))

    return start


def input_of(rank, count, dtype):
    """Values that 16 bits hold exactly, and whose sums only float32 does."""
    return ((torch.arange(count) * (2 * rank + 3) % 251) << rank % 3).to(dtype)


def check_collectives(group, count, dtype=torch.float32, op=ReduceOp.SUM, uneven=False):
    rank, size = group.rank(), group.size()
    counts = [count * (peer % 3) if uneven else count for peer in range(size)]
    inputs = [input_of(peer, sum(counts), dtype) for peer in range(size)]
    total = sum(each.float() for each in inputs)
    reduced = (total / size if op == ReduceOp.AVG else total).to(dtype)
    root = count % size

    dist.all_reduce(data := inputs[rank].clone(), op, group)
    assert torch.equal(data, reduced)
    dist.reduce(data := inputs[rank].clone(), op=op, group=group, group_dst=root)
    assert torch.equal(data, reduced if rank == root else inputs[rank])
    dist.broadcast(data := inputs[rank].clone(), group=group, group_src=root)
    assert torch.equal(data, inputs[root])
    dist.barrier(group)

    gathered = torch.cat([each.split(counts)[peer] for peer, each in enumerate(inputs)])
    for in_place in False, True:
        blocks = list((data := inputs[rank].clone()).split(counts))
        dist.all_gather(blocks, blocks[rank] if in_place else blocks[rank].clone(), group)
        assert torch.equal(data, gathered)
        blocks = list(inputs[rank].clone().split(counts))
        output = blocks[rank] if in_place else torch.empty_like(blocks[rank])
        dist.reduce_scatter(output, blocks, op, group)
        assert torch.equal(output, reduced.split(counts)[rank])


def remote_peers(world):
    return {peer for peer, kind in world.stats()["transports"].items() if kind == "tcp"}


@pytest.mark.parametrize(
    ("hosts", "links_between_hosts"),
    [
        ((0, 0, 0, 1), [(0, 3)]),
        ((0, 1, 1, 0, 1), [(0, 1), (2, 3)]),
        # The ring, and the pairs of recursive doubling.
        ((0, 1, 2, 3, 4), [(0, 1), (1, 2), (2, 3), (3, 4), (0, 4), (0, 2), (1, 3)]),
    ],
    ids=["3+1", "2+3", "5x1"],
)
def test_results_are_rounded_once_and_take_few_links(start_world, hosts, links_between_hosts):
    def main(world):
        for count, uneven in itertools.product([0, SMALL, MEDIUM], [False, True]):
            check_collectives(world.group, count, torch.bfloat16, ReduceOp.AVG, uneven)
            check_collectives(world.group, count, uneven=uneven)
        check_collectives(world.group, 600_001, torch.float16)  # Several windows of pieces.
        return {tuple(sorted((world.rank, peer))) for peer in remote_peers(world)}

    assert set.union(*results(start_world(main, hosts))) == set(links_between_hosts)


def test_all_ranks_get_the_same_bits_where_the_order_matters(start_world):
    def main(world):
        torch.manual_seed(world.rank)
        digest = hashlib.sha256()
        for count, op in itertools.product([100, 300_000], [ReduceOp.SUM, ReduceOp.MAX]):
            data = torch.randn(count) * 10.0 ** torch.randint(-8, 8, (count,))
            data[::7] = -0.0 if world.rank % 2 else 0.0
            data[world.rank] = torch.nan
            dist.all_reduce(data, op, world.group)
            digest.update(data.numpy())
        return digest.digest()

    assert len(set(results(start_world(main, (0, 1, 2, 2, 1, 0, 1))))) == 1


def test_extra_memory_does_not_grow_with_the_tensor(start_world):
    def main(world):
        data = torch.ones(2**25, dtype=torch.bfloat16)
        block = data.chunk(world.size)[world.rank]
        check_collectives(world.group, MEDIUM, torch.bfloat16)
        before = memory("VmHWM")
        dist.all_reduce(data, group=world.group)
        dist.reduce_scatter(block, list(data.chunk(world.size)), group=world.group)
        dist.reduce(data, group=world.group, group_dst=1)
        return memory("VmHWM") - before

    assert max(results(start_world(main, (0, 0, 0, 1)))) < 12 * 2**20


def test_each_byte_crosses_the_network_once(make_site):
    site, data = make_site(2, mtu=9000), torch.ones(2**18)
    calls = {
        "all_reduce": (2, lambda group: dist.all_reduce(data, group=group)),
        "all_gather": (1, lambda g: dist.all_gather(list(data.chunk(4)), torch.ones(2**16), g)),
        "reduce_scatter": (
            1,
            lambda g: dist.reduce_scatter(torch.ones(2**16), list(data.chunk(4)), group=g),
        ),
        "broadcast": (1, lambda group: dist.broadcast(data, group=group, group_src=3)),
        "reduce": (1, lambda group: dist.reduce(data, group=group, group_dst=2)),
    }

    def main(rank):
        with mw.create_world("w", rank, 4, site.address(0)) as world:
            for _, call in calls.values():
                call(world.group)
            dist.barrier(world.group)

    results(site.start_ranks(main, [0, 1, 1, 0]))
    least = data.nbytes * sum(directions for directions, _ in calls.values())
    assert least < site.bytes_carried() < 1.15 * least


def test_a_sub_world_has_a_topology_of_its_own(start_world):
    def main(world):
        group = world.mesh("cpu", (2, 3), ("rows", "columns")).get_group("columns")
        for count in SMALL, MEDIUM:
            check_collectives(group, count)
        return remote_peers(mw.world_of(group))

    peers = results(start_world(main, (0, 1, 1, 0, 0, 1)))
    assert peers == [{1}, {0}, set(), {2}, set(), {0}]


@pytest.mark.parametrize("hosts", [(0, 1, 0), (0, 1, 2, 1, 0)], ids=str)
def test_different_calls_fail_on_every_rank(cluster, pretend_host, hosts):
    size = len(hosts)
    rng, address = random.Random(size), free_address()
    pairs = rng.sample(list(itertools.permutations(CALLS, 2)), 30)
    cases = [(usual, odd, rng.randrange(size)) for usual, odd in pairs]

    def main(rank):
        pretend_host(hosts[rank])
        for usual, odd, odd_rank in cases:
            with mw.create_world("w", rank, size, address) as world:
                error = broken_by(CALLS[odd if rank == odd_rank else usual], world.group)
            assert error.cause == "mismatch", error
            assert f"rank {odd_rank} called {odd}" in str(error)
            assert usual in str(error)

    cluster.run_ranks(main, size)


@pytest.mark.parametrize("victim", [0, 3], ids=["a leader", "another rank"])
def test_a_death_in_mid_operation_and_a_regroup_to_uneven_hosts(start_world, victim):
    checked = Flags(4)

    def keep_reducing(world):
        while True:
            dist.all_reduce(data := torch.ones(2**23), group=world.group)
            assert data.min() == data.max() == 4

    def main(world):
        check_collectives(world.group, MEDIUM)
        checked.barrier(world.rank)
        if world.rank == victim:
            before = world.stats()["bytes_received"]
            dist.all_reduce(torch.ones(2**23), group=world.group, async_op=True)
            until(lambda: world.stats()["bytes_received"] > before + 2**20)
            die()
        assert blame(broken_by(keep_reducing, world)) == ("exited", (victim,))
        world.regroup()
        for count in SMALL, MEDIUM:
            check_collectives(world.group, count)
        return remote_peers(world)

    members = start_world(main, (0, 1, 0, 1))
    del members[victim]
    assert results(members) == [{1}, {0}, set()]


def test_a_timeout_blames_the_late_rank_and_not_its_leader(start_world):
    called = Flags(3)

    def main(world):
        dist.barrier(world.group)
        if world.rank == 0:
            called.wait(1, 2)
            world._backend._set_default_timeout(timedelta(seconds=0.2))
        if world.rank != 3:
            dist.barrier(world.group, async_op=True)
            called.set(world.rank)
        return blame(until(lambda: world.error))

    assert results(start_world(main, (0, 1, 0, 1))) == [("timeout", (3,))] * 4
