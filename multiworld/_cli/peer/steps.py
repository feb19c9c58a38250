"""The steps of the check. Both doctors take them together, and stop at the first that fails."""

import contextlib
import dataclasses
import functools
import hashlib
import ipaddress
import socket
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import multiworld
from multiworld._cli.doctor import unknown_variables
from multiworld._cli.peer.exchange import Exchange, Message, printable
from multiworld._cli.peer.meeting import Meeting
from multiworld._core.creation import create
from multiworld._core.store import parse_address
from multiworld._extension import C
from multiworld._options import Settings
from multiworld._world import World, wrap

_ERRORS = (OSError, RuntimeError, ValueError)
_SMALL, _LARGE = 64, 16 << 20
_TRANSPORTS = {"tcp": "TCP", "shm": "shared memory, so both doctors run on one host"}

# The step that a join's error belongs to, by the words in it, and what to do about it.
_JOIN_FAILURES = [
    ("has another secret", "secret", "set the same MULTIWORLD_SECRET on both hosts, byte for byte"),
    ("incompatible release", "release", "install one release on both hosts"),
]
_LARGE_REMEDY = (
    "small packets pass, so compare the MTU of both interfaces with that of the network, and let"
    " firewalls pass ICMP"
)


class _StepError(Exception):
    """Its arguments are a subject and a text, for each line that reports it."""


class _PeerFailedError(Exception):
    """Ends a join that the other doctor has given up."""


def main(address: str) -> int:
    """Prints a line for each step. Returns 1 if one failed."""
    settings, meeting = Settings.of({"min_size": 1}), Meeting(address)
    for text in unknown_variables():
        _say("warning", text)
    subject = "store"
    try:
        exchange = Exchange(meeting.connect(settings.join_timeout), settings.join_timeout)
        _say(subject, meeting.describe())
        subject = "peer"
        try:
            exchange.find_peer()
        except TimeoutError as error:
            raise TimeoutError(f"{error}; {meeting.remedy_for_peer()}") from None
        passed = _Check(meeting.address, settings, exchange).run()
        exchange.swap("done", {})
        if meeting.server is not None:
            exchange.await_reader("done")
    except _ERRORS as error:
        _say(subject, f"FAILED: {error}")
        return 1
    return 0 if passed else 1


def _say(subject: str, text: str) -> None:
    print(f"{subject:<15}{printable(text)}", flush=True)


