"""Stores that are frozen, shared with torch or incomplete, and records of a later release."""

import os
import signal
import socket
import struct
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C

from harness import (
    Flags,
    client_of,
    die,
    forget_interfaces,
    free_address,
    free_port,
    resources,
    results,
    until,
)

RECORD = "multiworld/world/w"
NEWER = struct.pack("<H", 2) + b"whatever format 2 holds"
VERSIONS = "it has format 2, and this release reads format 1"


class BlockingStore(dist.Store):
    """Answers only while `open` is set, and lists the arguments of the calls that it has held."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.open, self.held = inner, threading.Event(), []
        self.open.set()

    def compare_set(self, *arguments):
        if not self.open.is_set():
            self.held.append(arguments)
        self.open.wait()
        return self.inner.compare_set(*arguments)

    def deleteKey(self, key):
        return self.inner.delete_key(key)


def test_a_newer_record_is_refused_and_kept(cluster):
    def main():
        store = dist.HashStore()
        store.set(RECORD, NEWER)
        with pytest.raises(mw.JoinError, match=VERSIONS):
            mw.create_world("w", 0, 1, store)
        with pytest.raises(mw.JoinError, match=VERSIONS):
            mw.join_world("w", store, initial_size=1)
        return store.get(RECORD)

    assert cluster.start(main).result() == NEWER


@pytest.mark.parametrize("arbiter", ["store", "majority"])
def test_a_member_that_reads_a_newer_record_keeps_its_world(cluster, caplog, arbiter):
    def main():
        store = dist.HashStore()
        world = mw.create_world("w", 0, 1, store, arbiter=arbiter)
        resources()
        own = store.get(RECORD)
        store.set(RECORD, NEWER)
        world.abort()
        if arbiter == "store":
            with pytest.raises(mw.RegroupError, match=VERSIONS) as caught:
                world.regroup()
            assert not isinstance(caught.value, mw.EvictedError)
            assert store.compare_set(RECORD, NEWER, own) == own
            world.regroup()
            store.set(RECORD, NEWER)
        else:
            world.regroup()
            until(lambda: VERSIONS in caplog.text, hang_timeout=10)
        world.destroy()
        resources()
        return store.get(RECORD)

    assert cluster.start(main).result() == NEWER


def test_destroying_a_broken_world_does_not_wait_for_the_store(cluster):
    def main():
        store = BlockingStore(dist.HashStore())
        worlds = [mw.create_world(f"w{number}", 0, 1, store) for number in range(40)]
        resources()
        store.open.clear()
        start = time.monotonic()
        for world in worlds:
            world.abort()
            world.destroy()
        # Each wait for the store would take 250 ms, so waiting would exceed this on any machine.
        assert time.monotonic() - start < 40 * 0.25
        store.open.set()
        until(lambda: store.inner.num_keys() == 0, hang_timeout=10)

    cluster.start(main).result()


def test_a_member_that_leaves_while_it_proposes_an_epoch_is_not_evicted(cluster, tmp_path):
    """The store's answer, an epoch without that member, arrives after the member has left."""
    joined, regrouped, finished = Flags(2), Flags(), Flags()

    def main(rank):
        store = BlockingStore(mw.connect_store(f"file://{tmp_path}/store"))
        world = mw.create_world("w", rank, 2, store, arbiter="store")
        joined.barrier(rank)
        if rank == 1:
            until(lambda: world.error)
            world.regroup()
            regrouped.set()
            return finished.wait()

        def leave():
            until(lambda: store.held)
            C.leave_all()  # As the process does when it exits.

        until(lambda: C.describe_record(store.inner.get(RECORD))["state"] == "formed")
        resources()
        store.open.clear()
        world.abort()
        threading.Thread(target=leave).start()
        with pytest.raises(mw.RegroupError, match="this member has left it"):
            world.regroup()
        regrouped.wait()
        store.open.set()
        resources()  # The store's thread ends only after it has delivered the answer.
        with pytest.raises(mw.RegroupError, match="this member has left it"):
            world.regroup()
        return finished.set()

    cluster.run_ranks(main, 2)


def test_a_process_that_ends_after_destroying_a_broken_world_removes_its_record(cluster):
    address = cluster.start_store()

    def main():
        with mw.create_world("w", 0, 1, address) as world:
            world.abort()

    cluster.start(main).result()
    assert not cluster.start(lambda: client_of(address).check([RECORD])).result()


