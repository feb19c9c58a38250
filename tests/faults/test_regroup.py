"""Worlds that shrink and grow in place."""

import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    Flags,
    blame,
    broken_by,
    client_of,
    die,
    free_address,
    freeze,
    resources,
    results,
    until,
)


def roll(world):
    """Everyone's process id by rank, by way of the world's group."""
    pids = torch.empty(dist.get_world_size(world.group), dtype=torch.int64)
    dist.all_gather_into_tensor(pids, torch.tensor([os.getpid()]), world.group)
    assert (world.group.rank(), world.group.size()) == (world.rank, world.size)
    assert pids[world.rank] == os.getpid()
    return pids.tolist()


def pids(members):
    return [member.process.pid for member in members]


def recover(world, **options):
    until(lambda: world.error)
    world.regroup(**options)
    return roll(world)


@pytest.fixture(params=["store", "majority"])
def meeting(request, cluster):
    return {"store": cluster.start_store(), "arbiter": request.param, "heartbeat_timeout": 1}


@pytest.mark.parametrize("end", [die, freeze])
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_keep_their_order_and_their_objects(cluster, meeting, transport, victim, end):
    ready = Flags(4)

    def main(rank):
        world = mw.create_world("w", rank, 4, transport=transport, **meeting)
        group, before, broken = world.group, world.members, []
        world.on_broken(broken.append)
        ready.meet(rank)
        if rank == victim:
            end()
        assert broken_by(dist.barrier, group).ranks == (victim,)
        world.regroup()
        assert (world.epoch, world.error, world.departed) == (1, None, ())
        assert world.group is group
        assert world.members == before[:victim] + before[victim + 1 :]
        assert dist.get_process_group_ranks(group) == [0, 1, 2]
        dist.broadcast(tensor := torch.tensor([rank]), src=2, group=group)
        assert tensor == 3
        assert [error.epoch for error in until(lambda: broken)] == [0]
        return roll(world)

    survivors = cluster.start_ranks(main, 4)
    del survivors[victim]
    assert results(survivors) == [pids(survivors)] * 3


def test_the_survivors_of_the_stores_host_need_no_outside_process(cluster):
    def main(world):
        for size in (5, 4, 3):
            if world.rank == 0:
                flags[size].wait(*range(1, size))
                die()
            flags[size].set(world.rank)
            everyone = recover(world)
        return world.epoch, everyone

    flags = {size: Flags(size) for size in (5, 4, 3)}
    survivors = cluster.start_world(main, 5)[3:]
    assert results(survivors) == [(3, pids(survivors))] * 2


@pytest.mark.parametrize("store", ["file", "standalone"])
def test_with_an_outside_store_any_number_may_die(cluster, tmp_path, store):
    address, ready = f"file://{tmp_path}/store", Flags(6)
    if store == "standalone":
        address = cluster.start_store()
        cluster.start(lambda: client_of(address).set("multiworld/standalone", "1")).result()

    def main(rank):
        world = mw.create_world("w", rank, 6, address)
        ready.set(rank)
        ready.wait()
        if rank != 4:
            time.sleep(60)
        killed.wait()
        return recover(world)

    killed = Flags()
    members = cluster.start_ranks(main, 6)
    ready.wait()
    survivor = members.pop(4)
    for member in members:
        member.kill()
    killed.set()
    assert survivor.result() == pids([survivor])


@pytest.mark.parametrize(
    ("size", "dead", "regroups"), [(4, (1, 3), True), (4, (0, 3), False), (3, (1, 2), False)]
)
def test_the_majority_is_counted_over_the_whole_old_view(cluster, size, dead, regroups):
    ready, killed, done = Flags(size), Flags(), Flags(size)

    def main(world):
        rank = world.rank
        ready.set(rank)
        killed.wait()
        if regroups:
            return len(recover(world))
        with pytest.raises(mw.RegroupError, match=f"no majority of its {size} members"):
            world.regroup()
        done.set(rank)
        done.wait(*(other for other in range(size) if other not in dead))
        return world.epoch

    members = cluster.start_world(main, size)
    ready.wait()
    for rank in dead:
        members[rank].kill()
    killed.set()
    survivors = [member for rank, member in enumerate(members) if rank not in dead]
    assert results(survivors) == [2 if regroups else 0] * len(survivors)


