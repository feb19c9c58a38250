import gc
import os
import signal

import pytest
import torch

import multiworld

from harness import SLOW_TEST_TIMEOUT, Cluster
from networks import hosts
from suites import SUITES, Suite

# Loaded once here, not in every forked rank. `make test-previous-release` also runs release 0.3.0,
# which has other modules.
if multiworld.__version__ != "0.3.0":
    import multiworld._core.drop_in
    import multiworld._world

# OpenMP's threads do not survive a fork.
torch.set_num_threads(1)

# After a fork, torch rebuilds its thread pool at first use, without a lock. Trigger that here: if
# autograd's threads race to do it, the process can abort. A CUDA build starts eight of them once
# DTensor has run.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

# A shell's background jobs inherit SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

for variable in [name for name in os.environ if name.startswith("MULTIWORLD_")]:
    del os.environ[variable]

# Otherwise worlds that use a file store would listen on the address of the hostname.
os.environ["MULTIWORLD_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Otherwise torch's TCPStore would ask the machine's name server for the name of ::ffff:127.0.0.1.
os.environ["RES_OPTIONS"] = "attempts:0"


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, help="run only this suite of tests/suites.py")


def pytest_configure(config):
    if name := config.getoption("suite"):
        config.pluginmanager.register(Suite(name))


def pytest_collection_modifyitems(config, items):
    if config.getoption("results", None):  # The runner for real GPUs sets shorter limits.
        return
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_TIMEOUT))


def pytest_collection_finish():
    # Otherwise a garbage collection in a forked rank would copy every page of torch's modules.
    gc.collect()
    gc.freeze()


@pytest.fixture
def cluster():
    processes = Cluster()
    yield processes
    processes.close()


@pytest.fixture(scope="session")
def pretend_host():
    if not hosts.can_pretend_hosts():
        pytest.skip("this user cannot make mount namespaces")
    return hosts.pretend_host


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param
