"""The store at which two doctors meet."""

import contextlib
import time

import torch.distributed as dist

from multiworld._cli.store import start_server
from multiworld._core.store import connect_store, join_address, parse_store

_RETRY_INTERVAL = 0.2


class Meeting:
    """Connects to a store. If none answers at an address of this host, it serves one there."""

    def __init__(self, address: str) -> None:
        self.address = address.strip()
        self.server: dist.Store | None = None
        self._why_wildcard = ""
        parsed = parse_store(address)
        self._tcp = None if isinstance(parsed, dist.Store) else parsed

    def connect(self, timeout: float) -> dist.Store:
        """Waits for the store, since the other doctor may be the one that serves it."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return connect_store(self.address)
            except ConnectionError as error:
                if self._start_server():
                    continue
                if time.monotonic() >= deadline:
                    raise ConnectionError(f"after {timeout:g} s, {error}") from None
            time.sleep(_RETRY_INTERVAL)

    def describe(self) -> str:
        if self.server is None:
            return f"{self.address} answers"
        wildcard = f", on every address, because {self._why_wildcard}" if self._why_wildcard else ""
        return f"nothing answered at {self.address}, so this doctor serves it{wildcard}"

    def remedy_for_peer(self) -> str:
        """What to check if the other doctor does not come."""
        start = f"run `multiworld doctor --peer {self.address}` on the other host"
        if self._tcp is None:
            return f"{start}, which must reach the same store"
        return (
            f"{start}. If it is running, it cannot reach {join_address(*self._tcp)}: let the"
            f" firewall pass port {self._tcp[1]}, and give both an address that is not loopback"
        )

    def _start_server(self) -> bool:
        if self._tcp is None or self.server is not None:
            return False
        with contextlib.suppress(OSError):  # The address is another host's, or the port is taken.
            self.server, self._why_wildcard = start_server(*self._tcp)
        return self.server is not None