class _Check:
    def __init__(self, address: str, settings: Settings, exchange: Exchange) -> None:
        self._address, self._exchange = address, exchange
        self._settings = dataclasses.replace(settings, device=None)
        self._worlds = contextlib.ExitStack()
        self._names = [socket.gethostname(), "the other host"]

    def run(self) -> bool:
        try:
            with self._worlds:
                self._take_steps()
        except _StepError as error:
            for subject, text in zip(error.args[::2], error.args[1::2], strict=True):
                _say(subject, f"FAILED: {text}")
            return False
        return True

    def _take_steps(self) -> None:
        about = {"host": self._names[0], "release": multiworld.__version__}
        peer = self._exchange.swap("peer", about)
        self._names[1] = peer.get("host", "")
        _say("peer", self._names[1])

        ours, theirs = (each.get("address", "") for each in self._agree("addresses", self._listen))
        _say("addresses", f"this host is at {ours}, and the other at {theirs}")
        world = self._form_world(ours, theirs)

        _say("secret", "the same on both" if self._settings.secret else "none on either")
        releases = dict.fromkeys([about["release"], peer.get("release", "")])
        _say("release", f"{' and '.join(releases)}, with the same protocol on both")
        self._agree("small transfer", functools.partial(_transfer, world, _SMALL))
        _say("transport", _TRANSPORTS[world.stats()["transports"][1 - world.rank]])
        _say("small transfer", f"{_SMALL} bytes arrived intact, each way")
        large = functools.partial(_transfer, world, _LARGE)
        rate = self._agree("large transfer", large, _LARGE_REMEDY)[0]["rate"]
        _say("large transfer", f"{_LARGE >> 20} MiB arrived intact, each way, at {rate}")

    def _attempt(self, step: str, action: Callable[[], Message]) -> tuple[Message, Message]:
        """Returns the result of `action` on this host and on the other."""
        try:
            ours = action()
        except _PeerFailedError:
            ours = {}
        except _ERRORS as error:
            ours = {"error": f"on {self._names[0]}, {error}"}
        return ours, self._exchange.swap(step, ours)

    def _agree(
        self, step: str, action: Callable[[], Message], remedy: str = ""
    ) -> tuple[Message, Message]:
        """Like `_attempt`, but an error on either host fails the step on both."""
        results = self._attempt(step, action)
        if errors := [each["error"] for each in results if "error" in each]:
            raise _StepError(step, "; ".join([*errors, remedy] if remedy else errors))
        return results

    def _listen(self) -> Message:
        """Creates a world of one, which listens just as a member of the user's job would."""
        name = f"doctor-{self._exchange.id}"
        self._worlds.enter_context(wrap(create(name, 0, 1, self._address, self._settings)))
        return {"address": self._addresses_in(name)[0]}

    def _addresses_in(self, world: str) -> list[str]:
        """The members' addresses in a world's record."""
        record = C.describe_record(self._exchange.read(C.RECORD_PREFIX + world) or b"")
        if record is None:
            raise RuntimeError("the store has lost the record of the doctor's world")
        return [member[1].decode(errors="replace") for member in record["members"]]

    def _dial(self, ours: str, theirs: str) -> Message:
        host, port = parse_address(theirs)
        try:
            is_loopback = ipaddress.ip_address(host).is_loopback
            if is_loopback and not ipaddress.ip_address(parse_address(ours)[0]).is_loopback:
                raise OSError(0, "That is its loopback")
            socket.create_connection(
                (host, port), min(self._settings.heartbeat_timeout, 60)
            ).close()
        except OSError as error:
            raise ConnectionError(
                f"{theirs} of {self._names[1]} cannot be reached ({error.strerror or 'No answer'});"
                f" {C.UNREACHABLE_REMEDY}"
            ) from None
        return {}

    def _form_world(self, ours: str, theirs: str) -> World:
        """A join may correct an address, so a direction fails only if the world does not form."""
        dials = self._attempt("dial", functools.partial(self._dial, ours, theirs))
        directions = list(zip(("outbound", "inbound"), dials, (theirs, ours), strict=True))
        for subject, dial, target in directions:
            if "error" not in dial:
                _say(subject, f"connected to {target}")
        blocked = [(subject, dial["error"]) for subject, dial, _ in directions if "error" in dial]

        # If only one host can be reached, it is rank 0. An unreachable rank 0 would be dialed again
        # and again until the join's timeout, whereas any other rank is reported at once.
        rank = int("error" in dials[1]) if len(blocked) == 1 else self._exchange.rank
        world, errors = self._join(rank, is_doubtful=bool(blocked))
        for words, subject, remedy in _JOIN_FAILURES:
            if found := [error for error in errors if words in error]:
                raise _StepError(subject, f"{found[0]}; {remedy}")
        if world is None or errors:
            lines = blocked or [("world", error) for error in errors]
            raise _StepError(*(part for line in lines for part in line))
        for subject, _ in blocked:
            _say(subject, "the first address cannot be reached, but the join found one that can")
        return world

    def _join(self, rank: int, is_doubtful: bool) -> tuple[World | None, list[str]]:
        exchange, settings = self._exchange, self._settings
        # A correction takes a few heartbeat timeouts if packets are dropped.
        patience = min(settings.join_timeout, 4 * settings.heartbeat_timeout + 5)
        settings = dataclasses.replace(
            settings,
            join_timeout=patience if is_doubtful else settings.join_timeout,
            timeout=min(settings.timeout, settings.join_timeout),
        )
        name = f"doctor-{min(exchange.id, exchange.peer_id)}-pair"
        joined: list[World] = []

        def stop_if_peer_failed() -> None:
            if "error" in (exchange.peek("join") or {}):
                raise _PeerFailedError

        def join() -> Message:
            state = create(name, rank, 2, self._address, settings, interrupt=stop_if_peer_failed)
            joined.append(self._worlds.enter_context(wrap(state)))
            return {}

        results = self._attempt("join", join)
        return next(iter(joined), None), [each["error"] for each in results if "error" in each]


def _transfer(world: World, size: int) -> Message:
    """Sends `size` bytes each way at once, and checks those that arrive."""
    peer = 1 - world.rank
    sent, expected = (
        torch.frombuffer(
            bytearray(hashlib.shake_128(bytes([rank])).digest(size)), dtype=torch.uint8
        )
        for rank in (world.rank, peer)
    )
    received = torch.zeros_like(expected)
    dist.barrier(world.group)
    start = time.perf_counter()
    sending = dist.isend(sent, group=world.group, group_dst=peer)
    dist.recv(received, group=world.group, group_src=peer)
    seconds = time.perf_counter() - start
    if sending is not None:
        sending.wait()
    if not torch.equal(received, expected):
        raise ValueError(f"{int((received != expected).sum())} of {size} bytes arrived changed")
    return {"rate": f"{size / seconds / 1e6:.0f} MB/s"}
