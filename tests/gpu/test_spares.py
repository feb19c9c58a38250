"""Spares whose models are on GPUs."""

import signal

import pytest
import torch._dynamo  # noqa: F401 (optimizers import it; once here is faster than in every rank)

from harness import Flags, die, until
from regrouping import spare_labels
from training.runs import Net, StepBarrier, assert_fault_free, ddp_replicas, join, snapshot, train


@pytest.mark.parametrize("keep_ranks", [False, True])
def test_a_spare_replaces_a_killed_replica_in_the_repeated_step(gpus, cluster, keep_ranks):
    store, formed, barrier = cluster.start_store(), Flags(), StepBarrier(2, 2)
    # A regroup waits a twentieth of this timeout for a spare, which a stalled test host needs.
    options = {"max_size": 2, "keep_ranks": keep_ranks, "heartbeat_timeout": 200}

    def main(index, device):
        net = Net(seed=4 if index == 2 else 0).to(device)
        net.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
        if index == 2:
            formed.wait()
        world = join(store, 2, **options)
        formed.set()

        def at(*here):
            if (index, *here) == (0, "forward", 2):
                until(lambda: spare_labels(store, "dp"))
                die()

        rank = world.rank
        replicas, model = ddp_replicas(world, net)
        attempts = train(replicas, model, 4, at if index == 2 else barrier.at(index, at))
        before = [] if index == 2 else [(0, 2, True), (1, 2, True), (2, 2, False)]
        assert attempts == [*before, (2, 2, True), (3, 2, True)]
        assert (world.device, world.epoch) == (device, 1)
        assert world.rank == (rank if keep_ranks else index - 1)
        return snapshot(replicas.state)

    victim, *others = gpus.start_ranks(main, 3)
    assert_fault_free(gpus.results(others), 4)
    assert victim.status() == -signal.SIGKILL
