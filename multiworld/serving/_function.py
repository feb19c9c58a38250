"""Calls a stage's function, and keeps its sessions' state and its generators between the calls.

All of it runs on the thread that called `serve`, in every rank of a replica.
"""

import contextvars
import dataclasses
import enum
import hashlib
import logging
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch

import multiworld as mw
from multiworld._checks import integer
from multiworld._codec.limits import MAX_BYTES
from multiworld._codec.payload import Snapshot, encode
from multiworld.serving import _streams
from multiworld.serving._connection import Item
from multiworld.serving._modes import Modes

_MAX_ERROR_LENGTH = 2**15
_ENDED = object()

_log = logging.getLogger("multiworld.serving")


class Action(enum.IntEnum):
    CALL = 0  # Calls the function once, for all the targets.
    STEP = 1  # Takes the next item of a stream.
    CLOSE_STREAM = 2
    CLOSE_SESSION = 3
    IDLE = 4  # Does nothing, but lets the ranks of a replica hear from each other.
    STOP = 5  # Closes all streams and sessions.


class Target(NamedTuple):
    """The replica's own numbers for the session and the stream that an action is about."""

    session: int | None = None
    stream: int | None = None


class Failure(NamedTuple):
    text: str


# What an action gives for one target. None is a success without a payload, or a stream's end.
Outcome = Snapshot | Item | Failure | None

_State = dict[Any, Any] | None  # None for a request outside a session.

# The state of the request that runs now. During a batch it is a list, with one for each payload.
_running: contextvars.ContextVar[_State | list[_State]] = contextvars.ContextVar("session state")


def session_state(index: int | None = None) -> dict[Any, Any]:
    """The dict that this replica keeps for the session of the request that `fn` is running.

    It is empty at the session's first request, and is dropped when the session ends.

    Args:
        index: With `max_batch`, the request's position in the list that `fn` was given.

    Raises:
        RuntimeError: `fn` is not running on this thread, or the request is in no session.
    """
    try:
        state = _running.get()
    except LookupError:
        raise RuntimeError("call session_state() inside the fn that serve() runs") from None
    if isinstance(state, list):
        if index is None:
            raise RuntimeError(
                "with max_batch, each payload has its own session: call session_state(index) with"
                " the payload's position in the list"
            )
        state = state[integer("index", index, lowest=0, highest=len(state) - 1)]
    if state is None:
        raise RuntimeError("this request is in no session: send it through client.session()")
    return state


@dataclasses.dataclass(slots=True)
class _Stream:
    items: Iterator[Any]
    state: _State
    modes: Modes = dataclasses.field(default_factory=Modes)
    digest: bytes = b""

    def run(self, operation: Callable[[], Any]) -> Any:
        token = _running.set(self.state)
        try:
            with self.modes.applied():
                return operation()
        finally:
            _running.reset(token)


