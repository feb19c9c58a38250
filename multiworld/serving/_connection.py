"""The messages between a caller and a replica. They are part of the wire protocol."""

import asyncio
import enum
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import torch

import multiworld as mw
from multiworld._aio.service_channel import ServiceChannel
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import Snapshot, dtype_names, dtypes_except
from multiworld.serving._errors import GivenUpError, SessionLostError, StageError

# A replica is *stalled* once one run of its function, or its silence, has lasted this long.
STALL_TIME = 2.0
# How many items of a stream a replica may send before its caller has passed them on.
STREAM_WINDOW = 8


class MessageType(enum.IntEnum):
    """The first item of a message, which is a tuple. The comments list the remaining items."""

    # The first from each end: the names of its dtypes, and whether it can receive over NCCL.
    ACCEPTS = 13

    # From the caller. A CALL has a request number; whether the request was lost with a replica
    # before; a session number or None; the fields of StreamStart or None; and the payload.
    CALL = 0
    CANCEL = 1  # Request number.
    ACK = 2  # Acknowledges RUNNING.
    CREDIT = 8  # Request number, the stream's new limit.
    CLOSE = 9  # Session number.
    RECALL = 10  # Asks for the requests that have not begun and that could run elsewhere.

    # From the replica. Each CALL ends with a RESULT, FAILURE, DROPPED, RETURNED or DECLINED.
    RESULT = 3  # Request number, payload. At the end of a stream the payload is None.
    FAILURE = 4  # Request number, key of ERROR_TYPES, error message, stage.
    DROPPED = 5  # Request number.
    RUNNING = 6  # Number of a request that was lost before and is about to run, or None afterwards.
    STATUS = 7  # The fields of Status. It is repeated while the caller has requests here.
    ITEM = 11  # Request number, digest of the stream up to and including this item, payload.
    RETURNED = 12  # Number of a recalled request.
    DECLINED = 14  # Number of a request that would have begun a session or stream, and the reason.
    REPLAYED = 15  # Number of a resumed stream, which has repeated one more of the caller's items.


ERROR_TYPES = {kind.__name__: kind for kind in (StageError, GivenUpError, SessionLostError)}


class Status(NamedTuple):
    window: int = 0  # How many unanswered requests this caller may have at the replica.
    other_load: int = 0  # How many unanswered requests the replica has from its other callers.
    missing_stage: int | None = None  # A later stage that has no reachable replica.
    draining: bool = False
    stalled: bool = False
    batch_room: int = 0  # How many requests keep the batches of this and all later stages full.


class StreamStart(NamedTuple):
    position: int = 0  # How many items the caller has from earlier replicas.
    digest: bytes = b""  # Of those items.
    limit: int = STREAM_WINDOW  # The position at which the replica must wait for a CREDIT.


class Item(NamedTuple):
    digest: bytes  # Of the stream up to and including this item.
    payload: Any


class UnacceptableError(ValueError):
    """A message was not sent, since the other end could not have received its payload."""


class Connection:
    """The world of one caller and one replica. Only `listen` reports that it has broken.

    A receiver can refuse a payload only by aborting the world, which ends all sessions on it. So
    each end says what it accepts, and a sender raises `UnacceptableError` for anything else.
    """

    def __init__(self, world: mw.World, peer_id: str) -> None:
        self.peer_id = peer_id  # Stays the same if the peer reconnects.
        self.abort = world.abort
        self._channel = ServiceChannel(world, 1 - world.rank)
        self._tasks: set[asyncio.Task[None]] = set()
        self._uses_nccl = world._settings.transport != "host"
        self._peer_lacks_nccl = False  # Only if this end would use it.
        self._peer_lacks_dtypes: set[torch.dtype] = set()
        # Unlike `is_available`, `device_count` does not initialize CUDA.
        has_nccl = self._uses_nccl and torch.cuda.device_count() > 0
        self.post(MessageType.ACCEPTS, dtype_names(), has_nccl)

    async def listen(self, on_message: Callable[[Any], bool]) -> None:
        """Passes each message to `on_message`, until that returns False or raises."""
        await self._channel.listen(self._on_first_message)
        await self._channel.listen(on_message)

    async def send(self, *message: Any) -> None:
        self._check(message)
        try:
            if (pending := self._channel.start_send(message)) is not None:
                await pending.wait(polls=False)
        except mw.BrokenWorldError:
            return

    def post(self, *message: Any) -> None:
        """Sends without waiting."""
        self._check(message)
        try:
            self._channel.start_send(message)
        except mw.BrokenWorldError:
            return

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _on_first_message(self, message: Any) -> bool:
        match message:
            case (MessageType.ACCEPTS, list(names), bool(has_nccl)):
                self._peer_lacks_dtypes = dtypes_except(names)
                self._peer_lacks_nccl = self._uses_nccl and not has_nccl
                return False
        raise invalid_message(message)

    def _check(self, message: tuple[Any, ...]) -> None:
        if not (self._peer_lacks_dtypes or (self._peer_lacks_nccl and torch.cuda.is_initialized())):
            return
        for tensor in Snapshot(message, MAX_BYTES, 0).tensors:
            if tensor.dtype in self._peer_lacks_dtypes:
                raise UnacceptableError(f"the receiver's release of torch lacks {tensor.dtype}")
            if tensor.is_cuda and self._peer_lacks_nccl:
                raise UnacceptableError(
                    "its CUDA tensors would go over NCCL, which the receiver cannot use. Send CPU"
                    ' tensors, or give both members transport="host"'
                )


def is_refusal(error: Exception) -> bool:
    """Whether one end aborted the connection because it could not accept a payload.

    Only the text of an abort reaches the other end. A channel uses these words in every release.
    """
    words = "aborted it: it refused a payload"
    return isinstance(error, mw.BrokenWorldError) and words in str(error)


def invalid_message(message: object) -> ValueError:
    return ValueError(f"received an invalid message: {message!r:.200}")