def test_leavers_cost_the_others_neither_an_error_nor_their_majority(cluster):
    ready = Flags(5)

    def main(world):
        broken = []
        world.on_broken(broken.append)
        ready.meet(world.rank)
        if world.rank < 3:
            return world.destroy()
        until(lambda: len(world.departed) == 3)
        world.regroup()
        return len(roll(world)), broken

    assert cluster.run_world(main, 5)[3:] == [(2, [])] * 2


def test_regrouping_for_nothing_keeps_the_epoch_and_its_messages(cluster, meeting):
    def main(rank):
        world = mw.create_world("w", rank, 3, **meeting)
        dist.send(torch.tensor([rank]), (rank + 1) % 3, world.group)
        for _ in range(50):
            world.regroup()
        dist.recv(tensor := torch.tensor([-1]), (rank - 1) % 3, world.group)
        dist.barrier(world.group)
        return world.epoch, tensor.item()

    assert cluster.run_ranks(main, 3) == [(0, 2), (0, 0), (0, 1)]


def test_nothing_of_an_old_epoch_reaches_a_new_one(cluster, transport):
    def main(world):
        peer, group, stale = 1 - world.rank, world.group, torch.zeros(1)
        dist.send(torch.tensor([1.0]), peer, group)
        pending = dist.irecv(stale, peer, group, tag=7)
        sent.meet(world.rank)
        world.abort()
        world.regroup()
        for tag in (0, 7):
            dist.send(torch.tensor([2.0]), peer, group, tag)
            dist.recv(tensor := torch.zeros(1), peer, group, tag)
            assert tensor == 2
        return broken_by(pending.wait).epoch, stale.item(), world.epoch

    sent = Flags(2)
    assert cluster.run_world(main, 2, transport=transport) == [(0, 0, 1)] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_paused_member_is_evicted_and_joins_as_new(cluster, meeting, victim):
    ready, regrouped = Flags(3), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, **meeting)
        old_id = world.members[rank]
        ready.meet(rank)
        if rank == victim:
            freeze()
            with pytest.raises(mw.EvictedError, match="without this member"):
                world.regroup()
            world = mw.join_world("w", meeting["store"])
            assert old_id not in world.members
        else:
            assert len(recover(world)) == 2
            regrouped.set()
            until(lambda: world.waiting == 1)
            world.regroup()
        return world.epoch, world.waiting, roll(world)

    members = cluster.start_ranks(main, 3)
    regrouped.wait()
    members[victim].signal(signal.SIGCONT)
    members.append(members.pop(victim))
    assert results(members) == [(2, 0, pids(members))] * 3


@pytest.mark.parametrize("hung", [0, 2])
def test_a_member_whose_program_hangs_drops_out_at_the_deadline(cluster, meeting, hung):
    done = Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, **meeting)
        if rank == hung:
            until(lambda: world.error)
            with pytest.raises(mw.EvictedError):
                world.regroup()
            done.set()
            return mw.worlds()
        callers.meet(rank - (rank > hung))
        world.regroup(timeout=1)
        size = len(roll(world))
        done.wait()
        return size

    callers = Flags(2)
    assert cluster.run_ranks(main, 3) == [[] if rank == hung else 2 for rank in range(3)]


def test_min_size_is_respected_until_a_newcomer_makes_it_up(cluster, meeting):
    ready, refused = Flags(3), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 3, min_size=3, **meeting)
        ready.meet(rank)
        if rank == 2:
            die()
        until(lambda: world.error)
        with pytest.raises(mw.RegroupError, match=r"too few members: . remain and min_size is 3"):
            world.regroup(timeout=0.5)
        refused.meet(rank)
        return recover(world)

    members = cluster.start_ranks(main, 3)[:2]
    refused.wait()
    members.append(cluster.start(lambda: roll(mw.join_world("w", meeting["store"]))))
    assert results(members) == [pids(members)] * 3


