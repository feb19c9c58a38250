"""Forming worlds: kinds of store, addresses, and several worlds side by side."""

import contextlib
import ctypes
import logging
import os
import random
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    Flags,
    forget_interfaces,
    free_address,
    free_port,
    resources,
    until,
    without_lookup_warnings,
)


def total(group, value=1):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("form", ["plain", "tcp", "name", "ipv6", "file", "env", "store", "prefix"])
def test_every_form_of_store(cluster, tmp_path, form):
    if form == "ipv6" and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    port = free_port()

    def main(rank):
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if form not in ("file", "store", "prefix"):
            forget_interfaces()
        store = {
            "plain": lambda: f"127.0.0.1:{port}",
            "tcp": lambda: f"tcp://127.0.0.1:{port}",
            "name": lambda: f"localhost:{port}",
            "ipv6": lambda: f"[::1]:{port}",
            "file": lambda: f"file://{tmp_path}/store",
            "env": lambda: "env://",
            "store": lambda: dist.FileStore(f"{tmp_path}/store"),
            "prefix": lambda: dist.PrefixStore("job", dist.FileStore(f"{tmp_path}/store")),
        }[form]()
        time.sleep(0.1 * (rank == 0))
        return total(mw.create_world("wörld/ \n", rank, 3, store, transport="tcp").group)

    assert cluster.run_ranks(main, 3) == [3] * 3


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_one_name_serves_a_hundred_generations(cluster, tmp_path, capfd, kind):
    store = free_address() if kind == "tcp" else f"file://{tmp_path}/store"

    def main(rank):
        chance, members = random.Random(rank), set()
        for generation in range(100):
            time.sleep(chance.choice([0, 0, 0.001, 0.01]))
            with mw.create_world("w", rank, 3, store) as world:
                assert total(world.group, generation) == 3 * generation
                members.update(world.members)
                time.sleep(chance.choice([0, 0, 0.001, 0.01]))
        return len(members)

    assert cluster.run_ranks(main, 3) == [300] * 3
    assert without_lookup_warnings(capfd.readouterr().err) == ""


def test_32_worlds_form_at_once_on_one_address(cluster):
    address = free_address()

    def main(index):
        def join(number):
            return total(
                mw.create_world(f"w{number}", (index + number) % 3, 3, address).group, number
            )

        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(join, range(32)))

    assert cluster.run_ranks(main, 3) == [[3 * number for number in range(32)]] * 3


@pytest.mark.parametrize("backend", ["gloo", "multiworld", None])
def test_members_of_two_jobs_form_a_third_world(cluster, tmp_path, backend):
    address, bridge = free_address(), {1: 0, 2: 1, 3: 2}  # From process to world rank.

    def main(process):
        job, rank = divmod(process, 2)
        if backend:
            dist.init_process_group(backend, f"file://{tmp_path}/{job}", rank=rank, world_size=2)
        if process in bridge:
            with mw.create_world("bridge", bridge[process], 3, address) as world:
                assert total(world.group, process) == 6
                dist.broadcast(tensor := torch.tensor([process]), group=world.group, group_src=1)
                assert tensor == 2
                assert not backend or dist.get_rank(world.group) == world.rank
        assert dist.is_initialized() == bool(backend)
        return backend and (dist.get_rank(), dist.get_world_size(), total(None, process))

    expected = [(0, 2, 1), (1, 2, 1), (0, 2, 5), (1, 2, 5)] if backend else [None] * 4
    assert cluster.run_ranks(main, 4) == expected


def test_src_is_a_global_rank_where_the_default_group_disagrees(cluster, tmp_path):
    address, order = free_address(), [2, 0, 3]  # The processes, by world rank. 3 is in no job.
    has_connected = Flags(3)

    def main(process):
        if process < 3:
            dist.init_process_group("gloo", f"file://{tmp_path}/job", rank=process, world_size=3)
            has_connected.barrier(process)  # Gloo fails to connect if a peer exits first.
        if process not in order:
            return None
        group = mw.create_world("w", order.index(process), 3, address).group
        if process != 3:
            with pytest.raises(ValueError, match="not part of group"):
                dist.broadcast(torch.ones(1), src=1, group=group)
        dist.broadcast(tensor := torch.tensor([process]), src=0 if process == 3 else 2, group=group)
        return tensor.item()

    assert cluster.run_ranks(main, 4) == [2, None, 2, 2]


def listening_addresses():
    inodes = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes.add(os.readlink(descriptor).removeprefix("socket:[").rstrip("]"))
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1"])
def test_a_world_listens_only_towards_its_store_and_only_while_it_lives(cluster, host):
    port = free_port()

    def main(rank):
        forget_interfaces()
        with mw.create_world("w", rank, 2, f"{host}:{port}", transport="tcp") as world:
            total(world.group)
            during = sorted(listening_addresses())
        until(lambda: not listening_addresses())
        return during

    own, store = "0100007F", socket.inet_aton(host)[::-1].hex().upper()
    assert cluster.run_ranks(main, 2) == [[own, store], [own]]


def test_the_hostname_is_never_used(cluster):
    address = free_address()

    def main(rank):
        if ctypes.CDLL(None).unshare(0x04000000) != 0:  # A UTS namespace of its own.
            return None
        socket.sethostname("unresolvable.invalid")
        forget_interfaces()
        return total(mw.create_world("w", rank, 2, address, transport="tcp").group)

    if Path("/proc/self/status").read_text().count("CapEff:\t0000000000000000"):
        pytest.skip("changing the host's name needs privileges")
    outcome = cluster.run_ranks(main, 2)
    if None in outcome:
        pytest.skip("namespaces are not allowed here")
    assert outcome == [2, 2]


def test_a_bad_interface_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("MULTIWORLD_SOCKET_IFNAME", "nope0")
    with pytest.raises(ValueError, match=r"'nope0'.*lo \(127\.0\.0\.1\)"):
        mw.create_world("w", 0, 1, free_address())


def test_without_shared_memory_there_is_tcp_and_one_warning(cluster):
    address, done = free_address(), Flags(3)

    def main(rank):
        lines = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("multiworld").addHandler(handler)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # A memfd counts as a file.

        world = mw.create_world("w", rank, 3, address)
        done.barrier(rank)
        # The connecting side tries shared memory, so make each rank connect one link.
        dist.send(torch.ones(1), (rank + 1) % 3, world.group)
        dist.all_reduce(tensor := torch.ones(2**20), group=world.group)
        assert (tensor == 3).all()
        assert resources()["rings"] == 0
        until(lambda: lines)
        return set(world.stats()["transports"].values()), lines

    warning = "using TCP, which is slower, instead of shared memory: cannot reserve shared memory"
    why = "(`ulimit -f` is 4): File too large"
    assert cluster.run_ranks(main, 3) == [({"tcp"}, [f"{warning} {why}"])] * 3
