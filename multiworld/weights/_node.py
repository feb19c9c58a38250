"""What a publisher and a subscriber both do: keep their connections, and answer requests."""

import abc
import asyncio
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._codec.tensors import CPU
from multiworld._discovery.pairs import Pairs
from multiworld._discovery.registry import Registry
from multiworld._discovery.settings import pair_settings, service_name
from multiworld.weights import _bitmaps, _deltas
from multiworld.weights._connection import Connection, Outgoing
from multiworld.weights._copies import Copy
from multiworld.weights._messages import Listing, MessageType, invalid_message
from multiworld.weights._record import Member, Weights

_KIND = f"a {Weights.kind}"
# How long a subscriber waits for a piece before it asks someone else, in heartbeat timeouts.
_PATIENCE = 0.2
_MAX_TICK = 0.25
_NOTHING = Outgoing((MessageType.NOTHING,))


class Node(Pairs[Member]):
    """Once it is open, its state belongs to the thread of its event loop."""

    def __init__(
        self, role: str, name: str, store: str | dist.Store, options: dict[str, Any]
    ) -> None:
        if "timeout" in options:
            raise TypeError(f"{_KIND} has no timeout, except for each call of Subscriber.latest")
        service = Weights(service_name(_KIND, name))
        settings = pair_settings(_KIND, options)
        self.title = service.title
        self.device = settings.device
        if self.device == torch.device("cuda"):
            self.device = torch.device("cuda", torch.cuda.current_device())
        # A world with a device would at once form a communicator, which a CPU peer cannot join.
        settings = dataclasses.replace(settings, device=None)
        super().__init__(Registry(service, store, Member.new(role), self._post_poll), settings)
        self._connections: dict[Member, Connection] = {}
        self._listed: list[Member] | None = None  # None until the store has answered.
        self._without_nccl: set[Member] = set()
        self._gpu: torch.device | None = None
        self._patience = _PATIENCE * settings.heartbeat_timeout

    async def open(self) -> None:
        await super().open()
        self._tick()

    @abc.abstractmethod
    def _copies(self) -> Mapping[str, Copy]:
        """What this member can serve, by release."""

    @abc.abstractmethod
    def _status(self) -> list[Listing]: ...

    @abc.abstractmethod
    def _offers(self, copy: Copy) -> int:
        """The pieces from which a FETCH_ANY gets one."""

    @abc.abstractmethod
    def _on_status(self, connection: Connection, listings: list[Listing]) -> None: ...

    @abc.abstractmethod
    def _on_loss(self, connection: Connection) -> None: ...

    @abc.abstractmethod
    def _on_tick(self) -> None: ...

    def _on_reply(self, connection: Connection, message: Any) -> None:
        raise invalid_message(message)

    def _tick(self) -> None:
        if not self._closed:
            self.loop.call_later(min(self._patience / 2, _MAX_TICK), self._tick)
            self._on_tick()

    def _use_gpu(self, gpu: torch.device) -> None:
        """Gives this thread the device, and a stream that the program's kernels do not hold up."""
        if self._gpu is None:
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(torch.cuda.Stream(gpu))
            self._gpu = gpu

    def _post_status(self) -> None:
        for connection in self._connections.values():
            connection.post_status()

    def _keep_connected(self, store: dist.Store, listed: list[Member], peers: set[Member]) -> None:
        self._listed = listed
        self._without_nccl.intersection_update([*listed, *self._tasks])
        for peer in peers:
            self._connect(store, peer, functools.partial(self._handle, peer))

    async def _handle(self, peer: Member, world: mw.World) -> None:
        uses_nccl = self._settings.transport != "host" and peer not in self._without_nccl
        connection = self._connections[peer] = Connection(world, peer, uses_nccl, self._status)
        tasks = [asyncio.create_task(each) for each in (self._read(connection), connection.write())]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except mw.BrokenWorldError as error:
            if error.cause == "nccl":  # As for two members that share a GPU.
                self._without_nccl.add(peer)
                self._warn(f"CUDA tensors go through host memory to one {peer.role}: {error}")
            raise
        finally:
            del self._connections[peer]
            for task in tasks:
                task.cancel()
            self._on_loss(connection)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, connection: Connection) -> None:
        while True:
            self._on_message(connection, await connection.recv())

    def _on_message(self, connection: Connection, message: Any) -> None:
        match message:
            case (MessageType.STATUS, list(listings)):
                self._on_status(connection, list(map(Listing.parse, listings)))
            case (MessageType.DESCRIBE, str(release), str(known_layout)):
                connection.post(functools.partial(self._describe, release, known_layout))
            case (MessageType.FETCH | MessageType.FETCH_ANY, str(), int(), str(), bool()):
                connection.post(functools.partial(self._serve, connection, *message))
            case _:
                self._on_reply(connection, message)

    def _describe(self, release: str, known_layout: str) -> Outgoing:
        if (copy := self._copies().get(release)) is None:
            return _NOTHING
        layout = copy.manifest.layout
        layout_text = None if layout.id == known_layout else layout.text
        return Outgoing((MessageType.MANIFEST, copy.manifest.text, layout_text))

    def _serve(
        self, to: Connection, kind: int, release: str, wanted: int, base: str, takes_cuda: bool
    ) -> Outgoing:
        if (copy := self._copies().get(release)) is None:
            return _NOTHING
        wanted &= copy.holds if kind == MessageType.FETCH else self._offers(copy)
        if not wanted:
            return _NOTHING
        index = _bitmaps.first(wanted)
        to.given[release] = to.given.get(release, 0) | 1 << index
        may_use_nccl = takes_cuda and to.uses_nccl
        if chain := _deltas.since(copy.chains.get(index, []), base):
            chain = chain if may_use_nccl else [each.to(CPU) for each in chain]
            return Outgoing((MessageType.DELTAS, index, chain), over_nccl=chain[0].words.is_cuda)
        data = copy.piece(index).contiguous().view(torch.uint8)  # A single column has gaps.
        if data.is_cuda and may_use_nccl:
            return Outgoing((MessageType.CUDA_PIECE, index, data), over_nccl=True)
        return Outgoing((MessageType.PIECE, index, data.nbytes), data.cpu())
