"""The meshes of `world.mesh`: slicing, pickling, equality, failures and regrouping."""

import copy
import io
import pickle
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import multiworld as mw
from multiworld._extension import C

from clients.settings import SETTINGS, assert_same_weights, forked, mlp, random, run_in, train
from harness import Flags, blame, broken_by, die, free_address, freeze, results, run_script, until

STORED = Path(__file__).with_name("stored")


def fake(name="dry", rank=1, size=4):
    return mw.create_world(name, rank, size, None, transport="fake")


def distribute(data, mesh, *placements):
    return distribute_tensor(data, mesh, placements, src_data_rank=None)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = [copy.deepcopy, reloaded, lambda value: pickle.loads(pickle.dumps(value))]


def views_of(mesh):
    views = [mesh, mesh["a"], mesh["b"], mesh["c"], mesh["a", "c"], mesh["b", "c"]["c"]]
    views += [mesh["a", "b"]._flatten(), mesh["a", "c"]._flatten("apart"), mesh._flatten("all")]
    return [*views, views[-1]._unflatten(0, (4, 2), ("x", "y"))]


def test_slices_match_those_of_torch_on_gloo(cluster):
    address, names = free_address(), ("a", "b", "c")

    def described(mesh, rank):
        members = [[None] * mesh.size(dim) for dim in range(mesh.ndim)]
        for dim, ranks in enumerate(members):
            dist.all_gather_object(ranks, rank, mesh.get_group(dim))
        local = [mesh.get_local_rank(name) for name in mesh.mesh_dim_names]
        return mesh.mesh.tolist(), tuple(mesh.get_coordinate()), local, mesh.mesh_dim_names, members

    def member(rank):
        world = mw.create_world("cube", rank, 8, address)
        views = views_of(world.mesh("cpu", (2, 2, 2), names))
        ours = [described(view, rank) for view in views]
        assert all(clone(view) == view for view in views for clone in COPIES)
        dist.init_process_group("gloo", f"tcp://{gloo}", rank=rank, world_size=8)
        theirs = views_of(init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names))
        assert ours == [described(view, rank) for view in theirs]
        dist.barrier()

    gloo = free_address()
    cluster.run_ranks(member, 8)


@pytest.mark.parametrize("setting", SETTINGS)
def test_meshes_and_dtensors_survive_copying(cluster, setting):
    def client(world, group):
        mesh, data = world.mesh("cpu", (2, 2), ("dp", "tp")), random(0, 4, 4)
        assert mesh.get_coordinate() == divmod(world.rank, 2)
        assert mesh.mesh[mesh.get_coordinate()] == mesh.get_rank()
        tensors = distribute(data, mesh, Shard(0), Shard(1)), distribute(data, mesh["tp"], Shard(0))
        for clone in COPIES:
            for tensor in tensors:
                assert torch.equal((clone(tensor) + tensor).full_tensor(), data * 2)
        box = [mesh["dp"]]
        dist.broadcast_object_list(box, group=group, group_src=3)
        assert box[0] == mesh["dp"]
        assert box[0].get_coordinate() == (world.rank // 2,)

    run_in(cluster, setting, client, 4)


def test_a_later_run_loads_dtensors_into_its_world_of_the_same_name(cluster, tmp_path):
    data = random(0, 4, 4)

    def first(world):
        mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
        torch.save(distribute(data, mesh, Shard(0), Shard(1)), tmp_path / str(world.rank))

    def later(world):
        tensor = torch.load(tmp_path / str(world.rank))
        assert mw.worlds() == [world]  # Loading needs no peer.
        assert torch.equal(tensor.full_tensor(), data)
        assert tensor.device_mesh == world.mesh("cpu", (2, 2), ("dp", "tp"))

    cluster.run_world(first, 4)
    cluster.run_world(later, 4)


def test_format_1_still_loads():
    """Release 0.3.0 wrote the files on torch 2.13. They must never be regenerated."""

    def member(world):
        root, apart = pickle.loads((STORED / "meshes-format-1.pickle").read_bytes())
        assert root == world.mesh("cpu", (2, 1, 2), ("a", "b", "c"))
        assert apart == root["a", "c"]._flatten("apart")
        assert apart.get_coordinate() == (world.rank,)
        tensor = torch.load(STORED / "dtensor-format-1.pt")
        assert tensor.device_mesh == root["c"]
        return tensor.full_tensor().tolist()

    assert mw.testing.run_ranks(member, 4, name="stored") == [[2.0, 4.0]] * 4


def test_a_fresh_interpreter_names_the_missing_world():
    source = "import sys, torch, torch.distributed.tensor, multiworld; torch.load(sys.argv[1])"
    done = run_script(source, STORED / "dtensor-format-1.pt")
    assert "ValueError: this mesh needs a world named 'stored'" in done.stderr


def test_a_mesh_refuses_the_wrong_world():
    with fake() as world:
        mesh = world.mesh("cpu")
        stored = pickle.dumps(mesh)
        restore, (version, record) = mesh.__reduce_ex__(2)
        with pytest.raises(ValueError, match=r"format 2.*upgrade"):
            restore(version + 1, record)
    for use in mesh.get_group, lambda: pickle.loads(stored):
        with pytest.raises(ValueError, match="world named 'dry'"):
            use()
        with fake(size=8), pytest.raises(ValueError, match="4 members, but it has 8"):
            use()
    with fake(rank=2) as other:
        assert pickle.loads(stored).get_coordinate() == (2,)
        assert other.mesh("cpu") != mesh
        with pytest.raises(ValueError, match="now has rank 2"):
            mesh.get_group()
    with fake() as again:
        assert mw.world_of(mesh.get_group()) is again


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("cuda:0",), ValueError),
        ((torch.device("cpu"),), TypeError),
        (("cpu", (3, 2)), ValueError),
        (("cpu", (-2, -2)), ValueError),
        (("cpu", ()), ValueError),
        (("cpu", 4), TypeError),
        (("cpu", (2, 2), ("a",)), ValueError),
        (("cpu", (2, 2), ("a", "a")), ValueError),
        (("cpu", (2, 2), "ab"), TypeError),
    ],
)
def test_bad_meshes(arguments, error):
    with fake() as world, pytest.raises(error, match=r"mesh|device_type"):
        world.mesh(*arguments)


