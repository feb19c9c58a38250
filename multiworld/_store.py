"""The forms in which a user says where members meet."""

import os
import re
from pathlib import Path

import torch.distributed as dist

_TCP = re.compile(
    r"(?:tcp://)?(?:\[(?P<v6>[^\]\s]+)\]|(?P<host>[^:/\[\]\s]+)):(?P<port>[0-9]{1,5})"
)
_FORMS = '"host:port", "tcp://host:port", "[::1]:port", "file:///path", "env://" or a dist.Store'


def parse_store(store: str | dist.Store) -> dist.Store | tuple[str, int]:
    """A store, or the host and port of one that need not exist yet."""
    if isinstance(store, dist.Store):
        return store
    if not isinstance(store, str):
        raise TypeError(f"store must be {_FORMS}, not {store!r}")
    if store == "env://":
        return parse_store(_address_from_environment())
    if store.startswith("file://"):
        return _file_store(Path(store.removeprefix("file://")))
    return parse_address(store, f"store must be {_FORMS}")


def parse_address(text: str, demand: str = "the address must be HOST:PORT") -> tuple[str, int]:
    match = _TCP.fullmatch(text) if text.isprintable() else None
    if match is None:
        raise ValueError(f"{demand}, not {text!r}")
    if not 0 < int(match["port"]) < 65536:
        raise ValueError(f"the store's port must be 1 to 65535, not {match['port']}")
    return match["v6"] or match["host"], int(match["port"])


def _address_from_environment() -> str:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not host or not port:
        raise ValueError('store="env://" needs MASTER_ADDR and MASTER_PORT to be set')
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _file_store(path: Path) -> dist.Store:
    # FileStore would wait minutes for a missing folder to appear.
    try:
        path.open("ab").close()
    except OSError as error:
        raise ValueError(f"cannot use {str(path)!r} as a store: {error.strerror}") from None
    return dist.FileStore(str(path), -1)
