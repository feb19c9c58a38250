"""What `src=` and `dst=` mean on a world that `create_world` made.

Torch reads them as global ranks and looks them up in a table per group, where it also looks up the
default group's rank of this process to answer `dist.get_rank(group)`.
"""

import contextlib
import hashlib
import socket
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch.distributed as dist

from multiworld._c10d import private
from multiworld._extension import C

# A member with no known global rank gets a label from here up, which no user would write by chance.
_STRANGERS = 1 << 30


def introduction() -> bytes:
    """Tells the other members this process's job and its global rank there, if it has them."""
    job = _job()
    return b"%s %d" % (job, dist.get_rank()) if job else b""


def _job() -> bytes | None:
    """The same in the processes of one default group, and different elsewhere.

    It comes from where the group's store is, since asking that store could block on a dead host.
    """
    if not dist.is_initialized():
        return None
    store = private.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        local = store.host in ("localhost", "::1") or store.host.startswith("127.")
        place = f"{socket.gethostname() if local else store.host}:{store.port}"
    elif isinstance(store, dist.FileStore | C.FileStore):
        place = store.path  # type: ignore[union-attr, unused-ignore]
    else:
        return None
    job = f"{place} {dist.get_world_size()} {_default_epoch()}"
    return hashlib.sha256(job.encode()).hexdigest()[:32].encode()


def _default_epoch() -> int:
    """A default group that regroups gives out its global ranks anew."""
    default = dist.group.WORLD
    for backend in private.backends_of(default) if default else []:
        if isinstance(backend, C.ProcessGroupMultiWorld):
            # This raises in a forked child, for which its parent's group never changes.
            with contextlib.suppress(RuntimeError):
                return backend.world.epoch.number
    return 0


class RankTable(Mapping[int, int]):
    """Maps global ranks to world ranks, and follows the default group as it comes and goes."""

    def __init__(self, world: C.World, current_labels: Callable[[], list[int]]) -> None:
        self._world = world
        self._current_labels = current_labels
        self._cached: tuple[object, dict[int, int]] = (None, {})

    def __getitem__(self, label: int) -> int:
        return self._current()[label]

    def __iter__(self) -> Iterator[int]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def _current(self) -> dict[int, int]:
        epoch, default = self._world.epoch, dist.group.WORLD
        # Weak, or a destroyed default group would keep its store's port.
        now = epoch.number, default and (weakref.ref(default), default.rank(), _default_epoch())
        key, table = self._cached
        if key != now:
            table = {label: rank for rank, label in enumerate(self._current_labels())}
            self._cached = now, table
        return table


def labels(epoch: C.Epoch) -> list[int]:
    """The members' global ranks, by world rank.

    The two are the same unless the default group gives this process another rank, or gives one
    member the number that the world gives another. Then members of the same job go by their global
    ranks, and the rest cannot be named by `src=` or `dst=` at all: a number that means one peer
    here and another there must raise, not guess.
    """
    default = dist.group.WORLD
    if default is None:
        return list(range(epoch.size))
    job = _job()
    claims: list[int | None] = []
    for _, note in epoch.members():
        their_job, _, rank = note.partition(b" ")
        claims.append(int(rank) if their_job == job and rank.isdigit() else None)
    claims[epoch.rank] = default.rank()
    if default.rank() == epoch.rank and all(
        claim is None or claim == rank or claim >= epoch.size for rank, claim in enumerate(claims)
    ):
        return list(range(epoch.size))
    counts = Counter(claims)
    return [
        claim
        if claim is not None and (counts[claim] == 1 or rank == epoch.rank)
        else _STRANGERS + rank
        for rank, claim in enumerate(claims)
    ]
