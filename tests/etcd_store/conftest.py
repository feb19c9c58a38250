import contextlib
import os
import uuid

import pytest

from etcd_store.servers import Etcd, address_of
from harness import free_address

with contextlib.suppress(ImportError):  # Loaded once here, not in every forked rank.
    import multiworld._etcd.store  # noqa: F401


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ETCDCTL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd"), [free_address() for _ in range(3)]) as etcd:
        yield etcd


@pytest.fixture
def etcd(shared_etcd):
    """Three members. Those that an earlier test has killed are started again."""
    return shared_etcd.ready()


@pytest.fixture
def prefix():
    return f"jobs/{uuid.uuid4().hex}"


@pytest.fixture
def address(etcd, prefix):
    return address_of(etcd.endpoints, prefix)
