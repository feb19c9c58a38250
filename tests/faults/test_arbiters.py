"""Which failures each arbiter survives, and which world owns a name."""

import logging
import os
import signal
import time

import pytest

import multiworld as mw
from multiworld._extension import C

from harness import (
    HANG_TIMEOUT,
    Flags,
    client_of,
    die,
    free_address,
    freeze,
    resources,
    results,
    until,
)
from regrouping import gather_pids, pids, recover


def test_a_world_regroups_after_the_member_that_hosts_the_store_dies(cluster):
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


def test_members_that_leave_cause_no_error_and_no_loss_of_majority(cluster):
    ready = Flags(5)

    def main(world):
        broken = []
        world.on_broken(broken.append)
        ready.barrier(world.rank)
        if world.rank < 3:
            return world.destroy()
        until(lambda: len(world.departed) == 3)
        world.regroup()
        return len(gather_pids(world)), broken

    assert cluster.run_world(main, 5)[3:] == [(2, [])] * 2


def test_a_lost_store_stops_the_store_arbiter_until_it_is_back(cluster):
    address, flags = cluster.start_store(), Flags(3)

    def main(rank):
        world = mw.create_world("w", rank, 2, address, arbiter="store")
        flags.barrier(rank)
        world.regroup()
        assert len(gather_pids(world)) == 2
        passed.barrier(rank)
        world.abort()
        with pytest.raises(mw.RegroupError, match="no store"):
            world.regroup()
        failed.barrier(rank)
        world.regroup()
        assert (world.epoch, len(gather_pids(world))) == (1, 2)
        done.barrier(rank)

    passed, failed, done = Flags(2), Flags(3), Flags(2)
    members = cluster.start_ranks(main, 2)
    flags.wait(0, 1)
    cluster.store.kill()
    flags.set(2)
    failed.wait(0, 1)
    cluster.start_store(address)
    failed.set(2)
    results(members)


def test_a_majority_republishes_its_record_when_the_store_is_back(cluster):
    address, ready, regrouped = free_address(), Flags(3), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, address)
        ready.barrier(rank)
        if rank == 0:
            die()
        recover(world)
        regrouped.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    members = cluster.start_ranks(main, 3)
    regrouped.wait()
    members.pop(0).status()
    members.append(cluster.start(lambda: gather_pids(mw.join_world("w", address))))
    cluster.start_store(address)
    assert results(members) == [pids(members)] * 3


def await_record(cluster, address, state, size):
    """Waits until the store has world "w" in that state, and of that size."""

    def is_there(store):
        # A compare_set on the missing key wakes this get, which then returns no bytes.
        record = C.describe_record(store.get("multiworld/world/w"))
        return record and (record["state"], len(record["members"])) == (state, size)

    def wait():
        store = client_of(address)
        until(lambda: is_there(store))

    cluster.start(wait).result()


@pytest.mark.parametrize("arbiter", ["store", "majority"])
def test_a_world_takes_its_name_back_from_a_newcomer_that_found_the_store_empty(cluster, arbiter):
    address, created = cluster.start_store(), Flags()

    def join(initial_size):
        return mw.join_world("w", address, initial_size=initial_size, arbiter=arbiter)

    def member():
        world = join(1)
        created.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    members = [cluster.start(member)]
    created.wait()
    members[0].signal(signal.SIGSTOP)
    cluster.store.kill()
    cluster.start_store(address)
    members.append(cluster.start(lambda: gather_pids(join(3))))
    await_record(cluster, address, "forming", 1)
    members[0].signal(signal.SIGCONT)
    assert results(members) == [pids(members)] * 2


def test_a_broken_majority_republishes_its_record_though_its_two_lowest_ranks_are_dead(cluster):
    address, ready, killed = free_address(), Flags(5), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 5, address, min_size=4)
        ready.set(rank)
        killed.wait()
        return recover(world)

    members = cluster.start_ranks(main, 5)
    ready.wait()
    for _ in range(2):
        members.pop(0).kill()
    killed.set()
    cluster.start_store(address)
    members.append(cluster.start(lambda: gather_pids(mw.join_world("w", address))))
    assert results(members) == [pids(members)] * 4


def test_a_member_that_admits_its_successor_and_leaves_hands_over_the_name(cluster):
    address, join_requested, frozen, left = cluster.start_store(), Flags(), Flags(), Flags()

    def member():
        world = mw.join_world("w", address, initial_size=1, arbiter="majority")
        until(lambda: world.waiting)
        join_requested.set()
        frozen.wait()
        time.sleep(1.5)  # Its periodic store call now blocks, ahead of the new record.
        world.regroup()
        world.destroy()
        left.set()
        time.sleep(HANG_TIMEOUT)

    def successor():
        # A store that is passed as an object is never polled.
        mw.join_world("w", client_of(address))
        time.sleep(HANG_TIMEOUT)

    cluster.start(member)
    cluster.start(successor)
    join_requested.wait()
    cluster.store.signal(signal.SIGSTOP)
    frozen.set()
    left.wait()
    cluster.store.signal(signal.SIGCONT)
    await_record(cluster, address, "formed", 2)


