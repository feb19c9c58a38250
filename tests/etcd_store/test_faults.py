"""Etcd's members die or freeze, and requests and answers are lost."""

import signal
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._etcd import open_store
from multiworld._extension import C

from etcd_store.servers import Etcd, Relay, address_of
from harness import Flags, die, free_address, results, until
from regrouping import gather_pids, pids


@pytest.mark.parametrize(
    ("before", "call", "meanwhile", "result"),
    [
        ("old", ("compare_set", "old", "new"), "later", b"new"),
        ("old", ("compare_set", "old", "new"), "old", b"new"),
        (None, ("compare_set", "", "new"), None, b"new"),
        ("1", ("add", 1), "1", 2),
        ("old", ("set", "new"), "later", None),
        ("old", ("delete_key",), "old", True),
    ],
)
def test_a_write_whose_answer_is_lost_is_applied_once_and_says_so(
    cluster, etcd, prefix, address, before, call, meanwhile, result
):
    def intercept(deliver):
        deliver()
        put(address, meanwhile)

    relay = Relay(cluster, etcd, intercept)

    def main():
        put(address, before)
        relay.armed.set()
        store = mw.connect_store(address_of(relay.endpoints, prefix))
        return getattr(store, call[0])("key", *call[1:]), value_in(store)

    assert cluster.start(main).result() == (result, meanwhile)
    assert relay.fired.is_set()


@pytest.mark.parametrize("rival", [None, "rival"], ids=["won", "lost"])
def test_a_request_that_arrives_after_its_call_has_returned_does_nothing(
    cluster, etcd, prefix, address, rival
):
    def intercept(deliver):
        put(address, rival)
        return deliver

    relay = Relay(cluster, etcd, intercept)

    def main():
        relay.armed.set()
        store = mw.connect_store(address_of(relay.endpoints, prefix))
        assert store.compare_set("key", "", "new").decode() == (rival or "new")
        store.delete_key("key")  # The delayed request's comparison is now true again.
        relay.resume.set()
        relay.resumed.wait()
        return value_in(store)

    assert cluster.start(main).result() is None


def test_a_write_whose_receipt_has_expired_raises(cluster, etcd, prefix, address):
    def intercept(deliver):
        deliver()
        until(revoke_leases)

    def revoke_leases():
        """Returns whether none was left. A revocation may fail during an election."""
        is_current = etcd.ask("kv/range", {"key": "AA=="})  # A member lists what it has applied.
        if not is_current or not (answer := etcd.ask("lease/leases", {})):
            return False
        for lease in answer.get("leases", ()):
            etcd.ask("lease/revoke", lease)
        return not answer.get("leases")

    relay = Relay(cluster, etcd, intercept)

    def main():
        relay.armed.set()
        store = mw.connect_store(address_of(relay.endpoints, prefix))
        with pytest.raises(ConnectionError, match="no longer knows whether it applied a write"):
            store.add("key", 1)
        return store.add("key", 1)

    assert cluster.start(main).result() == 2


def put(address, value):
    store = mw.connect_store(address)
    store.delete_key("key") if value is None else store.set("key", value)


def value_in(store):
    return store.get("key").decode() if store.check(["key"]) else None


def wait_for_record(address):
    """Waits until the root has published the first view, and returns that view's arbiter."""
    store = mw.connect_store(address)
    return until(lambda: C.describe_record(store.get("multiworld/world/w"))["arbiter"])


def test_the_store_is_the_arbiter_even_if_the_world_forms_before_its_root_is_answered(
    cluster, etcd, prefix, address
):
    formed = Flags(2)
    relay = Relay(cluster, etcd, lambda deliver: (deliver(), formed.wait(1)))
    relay.armed.set()

    def main(rank):
        mw.create_world("w", rank, 2, address if rank else address_of(relay.endpoints, prefix))
        formed.set(rank)
        return wait_for_record(address)

    assert cluster.run_ranks(main, 2) == ["store"] * 2


