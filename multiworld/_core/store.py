"""Parses the `store` argument, and connects to the store that it names."""

import contextlib
import importlib
import ipaddress
import os
import re
import signal
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from multiworld._extension import C

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]\s]+)\]|(?P<host>[^:/\[\]\s]+)):(?P<port>[0-9]{1,5})/?")
_FORMS = (
    '"host:port", "tcp://host:port", "[::1]:port", "file:///path", "env://",'
    ' "etcd://host:port/prefix" or a dist.Store'
)

# The package that opens a service's addresses, by their scheme. Each has `open_store`, and needs an
# extra, so it is loaded only for such an address.
_SERVICES = {"etcd": "multiworld._etcd"}

# Torch's server blocks while it resolves each new client's name, and a resolver tries twice, for
# 5 s each.
_STORE_TIMEOUT = timedelta(seconds=12)

_ASYNCHRONOUS_SIGNALS = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE}


def connect_store(store: str | dist.Store) -> dist.Store:
    """Returns the `dist.Store` that a `store` argument names. It never starts a server.

    Use it for keys of your own, or as the `store=` of `init_process_group`. A "file://" store can
    share its file with torch's `FileStore`, but survives a process that dies in a write, and does
    not delete the file at the end.

    An "etcd://" store is one object per address and process, so `set_timeout` affects all its
    users. Its `get` and `wait` poll, and it has no queues. A write is applied at most once, and a
    call raises `ConnectionError` after 30 s without a majority. Its keys outlast a job, so Gloo and
    NCCL need a new prefix for each run.

    Raises:
        ConnectionError: No store answers at the address.
        ValueError: The address is malformed, or its file cannot be a store.
        ImportError: The address needs an extra that is not installed.
        torch.distributed.DistStoreError: Etcd refuses this process's credentials.
    """
    parsed = parse_store(store)
    if isinstance(parsed, dist.Store):
        if isinstance(store, str) and _split_scheme(store)[0] in _SERVICES:
            parsed.check([C.STANDALONE_KEY])  # Opening a service's store sends nothing.
        return parsed
    remedy = C.store_remedy(*parsed)
    unreachable = ConnectionError(f"no store answers at {str(store).strip()}; {remedy}")
    # Probe first, because torch's client would retry until its timeout and log every attempt.
    if not C.store_answers(*parsed):
        C.require_descriptor()
        raise unreachable
    # Block signals, because torch's client treats an interrupted connect as a failure.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ASYNCHRONOUS_SIGNALS)
        client = dist.TCPStore(*parsed, timeout=_STORE_TIMEOUT)
        C.keep_store_alive(client)
        return client
    except dist.DistError as error:
        raise unreachable from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def parse_store(store: object) -> dist.Store | tuple[str, int]:
    """Returns a store, or the host and port of a TCP store that may not be running yet."""
    if isinstance(store, dist.Store):
        return store
    if not isinstance(store, str):
        raise TypeError(f"store must be {_FORMS}, not {_quote(store)}")
    if (path := path_of(store)) is not None:
        return _file_store(path)
    if is_environment(store):
        return _address_from_environment()
    scheme, rest = _split_scheme(store)
    if scheme in _SERVICES:
        opened: dist.Store = importlib.import_module(_SERVICES[scheme]).open_store(rest)
        return opened
    return parse_address(store, f"store must be {_FORMS}")


def is_environment(store: object) -> bool:
    return isinstance(store, str) and _split_scheme(store) in (("env", ""), ("env", "/"))


def path_of(store: str) -> Path | None:
    """Returns the path of a "file://" address, or None for any other address."""
    scheme, rest = _split_scheme(store)
    return Path(os.path.expanduser(rest)) if scheme == "file" else None


def parse_address(text: str, requirement: str = "the address must be HOST:PORT") -> tuple[str, int]:
    scheme, rest = _split_scheme(text)
    match = _ADDRESS.fullmatch(rest) if scheme == "tcp" and rest.isprintable() else None
    if match is None:
        raise ValueError(f"{requirement}, not {_quote(text)}")
    if not 0 < int(match["port"]) < 65536:
        raise ValueError(f"the store's port must be 1 to 65535, not {match['port']}")
    host = match["v6"] or match["host"]
    with contextlib.suppress(ValueError):  # An IPv6-only socket cannot bind ::ffff:a.b.c.d.
        host = str(ipaddress.IPv6Address(host).ipv4_mapped or host)
    return host, int(match["port"])


def join_address(host: str, port: object) -> str:
    host = host.strip().strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _quote(value: object) -> str:
    """Omits the places in which a mistyped URL may hold a password."""
    text = re.sub(r"""(['"](?:[\w+]+://)?).*@""", r"\1...@", repr(value))
    return re.sub(r"\?.*(.)", r"?...\1", text)


def _split_scheme(text: str) -> tuple[str, str]:
    scheme, found, rest = text.strip().partition("://")
    return (scheme.lower(), rest) if found else ("tcp", scheme)


def _address_from_environment() -> tuple[str, int]:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not host or not port:
        raise ValueError('store="env://" needs MASTER_ADDR and MASTER_PORT to be set')
    return parse_address(join_address(host, port), "MASTER_ADDR:MASTER_PORT must be HOST:PORT")


def _file_store(path: Path) -> dist.Store:
    try:
        # Without O_NONBLOCK, opening a device could block forever.
        os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666))
    except OSError as error:
        C.require_descriptor()
        raise ValueError(f"cannot use {str(path)!r} as a store: {error.strerror}") from None
    return C.FileStore(os.fsencode(path))
