"""Hosts that open few ports or none, and members behind NAT."""

import logging
import os
import re
import threading

import pytest

import multiworld as mw

from harness import Flags, results, until
from networks.setups import (
    close_ports,
    collect_log,
    join,
    listening,
    needs_nft,
    set_rules,
    turn_on,
)
from networks.traffic import exchange

pytestmark = [pytest.mark.slow, needs_nft]

REMEDY = "MULTIWORLD_PORTS.*MULTIWORLD_SOCKET_IFNAME.*MULTIWORLD_ADVERTISE"
REFUSE = "reject with tcp reset"


def test_a_job_needs_the_stores_port_and_one_port_for_each_process(make_site):
    site, done = make_site(2), Flags(4)
    for host in (0, 1):
        close_ports(site, host, but="29400-29402")

    def main(rank):
        os.environ["MULTIWORLD_PORTS"] = "29400-29402"
        worlds = [mw.create_world(name, rank, 4, site.address(0), transport="tcp") for name in "ab"]
        for world in worlds:
            exchange(world, 1000)
        ports = [int(address.rpartition(":")[2]) for address in listening()]
        done.barrier(rank)
        return ports

    outcomes = results(site.start_ranks(main, [0, 0, 1, 1]))
    assert outcomes == [[29400, 29401, 29402]] * 2 + [[29401, 29402]] * 2


def test_members_in_containers_are_reached_at_their_published_ports(make_site):
    """Host 0 publishes the ports of host 2, which is alone with it on segment 1."""
    site, ready, done = make_site(3, segments=2), Flags(3), Flags(3)
    gateway, outside, container = site.hosts
    outside.configure("link set eth1 down")
    container.configure("link set eth0 down", f"route add default via {gateway.ip(1)}")
    turn_on(site, 0, "ipv4/ip_forward")
    published = "; ".join(
        f"tcp dport {40000 + each} dnat ip to {container.ip(1)}:{30000 + each}" for each in (0, 1)
    )
    set_rules(site, 0, "prerouting", published, "nat")
    set_rules(site, 0, "postrouting", "masquerade", "nat")
    store = site.start_store(1)

    def main(rank):
        if rank < 2:
            os.environ["MULTIWORLD_PORTS"] = "30000-30001"
            os.environ["MULTIWORLD_ADVERTISE"] = f"{gateway.ip()}:40000"
        world = mw.create_world("w", rank, 3, store, secret="s")
        exchange(world, 1000)
        ready.barrier(rank)
        world.abort() if rank == 0 else until(lambda: world.error)
        world.regroup()
        exchange(world, 1000)
        done.barrier(rank)
        return world.stats()["transports"]

    outcomes = results(site.start_ranks(main, [2, 2, 1]))
    assert outcomes == [{1: "shm", 2: "tcp"}, {0: "shm", 2: "tcp"}, {0: "tcp", 1: "tcp"}]


@pytest.mark.parametrize(
    ("verdict", "why"), [("drop", "No answer"), (REFUSE, "Connection refused")]
)
def test_both_ends_name_the_address_of_a_member_that_takes_no_connections(make_site, verdict, why):
    site = make_site(2)
    close_ports(site, 1, verdict=verdict)
    # Rank 0 takes a heartbeat timeout to notice dropped packets, but none to notice a refusal.
    timeouts = [3 if verdict == "drop" else 60, 60]

    def main(rank):
        os.environ["MULTIWORLD_PORTS"] = "30000"
        with pytest.raises(mw.JoinError) as caught:
            join("create_world", rank, 2, site.address(0), heartbeat_timeout=timeouts[rank])
        return str(caught.value)

    for message in results(site.start_ranks(main, [0, 1])):
        assert f"rank 1 cannot be reached at 198.18.0.2:30000 ({why}) from rank 0" in message
        assert re.search(REMEDY, message)


def flag_when_logged(pattern, flags, index):
    """Watches the log, in which a slow join says what its error would say after a timeout."""
    lines = collect_log(logging.INFO)

    def watch():
        until(lambda: re.search(f"{re.escape(pattern)}.*{REMEDY}", "\n".join(lines)))
        flags.set(index)

    threading.Thread(target=watch, daemon=True).start()


def test_both_ends_name_the_address_of_a_rank_0_that_takes_no_connections(make_site):
    site, seen = make_site(2), Flags(2)
    site.hosts[0].add_names()
    close_ports(site, 0, but="29400")
    expected = [
        "rank 1, at 198.18.0.2, says that this one cannot be reached at 198.18.0.1:30000 (No answ",
        "the rank 0 at 198.18.0.1:30000 cannot be reached (No answer)",
    ]

    def main(rank):
        os.environ["MULTIWORLD_PORTS"] = "30000"
        flag_when_logged(expected[rank], seen, rank)
        join("create_world", rank, 2, site.address(0), heartbeat_timeout=0.5)

    site.start_ranks(main, [0, 1])
    seen.wait()


def test_both_ends_name_the_address_of_a_newcomer_that_takes_no_connections(make_site):
    site, formed, seen = make_site(2), Flags(), Flags(2)
    close_ports(site, 1, verdict=REFUSE)

    def member():
        flag_when_logged("a newcomer cannot be reached at 198.18.0.2:30000", seen, 0)
        mw.create_world("w", 0, 1, site.address(0))
        formed.set()
        seen.wait()

    def newcomer():
        os.environ["MULTIWORLD_PORTS"] = "30000"
        flag_when_logged("it cannot be reached at 198.18.0.2:30000", seen, 1)
        formed.wait()
        mw.join_world("w", site.address(0))

    site.start(1, newcomer)
    site.start(0, member).result()