def test_a_lost_store_stops_the_store_arbiter_and_nothing_else(cluster):
    address, flags = cluster.start_store(), Flags(3)

    def main(rank):
        world = mw.create_world("w", rank, 2, address, arbiter="store")
        flags.meet(rank)
        world.regroup()
        assert len(roll(world)) == 2
        passed.meet(rank)
        world.abort()
        with pytest.raises(mw.RegroupError, match="no store"):
            world.regroup()
        failed.meet(rank)
        with pytest.raises(mw.RegroupError, match="lost the world's record"):
            world.regroup()
        done.meet(rank)

    passed, failed, done = Flags(2), Flags(3), Flags(2)
    members = cluster.start_ranks(main, 2)
    flags.wait(0, 1)
    cluster.store.kill()
    flags.set(2)
    failed.wait(0, 1)
    cluster.start_store(address)
    failed.set(2)
    results(members)


def test_a_majority_announces_itself_to_a_store_that_is_back(cluster):
    address, ready, regrouped = free_address(), Flags(3), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, address)
        ready.meet(rank)
        if rank == 0:
            die()
        recover(world)
        regrouped.set()
        until(lambda: world.waiting)
        world.regroup()
        return roll(world)

    members = cluster.start_ranks(main, 3)
    regrouped.wait()
    members.pop(0).status()
    members.append(cluster.start(lambda: roll(mw.join_world("w", address))))
    cluster.start_store(address)
    assert results(members) == [pids(members)] * 3


def test_every_replica_runs_the_same_line(cluster):
    address = cluster.start_store()

    def main(size):
        world = mw.join_world("w", address, initial_size=3)
        while world.size < size:
            until(lambda: world.waiting)
            world.regroup()
        return roll(world)

    # Twice: the second time the record is of a world whose members are all dead.
    stale = [cluster.start(main, 99) for _ in range(3)]
    cluster.start(
        lambda: until(lambda: len(client_of(address).get("multiworld/world/w")) > 99)
    ).result()
    for member in stale:
        member.kill()
    members = [cluster.start(main, 7) for _ in range(7)]
    first, *others = results(members)
    assert sorted(first) == sorted(pids(members))
    assert all(other == first for other in others)


def test_join_world_says_why_it_failed_and_hosts_nothing(cluster):
    address, done = cluster.start_store(), Flags()

    def complaint(store, **options):
        with pytest.raises(mw.JoinError) as caught:
            mw.join_world("w", store, join_timeout=0.5, **options)
        return str(caught.value)

    def newcomer():
        assert "no store answers" in complaint(free_address(), initial_size=1)
        assert "no live world of this name" in complaint(address)
        assert "ranks 1 and 2 never came" in complaint(address, initial_size=3)
        founding.set()
        founded.wait()
        assert "has another secret" in complaint(address)
        assert "must call regroup()" in complaint(address, secret="s")
        done.set()

    def member():
        founding.wait()
        world = mw.join_world("w", address, initial_size=1, secret="s")
        founded.set()
        done.wait()
        until(lambda: world.waiting == 0)
        world.regroup()
        return world.size

    founding, founded = Flags(), Flags()
    assert results([cluster.start(newcomer), cluster.start(member)])[1] == 1


def test_epochs_leave_no_keys_descriptors_or_threads_behind(cluster, meeting):
    def main(rank):
        world = mw.create_world("w", rank, 3, **meeting)
        store = client_of(meeting["store"])
        for epoch in range(60):
            world.abort()
            world.regroup()
            linked[epoch].meet(rank)
            assert (world.epoch, len(roll(world))) == (epoch + 1, 3)
            if epoch == 10:
                before, keys = resources(), store.num_keys()
            rolled[epoch].meet(rank)
        assert store.num_keys() == keys
        # The lines to a peer are two descriptors, which may not both have been open before.
        until(lambda: all(now <= before[kind] + 2 for kind, now in resources().items()))
        finished.meet(rank)

    linked, rolled, finished = (
        [Flags(3) for _ in range(60)],
        [Flags(3) for _ in range(60)],
        Flags(3),
    )
    cluster.run_ranks(main, 3)


