"""Stores that are lost while their worlds run, and that come back empty."""

import contextlib
import fcntl
import logging
import resource
import threading
import time

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from harness import Flags, client_of, die, resources, results, until
from networks.sockets import connections, segments_sent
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


@pytest.mark.parametrize("arbiter", ["store", "majority"])
def test_idle_worlds_warn_of_a_deleted_file_and_put_their_records_back(
    cluster, caplog, tmp_path, arbiter
):
    path, names = tmp_path / "store", ["a", "b", "c"]

    def main():
        for name in names:
            mw.create_world(name, 0, 1, f"file://{path}", arbiter=arbiter)
        resources()
        path.unlink()
        until(lambda: caplog.text.count(" again") >= 2 * len(names))
        warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
        keys = mw.connect_store(f"file://{path}").list_keys()
        return sorted(line.partition(". ")[0] for line in warnings), sorted(keys)

    caplog.set_level(logging.INFO, "multiworld")
    assert cluster.start(main).result() == (
        [f"world '{name}' lost its record in the store at {path}" for name in names],
        [f"multiworld/world/{name}" for name in names],
    )


def test_the_check_of_an_unchanged_file_takes_no_lock(cluster, caplog, tmp_path):
    """The lock stays on the deleted file, so a check that waited for it would see no loss."""
    path = tmp_path / "store"

    def main():
        mw.create_world("w", 0, 1, f"file://{path}")
        resources()
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(1.5)  # A check starts meanwhile, unless this process is stalled.
            path.unlink()
            return until(lambda: caplog.messages)[0]

    assert "lost its record in the store" in cluster.start(main).result()


def test_a_lost_tcp_store_object_is_warned_of_while_the_program_waits_on_it(cluster, caplog):
    address, formed = cluster.start_store(), Flags()

    def wait_on(store):
        with contextlib.suppress(dist.DistError):
            store.wait(["never"])

    def main():
        store = client_of(address)
        mw.create_world("w", 0, 1, dist.PrefixStore("job", store))
        resources()
        threading.Thread(target=wait_on, args=(store,), daemon=True).start()
        formed.set()
        return until(lambda: caplog.messages)[0]

    member = cluster.start(main)
    formed.wait()
    cluster.store.kill()
    line = member.result()
    assert line.startswith(f"world 'w' lost its store at {address} (a TCPStore object). ")
    assert "give the world the store's address" in line


def test_a_store_of_the_users_own_is_warned_of_and_restored(cluster, caplog):
    class OwnStore(dist.Store):
        inner = dist.HashStore()

        def compare_set(self, key, expected, desired):
            if self.inner is None:
                raise ConnectionError("it is down")
            return self.inner.compare_set(key, expected, desired)

    def main():
        store = OwnStore()
        with mw.create_world("w", 0, 1, store):
            resources()
            store.inner = None
            line = until(lambda: caplog.messages)[0]
            store.inner = dist.HashStore()
            until(lambda: store.inner.check([RECORD]))
        resources()
        return line

    assert "lost its store at 0x" in cluster.start(main).result()


@pytest.mark.parametrize("open_store", [str, client_of], ids=["address", "object"])
def test_the_checks_of_all_worlds_share_one_lasting_connection(cluster, open_store):
    address = cluster.start_store()

    def segments_by_connection():
        port = int(address.rpartition(":")[2])
        return {
            ends: segments_sent(each) for ends, each in connections().items() if ends[1] == port
        }

    def main():
        store = open_store(address)
        others = segments_by_connection().keys()
        for number in range(20):
            mw.create_world(f"w{number}", 0, 1, store)
        resources()
        (ends,) = until(lambda: len(new := segments_by_connection().keys() - others) == 1 and new)
        before = segments_by_connection()[ends]
        until(lambda: segments_by_connection()[ends] >= before + 4)

    cluster.start(main).result()
