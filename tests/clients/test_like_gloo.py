"""Calls that work on Gloo, and the ways in which torch makes a group."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import multiworld as mw

from harness import broken_by, client_of, free_address, run_script, until

CPU = torch.device("cpu")


def total(group):
    group.allreduce([tensor := torch.ones(1)]).wait()
    return tensor.item()


def run_job(cluster, backend, main, size=2):
    address = free_address()

    def member(rank):
        dist.init_process_group(backend, f"tcp://{address}", rank=rank, world_size=size)
        result = main(rank)
        dist.barrier()
        return result

    return cluster.run_ranks(member, size)


def test_several_tensors_per_rank(cluster):
    def main(rank):
        group, seen = dist.group.WORLD, []

        def fresh():
            return [torch.tensor([1, 6]) + 10 * rank, torch.tensor([3, 0, 4])[::2].clone() + rank]

        for name in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
            group.allreduce(tensors := fresh(), getattr(dist.ReduceOp, name)).wait()
            seen.append(tensors)
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 1
        group.broadcast(tensors := fresh(), options).wait()
        outputs = [[torch.zeros(2, dtype=torch.int64) for _ in range(4)] for _ in range(2)]
        group.allgather(outputs, fresh()).wait()
        group._enable_collectives_timing()
        return [[each.tolist() for each in tensors] for tensors in (*seen, tensors, *outputs)]

    assert run_job(cluster, "multiworld", main) == run_job(cluster, "gloo", main)


@pytest.mark.parametrize("transport", ["auto", "fake"])
@pytest.mark.parametrize("index", [-1, 1])
def test_a_bad_root_tensor_is_refused(transport, index):
    with mw.create_world("test", 0, 1, dist.HashStore(), transport=transport) as world:
        group = world.group
        for call, options in [
            (group.broadcast, dist.BroadcastOptions()),
            (group.reduce, dist.ReduceOptions()),
        ]:
            options.rootTensor = index
            with pytest.raises(ValueError, match="invalid root tensor"):
                call([torch.ones(1)], options)


def test_several_tensors_that_do_not_fit_are_refused():
    with mw.create_world("test", 0, 1, dist.HashStore()) as world:
        one, two = torch.ones(1), torch.ones(2)
        with pytest.raises(ValueError, match="must have one size"):
            world.group.allreduce([one, two])
        with pytest.raises(ValueError, match="one tensor per rank"):
            world.group.allreduce([one, one.clone()], dist.ReduceOp.AVG)
        with pytest.raises(ValueError, match="lists of 2 outputs, not 1"):
            world.group.allgather([[one.clone()], [one.clone()]], [one, one])


def test_two_jobs_merge_into_a_world_that_fails_alone(cluster):
    address = cluster.start_store()

    def main(job):
        dist.init_process_group("multiworld", store=dist.HashStore(), rank=0, world_size=1)
        stores = [dist.PrefixStore(name, client_of(address)) for name in "ab"]
        first, second = (
            dist.group.WORLD.merge_remote_group(store, 2, timedelta(seconds=60), name)
            for store, name in zip(stores, "ab", strict=True)
        )
        assert total(first) == total(second) == 2
        if job == 0:
            mw.world_of(first).abort()
        until(lambda: mw.world_of(first).error)
        broken_by(total, first)
        return total(second), total(dist.group.WORLD)

    assert cluster.run_ranks(main, 2) == [(2, 1)] * 2


@pytest.mark.parametrize(
    "default", ["multiworld", "gloo", "cpu:multiworld", "cuda:gloo,cpu:multiworld"]
)
def test_every_way_to_make_a_group(cluster, default):
    def main(rank):
        ours = {"backend": "multiworld"} if default == "gloo" else {}
        own_options = dist.new_group(**ours)._get_backend(CPU).options
        override = {0: "multiworld", 1: ("multiworld", own_options)}
        groups = [
            dist.new_group(pg_options=own_options, **ours),
            dist.new_group(pg_options=dist.ProcessGroupGloo._Options(), **ours),
            dist.new_group(pg_options=SimpleNamespace(of="a backend in Python"), **ours),
            dist.new_group(use_local_synchronization=True, **ours),
            dist.new_group(backend="cpu:multiworld,cuda:gloo", group_desc="mixed"),
            dist.new_subgroups(1, **ours)[0],
            dist.new_subgroups_by_enumeration([[1, 0]], **ours)[0],
            *init_device_mesh("cpu", (2, 1), backend_override=override).get_all_groups(),
        ]
        groups.append(groups[0].split_group([0, 1]))
        assert all(mw.world_of(group).size == group.size() for group in groups)
        # Without Gloo, since a Gloo backend that is dropped at once can fail its peer's connection.
        with pytest.raises(TypeError, match="pg_options must be"):
            dist.new_group(pg_options={"timeout": 1}, backend="multiworld")
        return [total(group) for group in groups]

    assert run_job(cluster, default, main) == [[2, 2, 2, 2, 2, 1, 2, 2, 1, 2]] * 2


def test_what_registering_does_to_a_job_on_gloo():
    """Before torch 2.14, registering any backend triggers a bug that docs/install.md describes."""
    source = """if True:
        import multiworld, torch.distributed as dist
        for backend in "gloo", "cpu:gloo":
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            print(dist.group.WORLD.name())
            dist.destroy_process_group()
    """
    mixed = "gloo" if torch.__version__ >= "2.14" else "undefined"
    assert run_script(source).stdout.split() == ["gloo", mixed]
