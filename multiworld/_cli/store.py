"""`multiworld store`: serves torch's TCPStore from a process that is not a member of any world."""

import os
import signal
import socket
from collections.abc import Callable

import torch.distributed as dist

from multiworld._core.store import join_address, parse_address
from multiworld._extension import C


def serve(address: str) -> None:
    host, port = parse_address(address)
    read_end, write_end = os.pipe()

    def catch_signals() -> None:
        """Python writes to the pipe on a signal, even if one of the store's threads receives it."""
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    _store, why_wildcard = start_server(host, port, on_bound=catch_signals)
    print(f"Serving a store on {join_address(host, port)}", flush=True)
    if why_wildcard:
        print(f"It listens on every address of this host, because {why_wildcard}", flush=True)
    os.read(read_end, 1)


def start_server(
    host: str, port: int, on_bound: Callable[[], None] = lambda: None
) -> tuple[dist.Store, str]:
    """Serves until the result is freed. The text says why it listens on every address, if so."""
    address = join_address(host, port)
    host, why_wildcard = C.wildcard_for(host) or (host, "")
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Prefer IPv4, as members do when they connect.
        family, *_, sockaddr = min(candidates, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(
            sockaddr[:2], family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None

    on_bound()
    store = dist.TCPStore(
        "127.0.0.1" if host == "::" else str(sockaddr[0]),  # A host may have no IPv6 loopback.
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    store.set(C.STANDALONE_KEY, "1")
    return store, why_wildcard
