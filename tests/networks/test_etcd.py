"""A world on several hosts, with its store on etcd."""

import pytest

import multiworld as mw

from etcd_store.servers import Etcd, address_of
from harness import Flags, results
from regrouping import gather_pids, pids

pytestmark = pytest.mark.slow


def test_members_listen_on_their_route_to_etcd(make_site, tmp_path):
    site, done = make_site(2), Flags(2)
    # Neither a host without a route nor loopback may decide a member's address.
    address = address_of(["198.18.9.1:2379", "127.0.0.1:2379", site.address(0)], "job")

    def main(rank):
        members = gather_pids(mw.create_world("w", rank, 2, address))
        done.barrier(rank)
        return members

    with Etcd(tmp_path, [site.address(0)], enter=site.hosts[0].enter) as etcd:
        etcd.start()
        members = site.start_ranks(main, [0, 1])
        assert results(members) == [pids(members)] * 2
