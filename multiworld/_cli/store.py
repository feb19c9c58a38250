"""`multiworld store`: serves torch's TCPStore from a process that is not a member of any world."""

import os
import signal
import socket

import torch.distributed as dist

from multiworld._core.store import join_address, parse_address
from multiworld._extension import C


def serve(address: str) -> None:
    host, port = parse_address(address)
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

    # Python writes to this pipe on a signal, even if one of the store's threads receives it.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    store = dist.TCPStore(
        "127.0.0.1" if host == "::" else str(sockaddr[0]),  # A host may have no IPv6 loopback.
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    store.set(C.STANDALONE_KEY, "1")
    print(f"Serving a store on {address}", flush=True)
    if why_wildcard:
        print(f"It listens on every address of this host, because {why_wildcard}", flush=True)
    os.read(read_end, 1)