def test_the_port_of_a_broken_default_group_is_free_once_it_is_destroyed(cluster):
    def main():
        for _ in range(5):
            port = free_port()
            dist.init_process_group("multiworld", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
            mw.world_of().abort()
            dist.destroy_process_group()
            assert mw.worlds() == []  # This call releases the group that world_of() cached.
            socket.create_server(("127.0.0.1", port)).close()

    cluster.start(main).result()


@pytest.mark.parametrize("backend", ["gloo", "multiworld"])
@pytest.mark.parametrize("world_first", [True, False])
def test_a_world_and_the_default_group_share_a_port(cluster, monkeypatch, backend, world_first):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    done = Flags(2)

    def main(rank):
        if world_first:
            world = mw.create_world("w", rank, 2, "env://")
        dist.init_process_group(backend, rank=rank, world_size=2)
        if not world_first:
            world = mw.create_world("w", rank, 2, "env://")
        dist.all_reduce(total := torch.ones(1), group=world.group)
        world.destroy()
        dist.all_reduce(total, group=dist.new_group())  # The store outlives the world.
        done.barrier(rank)
        return total.item()

    assert cluster.run_ranks(main, 2) == [4, 4]


def test_one_process_hosts_two_addresses_with_one_port(cluster):
    def main(port):
        stores = [f"127.0.0.{host}:{port}" for host in (1, 2)]
        for name, store in zip("ab", stores, strict=True):
            mw.create_world(name, 0, 1, store)
        return [mw.connect_store(store).list_keys() for store in stores]

    keys = cluster.start(main, free_port()).result()
    assert keys == [["multiworld/world/a"], ["multiworld/world/b"]]


def test_the_last_member_removes_the_dial_report_of_one_that_was_killed(cluster, tmp_path):
    def main(address):
        store = mw.connect_store(address)
        store.set(f"{C.DIAL_REPORT_PREFIX}w", "a report")
        mw.create_world("w", 0, 1, address).destroy()
        return until(lambda: not store.list_keys())

    assert cluster.start(main, f"file://{tmp_path}/store").result()


@pytest.mark.parametrize("as_object", [False, True], ids=["address", "torch's store"])
def test_an_ipv4_address_in_its_ipv6_form(cluster, as_object):
    address = cluster.start_store() if as_object else free_address()
    port = int(address.rpartition(":")[2])

    def main(rank):
        host = "::ffff:127.0.0.1"
        forget_interfaces()
        store = dist.TCPStore(host, port) if as_object else f"[{host}]:{port}"
        with mw.create_world("w", rank, 2, store) as world:
            dist.barrier(world.group)

    cluster.run_ranks(main, 2)


def test_a_store_without_compare_set_is_rejected(cluster):
    class Plain(dist.Store):
        pass

    def main():
        store = Plain()
        with pytest.raises(mw.JoinError, match="its store has no compare_set method"):
            mw.create_world("w", 0, 1, dist.PrefixStore("job", store))

    cluster.start(main).result()


def test_a_connection_error_of_a_users_store_ends_the_join(cluster):
    class Disconnected(dist.Store):
        def compare_set(self, *arguments):
            raise ConnectionError("no route to the database")

        def service_hosts(self):
            raise AssertionError("only a private name may mark the client of a service")

    def main():
        with pytest.raises(mw.JoinError, match="its store failed: no route to the database"):
            mw.create_world("w", 0, 1, Disconnected())

    cluster.start(main).result()


def test_a_mesh_group_whose_members_all_die_leaves_no_key(cluster):
    address, formed, shrunk = cluster.start_store(), Flags(4), Flags(2)

    def main(rank):
        world = mw.create_world("w", rank, 4, address, arbiter="store")
        world.mesh("cpu", (2, 2), ("a", "b"))
        resources()
        formed.barrier(rank)
        if rank >= 2:
            die()
        until(lambda: world.error)
        world.regroup()
        resources()
        shrunk.barrier(rank)
        keys = client_of(address).list_keys()
        listed.barrier(rank)
        return keys

    listed = Flags(2)
    assert results(cluster.start_ranks(main, 4)[:2]) == [[RECORD]] * 2


def test_the_child_of_a_member_of_a_default_group_makes_a_world(cluster):
    def child():
        with mw.create_world("own", 0, 1, free_address()) as world:
            dist.broadcast(torch.ones(1), 0, world.group)
            return dist.get_rank(world.group)

    def main():
        dist.init_process_group("multiworld", f"tcp://{free_address()}", rank=0, world_size=1)
        return cluster.start(child).result()

    assert cluster.start(main).result() == 0


def test_ctrl_c_ends_the_wait_for_an_unresponsive_store(cluster):
    def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            held = []

            def interrupt_once_connected():
                held.append(listener.accept())
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt_once_connected).start()
            with pytest.raises(KeyboardInterrupt):
                mw.connect_store(f"127.0.0.1:{listener.getsockname()[1]}")
            # The connection is still open, so Ctrl-C ended the wait before the timeout did.
            held[0][0].recv(1024)
            with pytest.raises(BlockingIOError):
                held[0][0].recv(1024, socket.MSG_DONTWAIT)

    cluster.start(main).result()
