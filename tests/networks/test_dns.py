"""Names that come late or never, and a name server that never answers."""

import logging
import os
import signal
import socket
import subprocess
import threading

import pytest

import multiworld as mw

from harness import Flags, results, until
from networks.setups import collect_log, count_members, join

pytestmark = pytest.mark.slow


def test_silent_dns_holds_up_neither_the_deadline_nor_ctrl_c(make_site, tmp_path):
    settings = {"resolv.conf": "nameserver 127.0.0.1\n", "nsswitch.conf": "hosts: dns\n"}

    def main():
        del os.environ["RES_OPTIONS"]  # This name server is the test's own.
        for name, text in settings.items():
            (tmp_path / name).write_text(text)
            subprocess.run(["mount", "--bind", tmp_path / name, f"/etc/{name}"], check=True)
        with socket.socket(type=socket.SOCK_DGRAM) as server:
            server.bind(("127.0.0.1", 53))
            with pytest.raises(mw.JoinError, match="DNS did not answer for the store's host"):
                mw.create_world("w", 0, 1, "store.test:29400", join_timeout=0.1)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt) as caught:
                mw.create_world("w", 0, 1, "store.test:29400")
            assert caught.value.__context__ is None  # The lookup had not failed by itself.

    make_site(1).start(0, main).result()


def test_a_join_waits_through_signals_for_a_name_a_route_or_an_interface(make_site):
    site, waiting = make_site(6), Flags(5)
    hosts, store = site.hosts, site.start_store(5)
    for host in hosts[:5]:
        host.add_names()
    for host in hosts[3:5]:
        host.configure("address flush dev eth0")
    cases = [
        ("create_world", "late.test:29400", {}, "'late.test' is unknown"),
        ("join_world", "late.test:29400", {}, "'late.test' is unknown"),
        ("join_world", store, {"MULTIWORLD_ADVERTISE": "me.test"}, "MULTIWORLD_ADVERTISE is unkn"),
        ("join_world", store, {}, "has no route"),
        ("join_world", store, {"MULTIWORLD_SOCKET_IFNAME": "eth0"}, "interface 'eth0' is up"),
    ]

    def main(index):
        way, address, variables, complaint = cases[index]
        os.environ.update(variables)
        lines = collect_log(logging.INFO)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)

        def report_waiting():
            until(lambda: any(complaint in line for line in lines))
            waiting.set(index)

        threading.Thread(target=report_waiting).start()
        try:
            if way == "create_world":
                return mw.create_world("alone", 0, 1, address).size
            return count_members(join(way, None, 4, address))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    members = site.start_ranks(main, range(5))
    waiting.wait()
    for host in hosts[:3]:
        host.add_names(f"{hosts[5].ip()} late.test", f"{host.ip()} me.test")
    for host in hosts[3:5]:
        host.configure(f"address add {host.ip()}/24 dev eth0")
    assert results(members) == [1, 4, 4, 4, 4]


def test_a_name_that_never_comes_holds_up_neither_the_deadline_nor_ctrl_c(make_site):
    site = make_site(1)
    site.hosts[0].add_names()

    def main():
        host = r"the store's host 'no\.test'"
        either = f"timed out; ({host} is unknown|DNS did not answer for {host})"
        with pytest.raises(mw.JoinError, match=either):  # The lookup's thread may be stalled.
            mw.create_world("w", 0, 1, "no.test:29400", join_timeout=0.1)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 (the signal may come at once)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            mw.create_world("w", 0, 1, "no.test:29400")

    site.start(0, main).result()
