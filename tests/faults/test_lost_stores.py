"""Stores that are lost while their worlds run, and that come back empty."""

import logging
import resource

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from harness import Flags, client_of, die, resources, results, until
from regrouping import gather_pids, pids, recover

RECORD = "multiworld/world/w"


@pytest.mark.parametrize(
    ("arbiter", "meaning"),
    [("store", "it cannot regroup"), ("majority", "can regroup, but nobody")],
)
def test_a_world_warns_of_a_lost_store_and_outlives_its_restart(cluster, caplog, arbiter, meaning):
    address, ready, warned, back = cluster.start_store(), Flags(3), Flags(), Flags()
    shrunk = Flags(3)
    caplog.set_level(logging.INFO, "multiworld")

    def main(rank):
        world = mw.create_world("w", rank, 3, address, arbiter=arbiter)
        ready.set(rank)
        if rank == 0:
            until(lambda: caplog.messages)
            warned.set()
            until(lambda: len(caplog.messages) > 1)
            assert [each.levelname for each in caplog.records] == ["WARNING", "INFO"]
            assert caplog.messages[0].startswith(f"world 'w' lost its store at {address}. ")
            assert meaning in caplog.messages[0]
            assert caplog.messages[1] == f"world 'w' has its record in the store at {address} again"
            back.set()
            die()
        recover(world)
        shrunk.set(rank)
        until(lambda: world.waiting)
        world.regroup()
        return gather_pids(world)

    def newcomer():
        shrunk.wait(1, 2)
        return gather_pids(mw.join_world("w", address))

    members = cluster.start_ranks(main, 3)
    ready.wait()
    cluster.store.kill()
    warned.wait()
    cluster.start_store(address)
    back.wait()
    members.pop(0).status()
    members.append(cluster.start(newcomer))
    assert results(members) == [pids(members)] * 3


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "leaves"])
def test_only_a_member_that_dies_keeps_a_lost_record_from_coming_back(cluster, caplog, dies):
    address, ready, lost, restarted = cluster.start_store(), Flags(3), Flags(), Flags()
    done = Flags(2)
    reason = "rank 2 ended without confirming the record"

    def main(rank):
        world = mw.create_world("w", rank, 3, address, arbiter="store")
        ready.barrier(rank)
        lost.wait()
        if rank == 2:
            return die() if dies else world.destroy()
        restarted.wait()
        until(lambda: world.error or world.departed)
        if dies:
            with pytest.raises(mw.RegroupError, match=f"cannot be put back: {reason}"):
                world.regroup()
            until(lambda: rank != 0 or f"and so cannot regroup: {reason}" in caplog.text)
            assert not client_of(address).check([RECORD])
        else:
            world.regroup()
        done.barrier(rank)
        return world.epoch

    members = cluster.start_ranks(main, 3)
    ready.wait()
    cluster.store.kill()
    lost.set()
    members.pop().status()
    cluster.start_store(address)
    restarted.set()
    assert results(members) == [0 if dies else 1] * 2


def test_a_record_that_may_have_held_the_next_view_is_not_put_back(cluster):
    class ForgetfulStore(dist.Store):
        """Once it is armed, it fails after the next write, and then has no keys."""

        def __init__(self):
            super().__init__()
            self.inner, self.armed = dist.HashStore(), False

        def compare_set(self, key, expected, desired):
            value = self.inner.compare_set(key, expected, desired)
            if self.armed and (C.describe_record(value) or {}).get("epoch") == 1:
                self.inner, self.armed = dist.HashStore(), False
                raise RuntimeError("the reply was lost")
            return value

    def main():
        store = ForgetfulStore()
        world = mw.create_world("w", 0, 1, store, arbiter="store")
        store.armed = True
        world.abort()
        with pytest.raises(mw.RegroupError, match="the reply was lost"):
            world.regroup()
        with pytest.raises(mw.RegroupError, match="rank 0 proposed a view that the store may have"):
            world.regroup()
        keys = store.inner.num_keys()
        world.destroy()
        resources()
        return keys

    assert cluster.start(main).result() == 0


def test_a_regroup_puts_the_record_back_into_a_file_that_was_deleted(cluster, tmp_path):
    path, formed, deleted = tmp_path / "store", Flags(2), Flags()

    def main(rank):
        world = mw.create_world("w", rank, 2, f"file://{path}")
        resources()
        formed.set(rank)
        deleted.wait()
        world.abort()
        world.regroup()
        return world.epoch, gather_pids(world)

    members = cluster.start_ranks(main, 2)
    formed.wait()
    path.unlink()
    deleted.set()
    assert results(members) == [(1, pids(members))] * 2


def test_many_worlds_are_warned_and_restored_with_few_descriptors(cluster, caplog):
    address, count, ready, warned = cluster.start_store(), 200, Flags(), Flags()
    caplog.set_level(logging.INFO, "multiworld")

    def count_lines(text):
        return sum(text in line for line in caplog.messages)

    def main():
        for number in range(count):
            mw.create_world(f"w{number}", 0, 1, address, arbiter=("store", "majority")[number % 2])
        limit = resources()["descriptors"] + count // 4
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        ready.set()
        # With one check per second, either wait would count as a hang.
        until(lambda: count_lines("lost its store") == count)
        warned.set()
        until(lambda: count_lines("has its record in") == count)
        return len(caplog.messages), len(client_of(address).list_keys())

    member = cluster.start(main)
    ready.wait()
    cluster.store.kill()
    warned.wait()
    cluster.start_store(address)
    assert member.result() == (2 * count, count)


def test_a_record_that_vanishes_between_two_checks_is_warned_of(cluster, caplog):
    address = cluster.start_store()

    def main():
        mw.create_world("w", 0, 1, address, arbiter="store")
        resources()
        store = client_of(address)
        record = store.get(RECORD)
        store.delete_key(RECORD)
        until(lambda: store.compare_set(RECORD, "none", "none") == record)
        return until(lambda: caplog.messages)[0]

    line = cluster.start(main).result()
    assert line.startswith(f"world 'w' lost its record in the store at {address}. ")
