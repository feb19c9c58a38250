"""Jobs that restart on the store of their previous run, after a host has vanished."""

import time

import pytest

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, resources

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_reported", [False, True], ids=["silent", "reported unreachable"])
def test_a_restart_waits_for_a_vanished_host_once(make_site, is_reported):
    site, formed = make_site(2), Flags()
    store = site.start_store(0)
    # So many that a wait for each would count as a hang.
    names = [f"w{number}" for number in range(int(HANG_TIMEOUT / (3 if is_reported else 1)) + 2)]

    def create_worlds(timeout):
        return [
            mw.create_world(name, 0, 1, store, heartbeat_timeout=timeout).name for name in names
        ]

    def first_run():
        create_worlds(1)
        resources()
        formed.set()
        time.sleep(HANG_TIMEOUT)

    vanishing = site.start(1, first_run)
    formed.wait()
    site.isolate(site.hosts[1])
    vanishing.kill()
    if is_reported:  # The kernel gives up after 3 s of ARP requests, long before the timeout.
        site.hosts[0].configure("neighbour flush dev eth0")
    assert site.start(0, create_worlds, 3600 if is_reported else 1).result() == names
