"""Weights that anyone can check, and trainers and workers that a test directs."""

import contextlib
import ctypes
import itertools
import mmap
import time

import torch

from multiworld._discovery import pairs
from multiworld.weights import Publisher, Subscriber
from multiworld.weights._origin import _is_behind

from harness import HANG_TIMEOUT, until

# No stall of a loaded machine then makes a subscriber ask for a piece twice.
PATIENT = {"heartbeat_timeout": 5 * HANG_TIMEOUT}
WAIT = HANG_TIMEOUT / 2


def weights_of(version, device="cpu"):
    """Over 4 MiB, so 17 pieces. Every element depends on the version and on its own place."""
    large = torch.arange(version, version + 2**20, dtype=torch.int32, device=device).view(1024, -1)
    small = {f"bias{i}": torch.full((i,), version + 0.5, device=device) for i in range(4)}
    return {"embedding": large, **small, "head": large}


MODEL_BYTES = 4 << 20


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def assert_same(got, expected):
    assert list(got) == list(expected)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert (got[key].dtype, got[key].shape) == (value.dtype, value.shape), key
            assert torch.equal(bits(got[key]), bits(value)), key
        else:
            assert got[key] == value, key


class Traffic:
    """Sees the worlds of this process's publishers and subscribers."""

    def __init__(self):
        self.worlds, create = [], pairs.create_from_settings

        async def observed(*arguments, **options):
            self.worlds.append(world := await create(*arguments, **options))
            return world

        pairs.create_from_settings = observed

    def total(self, count="bytes_sent"):
        return sum(world.stats()[count] for world in self.worlds)


def on_call(kind, method, number, action):
    """Runs `action()` just before the method's call with this number, counted from 1."""
    original, calls = getattr(kind, method), itertools.count(1)

    def hooked(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(kind, method, hooked)


def peers_of(end):
    """How many connections of a Publisher or Subscriber have heard from their other end."""
    connections = list(end._background._node._connections.values())
    return sum(each.heard_at is not None for each in connections)


class _Shared(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("version", "wanted", "peers", "sent", "snapshots", "behind", "reports")
    )


class Process:
    """A trainer or a worker. `version` is the last that it has published, or got and checked."""

    def __init__(self, cluster, turn, open_end, prepare):
        self._shared = shared = _Shared.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Shared)))

        def main():
            traffic = Traffic()
            prepare()
            with open_end() as end:
                while shared.wanted >= 0:
                    turn(end, shared)
                    shared.peers, shared.sent = peers_of(end), traffic.total()
                    shared.reports += 1

        self.member = cluster.start(main)

    @property
    def version(self):
        return self._shared.version

    @property
    def bytes_sent(self):
        return self._fresh().sent

    @property
    def snapshots(self):
        return self._fresh().snapshots

    def publish(self, version, wait=True):
        self._shared.wanted = version
        if wait:
            self.reaches(version)

    def reaches(self, version):
        self._until(lambda: self.version == version)

    def hears_of_delivery(self):
        """Waits until this trainer knows that its connected workers have its last version."""
        until(lambda: self._fresh().behind == 0)

    def connects_to(self, count):
        self._until(lambda: self._shared.peers == count)

    def finish(self):
        self._shared.wanted = -1
        self.member.result()

    def _fresh(self):
        reports = self._shared.reports
        self._until(lambda: self._shared.reports > reports + 1)
        return self._shared

    def _until(self, condition):
        until(lambda: condition() or self.member.process.exitcode is not None)
        if not condition():
            self.member.result()
            raise AssertionError("the process has ended")


class Stream:
    def __init__(self, cluster, store):
        self.cluster, self.store, self.options = cluster, store, PATIENT

    def publisher(self, **options):
        return Publisher("w", self.store, **self.options | options)

    def subscriber(self, **options):
        return Subscriber("w", self.store, **self.options | options)

    def run(self, main, **options):
        """Runs `main(publisher, subscriber)` in a child, as this process must have no threads."""

        def both():
            self.traffic = Traffic()
            with self.subscriber() as subscriber, self.publisher(**options) as publisher:
                return main(publisher, subscriber)

        return self.cluster.start(both).result()

    def trainer(self, prepare=lambda: None, weights=weights_of, **options):
        def turn(publisher, shared):
            if shared.version != (version := shared.wanted) > 0:
                publisher.publish(weights(version), version)
                shared.version = version
            origin = publisher._origin
            shared.snapshots = len(origin._snapshots)
            if origin.newest is not None:
                shared.behind = sum(_is_behind(each, origin.newest) for each in origin._peers)
            time.sleep(0.01)

        return Process(self.cluster, turn, lambda: self.publisher(**options), prepare)

    def worker(self, prepare=lambda: None, weights=weights_of):
        def turn(subscriber, shared):
            with contextlib.suppress(TimeoutError):
                subscriber.latest(after=shared.version, timeout=0.02)
            try:
                version, state_dict = subscriber.latest(timeout=0)
            except TimeoutError:
                return
            if version == shared.version:  # A restarted trainer's version may also be lower.
                return
            assert_same(state_dict, weights(version))
            shared.version = version

        return Process(self.cluster, turn, self.subscriber, prepare)

    def connected(self, trainer, *workers):
        """Waits until these are all connected to each other, and to no one else."""
        for each in trainer, *workers:
            each.connects_to(len(workers))
