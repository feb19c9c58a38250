"""Failures while NCCL connects, when a thread can be blocked inside it."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from gpu_checks import data, same, total

import multiworld as mw

from gpu.support import (
    COUNT,
    LONG,
    MODES,
    VIRTUAL,
    choose_mode,
    eventually,
    in_background,
    is_tearing_down,
    reduce_async,
    set_knob,
)
from harness import Flags, blame, broken_by, free_address, until

CAUSES = {"abort": "aborted", "kill": "exited", "freeze": "silent"}

FIRST_CALLS = {
    "communicator": reduce_async,
    "collective": reduce_async,
    "transfer": lambda world, tensor: dist.isend(tensor, 2, world.group),
    "batch": lambda world, tensor: dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, tensor, 2, world.group)]
    )[0],
}


def stall_inside_nccl(folder):
    """Blocks this process in NCCL's initialization, after the others have entered theirs."""
    # Real NCCL starts by reading this file, and blocks because nobody writes to the pipe.
    os.mkfifo(pipe := folder / "nccl.conf")
    os.environ["NCCL_CONF_FILE"] = str(pipe)
    set_knob("hold_init", 1)


@pytest.mark.parametrize("failure", CAUSES)
@pytest.mark.parametrize("what", FIRST_CALLS)
@pytest.mark.parametrize("mode", MODES)
def test_a_failure_while_connecting(gpus, finding, tmp_path, mode, what, failure):
    """Rank 0 waits for rank 2, which never answers. Afterwards ranks 0 and 1 go on together."""
    address, calling, abort = free_address(), Flags(3), Flags()

    def main(rank, device):
        choose_mode(mode)
        world = mw.create_world("doomed", rank, 3, address, heartbeat_timeout=2)
        tensor = data(rank, COUNT, device)
        if what != "communicator":
            world.group._get_backend(device).eager_connect_single_device(device)
        elif rank == 2:
            stall_inside_nccl(tmp_path)
        dist.barrier(world.group)
        if rank == 0 and failure == "abort":
            in_background(device, lambda: (abort.wait(), world.abort()))
        calling.set(rank)

        if rank == 0 or what == "communicator":
            broken_by(lambda: FIRST_CALLS[what](world, tensor).wait(LONG))
        error = until(lambda: world.error)
        if rank == 2:
            time.sleep(LONG.total_seconds())
            return None

        survivors = mw.create_world("survivors", rank, 2, address)
        reduce_async(survivors, tensor := data(rank, 9, device)).wait(LONG)
        same(tensor, total(survivors, 9))
        return blame(error), eventually(lambda: not is_tearing_down(), 10)

    *members, victim = gpus.start_ranks(main, 3)
    calling.wait()
    # There is no way to detect that a thread is blocked inside NCCL.
    time.sleep(0.5 if VIRTUAL else 2)
    if failure == "abort":
        abort.set()
    else:
        victim.signal(signal.SIGKILL if failure == "kill" else signal.SIGSTOP)
    blames, torn_down = zip(*gpus.results(members), strict=True)
    assert set(blames) == {(CAUSES[failure], (0 if failure == "abort" else 2,))}
    assert all(torn_down) or not VIRTUAL
    finding(f"the teardown {'ended' if all(torn_down) else 'was still running after 10 s'}")
