"""A subscriber's node: it fetches one release after another, and passes on what it holds."""

import asyncio
import functools
import math
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._codec.tensors import CPU
from multiworld.weights._connection import Connection, Outgoing
from multiworld.weights._copies import Assembly, Copy, Recycler
from multiworld.weights._download import Download, Release, Request, Source, obtainable
from multiworld.weights._intake import Intake
from multiworld.weights._layout import MAX_PIECE_BYTES, Layout, id_of
from multiworld.weights._manifest import Manifest, names_layout
from multiworld.weights._messages import Listing, MessageType, invalid_message
from multiworld.weights._node import Node
from multiworld.weights._record import PUBLISHER, SUBSCRIBER, Member, neighbours

# A release that fails for a reason that may pass is tried again, after a delay that doubles.
_MIN_RETRY_DELAY = 0.25
_MAX_RETRY_DELAY = 4.0


class Fetcher(Node):
    def __init__(self, name: str, store: str | dist.Store, options: dict[str, Any]) -> None:
        super().__init__(SUBSCRIBER, name, store, options)
        # Other threads read these two, and wait for them, under this lock.
        self.changed = threading.Condition(threading.RLock())
        self.held: Assembly | None = None
        self.refusal = ""  # Why the latest release could not be taken.

        self._current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        self._sources: dict[Connection, Source] = {}
        self._download: Download | None = None
        self._intake: Intake | None = None  # None until the download's manifest has come.
        self._layout: Layout | None = None
        self._oldest_stamp = 0  # Nothing older than a release that was held is ever fetched.
        self._published_at: dict[int, float] = {}  # By stamp, on this host's monotonic clock.
        self._refused: Release | None = None
        self._refused_until = 0.0
        self._retry_delay = _MIN_RETRY_DELAY
        self._was_overtaken = False
        self._memory = Recycler()
        self._arrivals: set[asyncio.Task[None]] = set()

    def situation(self) -> str:
        """Says why no version has arrived, for the message of a timeout. Any thread may call it."""
        if (download := self._download) is not None:
            count = download.release.pieces
            return f"{count - download.missing.bit_count()} of a version's {count} pieces have come"
        if any(each.is_publisher for each in list(self._connections.values())):
            return "its publisher has nothing newer"
        return "no publisher is connected" + (f" ({self.last_error})" if self.last_error else "")

    def discard(self, modified: Assembly) -> None:
        """Fetches a release again, since the program has changed this copy."""
        if self.held is modified:
            self._hold(None)
            self._advance()

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*self._arrivals)  # Their worlds have been destroyed.
        self._download = self._intake = None
        self._hold(None)
        self._memory.keep(())

    def _choose_peers(self, store: dist.Store, members: list[Member]) -> None:
        peers = neighbours(self._me, members) | {m for m in members if m.role == PUBLISHER}
        self._keep_connected(store, members, peers)
        for former in self._tasks.keys() & set(members) - peers:
            self._tasks[former].cancel()

    def _copies(self) -> dict[str, Copy]:
        return {
            each.id: each for each in (self._intake and self._intake.assembly, self.held) if each
        }

    def _status(self) -> list[Listing]:
        listings = []
        if held := self.held:
            listings.append(self._listing(Release(held.stamp, held.id, held.count), held.holds))
        if self._download is not None:
            listings.append(self._listing(self._download.release, self._holds()))
        return listings

    def _listing(self, release: Release, holds: int) -> Listing:
        age = time.monotonic() - self._published_at[release.stamp]
        return Listing(release.id, release.stamp, age, release.pieces, holds, holds)

    def _note_ages(self, listings: list[Listing]) -> None:
        """Keeps the highest age of each stamp in use, since a delayed status understates it."""
        now, known = time.monotonic(), self._published_at
        for each in listings:
            known[each.stamp] = min(now - each.age, known.get(each.stamp, now))
        heard = [each for peer in self._connections.values() for each in peer.listings.values()]
        self._published_at = {each.stamp: known[each.stamp] for each in (*heard, *self._status())}

    def _offers(self, copy: Copy) -> int:
        return copy.holds

    def _holds(self) -> int:
        return self._intake.assembly.holds if self._intake else 0

    def _on_status(self, connection: Connection, listings: list[Listing]) -> None:
        connection.on_status(listings)
        self._note_ages(listings)
        source = self._sources.setdefault(connection, Source(connection))
        source.damaged = {
            id: bits for id, bits in source.damaged.items() if id in connection.listings
        }
        # The same weights get a new stamp if they are published again under the same version.
        held = self.held
        if held and (again := connection.listings.get(held.id)) and again.stamp > held.stamp:
            held.stamp = self._oldest_stamp = again.stamp
            self._post_status()
        if self._download and (again := connection.listings.get(self._download.release.id)):
            release = self._download.release
            self._download.release = max(release, release._replace(stamp=again.stamp))
        self._advance()

    def _on_loss(self, connection: Connection) -> None:
        self._sources.pop(connection, None)
        self._advance()

    def _on_tick(self) -> None:
        self._advance()
        if self._download is not None:  # Publishers keep the release while they hear of it.
            self._post_status()

    def _advance(self) -> None:
        """Chooses the release to fetch, and asks for what is missing of it."""
        if self._closed:
            return
        now = time.monotonic()
        sources = [s for s in self._sources.values() if not s.is_stalled(now, self._patience)]
        if self._download and not self._is_wanted(self._download.release):
            self._begin(None)
        if self._download is None or not self._download.can_finish(sources):
            self._choose_release(sources, now)
        if self._download is None:
            return
        if self._intake is None:
            requests = self._download.ask_for_manifest(sources, now, self._layout)
        else:
            requests = self._download.ask_for_pieces(sources, now, self._patience)
        for source, request in requests:
            self._send(source.peer, request)

    def _is_wanted(self, release: Release) -> bool:
        refused = self._refused if time.monotonic() < self._refused_until else None
        if refused and release.stamp <= refused.stamp:
            return False
        if self.held is None:
            return release.stamp >= self._oldest_stamp
        return release.id != self.held.id and release[:2] > (self.held.stamp, self.held.id)

    def _choose_release(self, sources: list[Source], now: float) -> None:
        if releases := list(filter(self._is_wanted, obtainable(sources))):
            self._was_overtaken |= self._download is not None
            # A trainer that publishes faster than this member fetches drops its newest release
            # soonest, so the one before it is the safer choice.
            chosen = releases[-2:][0] if self._was_overtaken else releases[-1]
            self._begin(Download(chosen, now))

    def _begin(self, download: Download | None) -> None:
        if self._intake is not None and not self._arrivals:  # Arrivals may still write to it.
            self._memory.keep(self._intake.assembly.tensors)
        self._download, self._intake = download, None
        self._post_status()

    def _hold(self, assembly: Assembly | None) -> None:
        with self.changed:
            dropped, self.held = self.held, assembly
            self.changed.notify_all()
        if dropped is not None:
            self._memory.keep(dropped.tensors)
        self._post_status()

    def _send(self, connection: Connection, request: Request) -> None:
        fields: tuple[Any, ...]
        if (intake := self._intake) is None:
            fields = (request.known_layout.id if request.known_layout else "",)
        else:
            takes_cuda = intake.assembly.gpu is not None and connection.uses_nccl
            request.base = intake.base.id if intake.base else ""
            fields = request.pieces, request.base, takes_cuda
        connection.post(functools.partial(Outgoing, (request.kind, request.release, *fields)))

    def _on_reply(self, connection: Connection, message: Any) -> None:
        source = self._sources.get(connection)
        if source is None or not source.unanswered:
            raise invalid_message(message)
        request, source.active_at = source.unanswered.popleft(), time.monotonic()
        match message:
            case (MessageType.NOTHING,):
                source.on_refusal(request)
            case (MessageType.MANIFEST, bytes(text), bytes() | None as layout_text):
                self._on_manifest(request, text, layout_text)
            case (int(), int(index), _) if index >= 0 and request.pieces >> index & 1:
                self._on_piece(source, request, message)
            case _:
                raise invalid_message(message)
        self._advance()

    def _on_manifest(self, request: Request, text: bytes, layout_text: bytes | None) -> None:
        known = request.known_layout
        layout_id = known.id if known and layout_text is None else id_of(layout_text or b"")
        if id_of(text) != request.release or not names_layout(text, layout_id):
            raise invalid_message("a manifest or a layout with a wrong digest")
        if (download := self._download) is None or download.release.id != request.release:
            return
        if self._intake is not None:  # Another source has answered first.
            return
        release = download.release
        try:
            layout = known if known and layout_text is None else Layout(layout_text or b"")
            if len(layout.pieces) != release.pieces:
                self._abort_wrong_listers(release)
                return
            manifest = Manifest(text, layout)
            assembly = Assembly(manifest, release.stamp, self._gpu_for(layout), self._memory)
        except (ValueError, RuntimeError, MemoryError) as error:
            self._refuse(release, error)
        else:
            with self.changed:
                self.refusal = ""
            self._layout, self._intake = layout, Intake(assembly, self.held)
            self._on_progress(download, assembly)

    def _abort_wrong_listers(self, release: Release) -> None:
        for peer in self._connections.values():
            if (listing := peer.listings.get(release.id)) and listing.pieces == release.pieces:
                del peer.listings[release.id]
                peer.abort("its peer listed a version with a wrong number of pieces")
        self._begin(None)

    def _refuse(self, release: Release, error: Exception) -> None:
        """A ValueError is a fault of the release. Others, such as a lack of memory, may pass."""
        is_repeated = release == self._refused
        doubled = min(2 * self._retry_delay, _MAX_RETRY_DELAY)
        self._retry_delay = doubled if is_repeated else _MIN_RETRY_DELAY
        delay = math.inf if isinstance(error, ValueError) else self._retry_delay
        self._refused, self._refused_until = release, time.monotonic() + delay
        self._memory.keep(())  # The spare tensors may hold the memory that was lacking.
        with self.changed:
            self.refusal = f"this subscriber cannot take the latest version: {error}"
            self.changed.notify_all()
        if not is_repeated:
            self._service.log.warning("%s: %s", self.title, self.refusal)

    def _gpu_for(self, layout: Layout) -> torch.device | None:
        has_cuda = any(each.is_cuda for each in layout.tensors)
        if not has_cuda or self.device == CPU or not torch.cuda.is_available():
            return None
        self._use_gpu(self.device or torch.device("cuda", self._current_gpu))
        return self._gpu

    def _on_piece(self, source: Source, asked: Request, message: Any) -> None:
        """Tasks start in the order of their creation, and so do the receives of their data."""
        request = Request(MessageType.FETCH, asked.release, 1 << message[1], base=asked.base)
        source.arriving.append(request)
        self._arrivals.add(task := asyncio.create_task(self._arrive(source, request, message)))
        task.add_done_callback(self._arrivals.remove)

    async def _arrive(self, source: Source, request: Request, message: Any) -> None:
        try:
            is_right = await _take(self._intake_of(request.release), source.peer, message)
        except mw.BrokenWorldError:
            return  # The connection's reader fails too, and reports the loss.
        except Exception as error:
            self._service.log.exception("%s aborts a connection", self.title)
            source.peer.abort(repr(error))
            return
        finally:
            source.arriving.remove(request)
        source.active_at = time.monotonic()
        may_be_our_base = message[0] == MessageType.DELTAS and request.base
        if not is_right and not may_be_our_base:
            source.damaged[request.release] = (
                source.damaged.get(request.release, 0) | request.pieces
            )
            self._warn("a piece did not match its digest, and is fetched from someone else")
        if self._download is not None and (intake := self._intake_of(request.release)):
            self._download.overdue |= 0 if is_right else request.pieces
            self._on_progress(self._download, intake.assembly)
        self._advance()

    def _intake_of(self, release: str) -> Intake | None:
        """None if this member has moved on to another release."""
        return self._intake if self._intake and self._intake.assembly.id == release else None

    def _on_progress(self, download: Download, assembly: Assembly) -> None:
        download.missing &= ~assembly.holds
        download.progress_at = time.monotonic()
        if download.missing:
            for connection in self._connections.values():
                if not connection.is_publisher:
                    connection.post_status()
            return
        assembly.seal()
        assembly.stamp = self._oldest_stamp = download.release.stamp
        self._download = self._intake = None
        self._was_overtaken = False
        self._hold(assembly)


async def _take(intake: Intake | None, source: Connection, message: Any) -> bool:
    """Returns False for a wrong digest. Without an intake, the piece is discarded."""
    match message:
        case (MessageType.PIECE, index, int(nbytes)) if 0 < nbytes <= max(MAX_PIECE_BYTES.values()):
            if intake is not None:
                return await intake.take_data(index, nbytes, source)
            await source.receive_data(nbytes)
            return True
        case (MessageType.CUDA_PIECE, index, torch.Tensor() as data):
            return intake is None or await intake.take_copy(index, data)
        case (MessageType.DELTAS, index, list(steps)):
            return intake is None or await intake.take_deltas(index, steps)
    raise invalid_message(message)
