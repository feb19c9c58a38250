"""The address that a member takes, on networks where the route to the store is of no use."""

import os
import re

import pytest
import torch.distributed as dist

import multiworld as mw

from harness import Flags, die, resources, results, until
from networks.setups import (
    collect_log,
    count_members,
    join,
    listening,
    name_hosts,
    needs_nft,
    serve_on_all_addresses,
    set_rules,
    turn_on,
)

pytestmark = pytest.mark.slow


def run_job(site, way, addresses, hosts, **options):
    """Each rank uses the store's address for its host."""
    done = Flags(len(hosts))

    def main(rank):
        count = count_members(join(way, rank, len(hosts), addresses[hosts[rank]], **options))
        done.barrier(rank)
        return count

    assert results(site.start_ranks(main, hosts)) == [len(hosts)] * len(hosts)


@pytest.mark.parametrize(
    ("way", "own"),
    [
        ("gloo", "localhost"),
        ("multiworld", "localhost"),
        ("create_world", "0.0.0.0"),
        ("create_world", "[::]"),
        ("join_world", "localhost"),
    ],
)
def test_the_members_on_the_stores_host_may_reach_it_over_loopback(make_site, way, own):
    site = make_site(2)
    name_hosts(site)
    if way == "join_world":
        serve_on_all_addresses(site, 0)
    run_job(site, way, [f"{own}:29400", site.address(0)], [0, 0, 1])


def test_a_member_warns_once_that_it_leaves_loopback_and_its_groups_leave_no_report(make_site):
    site, done = make_site(2), Flags(2)
    site.hosts[0].add_names("127.0.1.1 node0")
    site.hosts[1].add_names("127.0.1.1 node1", f"{site.hosts[0].ip()} node0")

    def main(rank):
        lines = collect_log()
        join("multiworld", rank, 2, "node0:29400")
        assert count_members(dist.new_group()) == 2
        store = mw.connect_store("node0:29400")
        until(lambda: not any("unreachable" in key for key in store.list_keys()))
        until(lambda: lines or rank == 1)
        done.barrier(rank)
        return list(lines)

    (warning,), none = results(site.start_ranks(main, [0, 1]))
    assert none == []
    assert "listens on 198.18.0.1 instead of 127.0.0.1, because rank 1, at 198.18.0.2," in warning


def test_a_job_on_one_host_stays_on_loopback_whatever_the_store_holds(make_site):
    """The stale record is that of a rank 0 that waited on another address and was killed."""
    site, done = make_site(1), Flags(2)
    name_hosts(site)
    serve_on_all_addresses(site, 0)
    stale = site.start(0, join, "create_world", 0, 2, site.address(0))
    site.start(0, lambda: mw.connect_store(site.address(0)).wait(["multiworld/world/w"])).result()
    stale.kill()

    def main(rank):
        lines = collect_log()
        if rank == 0:
            mw.connect_store("localhost:29400").wait(["multiworld/unreachable/w"])
        count_members(join("create_world", rank, 2, "localhost:29400"))
        ips = {address.rpartition(":")[0] for address in listening()}
        done.barrier(rank)
        return ips, lines

    assert results(site.start_ranks(main, [0, 0])) == [({"0.0.0.0", "127.0.0.1"}, [])] * 2


def test_a_newcomer_on_the_stores_host_takes_its_route_to_the_members(make_site):
    site, formed = make_site(2), Flags()
    serve_on_all_addresses(site, 0)

    def member():
        world = mw.join_world("w", site.address(0), initial_size=1)
        formed.set()
        until(lambda: world.waiting)
        world.regroup()
        return count_members(world.group)

    def newcomer():
        formed.wait()
        return count_members(mw.join_world("w", "localhost:29400").group)

    assert results([site.start(1, member), site.start(0, newcomer)]) == [2, 2]


@pytest.mark.parametrize("way", ["create_world", "join_world"])
def test_members_that_reach_the_store_on_different_networks_meet_on_a_common_one(make_site, way):
    site = make_site(3, segments=3)
    name_hosts(site, segment=2)
    site.hosts[0].configure("link set eth1 down")
    site.hosts[1].configure("link set eth0 down")
    serve_on_all_addresses(site, 2)
    run_job(site, way, [site.address(2, 0), site.address(2, 1)], [0, 1])


@pytest.mark.parametrize("way", ["gloo", "multiworld", "create_world", "join_world"])
def test_members_that_reach_only_rank_0_on_the_stores_network_take_their_names(make_site, way):
    """Segment 0 isolates its ports: hosts 1 and 2 reach only host 0 there.

    Rank 2 dials nobody, since rank 1 does so for their host, and yet it must move too.
    """
    site = make_site(3, segments=2)
    name_hosts(site, segment=1)
    for host, other in (1, 2), (2, 1):
        site.hosts[host].configure(f"route add unreachable {site.hosts[other].ip()}")
    if way == "join_world":
        site.start_store(0)
    run_job(site, way, [site.address(0)] * 3, [0, 1, 1, 2])


