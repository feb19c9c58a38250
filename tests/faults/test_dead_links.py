"""Data links that the network drops while heartbeats pass, and links that only look dead.

Socket filters stand in for a firewall: the kernel drops what they refuse before TCP sees it. Each
case has a world of four with default timeouts, and concerns the link between ranks 1 and 3. All
cases run at once, so the dead links show when the live ones have been silent for long enough.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import termios

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import Cluster, Flags, blame, broken_by, free_address, results, until
from networks.sockets import connections, segments_sent

SIZE, ENDS = 4, (1, 3)
LARGE = 2**21  # Elements. A quarter of them fill a receive window many times.
SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27
TCP_RTO_MAX_MS = 44


def can_limit_backoff():
    with socket.socket() as probe, contextlib.suppress(OSError):
        return probe.getsockopt(socket.IPPROTO_TCP, TCP_RTO_MAX_MS) > 0
    return False


def drop(link, share=1.0):
    """Drops that share of the segments that arrive at this end."""
    program = [
        (0x20, 0, 0, 2**32 - 0x1000 + 56),  # Load a random number.
        (0x25, 0, 1, int(share * (2**32 - 1))),  # Skip the next line unless it is greater.
        (0x06, 0, 0, 2**32 - 1),  # Accept.
        (0x06, 0, 0, 0),  # Drop.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    link.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, header)


def reset(link):
    unspecified = ctypes.create_string_buffer(16)  # Connecting to AF_UNSPEC aborts a connection.
    assert ctypes.CDLL(None).connect(link.fileno(), unspecified, len(unspecified)) == 0


def queued(link, direction):
    return struct.unpack("i", fcntl.ioctl(link, direction, bytes(4)))[0]


def extremes(tensor):
    return {each.item() for each in tensor.aminmax()}


class Case:
    """A world, with this member's end of the link between ranks 1 and 3. The others have none."""

    def __init__(self, name, meeting, address):
        self.rank, self._meeting = meeting.rank, meeting
        self.world = mw.create_world(name, self.rank, SIZE, address, transport="tcp")
        self.work, self._tensor, self._begin = None, torch.ones(LARGE), None
        before = connections().keys()
        self.meet()
        dist.all_to_all_single(torch.empty(SIZE), torch.ones(SIZE), group=self.world.group)

        def find_link():  # If both ends dialed, there are two until one has been closed.
            opened = connections()
            mine = opened.keys() - before
            dist.all_gather_object(ends := [None] * SIZE, mine, group=meeting.group)
            shared = [end for end in ends[1] if end[::-1] in ends[3]]
            if len(shared) != 1:
                return None
            return [opened.get(shared[0][::-1] if self.rank == 3 else shared[0])]

        (self.link,) = until(find_link)

    def meet(self):
        dist.barrier(self._meeting.group)

    def fill_one_window(self):
        """Rank 1 broadcasts, and the others are late."""
        self._start([1], lambda **options: dist.broadcast(self._tensor, group_src=1, **options))
        if self.rank == 3:
            until(lambda: queued(self.link, termios.FIONREAD) > 1000)

    def fill_both_windows(self):
        """The ends send to each other, but must first read from the others, which are late."""
        self._start(ENDS, lambda **options: dist.all_reduce(self._tensor, **options))
        if self.link:
            until(lambda: queued(self.link, termios.FIONREAD) > 1000)

    def _start(self, ranks, collective):
        self._begin = lambda: collective(group=self.world.group, async_op=True)
        if self.rank in ranks:
            self.work = self._begin()

    def drop_at(self, *ranks, share=1.0):
        self.meet()
        if self.rank in ranks:
            drop(self.link, share)
        self.meet()

    def finish(self):
        """Completes any collective that was begun, and returns the extremes of its result."""
        if self._begin:
            (self.work or self._begin()).wait()
        return extremes(self._tensor)

    def sum_of_ones(self):
        dist.all_reduce(total := torch.ones(1), group=self.world.group)
        return total.item()


def send_into_a_dead_link(case):
    case.drop_at(*ENDS)
    options = {"group": case.world.group, "async_op": True}
    case.work = dist.all_to_all_single(torch.empty(SIZE), torch.ones(SIZE), **options)


