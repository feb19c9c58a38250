"""Process groups, their entries in torch's tables, and the tools that read those."""

import socket
import threading
import weakref
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP

import multiworld as mw
from multiworld._core import subworlds

from clients.settings import SETTINGS, assert_same_weights, mlp, run_in, train, trained_alone
from harness import blame, broken_by, free_address, free_port, results, until


def total(value, group):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def objects(world, group):
    everyone, own = [{"rank": rank} for rank in range(3)], {"rank": world.rank}
    gathered, box = [None] * 3, [own]
    dist.all_gather_object(gathered, own, group)
    assert gathered == everyone
    dist.broadcast_object_list(box, group=group, group_src=2)
    assert box == [everyone[2]]
    dist.scatter_object_list(box, everyone if world.rank == 1 else None, group=group, group_src=1)
    assert box == [own]
    gathered = [None] * 3 if world.rank == 1 else None
    dist.gather_object(own, gathered, group=group, group_dst=1)
    assert gathered == (everyone if world.rank == 1 else None)
    if world.rank == 0:
        dist.send_object_list(["hello"], group=group, group_dst=2)
    if world.rank == 2:
        dist.recv_object_list(box, group=group, group_src=0)
        assert box == ["hello"]


def global_ranks(world, group):
    """`src=` reaches the member that torch's own table names, and nothing else."""
    members = dist.get_process_group_ranks(group)
    assert members[world.rank] == (dist.get_rank() if dist.is_initialized() else world.rank)
    tensor = torch.tensor(world.rank)
    dist.broadcast(tensor, src=members[1], group=group)
    assert tensor == 1
    for wrong in set(range(4)) - set(members):
        with pytest.raises(ValueError, match=r"not part of group|must be a rank of the world"):
            dist.broadcast(tensor, src=wrong, group=group)


def splits(world, group):
    ranks = [0, 2] if world.rank != 1 else [1]
    first, second = group.split_group(ranks), group.split_group(ranks)
    assert (first.size(), first.rank()) == (len(ranks), ranks.index(world.rank))
    assert total(world.rank + 1, first) == (4 if world.rank != 1 else 2)
    assert group.split_group([(world.rank + 1) % 3]) is None
    dist.barrier(group)
    mw.world_of(first).abort()
    assert broken_by(first.barrier().wait).cause == "aborted"
    assert total(1, second) == len(ranks)
    assert mw.world_of(second).group is second
    assert world.error is None


def monitored_barrier(world, group):
    before = world.stats()["collectives"]
    if torch.__version__ >= "2.14":
        dist.monitored_barrier(group, timedelta(seconds=60))
    else:
        with pytest.raises(ValueError, match="GLOO"):
            dist.monitored_barrier(group)
        group.monitored_barrier(timedelta(seconds=60))
    assert world.stats()["collectives"] == before + 1


def profiler(folder, world, group):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        dist.all_reduce(torch.ones(5, 7), group=group)
    (event,) = [event for event in profile.events() if event.name == "multiworld:all_reduce"]
    assert event.input_shapes == [[5, 7]]
    with world.as_default(), torch.profiler.profile() as profile:  # It reads torch's tables.
        dist.barrier()
    profile.export_chrome_trace(str(trace := folder / str(world.rank)))
    assert "multiworld:barrier" in trace.read_text()


@pytest.mark.parametrize("setting", SETTINGS)
def test_groups(cluster, setting, tmp_path):
    clients = objects, global_ranks, splits, monitored_barrier, partial(profiler, tmp_path)
    run_in(cluster, setting, lambda *place: [client(*place) for client in clients], 3)


def test_a_global_rank_means_one_member_even_to_one_whose_ranks_agree(cluster):
    job, address, order = free_address(), free_address(), [0, 2, 1]

    def member(rank):
        dist.init_process_group("gloo", f"tcp://{job}", rank=rank, world_size=3)
        group = mw.create_world("shuffled", order.index(rank), 3, address).group
        tensor = torch.tensor(0)
        if rank == 0:
            for peer in 1, 2:
                dist.send(torch.tensor(peer), dst=peer, group=group)
        else:
            dist.recv(tensor, src=0, group=group)
        dist.barrier(group)
        return tensor.item(), dist.get_process_group_ranks(group)

    assert cluster.run_ranks(member, 3) == [(rank, order) for rank in range(3)]


def test_splits_that_share_a_name_stay_apart():
    def member(world):
        half = world.group.split_group([world.rank % 2, world.rank % 2 + 2], group_name="half")
        dist.barrier(world.group)
        return total(10**world.rank, half)

    assert mw.testing.run_ranks(member, 4, join_timeout=30) == [101, 1010] * 2


def test_a_newcomer_takes_part_in_splits(cluster):
    address = cluster.start_store()

    def first_member():
        world = mw.create_world("growing", 0, 1, address, join_timeout=30)
        world.group.split_group([0], group_name="all")
        until(lambda: world.waiting)
        world.regroup()
        return total(1, world.group.split_group([0, 1], group_name="all"))

    def newcomer():
        world = mw.join_world("growing", address, join_timeout=30)
        return total(1, world.group.split_group([0, 1], group_name="all"))

    assert results([cluster.start(first_member), cluster.start(newcomer)]) == [2, 2]


