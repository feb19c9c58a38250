"""`multiworld store`: torch's TCPStore, in a process that is no member of any world."""

import os
import signal
import socket

import torch.distributed as dist

from multiworld._core.store import join_address, parse_address
from multiworld._extension import C


def serve(address: str) -> None:
    host, port = parse_address(address)
    address = join_address(host, port)
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, as members try them.
        family, *_, place = min(candidates, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(place[:2], family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None

    # Whichever thread takes a signal, Python writes to this pipe.
    stopped, stopping = os.pipe()
    os.set_blocking(stopping, False)
    signal.set_wakeup_fd(stopping)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    store = dist.TCPStore(
        str(place[0]),
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    store.set(C.STANDALONE_KEY, "1")
    print(f"Serving a store on {address}", flush=True)
    os.read(stopped, 1)
