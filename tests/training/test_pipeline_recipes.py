"""The examples of pipeline parallelism end with the weights of the uncut model, through kills."""

import signal

import pytest
import torch
from torch.distributed import checkpoint as dcp

import multiworld as mw

from harness import Flags, die, free_port, results, until
from regrouping import spare_labels
from training.pipeline_recipes import (
    REPLICAS,
    SPARE,
    after_update,
    assert_fault_free,
    die_in_the_next_step,
    own_stage,
    run_stage_of_replica,
    run_stage_or_spare,
    world_named,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("dead_stage", [0, 1])
def test_a_replica_loses_a_stage_and_is_replaced(cluster, store, dead_stage):
    """Three replicas have uneven shares of the 16 micro-batches, and two have even ones."""
    ports, has_shrunk = [free_port() for _ in range(4)], Flags()

    def process(replica, stage):
        arguments = store, 3, ports[replica], stage, CPU
        if (replica, stage) == (0, dead_stage):
            after_update(2, die_in_the_next_step)
        elif replica == 0:
            with pytest.raises(mw.BrokenWorldError):
                run_stage_of_replica(*arguments)
            return None
        elif replica == 3:
            has_shrunk.wait()
        else:
            after_update(3, has_shrunk.set)
            after_update(3, lambda: until(lambda: world_named(f"stage{stage}").waiting))
        outcome = run_stage_of_replica(*arguments)
        assert world_named(f"stage{stage}").size == 3
        return outcome

    members = [cluster.start(process, replica, stage) for replica in range(4) for stage in (0, 1)]
    victim = members.pop(dead_stage)
    assert_fault_free(cluster, REPLICAS, 2, results(members)[1:])
    assert victim.status() == -signal.SIGKILL


def die_in_the_next_save():
    dcp.FileSystemWriter.write_data = lambda *_: die()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="three stages need torch 2.12")
@pytest.mark.parametrize(
    ("dead_stages", "updates", "death", "spares_are_ready"),
    [
        ([0], 1, die_in_the_next_step, True),
        ([1], 3, die_in_the_next_step, False),
        ([2], 4, die_in_the_next_save, True),
        ([0, 1], 3, die, False),
    ],
)
def test_a_spare_takes_the_rank_of_a_dead_stage(
    cluster, store, tmp_path, dead_stages, updates, death, spares_are_ready
):
    reached, spares_may_come = Flags(3), Flags()

    def founder(_):
        first_stage = []

        def at_the_fault():
            first_stage.append(own_stage())
            if spares_are_ready:
                spares_may_come.set()
                until(lambda: spare_labels(store, "pipeline"))
            reached.barrier(own_stage())
            if own_stage() in dead_stages:
                death()

        after_update(updates, at_the_fault)
        outcome = run_stage_or_spare(store, tmp_path, CPU)
        assert [outcome[0]] == first_stage
        return outcome

    def spare(_):
        spares_may_come.wait()
        return run_stage_or_spare(store, tmp_path, CPU)

    founders, spares = cluster.start_ranks(founder, 3), cluster.start_ranks(spare, len(dead_stages))

    def survivors():
        return [each for each in founders if each.process.exitcode != -signal.SIGKILL]

    until(lambda: len(survivors()) == 3 - len(dead_stages))
    spares_may_come.set()
    assert_fault_free(cluster, SPARE, 3, results(survivors() + spares))
