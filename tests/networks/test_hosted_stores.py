"""Where the store that rank 0 hosts listens."""

import logging
import os
import threading

import pytest

import multiworld as mw
from multiworld._cli import store as store_command

from harness import Flags, results, until
from networks.setups import collect_log, count_members, join, listening, needs_nft, set_rules

pytestmark = pytest.mark.slow


def test_a_store_listens_on_every_address_only_where_it_must_and_then_says_so(make_site):
    site = make_site(1, segments=2)
    host = site.hosts[0]
    host.add_names(
        "127.0.1.1 node0 mixed",
        f"{host.ip()} one mixed two both",
        f"{host.ip(1)} two",
        f"{host.ipv6()} both",
    )
    cases = [  # The store's host, the interface, and where the store listens.
        ("127.0.0.1", "eth0", "127.0.0.1"),
        ("localhost", "eth0", "127.0.0.1"),
        (host.ip(), "eth1", host.ip()),
        ("one", "", host.ip()),
        ("one", "eth0", host.ip()),
        ("mixed", "", host.ip()),
        ("node0", "lo", "127.0.1.1"),
        ("node0", "", "*"),
        ("two", "", "*"),
        ("both", "", "*"),
        ("one", "eth1", "*"),
    ]

    def main():
        lines, expected = collect_log(), []
        for port, (name, interface, ip) in enumerate(cases, 29400):
            os.environ["MULTIWORLD_SOCKET_IFNAME"] = interface
            with mw.create_world("w", 0, 1, f"{name}:{port}"):
                assert f"{ip}:{port}" in listening(), (name, interface)
            if ip == "*":
                expected.append(f"the store for {name}:{port} listens on every address")
        until(lambda: len(lines) >= len(expected))
        assert sorted(line.partition(" of this host")[0] for line in lines) == sorted(expected)

    site.start(0, main).result()


@pytest.mark.parametrize("variable", ["", "MULTIWORLD_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"])
def test_the_stores_name_may_mean_loopback_on_its_own_host(make_site, variable):
    site, done = make_site(2), Flags(3)
    site.hosts[0].add_names("127.0.1.1 node0")
    site.hosts[1].add_names("127.0.1.1 node1", f"{site.hosts[0].ip()} node0")

    def main(rank):
        os.environ.update({variable: "eth0"} if variable else {})
        count = count_members(join("create_world", rank, 3, "node0:29400"))
        done.barrier(rank)
        return count

    assert results(site.start_ranks(main, [0, 1, 0])) == [3] * 3


def test_the_store_command_takes_such_a_name_too(make_site, capfd):
    site = make_site(2)
    site.hosts[0].add_names("127.0.1.1 node0")
    site.start(0, store_command.serve, "node0:29400")
    assert site.start(1, lambda: join("join_world", 0, 1, site.address(0)).size()).result() == 1
    printed = []
    until(lambda: printed.append(capfd.readouterr().out) or "every address" in "".join(printed))


@needs_nft
def test_rank_0_hosts_a_store_at_a_virtual_address(make_site):
    site, done, virtual = make_site(2), Flags(2), "198.18.0.100"
    for host in (0, 1):
        rule = f"ip daddr {virtual} dnat ip to {site.hosts[0].ip()}"
        set_rules(site, host, "output", rule, "nat")

    def main(rank):
        count = count_members(join("create_world", rank, 2, f"{virtual}:29400"))
        keys = mw.connect_store(f"{virtual}:29400").list_keys()
        done.barrier(rank)
        return count, keys

    assert results(site.start_ranks(main, [0, 1])) == [(2, ["multiworld/world/w"])] * 2


def test_rank_0_stops_its_store_when_the_one_on_another_host_starts_late(make_site):
    site = make_site(2)

    def main():
        join("create_world", 0, 1, site.address(1))
        return [address for address in listening() if address.endswith(":29400")]

    member = site.start(0, main)
    site.start(0, until, lambda: "*:29400" in listening()).result()
    site.start_store(1)
    assert member.result() == []


@pytest.mark.parametrize(("host", "says_so"), [("localhost", True), ("0.0.0.0", False)])
def test_a_rank_0_that_waits_says_if_its_store_is_only_on_loopback(make_site, host, says_so):
    site = make_site(1)
    site.hosts[0].add_names()

    def main():
        lines = collect_log(logging.INFO)
        arguments = ("w", 0, 2, f"{host}:29400")
        threading.Thread(target=mw.create_world, args=arguments, daemon=True).start()
        return until(lambda: [line for line in lines if "did not come yet" in line])[0]

    assert ("listens only on loopback" in site.start(0, main).result()) == says_so


@pytest.mark.parametrize(
    ("host", "remedy"),
    [
        ("198.18.0.1", "pass port 29400. A store that was given localhost or 127.0.0.1 listens"),
        ("127.0.0.1", "that is this host's loopback"),
    ],
)
def test_a_remote_rank_of_a_store_on_loopback_says_what_to_set(make_site, host, remedy):
    site = make_site(2)
    site.start(0, join, "create_world", 0, 2, "127.0.0.1:29400")
    site.start(0, until, lambda: "127.0.0.1:29400" in listening()).result()

    def main():
        with pytest.raises(mw.JoinError) as caught:
            mw.create_world("w", 1, 2, f"{host}:29400", join_timeout=0.2)
        return str(caught.value)

    message = site.start(1, main).result()
    assert f"at {host}:29400" in message
    assert remedy in message
