"""The examples of pipeline parallelism on GPUs, through a kill."""

import signal

import pytest

import multiworld as mw

from harness import Flags, free_port, until
from training import pipeline_recipes as recipes


def test_a_replica_loses_a_stage(gpus, cluster):
    store, ports = cluster.start_store(), [free_port(), free_port()]

    def main(index, device):
        replica, stage = divmod(index, 2)
        arguments = store, 2, ports[replica], stage, device
        if index == 0:
            recipes.after_update(2, recipes.die_in_the_next_step)
        if index != 1:
            return recipes.run_stage_of_replica(*arguments)
        with pytest.raises(mw.BrokenWorldError):
            recipes.run_stage_of_replica(*arguments)
        return None

    victim, *others = gpus.start_ranks(main, 4)
    recipes.assert_fault_free(cluster, recipes.REPLICAS, 2, gpus.results(others, 120)[1:])
    assert victim.status() == -signal.SIGKILL


def test_a_spare_takes_the_rank_of_a_dead_stage(gpus, cluster, tmp_path):
    store, has_formed = cluster.start_store(), Flags()

    def kill_the_middle_stage():
        if recipes.own_stage() == 1:
            recipes.die_in_the_next_step()

    def main(index, device):
        if index == 3:
            has_formed.wait()
        else:
            recipes.after_update(1, has_formed.set)
            recipes.after_update(3, kill_the_middle_stage)
        return recipes.run_stage_or_spare(store, tmp_path, device)

    members = gpus.start_ranks(main, 4)
    (victim,) = until(lambda: [m for m in members if m.process.exitcode == -signal.SIGKILL], 120)
    members.remove(victim)
    recipes.assert_fault_free(cluster, recipes.SPARE, 3, gpus.results(members, 120))
