"""Decides which release a subscriber fetches, and which piece from whom. It does no I/O."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from multiworld.weights import _bitmaps
from multiworld.weights._connection import Connection
from multiworld.weights._layout import Layout
from multiworld.weights._messages import MessageType

# The open requests per source: enough to keep its link busy while a piece is checked.
WINDOW = 3


@dataclasses.dataclass(eq=False)
class Request:
    kind: MessageType
    release: str
    pieces: int = 0  # A bitmap.
    known_layout: Layout | None = None  # Of a DESCRIBE.
    base: str = ""  # The release against which the reply may be deltas.


class Source:
    """A peer as a place to fetch from."""

    def __init__(self, peer: Connection) -> None:
        self.peer = peer
        self.unanswered: collections.deque[Request] = collections.deque()
        self.arriving: list[Request] = []  # Each has the one piece that its reply named.
        self.active_at = 0.0  # When it last delivered, or got a request while it had none.
        self.damaged: dict[str, int] = {}  # By release, the pieces that failed their digest.

    @property
    def load(self) -> int:
        return len(self.unanswered) + len(self.arriving)

    def is_stalled(self, now: float, patience: float) -> bool:
        return self.load > 0 and now - self.active_at > patience

    def holds(self, release: str) -> int:
        listing = self.peer.listings.get(release)
        return listing.holds & ~self.damaged.get(release, 0) if listing else 0

    def offers(self, release: str) -> int:
        listing = self.peer.listings.get(release)
        return listing.offers & self.holds(release) if listing else 0

    def requests(self, release: str) -> list[Request]:
        return [each for each in (*self.unanswered, *self.arriving) if each.release == release]

    def add(self, request: Request, now: float) -> Request:
        if not self.load:
            self.active_at = now
        self.unanswered.append(request)
        return request

    def on_refusal(self, request: Request) -> None:
        """Corrects the peer's listing, which its next status would do too late."""
        listing = self.peer.listings.pop(request.release, None)
        if listing is not None and request.kind == MessageType.FETCH_ANY:
            self.peer.listings[listing.id] = listing._replace(
                offers=listing.offers & ~request.pieces
            )


class Release(NamedTuple):
    """Releases are ordered as these tuples are."""

    stamp: int
    id: str
    pieces: int


def obtainable(sources: Iterable[Source]) -> list[Release]:
    """The releases of which the sources hold every piece between them, oldest first."""
    # Also by the number of pieces, so that a peer that lists a wrong one hides no other's copy.
    releases: dict[tuple[str, int], Release] = {}
    held: dict[tuple[str, int], int] = collections.defaultdict(int)
    for source in sources:
        for id, listing in source.peer.listings.items():
            heard, key = Release(listing.stamp, id, listing.pieces), (id, listing.pieces)
            releases[key] = max(heard, releases.get(key, heard))
            held[key] |= source.holds(id)
    return sorted(each for key, each in releases.items() if held[key] == _bitmaps.full(each.pieces))


class Download:
    """The fetching of one release. Its methods take only the sources that are not stalled."""

    def __init__(self, release: Release, now: float) -> None:
        self.release = release
        self.missing = _bitmaps.full(release.pieces)
        self.progress_at = now
        # The pieces to fetch from a publisher even if some subscriber has them, because they have
        # not arrived in time or have arrived damaged.
        self.overdue = 0

    def can_finish(self, sources: list[Source]) -> bool:
        id = self.release.id
        is_listed = any(id in each.peer.listings for each in sources)
        return is_listed and not self.missing & ~_bitmaps.union(s.holds(id) for s in sources)

    def ask_for_manifest(
        self, sources: list[Source], now: float, known_layout: Layout | None
    ) -> Iterator[tuple[Source, Request]]:
        """Yields the request that it has added, unless one is open already."""
        id = self.release.id
        # A subscriber that holds no piece yet may lack the manifest too.
        able = [s for s in sources if id in s.peer.listings and (s.holds(id) or not self.missing)]
        if able and not any(each.requests(id) for each in sources):
            source = min(able, key=lambda each: (each.load, each.peer.is_publisher))
            yield source, source.add(Request(MessageType.DESCRIBE, id, 0, known_layout), now)

    def ask_for_pieces(
        self, sources: list[Source], now: float, patience: float
    ) -> Iterator[tuple[Source, Request]]:
        """Fills the sources' windows, and yields each request that it has added."""
        id = self.release.id
        peers = [each for each in sources if not each.peer.is_publisher]
        publishers = [each for each in sources if each.peer.is_publisher]
        requests = [request for source in sources for request in source.requests(id)]
        promised = (each.pieces for each in requests if each.kind == MessageType.FETCH)
        needed = self.missing & ~_bitmaps.union(promised)
        remote = needed & ~_bitmaps.union(each.holds(id) for each in peers)
        if not requests and now - self.progress_at > patience:
            self.overdue |= remote & _bitmaps.union(each.holds(id) for each in publishers)

        for depth in range(WINDOW):  # In turns, so that the peers share the work.
            for source in sources:
                wanted = remote & self.overdue if source.peer.is_publisher else needed
                if source.load <= depth and (choice := needed & wanted & source.holds(id)):
                    needed &= ~(piece := 1 << _bitmaps.any_of(choice))
                    yield source, source.add(Request(MessageType.FETCH, id, piece), now)
        for source in publishers:
            choice = remote & ~self.overdue & source.offers(id)
            while source.load < WINDOW and len(source.unanswered) < choice.bit_count():
                yield source, source.add(Request(MessageType.FETCH_ANY, id, choice), now)