def test_ctrl_c_and_destroy_end_a_regroup(cluster):
    done = Flags()

    def main(world):
        if world.rank == 1:
            return done.wait()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            world.regroup()
        assert (world.epoch, world.error) == (0, None)
        threading.Timer(0.2, world.destroy).start()
        for _ in range(2):
            with pytest.raises(mw.RegroupError, match="has left"):
                world.regroup()
        return done.set()

    cluster.run_world(main, 2)


@pytest.mark.parametrize("seed", range(3))
def test_failures_during_regroups_never_give_two_views(cluster, meeting, tmp_path, seed):
    """Members regroup without pause while conveners, others and newcomers are killed or stopped."""
    chance = random.Random(seed)

    def main():
        with (tmp_path / str(os.getpid())).open("w", buffering=1) as log:
            while True:
                try:
                    with mw.join_world("w", initial_size=5, **meeting) as world:
                        carry_on(world, log)
                except (mw.EvictedError, mw.JoinError):
                    continue

    def carry_on(world, log):
        while True:
            print(world.epoch, *world.members, file=log)
            try:
                tensor = torch.tensor([1, world.epoch])
                dist.all_reduce(tensor, group=world.group)
                assert tensor.tolist() == [world.size, world.size * world.epoch]
                world.abort()
            except mw.BrokenWorldError:
                pass
            world.regroup()

    def holders(count):
        """Waits until that many live members have logged a new epoch of that size."""
        logs = [tmp_path / str(member.process.pid) for member in members]
        sizes = {log: log.stat().st_size if log.exists() else 0 for log in logs}

        def has_moved_on(log):
            lines = log.read_text()[sizes[log] :].splitlines() if log.exists() else []
            return any(len(line.split()) == count + 1 for line in lines)

        until(lambda: all(map(has_moved_on, logs)))

    members = [cluster.start(main) for _ in range(5)]
    for _ in range(5):
        holders(5)
        victim = members.pop(chance.choice([0, 0, 1, 4]))
        members.append(cluster.start(main))
        time.sleep(chance.random() * 0.02)
        if chance.random() < 0.3:
            victim.signal(signal.SIGSTOP)
            holders(5)
        victim.kill()
    holders(5)

    views = {}
    for log in tmp_path.iterdir():
        for epoch, *view in map(str.split, log.read_text().splitlines()[:-1]):
            assert views.setdefault(epoch, view) == view
    assert len(views) > 10


def test_the_default_group_follows_and_so_do_its_subgroups(cluster, tmp_path):
    ready = Flags(4)

    def main(rank):
        dist.init_process_group("multiworld", f"file://{tmp_path}/store", rank=rank, world_size=4)
        pair, trio = dist.new_group([2, 3]), dist.new_group([0, 1, 3])
        own = rank in (0, 3) and mw.create_world("own", int(rank == 0), 2, f"file://{tmp_path}/own")
        ready.meet(rank)
        if rank == 1:
            die()
        assert blame(broken_by(dist.barrier)) == ("exited", (1,))
        mw.world_of().regroup()
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1, 2]
        dist.all_reduce(mean := torch.tensor([float(rank)]), dist.ReduceOp.AVG)
        assert mean == 5 / 3
        if rank >= 2:
            assert (dist.get_rank(pair), dist.get_process_group_ranks(pair)) == (rank - 2, [1, 2])
            dist.broadcast(tensor := torch.tensor([rank]), src=2, group=pair)
            assert tensor == 3
        if own:
            assert dist.get_rank(own.group) == own.rank
            mw.world_of(trio).regroup()
            assert dist.get_process_group_ranks(trio) == [0, 2]
            dist.broadcast(tensor := torch.tensor([rank]), src=2, group=trio)
            assert tensor == 3
        dist.barrier(dist.new_group())
        return dist.get_rank(), dist.get_world_size()

    members = cluster.start_ranks(main, 4)
    assert results([members[0], *members[2:]]) == [(0, 3), (1, 3), (2, 3)]


def test_a_fake_world_recovers_from_its_abort(cluster):
    def main():
        world = mw.create_world("dry", 3, 64, None, transport="fake")
        members = world.members
        world.abort()
        world.regroup()
        dist.barrier(world.group)
        return world.epoch, world.rank, world.error, world.members == members

    assert cluster.start(main).result() == (1, 3, None, True)