@dataclasses.dataclass
class StageFunction:
    function: Callable[[Any], Any]
    stage: int
    is_last: bool = True
    batched: bool = False
    gpu: int | None = None
    world: mw.World | None = None  # Of a replica of several ranks. Only rank 0's results are sent.

    def __post_init__(self) -> None:
        self._name = f"stage {self.stage}"
        self.rank = 0
        if self.world is not None:
            self.rank = self.world.rank
            self._name += self.world._core.epoch.with_labels(f" (rank {self.rank})")
        self._states: dict[int, dict[Any, Any]] = {}
        self._streams: dict[int | None, _Stream] = {}

    def run(self, action: Action, targets: list[Target], payloads: list[Any]) -> list[Outcome]:
        """Returns an outcome for each target. Raises only if one of the function's worlds failed.

        It empties `payloads`, so that the function can return their tensors without a copy.
        """
        try:
            if action == Action.CALL:
                return self._call(targets, payloads)
            if action == Action.STEP:
                return [self._step(self._streams[targets[0].stream])]
        except Exception as error:
            return [self._failure(error)] * len(targets)
        finally:
            # An autocast block may stay open, around `serve` or across a `yield`. Its cast weights
            # must not reach the next job, since the model may have been given new ones by then.
            if action != Action.IDLE:
                torch.clear_autocast_cache()
        if action == Action.CLOSE_STREAM:
            self._close(targets[0].stream)
        elif action == Action.CLOSE_SESSION and targets[0].session is not None:
            self._states.pop(targets[0].session, None)
        elif action == Action.STOP:
            for stream in list(self._streams):
                self._close(stream)
            self._states.clear()
        return [None] * len(targets)

    def _call(self, targets: list[Target], payloads: list[Any]) -> list[Outcome]:
        _streams.record_current_stream(payloads)
        states = [None if s is None else self._states.setdefault(s, {}) for s, _ in targets]
        token = _running.set(states if self.batched else states[0])
        try:
            results = (
                self._call_batch(payloads) if self.batched else [self.function(payloads.pop())]
            )
        finally:
            _running.reset(token)
        results.reverse()  # Each is popped in turn, so that no reference to it remains here.
        return [self._accept(results, *each) for each in zip(targets, states, strict=True)]

    def _call_batch(self, payloads: list[Any]) -> list[Any]:
        batch, count = payloads.copy(), len(payloads)
        payloads.clear()
        returned = self.function(batch)
        is_list = isinstance(returned, list | tuple)
        if is_list and len(returned) == count:
            return list(returned)
        if self.rank:
            return [None] * count
        found = f"a list of {len(returned)}" if is_list else f"a {type(returned).__name__}"
        raise TypeError(
            f"with max_batch, fn must return a list with one result for each of its {count}"
            f" payloads, not {found}"
        )

    def _accept(self, results: list[Any], target: Target, state: _State) -> Outcome:
        """Takes the last of `results`, which the function has returned for `target`."""
        if self.batched and isinstance(results[-1], Exception):
            return self._failure(results.pop())
        if target.stream is None:
            return self._pack(results)
        if isinstance(returned := results.pop(), Iterator):
            self._streams[target.stream] = _Stream(returned, state)
            return None
        return Failure(
            f"{self._name} returned a {type(returned).__name__}, and a stream needs a generator."
            " Use call() instead of stream()"
        )

    def _step(self, stream: _Stream) -> Outcome:
        results = [stream.run(lambda: next(stream.items, _ENDED))]
        if results[0] is _ENDED:
            return None
        if isinstance(packed := self._pack(results), Failure):
            return packed
        if packed is not None:
            stream.digest = _extend_digest(stream.digest, packed)
        return Item(stream.digest, packed)

    def _pack(self, results: list[Any]) -> Snapshot | Failure | None:
        """Takes the last of `results`, as it is now: the function may go on to reuse a buffer."""
        returned = results.pop()
        if self.rank:
            return None
        try:
            result = Snapshot(returned)
            returned = None
            _streams.wait_for_copies_to_host(result, self.gpu)
            result.copy_shared_tensors()
        except (TypeError, ValueError) as error:
            if not isinstance(returned, Iterator):
                return Failure(cannot_send(self.stage, error))
            advice = "Read it with stream()" if self.is_last else "Only the last stage may stream"
            return Failure(cannot_send(self.stage, f"a {type(returned).__name__}. {advice}"))
        return result

    def _close(self, number: int | None) -> None:
        stream = self._streams.pop(number, None)
        if stream is not None and isinstance(stream.items, Generator):
            try:
                stream.run(stream.items.close)
            except Exception as error:  # The stream's reader has gone.
                _log.warning("while a stream was closed, %s", self._failure(error).text)

    def _failure(self, error: Exception) -> Failure:
        if _is_world_failure(error):
            raise error
        return Failure(raised(self._name, error))


def raised(subject: str, error: Exception) -> str:
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_ERROR_LENGTH]
    trace = "".join(traceback.format_exception(error))[-_MAX_ERROR_LENGTH:]
    return f"{subject} raised {summary}\n\n{trace}"


def cannot_send(stage: int, cause: object) -> str:
    return f"stage {stage} returned what cannot be sent: {cause}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor that torch can copy and broadcast, whatever its dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _extend_digest(previous: bytes, item: Snapshot) -> bytes:
    metadata, tensors = encode((previous, item), 2 * MAX_BYTES)
    digest = hashlib.sha256(metadata)
    for tensor in tensors:
        if data := bytearray(tensor.nbytes):
            torch.frombuffer(data, dtype=torch.uint8).copy_(as_bytes(tensor))
            digest.update(data)
    return digest.digest()


def _is_world_failure(error: BaseException | None) -> bool:
    """Whether `error` reports a failed world, or was raised `from` such an error."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, mw.BrokenWorldError | mw.RegroupError):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False
