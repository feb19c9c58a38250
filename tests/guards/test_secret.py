"""A process without the secret cannot affect a world, and the secret never leaks."""

import asyncio
import contextlib
import ctypes
import fcntl
import io
import logging
import os
import pickle
import select
import socket
import struct
import traceback

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from guards import outsider
from guards.outsider import (
    JOIN,
    LINK,
    SECRET,
    WATCH,
    all_reduce_works,
    connect,
    handshake,
    hello,
    sized,
)
from harness import Flags, broken_by, client_of, forget_interfaces, free_address, results, until

SECRET_FORMS = (SECRET.encode(), SECRET.encode().hex().encode(), outsider.key_for(SECRET))


def eviction_of(info, generation):
    """Frames that tell a member that it has been evicted."""
    blank_member = struct.pack("<Q", 5) + bytes(39)
    view = struct.pack("<QBiQi", generation, 1, 1, 1, 1) + blank_member + bytes(5)
    decided = (
        struct.pack("<BiQQIB", 9, 0, generation, 1, 0, 0) + blank_member + bytes(72) + b"\1" + view
    )
    watch = struct.pack("<BQQQQq", 0, 1, info.id, 2**64 - 1, 5, 10**9)
    return sized(watch) + sized(struct.pack("<BQ", 2, 1) + sized(decided))


def test_a_wrong_secret_opens_no_connection_of_any_kind(start_pair):
    pair = start_pair()
    victim, peer = pair.infos
    # The generation is the id of rank 0, which created the world.
    payloads = {JOIN: b"", WATCH: eviction_of(victim, victim.id), LINK: bytes(4096)}
    for endpoint in (victim.tcp, victim.unix):
        for guess in ("", "wrong", SECRET + " "):
            for purpose, then in payloads.items():
                with connect(endpoint) as connection:
                    hello_frame = hello(purpose, victim.id, claimed=peer.id, lane=1)
                    assert handshake(connection, hello_frame, guess, then) == outsider.WRONG_SECRET
                    assert outsider.next_frame(connection) is None
        with connect(endpoint) as connection:
            assert handshake(connection, hello(WATCH, victim.id), SECRET) == outsider.ACCEPTED
    assert pair.finish() == {"shm"}


def test_with_no_secret_the_same_frames_revoke_a_world(cluster):
    address = free_address()

    def main():
        world = mw.create_world("w", 0, 1, address)
        return str(until(lambda: world.error))

    member = cluster.start(main)
    (info,) = outsider.members_at(address)
    with connect(info.tcp) as connection:
        handshake(connection, hello(WATCH, info.id), "", eviction_of(info, info.id))
        assert "regrouped without rank 0" in member.result()


def test_the_secret_of_one_world_opens_no_other_in_the_same_process(cluster):
    ours, theirs, tried = free_address(), free_address(), Flags()

    def host():
        world = mw.create_world("w", 0, 1, ours, secret=SECRET)
        other_world = mw.create_world_async("w", 0, 1, theirs, secret="known", listed=False)
        with asyncio.run(other_world):
            tried.wait()
        return world.error

    member = cluster.start(host)
    (victim,), (neighbour,) = outsider.members_at(ours), outsider.members_at(theirs)
    with connect(neighbour.tcp) as connection:
        payloads = eviction_of(victim, victim.id)
        assert (
            handshake(connection, hello(WATCH, neighbour.id), "known", payloads)
            == outsider.ACCEPTED
        )
        gone = struct.pack("<BQ", 5, 1)
        until(lambda: outsider.next_frame(connection) == gone)
    tried.set()
    assert member.result() is None


def test_a_wrong_secret_can_neither_join_nor_take_the_name(cluster, start_pair):
    pair = start_pair()

    def use_wrong_secrets():
        with pytest.raises(mw.JoinError, match="has another secret"):
            mw.join_world("w", pair.address, initial_size=1)
        with pytest.raises(mw.JoinError, match="has another secret"):
            mw.create_world("w", 0, 1, pair.address, secret="wrong")

    cluster.start(use_wrong_secrets).result()
    assert outsider.members_at(pair.address) == pair.infos
    pair.finish()


def test_a_subgroup_keeps_the_default_groups_secret_unless_it_is_given_another(cluster):
    def main():
        store, guarded = dist.HashStore(), mw.Options(secret=SECRET)
        dist.init_process_group("multiworld", store=store, rank=0, world_size=1, pg_options=guarded)
        given = None, mw.Options(transport="tcp"), mw.Options(secret="own"), mw.Options(secret="")
        groups = [dist.new_group(pg_options=options) for options in given]
        return [mw.world_of(group)._settings.secret.decode() for group in groups]

    assert cluster.start(main).result() == [SECRET, SECRET, "own", ""]