@pytest.mark.parametrize("step", ["read", "write"])
def test_a_late_deletion_spares_the_next_world_of_that_name(cluster, address, monkeypatch, step):
    deleting, replaced, deleted, checked = Flags(), Flags(), Flags(), Flags()

    def leaver():
        store = mw.connect_store(address)
        world = mw.create_world("w", 0, 1, store)
        wait_for_record(address)
        request = getattr(store._keys, step)

        def late_request(*arguments):
            deleting.set()
            replaced.wait()
            return request(*arguments)

        def delete(self, key):
            monkeypatch.setattr(store._keys, step, late_request)
            outcomes.append(self.delete_key(key))
            deleted.set()
            return outcomes[-1]

        outcomes = []
        monkeypatch.setattr(type(store), "deleteKey", delete)
        world.destroy()
        deleted.wait()
        checked.wait()
        return outcomes

    def successor():
        deleting.wait()
        world = mw.create_world("w", 0, 1, address)
        wait_for_record(address)
        replaced.set()
        deleted.wait()
        checked.set()
        assert mw.connect_store(address).check(["multiworld/world/w"])
        world.abort()
        world.regroup()
        return world.epoch

    assert results([cluster.start(leaver), cluster.start(successor)]) == [[False], 1]


@pytest.mark.parametrize("moment", ["before the write", "after the write"])
def test_most_of_a_world_dies_and_etcds_leader_dies_during_the_regroup(
    cluster, etcd, prefix, address, moment
):
    def intercept(deliver):
        if moment == "after the write":
            deliver()
        leader = etcd.leader()
        etcd.signal(leader, signal.SIGKILL)
        killed.set(leader)

    killed, formed, done = Flags(3), Flags(5), Flags(2)
    relay = Relay(cluster, etcd, intercept)

    def main(rank):
        world = mw.create_world("w", rank, 5, address_of(relay.endpoints, prefix))
        wait_for_record(address)
        formed.barrier(rank)
        if rank < 3:
            die()
        until(lambda: world.error)
        relay.armed.set()
        world.regroup()
        members = gather_pids(world)
        done.barrier(world.rank)
        return members

    survivors = cluster.start_ranks(main, 5)[3:]
    try:
        assert results(survivors) == [pids(survivors)] * 2
        assert relay.fired.is_set()
    finally:
        etcd.kill(*filter(killed.is_set, range(3)))


def test_a_world_regroups_past_a_frozen_leader(cluster, etcd, prefix):
    leader = etcd.leader()
    address = address_of([etcd.endpoints[leader], *etcd.endpoints], prefix)

    def main():
        world = mw.create_world("w", 0, 1, address)
        world.abort()
        etcd.signal(leader, signal.SIGSTOP)
        world.regroup()
        return world.epoch

    try:
        assert cluster.start(main).result() == 1
    finally:
        etcd.signal(leader, signal.SIGCONT)


def test_a_world_outlasts_the_loss_of_most_of_etcd(cluster, etcd, address):
    formed, lost, refused, restarted, done = Flags(3), Flags(), Flags(2), Flags(), Flags(2)

    def main(rank):
        # With a smaller minimum, the short regroup could leave out a survivor that is stalled.
        world = mw.create_world("w", rank, 3, address, min_size=2)
        wait_for_record(address)
        formed.set(rank)
        lost.wait()
        dist.all_reduce(total := torch.ones(1), group=world.group)
        assert total.item() == 3
        summed.barrier(rank)
        if rank == 2:
            die()
        until(lambda: world.error)
        calling.barrier(rank)
        with pytest.raises(mw.RegroupError) as caught:
            world.regroup(timeout=0.5)
        assert not isinstance(caught.value, mw.EvictedError)
        assert world.epoch == 0
        refused.set(rank)
        restarted.wait()
        world.regroup()
        members = gather_pids(world)
        done.barrier(rank)
        return members

    summed, calling = Flags(3), Flags(2)
    survivors = cluster.start_ranks(main, 3)[:2]
    formed.wait()
    etcd.kill(0, 1)
    lost.set()
    refused.wait()
    etcd.start()
    restarted.set()
    assert results(survivors) == [pids(survivors)] * 2


