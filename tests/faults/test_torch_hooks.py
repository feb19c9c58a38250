"""Torch's own APIs for shrinking and reconfiguring a group, and its abort hooks."""

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Flags, broken_by, client_of, die, results, until

since_2_14 = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "reconfigure"), reason="torch has these from 2.14 on"
)


def gathered(value, group=None):
    values = torch.empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_into_tensor(values, torch.tensor([value]), group)
    return values.tolist()


@pytest.mark.parametrize("flags", [0, 1])
def test_shrink_group_needs_no_majority(cluster, flags):
    address, ready, have_died = cluster.start_store(), Flags(5), Flags()

    def main(rank):
        dist.init_process_group("multiworld", store=client_of(address), rank=rank, world_size=5)
        world = mw.world_of()
        ready.barrier(rank)
        if rank in (0, 1, 3):
            die()
        have_died.wait()  # A victim that died late would write the world's record to the store.
        until(lambda: world.error)
        old, group = dist.group.WORLD, dist.shrink_group([0, 1, 3], shrink_flags=flags)
        # A sharded model may still hold the old group.
        with pytest.raises(ValueError, match="has been shrunk"):
            old.allreduce([torch.ones(1)])
        assert mw.world_of() is world
        assert (world.group, world.epoch, world.error) == (group, 1, None)
        assert gathered(rank) == [2, 4]
        done.barrier(world.rank)
        world.abort()
        world.regroup()
        assert gathered(rank) == [2, 4]
        dist.destroy_process_group()
        return world.rank, mw.worlds()

    done = Flags(2)
    members = cluster.start_ranks(main, 5)
    for rank in 0, 1, 3:
        members[rank].status()
    have_died.set()
    assert results([members[2], members[4]]) == [(0, []), (1, [])]
    keys = cluster.start(lambda: client_of(address).list_keys()).result()
    assert not [key for key in keys if "multiworld/world/" in key]


def test_shrink_group_leaves_out_a_live_member_of_a_subgroup(cluster):
    address = cluster.start_store()

    def main(rank):
        dist.init_process_group("multiworld", store=client_of(address), rank=rank, world_size=3)
        group = dist.new_group()
        with pytest.raises(ValueError, match=r"use world\.regroup"):
            dist.shrink_group([(rank + 1) % 3], mw.create_world("own", rank, 3, address).group)
        dist.barrier(group)
        dist.barrier()
        if rank == 1:
            outcome = broken_by(dist.barrier, group).cause
        else:
            outcome = gathered(rank, dist.shrink_group([1], group))
        dist.barrier()
        return outcome

    assert cluster.run_ranks(main, 3) == [[0, 2], "left", [0, 2]]


def test_members_that_shrink_to_different_lists_are_told_and_their_group_follows(cluster):
    address, ready, failed = cluster.start_store(), Flags(4), Flags(2)

    def main(rank):
        options = mw.Options(heartbeat_timeout=1)
        store = client_of(address)
        dist.init_process_group(
            "multiworld", store=store, rank=rank, world_size=4, pg_options=options
        )
        world = mw.world_of()
        ready.barrier(rank)
        if rank >= 2:
            die()
        with pytest.raises(mw.RegroupError, match="was not reconfigured"):
            dist.shrink_group([[2, 3], [3]][rank])
        failed.barrier(rank)
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(world.size))
        return dist.get_world_size(), world.error.cause

    first, second = results(cluster.start_ranks(main, 4)[:2])
    assert (first, second[0]) == ((2, "mismatch"), 3)


@since_2_14
@pytest.mark.parametrize("collection", [list, set])
def test_reconfigure_creates_shrinks_and_grows(cluster, collection):
    address = cluster.start_store()
    rounds = [(2, 0, 1), (1, 2), (3, 1, 2)]

    def main(name):
        store = client_of(address)
        dist.init_process_group(
            "multiworld", store=store, rank=name % 3, world_size=3, enable_reconfigure=True
        )
        assert "until it is reconfigured" in str(broken_by(dist.barrier))
        seen = []
        for uuid, members in enumerate(rounds):
            if name not in members:
                continue
            store.set(f"{uuid}/{name}", dist._get_reconfigure_handle())
            handles = collection(store.get(f"{uuid}/{each}").decode() for each in members)
            dist._reconfigure(uuid, handles).wait()
            everyone = gathered(name)
            assert everyone[dist.get_rank()] == name
            assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(members)))
            seen.append(everyone if collection is list else sorted(everyone, key=members.index))
            passed[uuid].barrier(members.index(name))
            if name == 0:
                die()
        return seen

    passed = [Flags(len(members)) for members in rounds]
    expected = [list(members) for members in rounds]
    assert results(cluster.start_ranks(main, 4)[1:]) == [expected, expected, expected[2:]]


@since_2_14
def test_reconfigure_refuses_bad_handles_and_stays_healthy(cluster):
    def main(world):
        own = dist._get_reconfigure_handle(world.group)
        for handles, why in ([own, "zz"], "handle 1"), ([own, own], "twice"), ([], "this member"):
            with pytest.raises(ValueError, match=why):
                dist._reconfigure(7, handles, world.group)
        return gathered(world.epoch, world.group)

    assert cluster.run_world(main, 2) == [[0, 0]] * 2


@since_2_14
def test_abort_hooks_run_once_per_broken_epoch(cluster):
    def main(world):
        calls = []
        world.group.register_abort_hook(1, lambda: calls.append("kept"))
        world.group.register_abort_hook(2, lambda: calls.append("dropped"))
        world.abort()
        until(lambda: len(calls) == 2)
        world.group.unregister_abort_hook(2)
        world.regroup()
        world.on_broken(lambda error: calls.append(error.epoch))
        world.abort()
        until(lambda: 1 in calls)
        return calls

    assert cluster.run_world(main, 1) == [["kept", "dropped", "kept", 1]]


@since_2_14
def test_reconfigure_does_not_link_members_that_order_the_handles_differently(cluster):
    def main(world):
        handles = [None, None]
        dist.all_gather_object(handles, dist._get_reconfigure_handle(world.group), world.group)
        shared.barrier(rank := world.rank)
        with pytest.raises(mw.RegroupError, match="another list of members"):
            dist._reconfigure(7, handles[::-1] if rank else handles, world.group)
        failed.barrier(rank)

    shared, failed = Flags(2), Flags(2)
    cluster.run_world(main, 2)