def test_equal_shapes_of_different_worlds_are_not_confused(cluster):
    address = free_address()

    def member(rank):
        compiled = torch.compile(lambda x: (x * 2).full_tensor(), backend="aot_eager")
        worlds = [mw.create_world(name, rank, 2, address) for name in ("one", "two")]
        meshes = [world.mesh("cpu") for world in worlds]
        assert meshes[0] != meshes[1]
        tensors = [DTensor.from_local(torch.ones(2), mesh, [Partial()]) for mesh in meshes]
        for world, mesh, tensor in zip(worlds, meshes, tensors, strict=True):
            assert (tensor * 2).device_mesh == mesh
            assert compiled(tensor).tolist() == [4, 4]
            assert [each.stats()["collectives"] for each in worlds] == [1, world is worlds[1]]
        with pytest.raises((RuntimeError, ValueError), match="mesh"):
            tensors[0] + tensors[1]

    cluster.run_ranks(member, 2, hang_timeout=180)


def test_meshes_that_fsdp_joins_are_not_confused_either():
    # Torch compares meshes by 32-bit ranks. The CRCs of these two names share 29 bits.
    with fake("f7fbc4ba") as one, fake("a0bfd9e2") as two:
        assert one.mesh("cpu") != two.mesh("cpu")
        for world in one, two:
            mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
            with world.as_default():
                layer = parallelize_module(mlp()[0], mesh["tp"], ColwiseParallel())
                weight = fully_shard(layer, mesh=mesh["dp"]).weight
            assert (weight * 2).device_mesh.get_group(0) is mesh.get_group(0)
            assert tuple(weight.device_mesh.get_coordinate()) == (0, 1)


@forked
def test_threads_each_have_their_own_mesh():
    models = [mlp() for _ in range(4)]

    def member(world):
        mesh = world.mesh("cpu", (2, 2), ("replicate", "shard"))
        model = train(fully_shard(models[world.rank], mesh=mesh), world.rank, world.size)
        assert_same_weights(model, train(mlp()))
        rows = distribute(torch.arange(4.0), mesh, Replicate(), Replicate()) * 2
        return rows.redistribute(mesh, [Shard(0), Shard(0)]).to_local().item()

    assert mw.testing.run_ranks(member, 4) == [0, 2, 4, 6]


def test_a_death_reaches_every_group_of_the_mesh(cluster):
    formed, seen = Flags(4), Flags(3)

    def member(world):
        mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
        formed.barrier(world.rank)
        if world.rank == 3:
            die()
        if world.rank == 0:  # Rank 0 waits for a live peer, in a group without rank 3.
            error = broken_by(dist.recv, torch.ones(1), group=mesh.get_group("tp"), group_src=1)
            assert blame(error) == ("exited", ())
        assert blame(until(lambda: world.error)) == ("exited", (3,))
        seen.barrier(world.rank)
        world.destroy()
        assert mw.worlds() == []

    results(cluster.start_world(member, 4)[:3])


