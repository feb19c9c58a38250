"""What `src=` and `dst=` mean on a world that `create_world` made.

Torch takes them for global ranks, and translates them through a table per group. It also answers
`dist.get_rank(group)` by looking up this process's rank in the default group in that table.
"""

import contextlib
import hashlib
import socket
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch.distributed as dist

from multiworld._c10d.private import tables
from multiworld._c10d.private.backends import backends_of
from multiworld._extension import C

# A member whose global rank is unknown gets a number from here up, which nobody passes by accident.
_FIRST_PLACEHOLDER = 1 << 30


def member_metadata() -> bytes:
    """This process's job id and global rank, for the other members. Empty without a job id."""
    job = job_id()
    return b"%s %d" % (job, dist.get_rank()) if job else b""


def job_id() -> bytes | None:
    """An id that exactly the processes of one default group share.

    It is derived from the location of that group's store. Querying the store instead could block,
    if its host is dead.
    """
    if not dist.is_initialized():
        return None
    store = tables.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        location = location_of(store.host, store.port)
    elif isinstance(store, dist.FileStore | C.FileStore):
        location = store.path  # type: ignore[union-attr, unused-ignore]
    else:
        return None
    job = f"{location} {dist.get_world_size()} {_default_epoch()}"
    return hashlib.sha256(job.encode()).hexdigest()[:32].encode()


def location_of(host: str, port: object) -> str:
    """Names a server so that the loopback addresses of two hosts differ."""
    is_local = host in ("localhost", "::1") or host.startswith("127.")
    return f"{socket.gethostname() if is_local else host}:{port}"


def _default_epoch() -> int:
    """The default group's epoch. Each regroup of that group reassigns the global ranks."""
    default = dist.group.WORLD
    for backend in backends_of(default) if default else []:
        if isinstance(backend, C.ProcessGroupMultiWorld):
            # Reading the epoch raises in a forked child, whose inherited group never changes.
            with contextlib.suppress(RuntimeError):
                return backend.world.epoch.number
    return 0


class RankTable(Mapping[int, int]):
    """Maps global ranks to world ranks. It follows changes of the epoch and the default group."""

    def __init__(self, world: C.World, compute_global_ranks: Callable[[], list[int]]) -> None:
        self._world = world
        self._compute_global_ranks = compute_global_ranks
        self._cached: tuple[object, dict[int, int]] = (None, {})

    def __getitem__(self, global_rank: int) -> int:
        return self._current()[global_rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def _current(self) -> dict[int, int]:
        epoch, default = self._world.epoch, dist.group.WORLD
        # A strong reference would keep a destroyed default group alive, and its store's port open.
        key = epoch.number, default and (weakref.ref(default), default.rank(), _default_epoch())
        cached_key, table = self._cached
        if key != cached_key:
            table = {each: rank for rank, each in enumerate(self._compute_global_ranks())}
            self._cached = key, table
        return table


def global_ranks(epoch: C.Epoch) -> list[int]:
    """The members' global ranks, in the order of their world ranks.

    The two kinds of rank are equal, unless the default group gives this process another rank than
    the world does, or gives one member the number that the world gives another. In that case the
    members of this process's job go by their global ranks, and `src=` and `dst=` cannot name the
    others at all: an ambiguous number must raise, not pick a peer.
    """
    default = dist.group.WORLD
    if default is None:
        return list(range(epoch.size))
    job = job_id()
    reported: list[int | None] = []
    for _, metadata in epoch.members():
        their_job, _, rank = metadata.partition(b" ")
        reported.append(int(rank) if their_job == job and rank.isdigit() else None)
    reported[epoch.rank] = default.rank()
    if default.rank() == epoch.rank and all(
        each is None or each == rank or each >= epoch.size for rank, each in enumerate(reported)
    ):
        return list(range(epoch.size))
    counts = Counter(reported)
    return [
        each
        if each is not None and (counts[each] == 1 or rank == epoch.rank)
        else _FIRST_PLACEHOLDER + rank
        for rank, each in enumerate(reported)
    ]