def test_a_forged_record_cannot_put_a_relay_between_members(cluster):
    genuine, forged = free_address(), cluster.start_store()

    def join(rank, address):
        with pytest.raises(mw.JoinError) as caught:
            mw.create_world("w", rank, 2, address, secret=SECRET)
        return str(caught.value)

    cluster.start(join, 0, genuine)
    root = outsider.bootstrap_root_at(genuine)
    with socket.create_server(("127.0.0.1", 0)) as relay:
        record = outsider.record_at(genuine, outsider.RECORD_FORMING)
        record = record[:24] + struct.pack("<H", relay.getsockname()[1]) + record[26:]
        client_of(forged).set(outsider.RECORD, record)
        member = cluster.start(join, 1, forged)
        with relay.accept()[0] as near, connect(root.tcp) as far:
            for source, sink in [(near, far), (far, near)] * 2:
                sink.sendall(sized(frame := outsider.next_frame(source)))
    assert frame[0] == outsider.WRONG_SECRET
    assert "has another secret" in member.result()


def test_a_proof_for_a_members_address_opens_no_other_socket_of_its_process(cluster):
    ours, theirs, tried = free_address(), free_address(), Flags()

    def host():
        forget_interfaces()
        with mw.create_world("w", 0, 1, ours, secret=SECRET):
            os.environ["MULTIWORLD_ADVERTISE"] = "127.0.0.2"
            with asyncio.run(mw.create_world_async("w", 0, 1, theirs, listed=False)):
                tried.wait()

    class Relayed(socket.socket):
        def getpeername(self):
            return victim.tcp  # The address that the dialer signs.

    member = cluster.start(host)
    (victim,), (neighbour,) = outsider.members_at(ours), outsider.members_at(theirs)
    expected = {victim.tcp: outsider.ACCEPTED, ("127.0.0.2", neighbour.port): outsider.WRONG_SECRET}
    for reached, status in expected.items():
        with Relayed() as connection:
            connection.connect(reached)
            assert handshake(connection, hello(WATCH, victim.id), SECRET) == status
    tried.set()
    member.result()


def full_lifecycle(address, each=lambda world: None):
    """Returns a rank's program: create, communicate, abort, regroup, leave, return the error."""

    def main(rank):
        with mw.create_world("w", rank, 2, address, secret=SECRET, transport="tcp") as world:
            assert all_reduce_works(world)
            if rank == 0:
                dist.recv(torch.empty(1), 1, world.group)
                world.abort("on purpose")
            else:
                dist.send(torch.empty(1), 0, world.group)
            error = broken_by(dist.barrier, world.group)
            world.regroup()
            assert all_reduce_works(world)
            each(world)
            return error

    return main


def test_the_secret_is_neither_on_the_wire_nor_in_the_store(cluster):
    def capture():
        new_network, set_flags, up, all_protocols = 0x40000000, 0x8914, 1, socket.htons(3)
        if ctypes.CDLL(None).unshare(new_network) != 0:
            return None
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, all_protocols)
        fcntl.ioctl(tap, set_flags, struct.pack("16sH22x", b"lo", up))
        members, packets = cluster.start_ranks(full_lifecycle(free_address()), 2), []
        while select.select([tap], [], [], 0.05)[0] or any(m.process.is_alive() for m in members):
            with contextlib.suppress(BlockingIOError):
                packets.append(tap.recv(2**16, socket.MSG_DONTWAIT))
        results(members)
        return b"".join(packets)

    if (wire := cluster.start(capture).result()) is None:
        pytest.skip("this process may not make a network namespace to listen in")
    for marker in (b"mwld", outsider.RECORD.encode(), b"on purpose"):
        assert marker in wire
    assert not any(form in wire for form in SECRET_FORMS)


def test_the_secret_is_in_no_log_error_repr_pickle_or_file_store(cluster, tmp_path, capfd):
    store = tmp_path / "store"

    def main(rank):
        logging.getLogger("multiworld").addHandler(logging.StreamHandler(log := io.StringIO()))
        logging.getLogger("multiworld").setLevel(logging.DEBUG)
        things = [mw.Options(secret=SECRET)]
        pickles = []

        def collect(world):
            shown = [world, world.group, world.stats(), world.mesh("cpu")]
            things.extend([*shown, vars(world)])
            for thing in shown:
                with contextlib.suppress(TypeError, RuntimeError):
                    pickles.append(pickle.dumps(thing))

        errors = [full_lifecycle(f"file://{store}", collect)(rank)]
        for bad in ({"join_timeout": 0.01}, {"transport": "none"}, {"min_size": 3}, {"x": 1}):
            with pytest.raises((mw.JoinError, ValueError, TypeError)) as caught:
                mw.create_world(f"lonely{rank}", 0, 2, f"file://{store}", secret=SECRET, **bad)
            errors.append(caught.value)
        until(lambda: "on purpose" in log.getvalue())
        texts = [log.getvalue(), *map(repr, things + errors), *map(str, things)]
        texts += ["".join(traceback.format_exception(error)) for error in errors]
        return b"".join([*map(str.encode, texts), *pickles, *map(pickle.dumps, errors)])

    seen = b"".join([*cluster.run_ranks(main, 2), store.read_bytes()])
    seen += "".join(capfd.readouterr()).encode()
    assert outsider.RECORD.encode() in seen
    assert not any(form in seen for form in SECRET_FORMS)