def test_monitored_barrier_names_the_late_rank():
    def member(world):
        if world.rank != 1:
            broken_by(world.group.monitored_barrier, timedelta(seconds=2))
        return blame(until(lambda: world.error))

    assert mw.testing.run_ranks(member, 2) == [("timeout", (1,))] * 2


def test_new_groups_fail_alone(cluster):
    def client(world, group):
        low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
        dist.barrier()
        if world.rank == 0:
            mw.world_of(low).abort()
        if world.rank < 2:
            assert blame(broken_by(total, 1, low)) == ("aborted", (0,))
        if world.rank > 0:
            assert total(world.rank, high) == 3

    run_in(cluster, "default", client, 3)


@pytest.mark.parametrize("setting", ["default", "alone", "default_before"])
def test_debug_level_detail(cluster, setting, monkeypatch):
    def client(world, group):
        assert dist.get_debug_level() == dist.DebugLevel.DETAIL
        model = train(DDP(mlp(), process_group=group), world.rank, world.size)
        assert_same_weights(model, trained_alone(mlp()))
        objects(world, group)
        assert total(1, world.mesh("cpu", (3, 1)).get_group(1)) == 1
        if setting == "default":  # Torch's wrapper checks the call before we see it.
            with pytest.raises(RuntimeError, match="mismatch"):
                dist.all_reduce(torch.ones(1 + world.rank))

    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    dist.set_debug_level_from_env()
    try:
        run_in(cluster, setting, client, 3)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def init_alone(backend="multiworld"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize(
    "end", [dist.destroy_process_group, dist.distributed_c10d._abort_process_group]
)
def test_a_held_group_outlives_default_groups(cluster, end):
    def member(world):
        group = world.group
        for _ in range(3):
            init_alone()
            mw.world_of().mesh("cpu", (1, 1))
            assert dist.get_rank(group) == world.rank
            end()
            tensor = torch.tensor([world.rank])
            dist.broadcast(tensor, src=1, group=group)
            assert functional.all_reduce(tensor, "sum", group.group_name).tolist() == [2]
            assert dist.get_backend(group) == "multiworld"
        assert mw.worlds() == [world]

    cluster.run_world(member, 2)


@pytest.mark.parametrize("default", [False, True])
def test_destroy_process_group_ends_a_world_and_its_mesh_groups(cluster, default):
    address = free_address()

    def member(rank):
        if default:
            init_alone("gloo")
        tables = dist.distributed_c10d._world
        for _ in range(3):
            world = mw.create_world("again", rank, 2, address)
            assert total(1, world.mesh("cpu", (2, 1)).get_group(0)) == 2
            dist.destroy_process_group(world.group)
            for table in tables.pg_map, tables.pg_names, tables.pg_group_ranks, tables.pg_to_tag:
                assert len(table) == default
            assert mw.worlds() == []

    cluster.run_ranks(member, 2)


def test_the_core_destroys_a_meshs_worlds_with_their_parent(cluster):
    def member():
        init_alone()
        group = dist.new_group()
        parent = mw.world_of(group)._state
        child = subworlds.subworld(parent, (0,), "child")
        grandchild = subworlds.subworld(child, (0,), "grandchild")
        dependent = subworlds.create_dependent(parent, "dependent")
        dist.destroy_process_group(group)  # Torch calls the backend, and no Python code of ours.
        return [each.core.destroyed for each in (child, grandchild, dependent)]

    assert cluster.start(member).result() == [True] * 3


def test_a_regroup_destroys_the_old_epochs_mesh_worlds_and_synchronize_ignores_them():
    def member(world):
        row = mw.world_of(world.mesh("cpu", (2, 1)).get_group(1))
        formed.wait()
        world.abort()
        world.regroup()
        assert row._core.destroyed
        world.synchronize()

    formed = threading.Barrier(2)
    mw.testing.run_ranks(member, 2)


def test_as_default(cluster):
    def client(world, group):
        job, subgroup = dist.group.WORLD, dist.new_group([0, 1])
        with pytest.raises(ZeroDivisionError), world.as_default():  # noqa: PT012
            assert (dist.get_rank(), mw.world_of()) == (world.rank, world)
            assert total(world.rank + 1, None) == 3
            with pytest.raises(ValueError, match="not part of group"):
                dist.get_rank(subgroup)
            for backend in "multiworld", "gloo":
                with pytest.raises((ValueError, RuntimeError), match=r"world\.mesh"):
                    dist.new_group(backend=backend)
            with pytest.raises(RuntimeError, match="another thread"):
                mw.testing.run_ranks(lambda other: other.as_default().__enter__(), 1)
            raise ZeroDivisionError
        assert dist.group.WORLD is job
        assert dist.get_rank(subgroup) == 1 - world.rank
        assert total(1, dist.new_group()) == 2

    run_in(cluster, "default_before", client, 2)


def test_a_world_does_not_keep_the_default_group_alive(cluster):
    def member(world):
        init_alone("gloo")
        default = weakref.ref(dist.group.WORLD)
        assert dist.get_rank(world.group) == 0
        dist.destroy_process_group()
        assert default() is None

    cluster.run_world(member, 1)


def test_the_default_group_frees_its_port(cluster):
    def member():
        address = ("127.0.0.1", free_port())
        dist.init_process_group("multiworld", f"tcp://127.0.0.1:{address[1]}", rank=0, world_size=1)
        dist.destroy_process_group()
        with socket.socket() as probe, pytest.raises(ConnectionRefusedError):
            probe.connect(address)

    cluster.start(member).result()
