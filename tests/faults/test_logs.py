"""The log lines for breaks and regroups."""

import logging

import pytest
import torch.distributed as dist

import multiworld as mw

from harness import Flags, broken_by, die, free_address, results, until


@pytest.fixture
def logged(caplog):
    """Returns a function that gives all lines logged so far.

    Logging is asynchronous but ordered, so the function aborts a marker world and waits for that
    line.
    """
    caplog.set_level(logging.INFO, "multiworld")

    def lines():
        with mw.create_world("marker", 0, 1, dist.HashStore()) as marker:
            marker.abort()
            until(lambda: any("'marker'" in line for line in caplog.messages))
        return [(each.levelname, each.getMessage()) for each in caplog.records[:-1]]

    return lines


def test_nothing_is_logged_while_all_is_well(cluster, logged, transport):
    def main(world):
        dist.barrier(world.group)
        world.regroup()
        dist.barrier(world.group)
        world.destroy()
        return logged()

    assert cluster.run_world(main, 3, transport=transport) == [[]] * 3


def test_a_break_and_a_regroup_are_one_line_each(cluster, logged):
    address, ready, done = cluster.start_store(), Flags(3), Flags(3)

    def main(rank):
        world = mw.create_world("w", rank, 3, address, label="abc"[rank])
        ready.barrier(rank)
        if rank == 1:
            die()
        for _ in range(3):
            broken_by(dist.barrier, world.group)
        until(lambda: world.waiting)
        world.regroup()
        done.barrier(world.rank)
        return logged()

    def newcomer():
        ready.wait()
        done.barrier(mw.join_world("w", address).rank)
        return logged()

    def lines(rank, label):
        outcome = f"with this member as rank {rank} of 3: rank 1 of epoch 0 went, 1 joined"
        labels = f"[rank {rank} is '{label}'] [rank 1 was 'b']"
        return [
            ("WARNING", "world 'w' broke in epoch 0: rank 1 exited [rank 1 is 'b']"),
            (
                "INFO",
                f"world 'w' regrouped into epoch 1, {outcome} {labels}",
            ),
        ]

    first, _, last = cluster.start_ranks(main, 3)
    assert results([first, last, cluster.start(newcomer)]) == [lines(0, "a"), lines(1, "c"), []]


def test_a_member_that_leaves_causes_no_warning(cluster, logged):
    def main(world):
        if world.rank == 0:
            broken_by(dist.barrier, world.group)
        return [level for level, _ in logged()]

    assert cluster.run_world(main, 2) == [["INFO"], []]


def test_names_and_reasons_stay_text_and_only_the_others_are_warned_of_an_abort(cluster, logged):
    address, done = free_address(), Flags(2)
    forgery = "%s %(pathname)s\nCRITICAL:root:forged\r\x1b[2J\x9b2J\x85"

    def main(rank):
        world = mw.create_world(forgery, rank, 2, address)
        dist.barrier(world.group)
        done.barrier(rank)
        if rank == 1:
            world.abort(forgery)
        until(lambda: world.error)
        world.regroup()
        return logged()

    for lines, level in zip(cluster.run_ranks(main, 2), ["WARNING", "INFO"], strict=True):
        assert [each for each, _ in lines] == [level, "INFO"]
        assert [line.count("%s %(pathname)s") for _, line in lines] == [2, 1]
        assert all(line.isprintable() for _, line in lines), lines
