"""MULTIWORLD_PORTS and MULTIWORLD_ADVERTISE on one host. tests/networks has them across hosts."""

import os
import socket

import pytest
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import doctor
from multiworld._network_settings import NetworkSettings

from harness import forget_interfaces, free_port


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("ports", " 30000 - 30099\n", (30000, 30099)),
        ("ports", "65535", (65535, 65535)),
        ("ports", "None", (0, 0)),
        ("advertise", "pod-1.job.test", ("pod-1.job.test", 0)),
        ("advertise", " 10.0.0.1:80 ", ("10.0.0.1", 80)),
        ("advertise", "fd00::1", ("fd00::1", 0)),
        ("advertise", "[fd00::1]:80", ("fd00::1", 80)),
    ],
)
def test_valid_values(monkeypatch, variable, text, expected):
    monkeypatch.setenv(f"MULTIWORLD_{variable.upper()}", text)
    assert getattr(NetworkSettings.from_environment(), variable) == expected


@pytest.mark.parametrize(
    ("variable", "texts"),
    [
        ("MULTIWORLD_PORTS", ["0", "0-9", "9-8", "1-65536", "80,81", "80-", "-80", "many"]),
        ("MULTIWORLD_ADVERTISE", ["a:0", "a:65536", "a:", ":80", "80", "tcp://a", "a b", "[a"]),
    ],
)
def test_invalid_values_raise_at_the_call(monkeypatch, variable, texts):
    for text in texts:
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=f"{variable} must be"):
            mw.create_world("w", 0, 1, dist.HashStore())


def test_what_no_peer_could_connect_to_is_refused(cluster):
    def main():
        os.environ |= {"MULTIWORLD_PORTS": "30000-30009", "MULTIWORLD_ADVERTISE": "127.0.0.1:65530"}
        with pytest.raises(ValueError, match="at most 65526, not 65530"):
            mw.create_world("w", 0, 1, dist.HashStore())
        os.environ["MULTIWORLD_ADVERTISE"] = "0.0.0.0"
        with pytest.raises(ValueError, match="no address that a peer could connect to"):
            mw.create_world("w", 0, 1, dist.HashStore())

    cluster.start(main).result()


def test_an_advertised_address_of_this_host_is_listened_on_once_it_is_free(cluster):
    def main(port):
        forget_interfaces()
        os.environ["MULTIWORLD_ADVERTISE"], store = f"127.0.0.2:{port}", dist.HashStore()
        with (
            socket.create_server(("127.0.0.2", port)),
            pytest.raises(mw.JoinError, match=rf"127\.0\.0\.2:{port} \(MULTIWORLD_PORTS.*in use"),
        ):
            mw.create_world("w", 0, 1, store)
        with mw.create_world("w", 0, 1, store):
            socket.create_connection(("127.0.0.2", port)).close()
        assert doctor._address().startswith(
            f"127.0.0.2, from MULTIWORLD_ADVERTISE; peers are given 127.0.0.2:{port}"
        )

    cluster.start(main, free_port()).result()