LIVE = {
    "idle": lambda case: None,
    "lossy": lambda case: case.drop_at(*ENDS, share=0.05),
    "one full window": Case.fill_one_window,
    "two full windows": Case.fill_both_windows,
}
DEAD = {
    "idle": lambda case: case.drop_at(*ENDS),
    "idle, in one direction": lambda case: case.drop_at(3),
    "idle, by a reset": lambda case: case.rank == 1 and reset(case.link),
    "data in flight": send_into_a_dead_link,
    "one full window": lambda case: (case.fill_one_window(), case.drop_at(*ENDS)),
    "two full windows": lambda case: (case.fill_both_windows(), case.drop_at(*ENDS)),
}
# Without the limit, window probes back off, and a stalled test would delay detection by minutes.
SKIPPED = set() if can_limit_backoff() else {"two full windows"}


def run_cases(rank, address):
    meeting = mw.create_world("meeting", rank, SIZE, address)
    dist.all_to_all_single(torch.empty(SIZE), torch.ones(SIZE), group=meeting.group)
    live = {name: Case(f"live {name}", meeting, address) for name in LIVE}
    idle = live["idle"].link
    sent_before = idle and segments_sent(idle)
    dead = {name: Case(f"dead {name}", meeting, address) for name in DEAD if name not in SKIPPED}
    for cases, actions in (live, LIVE), (dead, DEAD):
        for name, case in cases.items():
            actions[name](case)

    seen = {"live": {}, "dead": {}}
    if rank in ENDS:
        broken_by(dead["data in flight"].work.wait)
    for name, case in dead.items():
        error = until(lambda world=case.world: world.error)
        seen["dead"][name] = [blame(error), str(error)]
    seen["probes"] = idle and segments_sent(idle) - sent_before
    for name, case in dead.items():
        case.world.regroup()
        seen["dead"][name].append(case.sum_of_ones())

    for name, case in live.items():
        unsent = case.link is not None and queued(case.link, termios.TIOCOUTQ) > 0
        with contextlib.suppress(FileNotFoundError):
            case.link and case.link.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
        case.meet()
        seen["live"][name] = case.world.error and str(case.world.error)
        if not case.world.error:
            seen["live"][name] = unsent, case.finish(), case.sum_of_ones()
    dist.barrier(meeting.group)
    return seen


def outlast_a_pause(world, ready, resumed):
    tensor = torch.full((LARGE,), world.rank + 1.0)
    dist.barrier(world.group)
    work = world.rank == 0 and dist.broadcast(tensor, 0, world.group, async_op=True)
    ready.set(world.rank)
    resumed.wait()
    (work or dist.broadcast(tensor, 0, world.group, async_op=True)).wait()
    dist.barrier(world.group)
    return extremes(tensor)


@pytest.fixture(scope="module")
def outcome():
    """What each rank saw of the cases, and the members of a job that was stopped meanwhile."""
    with contextlib.closing(Cluster()) as cluster:
        ready, resumed, address = Flags(2), Flags(), free_address()
        paused = cluster.start_world(
            lambda world: outlast_a_pause(world, ready, resumed), 2, transport="tcp"
        )
        ready.wait()
        # One signal reaches both members, so neither runs alone and finds the other silent.
        group = paused[0].process.pid
        for member in paused:
            os.setpgid(member.process.pid, group)
        os.killpg(group, signal.SIGSTOP)
        seen = cluster.run_ranks(lambda rank: run_cases(rank, address), SIZE)
        os.killpg(group, signal.SIGCONT)
        resumed.set()
        yield seen, paused


@pytest.mark.parametrize("name", DEAD)
def test_a_dead_link_breaks_its_world_and_a_regroup_keeps_both_ends(outcome, name):
    if name in SKIPPED:
        pytest.skip("needs TCP_RTO_MAX_MS, from Linux 6.15")
    for seen in outcome[0]:
        culprits, text, total = seen["dead"][name]
        assert culprits == ("exited", ENDS)
        assert "the network dropped the data link between ranks 1" in text
        assert total == SIZE


@pytest.mark.parametrize(
    ("name", "blocked", "value"),
    [
        ("idle", [], 1),
        ("lossy", [], 1),
        ("one full window", [1], 1),
        ("two full windows", ENDS, SIZE),
    ],
)
def test_a_quiet_link_is_not_taken_for_dead(outcome, name, blocked, value):
    expected = [(rank in blocked, {value}, SIZE) for rank in range(SIZE)]
    assert [seen["live"][name] for seen in outcome[0]] == expected


def test_an_idle_link_is_probed_every_two_seconds(outcome):
    # At least 8 s have passed, in which each end has sent three probes and answered three.
    assert min(outcome[0][rank]["probes"] for rank in ENDS) >= 6


def test_a_job_that_is_stopped_with_a_full_window_goes_on(outcome):
    assert results(outcome[1]) == [{1}, {1}]