@needs_nft
@pytest.mark.parametrize("way", ["gloo", "create_world"])
def test_a_member_that_takes_no_connections_on_the_stores_network_takes_its_name(make_site, way):
    site, done = make_site(2, segments=2), Flags(2)
    name_hosts(site, segment=1)
    set_rules(site, 1, "input", "iif eth0 tcp flags & (syn | ack) == syn reject with tcp reset")

    def main(rank):
        lines = collect_log()
        count = count_members(join(way, rank, 2, site.address(0), heartbeat_timeout=60))
        done.barrier(rank)
        return count, way == "gloo" or until(lambda: lines)[0]

    for host, (count, line) in enumerate(results(site.start_ranks(main, [0, 1]))):
        assert count == 2
        if way != "gloo":
            assert f"on 198.18.1.{host + 1} instead of 198.18.0.{host + 1}, because rank 0" in line
            assert "cannot reach 198.18.0.2:" in line


@pytest.mark.parametrize("own", ["node0", "0.0.0.0"])
def test_a_world_whose_store_is_meant_for_other_hosts_admits_them_later(make_site, own):
    site, formed = make_site(2), Flags()
    site.hosts[0].add_names("127.0.1.1 node0")
    serve_on_all_addresses(site, 0)

    def founder():
        lines = collect_log()
        world = mw.join_world("w", f"{own}:29400", initial_size=1)
        formed.set()
        until(lambda: world.waiting and lines)
        world.regroup()
        assert "listens on 198.18.0.1 instead of 127.0.0.1, because newcomers may" in lines[0]
        return count_members(world.group)

    def newcomer():
        formed.wait()
        return count_members(mw.join_world("w", site.address(0), initial_size=1).group)

    assert results([site.start(0, founder), site.start(1, newcomer)]) == [2, 2]


@pytest.mark.parametrize("hosted", [False, True], ids=["standalone", "hosted"])
def test_a_world_on_loopback_and_a_remote_newcomer_both_say_what_to_set(make_site, hosted):
    site, formed, refused = make_site(2), Flags(), Flags()
    if not hosted:
        serve_on_all_addresses(site, 0)

    def member():
        lines = collect_log()
        world = mw.create_world("w", 0, 1, f"{'0.0.0.0' if hosted else '127.0.0.1'}:29400")
        formed.set()
        refused.wait()
        (line,) = until(lambda: lines)
        world.abort()
        world.regroup()  # The newcomer has not taken its name.
        return line

    def newcomer():
        formed.wait()
        with pytest.raises(mw.JoinError, match="a world of this name is running") as caught:
            mw.join_world("w", site.address(0), initial_size=1, heartbeat_timeout=60)
        refused.set()
        return str(caught.value)

    for text in results([site.start(0, member), site.start(1, newcomer)]):
        assert re.search(r"loopback, at 127\.0\.0\.1:\d+.*MULTIWORLD_SOCKET_IFNAME", text)


def test_a_world_that_was_killed_on_another_hosts_loopback_gives_up_its_name(make_site):
    site = make_site(2)
    serve_on_all_addresses(site, 0)

    def killed():
        mw.create_world("w", 0, 1, "127.0.0.1:29400")
        resources()
        die()

    def successor():
        lines = collect_log()
        world = mw.join_world("w", site.address(0), initial_size=1, heartbeat_timeout=0.25)
        return world.size, until(lambda: lines)[0]

    site.start(0, killed).status()
    size, line = site.start(1, successor).result()
    assert size == 1
    assert "counts as ended" in line


@needs_nft
def test_every_member_may_reach_the_store_through_a_port_of_its_own_host(make_site):
    site = make_site(2)
    name_hosts(site)
    serve_on_all_addresses(site, 0)
    turn_on(site, 1, "ipv4/conf/all/route_localnet")
    set_rules(site, 1, "output", f"tcp dport 29400 dnat ip to {site.hosts[0].ip()}", "nat")
    set_rules(site, 1, "postrouting", "tcp dport 29400 masquerade", "nat")
    run_job(site, "create_world", ["127.0.0.1:29400"] * 2, [0, 1])


def test_a_name_of_both_families_serves_a_host_that_has_only_one(make_site):
    site = make_site(3)
    for host in site.hosts:
        host.add_names(f"{site.hosts[0].ip()} node0", f"{site.hosts[0].ipv6()} node0")
    site.hosts[2].configure("address flush dev eth0 to 0.0.0.0/0")
    run_job(site, "create_world", ["node0:29400"] * 3, [0, 1, 2])


