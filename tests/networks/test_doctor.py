"""`multiworld doctor --peer`, on two hosts."""

import contextlib
import io
import os
import re
import sys
import threading

import pytest

import multiworld as mw
from multiworld._cli import main
from multiworld._cli.peer import steps
from multiworld._extension import C

from harness import results, until
from networks.setups import close_ports, name_hosts, needs_nft, serve_on_all_addresses

pytestmark = pytest.mark.slow

STEPS = ["store", "peer", "addresses", "outbound", "inbound", "secret", "release", "transport"]
STEPS += ["small transfer", "large transfer"]


@pytest.fixture(autouse=True)
def smaller_transfer(monkeypatch):
    monkeypatch.setattr(steps, "_LARGE", 1 << 20)  # The switch copies each frame in Python.


def doctor(store, variables):
    """Returns the exit status, and the text of each step."""
    os.environ.update({f"MULTIWORLD_{name}": value for name, value in variables.items()})
    sys.argv = ["multiworld", "doctor", "--peer", store]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main()
    return status, {line[:15].strip(): line[15:] for line in output.getvalue().splitlines()}


def run_doctors(site, store, first=None, second=None, **both):
    own = [first or {}, second or {}]
    return results([site.start(host, doctor, store, both | own[host]) for host in (0, 1)])


def failures(report):
    return {step: text for step, text in report.items() if text.startswith("FAILED")}


@needs_nft
def test_two_hosts_that_open_only_the_needed_ports_pass_every_step(make_site):
    site = make_site(2)
    name_hosts(site)
    for host in (0, 1):
        close_ports(site, host, but="29400, 30000")
    outcomes = run_doctors(site, site.address(0), PORTS="30000", SECRET="sesame")
    for host, (status, report) in enumerate(outcomes):
        assert (status, list(report), failures(report)) == (0, STEPS, {})
        assert ("this doctor serves it" in report["store"]) == (host == 0)
        assert report["peer"] == f"node{1 - host}"
        assert report["outbound"] == f"connected to {site.hosts[1 - host].ip()}:30000"
        assert report["transport"] == "TCP"
        assert "sesame" not in str(report)


def test_an_address_that_the_join_corrects_passes_and_a_killed_doctor_is_not_waited_for(make_site):
    site = make_site(2)
    name_hosts(site)
    serve_on_all_addresses(site, 0)

    def keys():
        return sorted(mw.connect_store(site.address(0)).list_keys())

    killed = site.start(1, doctor, site.address(0), {})
    site.start(0, until, lambda: len(keys()) > 1).result()
    killed.kill()
    stores = ["localhost:29400", site.address(0)]
    first, second = results([site.start(host, doctor, stores[host], {}) for host in (0, 1)])
    assert (first[0], second[0]) == (0, 0)
    assert "the join found one that can" in first[1]["inbound"]
    assert "the join found one that can" in second[1]["outbound"]
    left = site.start(0, keys).result()
    assert [key for key in left if "doctor/" in key] == []
    assert C.STANDALONE_KEY in left


@needs_nft
@pytest.mark.parametrize(
    ("verdict", "why"), [("drop", "No answer"), ("reject with tcp reset", "Connection refused")]
)
def test_both_ends_name_the_port_that_a_firewall_blocks(make_site, verdict, why):
    site = make_site(2)
    name_hosts(site)
    close_ports(site, 1, verdict=verdict)
    timeout = "0.25" if verdict == "drop" else "60"  # Only dropped packets are waited for.
    outcomes = run_doctors(site, site.address(0), PORTS="30000", HEARTBEAT_TIMEOUT=timeout)
    for (status, report), step in zip(outcomes, ["outbound", "inbound"], strict=True):
        assert status == 1
        assert f"on node0, 198.18.0.2:30000 of node1 cannot be reached ({why})" in report[step]
        assert re.search("MULTIWORLD_PORTS.*SOCKET_IFNAME.*ADVERTISE", failures(report)[step])
        assert "secret" not in report


@needs_nft
def test_both_ends_name_the_store_that_a_firewall_blocks(make_site):
    site = make_site(2)
    close_ports(site, 0, verdict="reject with tcp reset")
    outcomes = run_doctors(site, site.address(0), JOIN_TIMEOUT="0.5")
    for (status, report), step in zip(outcomes, ["peer", "store"], strict=True):
        assert (status, list(failures(report))) == (1, [step])
        assert re.search(r"198\.18\.0\.1:29400.*let the firewall pass port 29400", report[step])


@pytest.mark.parametrize(
    ("variables", "step", "words"),
    [
        ({"SECRET": "other"}, "secret", "set the same MULTIWORLD_SECRET"),
        ({"SOCKET_IFNAME": "ib0"}, "addresses", "on node1, no network interface 'ib0'"),
    ],
)
def test_one_hosts_setting_fails_the_same_step_on_both(make_site, variables, step, words):
    site = make_site(2)
    name_hosts(site)
    for status, report in run_doctors(site, site.address(0), second=variables):
        assert (status, list(failures(report))) == (1, [step])
        assert words in report[step]


def test_a_path_that_drops_large_frames_fails_only_the_large_transfer(make_site, monkeypatch):
    site = make_site(2, mtu=9000)
    site.limit_frames(4000)
    transfer = steps._transfer

    def abort_once_frames_are_lost(world):
        until(site.frames_lost)
        world.abort()

    def transfer_without_waiting(world, size):
        """The abort stands in for a deadline, which would be short for the healthy steps too."""
        if size == steps._LARGE:
            threading.Thread(target=abort_once_frames_are_lost, args=(world,)).start()
        return transfer(world, size)

    monkeypatch.setattr(steps, "_transfer", transfer_without_waiting)
    for status, report in run_doctors(site, site.address(0)):
        assert (status, list(failures(report))) == (1, ["large transfer"])
        assert "MTU" in report["large transfer"]


def test_text_from_the_other_doctor_stays_on_its_line(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(steps.socket, "gethostname", lambda: "a\x1b[2J\nb")
    store = f"file://{tmp_path}/store"
    for status, report in results([cluster.start(doctor, store, {}) for _ in range(2)]):
        assert (status, list(report), report["peer"]) == (0, STEPS, r"a\x1b[2J\nb")
