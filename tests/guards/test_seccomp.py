"""A seccomp filter that forbids an optional system call costs speed, and never a process."""

import concurrent.futures
import ctypes
import errno
import logging
import os
import platform
import resource
import signal
import struct
import sys

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import doctor

from harness import START_TIMEOUT, Flags, free_address, until

NUMBERS = {
    "x86_64": {"process_vm_readv": 310, "memfd_create": 319, "clone": 56, "acct": 163},
    "aarch64": {"process_vm_readv": 270, "memfd_create": 279, "clone": 220, "acct": 89},
}.get(platform.machine())
ACTIONS = {
    "kill the process": 0x80000000,
    "kill the thread": 0,
    "raise SIGSYS": 0x30000,
    "refuse": 0x50000 | errno.EPERM,
}
LIBC = ctypes.CDLL(None)

pytestmark = pytest.mark.skipif(NUMBERS is None, reason="unknown system call numbers")


def forbid(call, action="kill the process"):
    """Adds a filter to the calling thread, which the threads that it starts inherit."""
    program = [
        (0x20, 0, 0, 0),  # Load the call's number.
        (0x15, 0, 1, NUMBERS[call]),  # Skip the next line unless it is this one.
        (0x06, 0, 0, ACTIONS[action]),
        (0x06, 0, 0, 0x7FFF0000),  # Allow.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    zero = ctypes.c_ulong(0)
    assert LIBC.prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert LIBC.prctl(22, ctypes.c_ulong(2), header, zero, zero) == 0  # PR_SET_SECCOMP


def gather_blocks(world):
    """Gathers blocks of a size that is read from the sender. Returns the links' transports."""
    blocks = [torch.arange(2**15) + rank for rank in range(world.size)]
    for _ in range(3):
        outputs = [torch.empty_like(block) for block in blocks]
        dist.all_gather(outputs, blocks[world.rank], group=world.group)
        assert all(map(torch.equal, outputs, blocks))
    return set(world.stats()["transports"].values())


@pytest.mark.parametrize("action", ACTIONS)
def test_shared_memory_works_without_process_vm_readv(cluster, action):
    address = free_address()

    def main(rank):
        if rank > 0:
            forbid("process_vm_readv", action)
        return gather_blocks(mw.create_world("w", rank, 3, address))

    assert cluster.run_ranks(main, 3) == [{"shm"}] * 3


def test_a_filter_that_comes_after_the_first_use_is_noticed(cluster):
    def main(world):
        gather_blocks(world)
        forbid("process_vm_readv")
        return gather_blocks(world)

    assert cluster.run_world(main, 2) == [{"shm"}] * 2


def test_a_second_filter_is_noticed_by_the_next_world(cluster):
    address = cluster.start_store()

    def main(rank):
        forbid("acct")
        with mw.create_world("first", rank, 2, address) as world:
            gather_blocks(world)
        forbid("process_vm_readv")
        return gather_blocks(mw.create_world("second", rank, 2, address))

    assert cluster.run_ranks(main, 2) == [{"shm"}] * 2


def test_each_thread_is_held_to_its_own_filter(cluster):
    def main(world):
        for call in "acct", "process_vm_readv":
            with concurrent.futures.ThreadPoolExecutor(1, "", forbid, [call]) as thread:
                transports = thread.submit(gather_blocks, world).result()
        return transports

    assert cluster.run_world(main, 2) == [{"shm"}] * 2


def test_without_memfd_create_there_is_tcp_and_one_warning(cluster, caplog):
    address, done = free_address(), Flags(2)

    def main(rank):
        caplog.set_level(logging.WARNING, "multiworld")
        forbid("memfd_create")
        world = mw.create_world("w", rank, 2, address)
        # The connecting side tries shared memory, so make each rank connect one link.
        if rank == 0:
            dist.send(torch.ones(1), 1, world.group)
        else:
            work = dist.barrier(world.group, async_op=True)
        until(lambda: caplog.messages)
        done.barrier(rank)
        work.wait() if rank == 1 else dist.barrier(world.group)
        return gather_blocks(world), caplog.messages

    for transports, (line,) in cluster.run_ranks(main, 2):
        assert transports == {"tcp"}
        assert "using TCP" in line
        assert "seccomp" in line


def test_where_no_child_can_be_started_nothing_is_risked(cluster):
    def main(world):
        gather_blocks(world)
        forbid("clone", "refuse")
        forbid("process_vm_readv")
        return gather_blocks(world)

    assert cluster.run_world(main, 2) == [{"shm"}] * 2


def test_a_trial_that_cannot_start_is_reported_with_its_own_error(cluster):
    def main():
        forbid("clone", "refuse")
        return doctor._shared_memory()

    report = cluster.start(main).result()
    assert "cannot run the child process" in report
    assert os.strerror(errno.EPERM) in report
    assert "seccomp" not in report


def test_the_program_sees_nothing_of_the_trial(cluster, tmp_path):
    address = free_address()

    def main(rank):
        os.chdir(tmp_path)
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
        signals = []
        for number in signal.SIGCHLD, signal.SIGSYS:
            signal.signal(number, lambda number, _: signals.append(number))
        forbid("process_vm_readv", "raise SIGSYS")
        gather_blocks(mw.create_world("w", rank, 2, address))
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG | 0x40000000)  # __WALL
        return signals

    assert cluster.run_ranks(main, 2) == [[], []]
    assert list(tmp_path.iterdir()) == []


# As under systemd, the filter is there before the library is loaded.
INHERITED = """
import sys, multiworld as mw, torch, torch.distributed as dist
world = mw.create_world("w", 1, 2, sys.argv[1])
for _ in range(3):
    block = torch.arange(2**15) + 1
    dist.all_gather([torch.empty_like(block), torch.empty_like(block)], block, group=world.group)
"""


def test_a_process_that_starts_under_a_filter_lives(cluster):
    address = free_address()

    def start():
        forbid("process_vm_readv")
        os.execv(sys.executable, [sys.executable, "-c", INHERITED, address])

    filtered = cluster.start(start)
    peer = cluster.start(lambda: gather_blocks(mw.create_world("w", 0, 2, address)))
    assert peer.result(START_TIMEOUT) == {"shm"}
    assert filtered.status() == 0


def test_the_doctor_outlives_and_names_a_filter_on_memfd_create(cluster):
    def main():
        before = doctor._shared_memory()
        forbid("memfd_create")
        return before, doctor._shared_memory()

    before, after = cluster.start(main).result()
    assert before.startswith("memfd works")
    assert after.startswith("memfd is refused")
    assert "seccomp" in after
