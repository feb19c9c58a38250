"""Training whose gradients and state go through NCCL."""

import threading

import torch

from harness import Flags, die, results, until
from training.runs import Net, assert_fault_free, ddp_replicas, outcome, train


def test_a_step_whose_kernel_was_aborted_over_garbage_is_dropped(gpus):
    running = Flags(2)

    def main(world, gpu):
        rank = world.rank
        replicas, ddp = ddp_replicas(world, Net(seed=rank))

        def at(*here):
            if here == ("forward", 2) and world.epoch == 0:
                if rank == 2:
                    running.wait()
                    die()
                signal_once_running(gpu, rank)

        assert [committed for *_, committed in train(replicas, ddp, 4, at)] == [1, 1, 0, 1, 1]
        assert (world.device, gpu["communicators_made"]) == (torch.device("cuda", gpu.device), 2)
        return outcome(replicas.state)

    def signal_once_running(gpu, rank):
        threading.Thread(target=lambda: (until(lambda: gpu["kernels"]), running.set(rank))).start()

    assert_fault_free(results(gpus.start_world(main, 3)[:2]), 4)