def test_an_idle_world_warns_that_etcd_has_lost_its_majority(cluster, etcd, address, caplog):
    formed, warned = Flags(), Flags()

    def main():
        caplog.set_level("INFO", "multiworld")
        with mw.create_world("w", 0, 1, address):
            wait_for_record(address)
            formed.set()
            until(lambda: "world 'w' lost its store at etcd://" in caplog.text)
            warned.set()
            until(lambda: "world 'w' has its record in the store" in caplog.text)
        return caplog.text

    member = cluster.start(main)
    formed.wait()
    etcd.kill(0, 1)
    warned.wait()
    etcd.start()
    assert "it cannot regroup or admit anyone" in member.result()


def test_a_call_warns_of_an_outage_once_and_then_gives_up(cluster, tmp_path, caplog, monkeypatch):
    with Etcd(tmp_path, [free_address()]).ready() as etcd:
        connected, lost = Flags(), Flags()

        def main():
            store = mw.connect_store(address_of(etcd.endpoints, "job"))
            connected.set()
            lost.wait()
            # Each pause advances the clock by a second, so the call's 30 s pass at once.
            pauses = []
            clock = types.SimpleNamespace(monotonic=lambda: len(pauses), sleep=pauses.append)
            monkeypatch.setattr("multiworld._etcd.cluster.time", clock)
            caplog.clear()
            with pytest.raises(ConnectionError, match=r"no store answers.*Connection refused"):
                store.set("key", "value")
            return len(pauses), caplog.text.count("no store answers")

        caller = cluster.start(main)
        connected.wait()
        etcd.kill(0)
        lost.set()
        assert caller.result() == (30, 1)


def test_silent_members_do_not_hold_a_call_past_its_deadline(cluster, monkeypatch):
    pytest.importorskip("etcd3gw")
    from multiworld._etcd.failures import Kind, RequestError

    def main():
        ports, delays = [], []

        def time_out(self, endpoint, path, request, token, timeout):
            ports.append(endpoint[1])
            delays.append(timeout)
            raise RequestError(Kind.BUSY, "it does not answer")

        clock = types.SimpleNamespace(monotonic=lambda: sum(delays), sleep=delays.append)
        monkeypatch.setattr("multiworld._etcd.connections.Connections.post", time_out)
        for module in "cluster", "store":
            monkeypatch.setattr(f"multiworld._etcd.{module}.time", clock)
        store = open_store("127.0.0.1:1,127.0.0.1:2,127.0.0.1:3/job")
        for _ in range(4):
            with pytest.raises(dist.DistStoreError, match=r"Timeout waiting.*does not answer"):
                store.wait(["key"], timedelta(milliseconds=50))
        assert (ports, delays) == ([1, 2, 3, 1], [1] * 4)
        delays.clear()
        with pytest.raises(ConnectionError, match="no store answers"):
            store.check(["key"])
        assert sum(delays) == pytest.approx(30)

    cluster.start(main).result()


def test_a_join_waits_for_etcd_to_start(cluster, tmp_path):
    with Etcd(tmp_path, [free_address()]) as etcd:
        address, failed = address_of(etcd.endpoints, "job"), Flags()

        def main():
            with pytest.raises(ConnectionError, match=f"no store answers at {address}.*refused"):
                mw.connect_store(address)
            with pytest.raises(mw.JoinError, match="the join timed out"):
                mw.create_world("w", 0, 1, address, join_timeout=0.2)
            failed.set()
            return mw.create_world("w", 0, 1, address).size

        member = cluster.start(main)
        failed.wait()
        etcd.start()
        assert member.result() == 1
