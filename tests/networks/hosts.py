"""Hosts in network namespaces, joined by a switch that can delay, lose and block frames.

The switch is a process that copies Ethernet frames between TAP devices, so the hosts run the
kernel's real ARP, IP and TCP and need no netem. The namespaces have no names and no route to the
outside, and end with the last process that is in them. It takes root and the `ip` command.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import fcntl
import itertools
import mmap
import multiprocessing
import os
import random
import select
import socket
import struct
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWNET = 0x20000, 0x4000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000
_LARGEST_FRAME = 1 << 16

_libc = ctypes.CDLL(None, use_errno=True)


class NotAllowedError(Exception):
    """This machine or user cannot make hosts."""


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _use_boot_id(file: Path) -> None:
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _call("mount", bytes(file), b"/proc/sys/kernel/random/boot_id", None, _MS_BIND, None)


def pretend_host(index: int) -> None:
    """Gives a new process the boot id of host `index`, and leaves it on this machine's network.

    Members take each boot id for a host, and reach the other hosts by TCP over loopback.
    """
    with tempfile.NamedTemporaryFile("w") as file:
        print(uuid.UUID(int=index), file=file, flush=True)
        _use_boot_id(Path(file.name))


def can_pretend_hosts() -> bool:
    try:
        subprocess.run(["true"], preexec_fn=lambda: pretend_host(0), check=True)
    except subprocess.SubprocessError:
        return False
    return True


class Host:
    """A network namespace with one interface per segment: eth0, eth1 and so on."""

    def __init__(self, index: int, segments: int, mtu: int, folder: Path) -> None:
        self.index = index
        self.taps: list[int] = []
        self._boot_id = folder / f"boot_id.{index}"
        self._boot_id.write_text(f"{uuid.uuid4()}\n")
        self._names = folder / f"names.{index}"
        # unshare() moves the calling thread, so use a temporary one.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(self._build, segments, mtu).result()

    def _build(self, segments: int, mtu: int) -> None:
        _call("unshare", _CLONE_NEWNET)
        self._namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        commands = ["link set lo up"]
        for segment in range(segments):
            name = f"eth{segment}"
            self.taps.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            request = struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI)
            fcntl.ioctl(self.taps[-1], _TUNSETIFF, request)
            mac = f"02:00:00:00:{segment:02x}:{self.index:02x}"
            commands += [
                f"link set {name} address {mac} mtu {mtu} txqueuelen 10000 up",
                f"address add {self.ip(segment)}/24 dev {name}",
                f"address add {self.ipv6(segment)}/64 dev {name} nodad",
            ]
        self.configure(*commands)

    @property
    def namespace_path(self) -> str:
        """What `ip` takes after `netns`, to put an interface on this host."""
        return f"/proc/{os.getpid()}/fd/{self._namespace}"

    def ip(self, segment: int = 0) -> str:
        return f"198.18.{segment}.{self.index + 1}"  # 198.18.0.0/15 is reserved for network tests.

    def ipv6(self, segment: int = 0) -> str:
        return f"fd00:{segment + 1}::{self.index + 1}"

    def configure(self, *commands: str) -> None:
        """Runs commands of `ip` on this host."""
        subprocess.run(
            ["ip", "-batch", "-"],
            input="\n".join(commands).encode(),
            preexec_fn=lambda: _call("setns", self._namespace, _CLONE_NEWNET),
            check=True,
            capture_output=True,
        )

    def add_names(self, *lines: str) -> None:
        """Appends to this host's own /etc/hosts, which stands in for DNS, and calls it node<index>.

        Only processes that enter the host after the first call see that file.
        """
        if not self._names.exists():
            self._names.mkdir()
            (self._names / "nsswitch.conf").write_text("hosts: files\n")
            lines = ("127.0.0.1 localhost", *lines)
        with (self._names / "hosts").open("a") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def enter(self, own_kernel: bool = True) -> None:
        """Moves a new process to this host. Call it right after a fork, or as `preexec_fn`.

        With `own_kernel` the process sees this host's boot id, as on a separate machine. Otherwise
        it shares the boot id, as containers on one machine do.
        """
        _call("setns", self._namespace, _CLONE_NEWNET)
        if own_kernel:
            _use_boot_id(self._boot_id)
            if self._names.exists():
                _call("unshare", _CLONE_NEWUTS)
                socket.sethostname(f"node{self.index}")
                for file in self._names.iterdir():
                    _call("mount", bytes(file), f"/etc/{file.name}".encode(), None, _MS_BIND, None)

    def close(self) -> None:
        for descriptor in [*self.taps, self._namespace]:
            os.close(descriptor)


class Network:
    """`hosts` on `segments` separate Ethernets. Each frame takes `delay` seconds, one way.

    Any process forked later may change the conditions. Raises NotAllowedError if the hosts cannot
    be created.
    """

    def __init__(
        self, hosts: int, *, segments: int = 1, delay: float = 0.0, mtu: int = 1500
    ) -> None:
        self._segments = segments
        self._delay = delay
        self._loss = ctypes.c_double.from_buffer(mmap.mmap(-1, 8))
        self._largest = ctypes.c_uint64.from_buffer(mmap.mmap(-1, 8))
        self._largest.value = _LARGEST_FRAME
        self._blocked = mmap.mmap(-1, segments * hosts * hosts)
        self._counts = (ctypes.c_uint64 * (segments + 1)).from_buffer(mmap.mmap(-1, 4096))
        self.hosts: list[Host] = []
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            try:
                for index in range(hosts):
                    self.hosts.append(Host(index, segments, mtu, folder))
                    stack.callback(self.hosts[-1].close)
                subprocess.run(["true"], preexec_fn=self.hosts[0].enter, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                raise NotAllowedError(f"cannot make network namespaces: {error}") from error
            switch = multiprocessing.get_context("fork").Process(
                target=self._switch, args=(os.getpid(),), daemon=True
            )
            switch.start()
            stack.callback(switch.join)
            stack.callback(switch.kill)
            self.close = stack.pop_all().close

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def block(
        self, senders: Iterable[Host], receivers: Iterable[Host], segment: int | None = None
    ) -> None:
        """Drops all frames in that one direction, on one segment or on all."""
        segments = range(self._segments) if segment is None else [segment]
        for each, sender, receiver in itertools.product(segments, senders, receivers):
            self._blocked[self._path(each, sender.index, receiver.index)] = 1

    def isolate(self, *side: Host, segment: int | None = None) -> None:
        """Cuts those hosts off from the rest, both ways."""
        rest = [host for host in self.hosts if host not in side]
        self.block(side, rest, segment)
        self.block(rest, side, segment)

    def heal(self) -> None:
        self._blocked[:] = bytes(len(self._blocked))

    def lose(self, share: float) -> None:
        """Drops that share of all frames, at random."""
        self._loss.value = share

    def limit_frames(self, size: int) -> None:
        """Drops all frames larger than `size`, as a path with a wrong MTU does."""
        self._largest.value = size

    def bytes_carried(self, segment: int = 0) -> int:
        return int(self._counts[segment])

    def frames_lost(self) -> int:
        return int(self._counts[self._segments])

    def _path(self, segment: int, sender: int, receiver: int) -> int:
        return (segment * len(self.hosts) + sender) * len(self.hosts) + receiver

    def _switch(self, parent: int) -> None:
        ports = {
            tap: (segment, host.index)
            for host in self.hosts
            for segment, tap in enumerate(host.taps)
        }
        draw = random.Random(0).random
        in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while os.getppid() == parent:
            pause = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else 1.0
            for tap in select.select(list(ports), [], [], pause)[0]:
                segment, sender = ports[tap]
                for frame in _waiting_frames(tap):
                    to_all = frame[0] & 1
                    for receiver in range(len(self.hosts)) if to_all else [frame[5]]:
                        if (
                            sender == receiver
                            or self._blocked[self._path(segment, sender, receiver)]
                        ):
                            continue
                        if draw() < self._loss.value or len(frame) > self._largest.value:
                            self._counts[self._segments] += 1
                            continue
                        self._counts[segment] += len(frame)
                        out = self.hosts[receiver].taps[segment]
                        in_flight.append((time.monotonic() + self._delay, out, frame))
            now = time.monotonic()
            while in_flight and in_flight[0][0] <= now:
                with contextlib.suppress(OSError):  # The receiver's interface is down.
                    os.write(*in_flight.popleft()[1:])


def _waiting_frames(tap: int) -> list[bytes]:
    frames = []
    with contextlib.suppress(BlockingIOError):
        for _ in range(16):  # A limit, so that one port cannot starve the others.
            frames.append(os.read(tap, _LARGEST_FRAME))
    return frames
