"""Worlds that shrink in place, and the process groups that are renumbered with them."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    HANG_TIMEOUT,
    Flags,
    blame,
    broken_by,
    die,
    freeze,
    results,
    until,
)
from regrouping import gather_pids, pids


@pytest.mark.parametrize("fault", [die, freeze])
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_keep_their_order_and_their_objects(
    cluster, world_args, transport, victim, fault
):
    ready = Flags(4)

    def main(rank):
        world = mw.create_world("w", rank, 4, transport=transport, **world_args)
        group, before, broken = world.group, world.members, []
        world.on_broken(broken.append)
        ready.barrier(rank)
        if rank == victim:
            fault()
        assert broken_by(dist.barrier, group).ranks == (victim,)
        world.regroup()
        assert (world.epoch, world.error, world.departed) == (1, None, ())
        assert world.group is group
        assert world.members == before[:victim] + before[victim + 1 :]
        assert dist.get_process_group_ranks(group) == [0, 1, 2]
        dist.broadcast(tensor := torch.tensor([rank]), src=2, group=group)
        assert tensor == 3
        assert [error.epoch for error in until(lambda: broken)] == [0]
        return gather_pids(world)

    survivors = cluster.start_ranks(main, 4)
    del survivors[victim]
    assert results(survivors) == [pids(survivors)] * 3


def test_a_regroup_without_changes_keeps_the_epoch_and_its_messages(cluster, world_args):
    def main(rank):
        world = mw.create_world("w", rank, 3, **world_args)
        dist.send(torch.tensor([rank]), (rank + 1) % 3, world.group)
        for _ in range(50):
            world.regroup()
        dist.recv(tensor := torch.tensor([-1]), (rank - 1) % 3, world.group)
        dist.barrier(world.group)
        return world.epoch, tensor.item()

    assert cluster.run_ranks(main, 3) == [(0, 2), (0, 0), (0, 1)]


def test_nothing_of_an_old_epoch_reaches_a_new_one(cluster, transport):
    def main(world):
        peer, group, stale = 1 - world.rank, world.group, torch.zeros(1)
        dist.send(torch.tensor([1.0]), peer, group)
        pending = dist.irecv(stale, peer, group, tag=7)
        sent.barrier(world.rank)
        world.abort()
        world.regroup()
        for tag in (0, 7):
            dist.send(torch.tensor([2.0]), peer, group, tag)
            dist.recv(tensor := torch.zeros(1), peer, group, tag)
            assert tensor == 2
        return broken_by(pending.wait).epoch, stale.item(), world.epoch

    sent = Flags(2)
    assert cluster.run_world(main, 2, transport=transport) == [(0, 0, 1)] * 2


@pytest.mark.parametrize("hung", [0, 2])
def test_a_member_whose_program_hangs_drops_out_at_the_deadline(cluster, world_args, hung):
    done = Flags()

    def main(rank):
        world = mw.create_world("w", rank, 3, **world_args)
        if rank == hung:
            until(lambda: world.error)
            with pytest.raises(mw.EvictedError):
                world.regroup()
            done.set()
            return mw.worlds()
        callers.barrier(rank - (rank > hung))
        world.regroup(timeout=1)
        size = len(gather_pids(world))
        done.wait()
        return size

    callers = Flags(2)
    assert cluster.run_ranks(main, 3) == [[] if rank == hung else 2 for rank in range(3)]


def test_ctrl_c_and_destroy_end_a_regroup(cluster):
    done = Flags()

    def main(world):
        if world.rank == 1:
            return done.wait()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            world.regroup()
        assert (world.epoch, world.error) == (0, None)
        threading.Timer(0.2, world.destroy).start()
        for _ in range(2):
            with pytest.raises(mw.RegroupError, match="has left"):
                world.regroup()
        return done.set()

    cluster.run_world(main, 2)


def test_the_default_group_follows_and_so_do_its_subgroups(cluster, tmp_path):
    ready = Flags(4)

    def main(rank):
        dist.init_process_group("multiworld", f"file://{tmp_path}/store", rank=rank, world_size=4)
        pair, trio = dist.new_group([2, 3]), dist.new_group([0, 1, 3])
        own = rank in (0, 3) and mw.create_world("own", int(rank == 0), 2, f"file://{tmp_path}/own")
        ready.barrier(rank)
        if rank == 1:
            die()
        assert blame(broken_by(dist.barrier)) == ("exited", (1,))
        mw.world_of().regroup()
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1, 2]
        dist.all_reduce(mean := torch.tensor([float(rank)]), dist.ReduceOp.AVG)
        assert mean == 5 / 3
        if rank >= 2:
            assert (dist.get_rank(pair), dist.get_process_group_ranks(pair)) == (rank - 2, [1, 2])
            dist.broadcast(tensor := torch.tensor([rank]), src=2, group=pair)
            assert tensor == 3
        if own:
            assert dist.get_rank(own.group) == own.rank
            mw.world_of(trio).regroup()
            assert dist.get_process_group_ranks(trio) == [0, 2]
            dist.broadcast(tensor := torch.tensor([rank]), src=2, group=trio)
            assert tensor == 3
        dist.barrier(dist.new_group())
        return dist.get_rank(), dist.get_world_size()

    members = cluster.start_ranks(main, 4)
    assert results([members[0], *members[2:]]) == [(0, 3), (1, 3), (2, 3)]


def test_a_fake_world_recovers_from_its_abort(cluster):
    def main():
        world = mw.create_world("dry", 3, 64, None, transport="fake")
        members = world.members
        world.abort()
        world.regroup()
        dist.barrier(world.group)
        return world.epoch, world.rank, world.error, world.members == members

    assert cluster.start(main).result() == (1, 3, None, True)


def test_threads_that_regroup_at_once_move_the_ranks_once(cluster, tmp_path, monkeypatch):
    ready, moving, tried = Flags(3), threading.Event(), threading.Event()

    def main(rank):
        dist.init_process_group("multiworld", f"file://{tmp_path}/store", rank=rank, world_size=3)
        world = mw.world_of()
        ready.barrier(rank)
        if rank == 0:
            die()
        until(lambda: world.error)
        # This hook runs after the new epoch has started, and before the ranks are renumbered.
        monkeypatch.setattr(
            world._state, "release_subworlds", lambda **_: (moving.set(), tried.wait(HANG_TIMEOUT))
        )
        first = threading.Thread(target=world.regroup, daemon=True)
        first.start()
        moving.wait(HANG_TIMEOUT)
        threading.Timer(0.2, tried.set).start()
        world.regroup()
        moved = gather_pids(world)
        first.join()
        assert gather_pids(world) == moved
        return moved

    survivors = cluster.start_ranks(main, 3)[1:]
    assert results(survivors) == [pids(survivors)] * 2


def test_only_one_thread_of_a_member_regroups_at_a_time(cluster):
    refused = Flags()

    def main(world):
        def regroup():
            try:
                world.regroup()
            except mw.RegroupError as error:
                refusals.append(str(error))
                refused.set()

        refusals = []
        world.abort()
        if world.rank == 1:
            refused.wait()
        threads = [threading.Thread(target=regroup) for _ in range(2 - world.rank)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return ["another thread" in each for each in refusals], world.epoch, len(gather_pids(world))

    assert cluster.run_world(main, 2) == [([True], 1, 2), ([], 1, 2)]


def test_a_group_whose_ranks_could_not_follow_refuses_to_regroup(cluster, tmp_path):
    def main(rank):
        dist.init_process_group("multiworld", f"file://{tmp_path}/store", rank=rank, world_size=2)
        own = mw.create_world("own", rank, 2, f"file://{tmp_path}/own")
        default = mw.world_of()
        with own.as_default(), pytest.raises(mw.RegroupError, match="as_default"):
            default.regroup()
        with pytest.raises(ValueError, match="part of a mesh"):
            mw.world_of(own.mesh("cpu", (2, 1)).get_group(1)).regroup()
        return len(gather_pids(own)), len(gather_pids(default))

    assert cluster.run_ranks(main, 2) == [(2, 2)] * 2
