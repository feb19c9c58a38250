"""What a caller and a replica say to each other. The roster's format covers these messages too."""

import asyncio
import contextlib
import enum
from collections.abc import Coroutine
from typing import Any, NamedTuple

import multiworld as mw
from multiworld.serving._errors import GivenUpError, StageError


class Say(enum.IntEnum):
    """The first item of a message. The comments list the others."""

    # From the caller.
    CALL = 0  # The request's number; whether it has been lost before; its payload.
    CANCEL = 1  # The number.
    NOTED = 2  # Answers RUNNING.

    # From the replica. Each CALL gets one of the first three.
    RESULT = 3  # The number; the payload.
    FAILURE = 4  # The number; a key of FAILURES; the error's message; its stage.
    DROPPED = 5  # The number.
    RUNNING = 6  # The number of a request that was lost before, or None once its run is over.
    STATUS = 7  # The fields of Status.


FAILURES = {kind.__name__: kind for kind in (StageError, GivenUpError)}


class Status(NamedTuple):
    window: int = 0  # How many unanswered requests this caller may have at the replica.
    others: int = 0  # How many its other callers have there.
    missing: int | None = None  # A later stage of which the replica can reach no replica.
    draining: bool = False


class Edge:
    """The world of one caller and one replica. Only `recv` reports that it has broken."""

    def __init__(self, world: mw.World, peer: str) -> None:
        self.peer = peer  # The id of the member at the other end, which outlasts the edge.
        self.abort = world.abort
        self._channel = mw.Channel(world, 1 - world.rank)
        self._tasks: set[asyncio.Task[None]] = set()
        self.recv = self._channel.recv

    async def send(self, *message: Any) -> None:
        with contextlib.suppress(mw.BrokenWorldError):
            await self._channel.send(message)

    def post(self, *message: Any) -> None:
        """Sends without waiting. Posted messages keep their order."""
        self.spawn(self.send(*message))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task


def is_refusal(error: Exception) -> bool:
    """Whether an end broke the edge because it could not accept a payload.

    Only the text of an abort reaches the other end. A channel uses these words in every release.
    """
    words = "aborted it: it refused a payload"
    return isinstance(error, mw.BrokenWorldError) and words in str(error)


def unexpected(message: object) -> ValueError:
    return ValueError(f"a message makes no sense: {message!r:.200}")
