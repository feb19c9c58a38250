"""Fixtures of the tests on real networks."""

import pytest

from multiworld._cli import store as store_command
from multiworld._extension import C

from harness import forget_interfaces, until
from networks.hosts import Network, NotAllowedError

PORT = 29400


class Site(Network):
    """A network that can start the cluster's processes on its hosts."""

    def __init__(self, cluster, hosts, **conditions):
        super().__init__(hosts, **conditions)
        self._cluster = cluster

    def start(self, host, function, *args, own_kernel=True):
        def main():
            self.hosts[host].enter(own_kernel)
            forget_interfaces()
            return function(*args)

        return self._cluster.start(main)

    def start_ranks(self, function, hosts, **options):
        """Runs `function(rank)` on the host that `hosts` gives for each rank."""
        return [self.start(host, function, rank, **options) for rank, host in enumerate(hosts)]

    def address(self, host, segment=0):
        return f"{self.hosts[host].ip(segment)}:{PORT}"

    def start_store(self, host):
        self.start(host, store_command.serve, self.address(host))
        self.start(host, until, lambda: C.store_answers(self.hosts[host].ip(), PORT)).result()
        return self.address(host)


@pytest.fixture
def make_site(cluster):
    sites = []

    def make(hosts, **conditions):
        try:
            sites.append(Site(cluster, hosts, **conditions))
        except NotAllowedError as error:
            pytest.skip(str(error))
        return sites[-1]

    yield make
    for site in sites:
        site.close()