def test_a_member_whose_name_was_taken_while_it_was_frozen_is_evicted(cluster):
    address, taken = cluster.start_store(), Flags()

    def join():
        return mw.join_world("w", address, initial_size=1, heartbeat_timeout=1)

    def frozen_member():
        world = join()
        freeze()
        world.abort()
        with pytest.raises(mw.EvictedError, match="taken the name"):
            world.regroup()
        return gather_pids(join())

    def new_owner():
        world = join()
        taken.set()
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    members = [cluster.start(frozen_member)]
    members[0].wait_until_frozen()
    members.insert(0, cluster.start(new_owner))
    taken.wait()
    members[1].signal(signal.SIGCONT)
    assert results(members) == [pids(members)] * 2


def test_a_world_that_has_lost_its_name_does_not_take_it_back_from_an_empty_store(cluster, caplog):
    address, warned, ended = cluster.start_store(), Flags(), Flags()

    def old():
        world = mw.join_world("w", address, initial_size=1)
        resources()
        freeze()
        until(lambda: "another has taken its name" in caplog.text)
        warned.set()
        ended.wait()
        world.abort()
        with pytest.raises(mw.EvictedError, match="taken the name"):
            world.regroup()

    def new():
        with mw.join_world("w", address, initial_size=1, heartbeat_timeout=0.25):
            resources()
            os.kill(member.process.pid, signal.SIGCONT)
            warned.wait()
        until(lambda: not client_of(address).check(["multiworld/world/w"]))

    member = cluster.start(old)
    member.wait_until_frozen()
    cluster.start(new).result()
    ended.set()
    member.result()


def test_a_process_that_was_silent_is_heard_once_it_resumes(cluster):
    address, taken = cluster.start_store(), Flags()

    def old():
        worlds = [mw.join_world(name, address, initial_size=1) for name in ("taken", "w")]
        resources()
        freeze()
        until(lambda: worlds[1].waiting)
        worlds[1].regroup()
        return gather_pids(worlds[1])

    def new():
        mw.create_world("taken", 0, 1, address, heartbeat_timeout=0.25)
        time.sleep(
            3
        )  # From now on, a join with this timeout would not dial the old process itself.
        taken.set()
        return gather_pids(mw.join_world("w", address, heartbeat_timeout=3))

    members = [cluster.start(old)]
    members[0].wait_until_frozen()
    members.append(cluster.start(new))
    taken.wait()
    members[0].signal(signal.SIGCONT)
    assert results(members) == [pids(members)] * 2


def test_a_joiner_stops_waiting_for_silent_members_once_their_record_is_gone(cluster, caplog):
    address, waiting = cluster.start_store(), Flags()
    caplog.set_level(logging.INFO, "multiworld")

    def old():
        mw.create_world("w", 0, 1, address)
        resources()
        freeze()

    def main(rank):
        if rank == 0:
            waiting.wait()
            client_of(address).delete_key("multiworld/world/w")
        else:
            logging.getLogger("multiworld").addFilter(lambda _: waiting.set())  # "still joining"
        return gather_pids(mw.create_world("w", rank, 2, address, heartbeat_timeout=3600))

    cluster.start(old).wait_until_frozen()
    members = cluster.start_ranks(main, 2)
    assert results(members) == [pids(members)] * 2


def test_a_view_that_only_the_store_knows_keeps_no_newcomer_out(cluster):
    """A store may apply a write whose reply is lost. The old epoch then goes on."""
    address, ready = cluster.start_store(), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 2, address, arbiter="store")
        if rank == 0:
            store, key = client_of(address), "multiworld/world/w"
            until(lambda: store.get(key)[2] == 1)  # The record's state is "formed".
            # Byte 20 is the low byte of the record's epoch.
            store.set(key, store.get(key)[:20] + b"\x01" + store.get(key)[21:])
        ready.set(rank)
        while world.size < 3:
            until(lambda: world.rank != 0 or world.waiting)
            gather_pids(world)
            world.regroup()
        return gather_pids(world)

    members = cluster.start_ranks(main, 2)
    ready.wait()
    members.append(cluster.start(lambda: gather_pids(mw.join_world("w", address))))
    assert results(members) == [pids(members)] * 3