def test_the_interface_variables(make_site):
    site = make_site(1, segments=11)
    site.hosts[0].configure("address flush dev eth2")
    own, gloo, nccl = (f"{name}_SOCKET_IFNAME" for name in ("MULTIWORLD", "GLOO", "NCCL"))
    cases = [  # The variables, and the segment that they choose. The store is on segment 3.
        ({own: "eth1"}, 1),
        ({own: "eth"}, 3),
        ({own: "ib0, eth4,eth3"}, 4),
        ({own: "eth2,eth5"}, 5),
        ({own: "=eth,eth10"}, 10),
        ({own: "^lo,docker"}, 3),
        ({own: "^eth3"}, 0),
        ({own: "^=eth,eth0,eth3"}, 1),
        ({own: "eth4", gloo: "eth5", nccl: "eth6"}, 4),
        ({gloo: "eth5,eth6", nccl: "eth6"}, 5),
        ({gloo: "ib0", nccl: "eth6"}, 6),
        ({nccl: "eth2"}, 3),
        ({nccl: "lo"}, 3),
    ]

    def main():
        store = dist.TCPStore(site.hosts[0].ip(3), 29400, is_master=True, wait_for_workers=False)
        for variables, segment in cases:
            os.environ.update(variables)
            with mw.create_world("w", 0, 1, store):
                (address,) = (each for each in listening() if not each.endswith(":29400"))
            assert address.startswith(f"{site.hosts[0].ip(segment)}:"), variables
            for name in variables:
                del os.environ[name]
        os.environ[own] = "=eth"
        with pytest.raises(ValueError, match=r"'=eth' is up.*eth10 \(198\.18\.10\.1\)"):
            mw.create_world("w", 0, 1, store)

    site.hosts[0].add_names()
    site.start(0, main).result()


def test_another_librarys_variable_leaves_loopback_only_with_a_warning(make_site):
    def main():
        os.environ["NCCL_SOCKET_IFNAME"], lines = "^lo,docker", collect_log()
        with mw.create_world("alone", 0, 1, dist.HashStore()):
            assert [address.rpartition(":")[0] for address in listening()] == ["127.0.0.1"]
        with mw.create_world("w", 0, 1, "127.0.0.1:29400"):
            return until(lambda: list(lines))

    (warning,) = make_site(1).start(0, main).result()
    assert "'w': this member listens on 198.18.0.1 because of NCCL_SOCKET_IFNAME=^lo" in warning


@pytest.mark.parametrize(
    ("library", "pattern"), [("NCCL", "lo"), ("NCCL", "eth1"), ("MULTIWORLD", "^eth")]
)
def test_a_variable_that_only_suggests_a_host_local_interface_is_overruled(
    make_site, library, pattern
):
    """Each host has the same address on eth1, as on a container bridge."""
    site, done = make_site(2, segments=2), Flags(2)
    for host in site.hosts:
        host.add_names(f"127.0.1.1 node{host.index}")
        host.configure("address flush dev eth1", "address add 198.18.1.9/24 dev eth1")

    def main(rank):
        os.environ[f"{library}_SOCKET_IFNAME"] = pattern
        count = count_members(join("create_world", rank, 2, site.address(0)))
        done.barrier(rank)
        return count

    assert results(site.start_ranks(main, [0, 1])) == [2, 2]


def test_an_interface_without_an_address_is_not_replaced_by_a_longer_name(make_site):
    site = make_site(1, segments=11)
    site.hosts[0].configure("address flush dev eth1")

    def main():
        os.environ["MULTIWORLD_SOCKET_IFNAME"] = "eth1"
        with pytest.raises(mw.JoinError, match="timed out; no network interface 'eth1' is up"):
            mw.create_world("w", 0, 1, dist.HashStore(), join_timeout=0.1)

    site.start(0, main).result()


def test_a_name_that_means_loopback_only_here_is_not_advertised(make_site):
    site = make_site(1)
    site.hosts[0].add_names("127.0.1.1 node0")

    def main():
        os.environ["MULTIWORLD_ADVERTISE"] = "node0"
        with pytest.raises(ValueError, match=r"'node0' of MULTIWORLD_ADVERTISE means 127\.0\.1\.1"):
            mw.create_world("w", 0, 1, dist.HashStore())
        os.environ["MULTIWORLD_ADVERTISE"] = "localhost"
        return mw.create_world("w", 0, 1, dist.HashStore()).size

    assert site.start(0, main).result() == 1
