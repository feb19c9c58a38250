"""Every connection that outlasts a join is probed, so that no firewall forgets it."""

import socket

import pytest
import torch.distributed as dist

import multiworld as mw

from harness import client_of, free_address
from networks.sockets import connections, keepalive_period


def periods():
    return {ports: keepalive_period(each) for ports, each in connections().items()}


@pytest.mark.parametrize("way", ["address", "store", "prefixed store", "init_process_group"])
def test_links_heartbeats_and_the_store_connection_are_probed(cluster, monkeypatch, way):
    address = cluster.start_store()
    monkeypatch.setenv("MULTIWORLD_TRANSPORT", "tcp")
    monkeypatch.setenv("MULTIWORLD_HEARTBEAT_TIMEOUT", "3600")

    def main(rank):
        inherited, group = periods().keys(), None
        if way == "init_process_group":
            dist.init_process_group("multiworld", store=client_of(address), rank=rank, world_size=2)
        else:
            store = address if way == "address" else client_of(address)
            store = dist.PrefixStore("job", store) if way == "prefixed store" else store
            group = mw.create_world("w", rank, 2, store).group
        dist.barrier(group)
        found = {ports: period for ports, period in periods().items() if ports not in inherited}
        dist.barrier(group)
        return found

    for found in cluster.run_ranks(main, 2):
        assert len(found) >= (3 if way == "address" else 4)
        assert set(found.values()) == {10}, found


def test_both_ends_of_a_connection_to_a_hosted_store_are_probed(cluster):
    address = free_address()
    port = int(address.split(":")[1])

    def main():
        with mw.create_world("w", 0, 1, address):
            before = periods().keys()
            store = mw.connect_store(address)
            store.set("key", "value")
            new = {ports: period for ports, period in periods().items() if ports not in before}
            return {(ports.index(port), period) for ports, period in new.items()}

    assert cluster.start(main).result() == {(0, 10), (1, 10)}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_a_connection_to_the_same_port_of_another_address_is_left_alone(cluster, host):
    port = int(free_address().split(":")[1])

    def main():
        store = dist.TCPStore(host, port, is_master=True)  # It listens on every address.
        (own,) = (each for ports, each in connections().items() if ports[1] == port)
        other = socket.create_connection(("127.0.0.2", port))
        with other, mw.create_world("w", 0, 1, store):
            return keepalive_period(own), keepalive_period(other)

    assert cluster.start(main).result() == (10, None)
