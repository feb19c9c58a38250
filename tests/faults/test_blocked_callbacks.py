"""A user's callback that blocks delays neither failure propagation nor other worlds."""

import threading

import torch
import torch.distributed as dist

import multiworld as mw

from harness import HANG_TIMEOUT, Flags, blame, broken_by, die, results


def test_a_death_reaches_the_groups_of_a_mesh_past_blocked_callbacks(cluster):
    ready = Flags(4)

    def main(world):
        never = threading.Event()
        world.on_broken(lambda _: never.wait())
        row = world.mesh("cpu", (2, 2)).get_group(1)
        mw.world_of(row).on_broken(lambda _: never.wait())
        ready.barrier(world.rank)
        if world.rank == 3:
            die()
        # Ranks 0 and 1 wait for each other in a group that does not contain the dead rank.
        error = broken_by(dist.recv, torch.ones(1), group=row, group_src=1 - row.rank())
        never.set()
        return error.cause, blame(world.error)

    survivors = cluster.start_world(main, 4)[:3]
    assert results(survivors) == [("exited", ("exited", (3,)))] * 3


def test_every_group_of_a_mesh_is_broken_when_abort_returns():
    def main(world):
        groups = world.mesh("cpu", (2, 2)).get_all_groups()
        worlds = [world, *map(mw.world_of, groups)]
        together.wait()
        worlds[world.rank % 3].abort()
        assert all(each.error for each in worlds)
        return [broken_by(dist.barrier, group).cause for group in groups]

    together = threading.Barrier(4)
    for _ in range(5):
        assert mw.testing.run_ranks(main, 4) == [["aborted"] * 2] * 4


def test_any_number_of_blocked_callbacks_leave_the_others_running(cluster):
    def main():
        count = 80
        everyone = threading.Barrier(count + 1)
        for index in range(count):
            world = mw.create_world(f"w{index}", 0, 1, dist.HashStore())
            world.on_broken(lambda _: everyone.wait())
            world.abort()
        everyone.wait(HANG_TIMEOUT / 2)

    cluster.start(main).result()