def test_meshes_after_a_regroup(cluster):
    """Rank 0 freezes while it hosts two of the mesh's groups, and a newcomer replaces it."""
    address, formed, shrunk = cluster.start_store(), Flags(4), Flags()
    options = {"heartbeat_timeout": 2, "join_timeout": 30}

    def sums(world):
        mesh = world.mesh("cpu", (2, 2))
        own = torch.tensor(10**world.rank)
        return mesh, [functional.all_reduce(own, "sum", (mesh, dim)).item() for dim in range(2)]

    def initial_member(rank):
        world = mw.create_world("square", rank, 4, address, **options)
        old, _ = sums(world)
        formed.barrier(rank)
        if rank == 0:
            freeze()
        until(lambda: world.error)
        world.regroup()
        with pytest.raises(ValueError, match="4 members, but it has 3"):
            old.get_group(0)
        dist.barrier(world.group)
        shrunk.set()
        while world.size < 4:
            world.regroup()
        with pytest.raises(ValueError, match=f"now has rank {rank - 1}"):
            old.get_group(0)
        return sums(world)[1], mw.worlds()[-1].name

    def newcomer():
        shrunk.wait()
        return sums(mw.join_world("square", address, **options))[1], mw.worlds()[-1].name

    assert results([*cluster.start_ranks(initial_member, 4)[1:], cluster.start(newcomer)]) == [
        ([101, 11], "square/0,1@2"),
        ([1010, 11], "square/0,1@2"),
        ([101, 1100], "square/2,3@2"),
        ([1010, 1100], "square/2,3@2"),
    ]


def test_shards_of_a_renumbered_member_are_refused(cluster, tmp_path):
    """Rank 0 is replaced. The world regains its size, but every survivor has a different rank."""
    address, shrunk = cluster.start_store(), Flags()

    def initial_member(rank):
        world = mw.create_world("line", rank, 3, address)
        model = train(fully_shard(mlp(), mesh=world.mesh("cpu")), steps=[0])
        mw.checkpoint.save({"model": model}, world, checkpoint_id=tmp_path)
        if rank == 0:
            return world.destroy()
        until(lambda: world.departed)
        world.regroup()
        shrunk.set()
        while world.size < 3:
            world.regroup()
        with pytest.raises(ValueError, match="make a new one"):
            torch.optim.SGD(model.parameters()).step()
        with pytest.raises(ValueError, match="make a new one"):
            mw.checkpoint.load({"model": model}, world, checkpoint_id=tmp_path)
        return load_into_new_model(world)

    def newcomer():
        shrunk.wait()
        world = mw.join_world("line", address)
        with pytest.raises(RuntimeError, match="make a new one"):
            load_into_new_model(world)
        load_into_new_model(world)

    def load_into_new_model(world):
        model = fully_shard(mlp(seed=1), mesh=world.mesh("cpu"))
        mw.checkpoint.load({"model": model}, world, checkpoint_id=tmp_path)
        assert_same_weights(model, train(mlp(), steps=[0]))

    results([*cluster.start_ranks(initial_member, 3), cluster.start(newcomer)])


def test_a_mesh_stops_forming_when_its_world_breaks():
    def member(world):
        if world.rank == 1:
            raise ZeroDivisionError
        assert broken_by(world.mesh, "cpu", (2, 2)).cause == "aborted"

    with pytest.raises(ZeroDivisionError):
        mw.testing.run_ranks(member, 4, join_timeout=3600)


def test_a_mesh_stops_forming_when_a_member_has_left():
    def member(world):
        if world.rank in (1, 2):  # The others then wait in a group's join, and not in a barrier.
            return world.destroy()
        return str(broken_by(world.mesh, "cpu", (2, 2)))

    errors = mw.testing.run_ranks(member, 4, join_timeout=3600, heartbeat_timeout=1)
    assert all("left before world" in errors[rank] for rank in (0, 3))


def test_a_rank_that_dies_while_its_group_forms_leaves_no_key(cluster):
    store = cluster.start_store()

    def is_stored(prefix=C.RECORD_PREFIX):
        return mw.connect_store(store).check([f"{prefix}test/1,3"])

    def member(rank):
        world = mw.create_world("test", rank, 4, store)
        if rank == 1:
            threading.Thread(target=lambda: (until(is_stored), die())).start()
        if rank == 3:  # Rank 1 waits for it in the first group.
            until(lambda: world.error)
            mw.connect_store(store).set(f"{C.DIAL_REPORT_PREFIX}test/1,3", "a report")
        else:
            broken_by(world.mesh, "cpu", (2, 2))
        world.regroup()
        until(lambda: not is_stored())
        assert not is_stored(C.DIAL_REPORT_PREFIX)
        dist.barrier(world.group)

    members = cluster.start_ranks(member, 4)
    del members[1]
    results(members)


def test_a_failure_in_one_group_of_a_mesh_breaks_the_world():
    def member(world):
        mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
        if world.rank == 3:
            until(lambda: all(formed))
            mw.world_of(mesh.get_group("dp")).abort()
        else:
            formed[world.rank] = True
        return blame(until(lambda: world.error))

    formed = [False] * 3
    assert mw.testing.run_ranks(member, 4) == [("aborted", (3,))] * 4
