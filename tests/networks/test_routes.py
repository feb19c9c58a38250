"""Which transport and interface carry the data between hosts."""

import logging
import os

import pytest

import multiworld as mw

from harness import Flags, blame, die, results, until
from networks.traffic import exchange
from regrouping import gather_pids, pids, recover

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["IPv4", "IPv6"])
def test_a_world_mixes_shared_memory_and_tcp_through_a_death_and_a_join(make_site, family):
    site, done, shrunk = make_site(2, mtu=9000), Flags(4), Flags()
    address = site.address(0)
    if family == "IPv6":
        address = f"[{site.hosts[0].ipv6()}]:29400"
        for host in site.hosts:
            host.configure("address flush dev eth0 to 0.0.0.0/0")

    def check(world, hosts):
        for count in (1, 2**17 + 3):
            exchange(world, count)
        peers = [peer for peer in range(4) if peer != world.rank]
        expected = {peer: "shm" if hosts[peer] == hosts[world.rank] else "tcp" for peer in peers}
        assert world.stats()["transports"] == expected
        return gather_pids(world)

    def main(rank):
        world = mw.create_world("w", rank, 4, address)
        check(world, [0, 1, 0, 1])
        done.barrier(rank)
        if rank == 1:
            die()
        assert blame(until(lambda: world.error)) == ("exited", (1,))
        assert len(recover(world)) == 3
        shrunk.set()
        until(lambda: world.waiting)
        world.regroup()
        return check(world, [0, 0, 1, 1])

    def newcomer():
        shrunk.wait()
        return check(mw.join_world("w", address), [0, 0, 1, 1])

    members = [*site.start_ranks(main, [0, 1, 0, 1]), site.start(1, newcomer)]
    del members[1]
    assert results(members) == [pids(members)] * 4


def test_containers_that_share_a_kernel_but_no_network_use_tcp_without_complaint(make_site, caplog):
    site = make_site(2)

    def main(rank):
        caplog.set_level(logging.INFO, "multiworld")
        with mw.create_world("w", rank, 2, site.address(0)) as world:
            exchange(world, 1000)
            return world.stats()["transports"], caplog.messages

    members = site.start_ranks(main, [0, 1], own_kernel=False)
    assert results(members) == [({1: "tcp"}, []), ({0: "tcp"}, [])]


@pytest.mark.parametrize(
    ("store_segment", "interface", "used"), [(0, None, 0), (1, None, 1), (0, "eth1", 1)]
)
def test_data_takes_the_route_to_the_store_or_the_interface_that_is_named(
    make_site, store_segment, interface, used
):
    site = make_site(2, segments=2)

    def main(rank):
        if interface:
            os.environ["MULTIWORLD_SOCKET_IFNAME"] = interface
        with mw.create_world("w", rank, 2, site.address(0, store_segment)) as world:
            exchange(world, 2**15)

    results(site.start_ranks(main, [0, 1]))
    assert site.bytes_carried(used) > 2**20 > 10 * site.bytes_carried(1 - used)


def test_a_cut_cable_breaks_only_the_world_that_uses_it(make_site):
    site, ready, broken = make_site(2, segments=2), Flags(2), Flags(2)

    def main(rank):
        first, second = (
            mw.create_world(f"w{each}", rank, 2, site.address(0, each), heartbeat_timeout=1)
            for each in (0, 1)
        )
        ready.set(rank)
        error = until(lambda: first.error)
        broken.barrier(rank)
        exchange(second, 1000)
        return blame(error), second.error

    members = site.start_ranks(main, [0, 1])
    ready.wait()
    site.isolate(site.hosts[0], segment=0)
    assert results(members) == [(("silent", (1,)), None), (("silent", (0,)), None)]
