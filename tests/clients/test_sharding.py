"""DTensor, FSDP2, tensor and pipeline parallelism and checkpoints, in every setting."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import multiworld as mw

from clients.settings import (
    SETTINGS,
    assert_same_weights,
    mlp,
    needs_default,
    random,
    run_in,
    train,
    trained_alone,
)


def sharded(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel_mlp(mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(mlp(), mesh, plan, src_data_rank=None)


def dtensors(world, group):
    mesh, data = world.mesh("cpu"), random(0, 8, 6)
    with needs_default(world):
        rows = distribute_tensor(data if world.rank == 0 else data * 0, mesh, [Shard(0)])
    assert torch.equal(rows.to_local(), data.chunk(4)[world.rank])
    assert torch.equal(rows.redistribute(mesh, [Shard(1)]).full_tensor(), data)
    again = rows.redistribute(mesh, [Replicate()]).redistribute(mesh, [Shard(0)])
    assert torch.equal(again.to_local(), rows.to_local())
    torch.testing.assert_close((rows.t() @ rows).full_tensor(), data.t() @ data)
    parts = DTensor.from_local(torch.full((4,), world.rank + 1.0), mesh, [Partial()])
    assert parts.redistribute(mesh, [Shard(0)]).to_local().tolist() == [10]


def fsdp2(world, group):
    model = train(sharded(mlp(), world.mesh("cpu")), world.rank, world.size)
    assert model[0].weight.to_local().shape == (2, 6)
    assert_same_weights(model, trained_alone(mlp()))


def partial_resharding(world, group):
    model, mesh = mlp(), world.mesh("cpu")
    if group is not dist.group.WORLD:
        with pytest.raises(ValueError, match="reshard_after_forward"):
            fully_shard(model[0], mesh=mesh, reshard_after_forward=2)
        return
    fully_shard(model[0], mesh=mesh, reshard_after_forward=2)
    fully_shard(model, mesh=mesh)
    assert_same_weights(train(model, world.rank, world.size), trained_alone(mlp()))


def hsdp(world, group):
    model = sharded(mlp(), world.mesh("cpu", (2, 2), ("replicate", "shard")))
    assert model[0].weight.to_local().shape == (4, 6)
    assert_same_weights(train(model, world.rank, world.size), trained_alone(mlp()))


def tensor_parallel(world, group):
    assert_same_weights(train(tensor_parallel_mlp(world.mesh("cpu"))), trained_alone(mlp()))


def fsdp2_with_tensor_parallel(folder, world, group):
    mesh = world.mesh("cpu", (2, 2), ("dp", "tp"))
    with needs_default(world):
        model = sharded(tensor_parallel_mlp(mesh["tp"]), mesh["dp"])
    assert model[0].weight.to_local().shape == (2, 6)
    assert_same_weights(train(model, mesh.get_local_rank("dp"), 2), trained_alone(mlp()))

    torch.save(model.state_dict(), folder / str(world.rank))
    # Torch 2.11 leaves one of its own placements off the list of what is safe to load.
    loaded = torch.load(folder / str(world.rank), weights_only=torch.__version__ >= "2.13")
    assert torch.equal(loaded["2.weight"].full_tensor(), model[2].weight.full_tensor())
    mw.checkpoint.save({"model": model}, world, checkpoint_id=folder / "joined")
    mw.checkpoint.load({"model": (plain := mlp(seed=1))}, world, checkpoint_id=folder / "joined")
    assert_same_weights(plain, model, atol=0, rtol=0)


def functional_collectives(world, group):
    own, mesh = torch.full((4,), world.rank + 1.0), world.mesh("cpu", (2, 2), ("dp", "tp"))
    assert functional.all_reduce(own, "sum", group).tolist() == [10] * 4
    assert functional.all_gather_tensor(own[:1], 0, group).tolist() == [1, 2, 3, 4]
    assert functional.reduce_scatter_tensor(own, "avg", 0, group).tolist() == [2.5]
    assert functional.all_to_all_single(own, None, None, group).tolist() == [1, 2, 3, 4]
    assert functional.all_reduce(own, "max", (mesh, 0))[0] == 3 + world.rank % 2


def pipeline(world, group):
    if torch.__version__ < "2.12":
        return  # A middle stage receives two messages into one tensor there, which is refused.

    def layer(index):
        linear = torch.nn.Linear(6, 6, bias=False)
        linear.weight.data = random(index, 6, 6) / 2
        return linear

    x, y, loss = random(10, 8, 6), random(11, 8, 6), torch.nn.MSELoss()
    reference = torch.nn.Sequential(*map(layer, range(world.size)))
    loss(reference(x), y).backward()
    for schedule in (ScheduleGPipe, Schedule1F1B):
        own = layer(world.rank)
        with needs_default(world):
            stage = PipelineStage(own, world.rank, world.size, torch.device("cpu"), group=group)
            schedule(stage, 4, loss).step(*[x][: world.rank == 0], target=y)
        torch.testing.assert_close(own.weight.grad, reference[world.rank].weight.grad)


def full_state_dicts(world, group):
    model = sharded(mlp(seed=5), world.mesh("cpu"))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    with world.as_default():
        set_model_state_dict(model, mlp().state_dict() if world.rank == 0 else {}, options=options)
        state = get_model_state_dict(model, options=options)
    assert_same_weights(model, mlp())
    torch.testing.assert_close(state, mlp().state_dict() if world.rank == 0 else {})


def checkpoints(folder, world, group):
    def assert_holds(name, load, steps):
        """Loads into another sharding, so that every rank reads what others wrote."""
        other = sharded(mlp(seed=7), world.mesh("cpu", (2, 2), ("replicate", "shard")))
        state = {"model": other, "step": -1}
        load(state, checkpoint_id=folder / name)
        assert state["step"] == steps
        assert_same_weights(other, trained_alone(mlp(), steps=range(steps)))

    model = train(sharded(mlp(), world.mesh("cpu")), world.rank, world.size, [0])
    our_load = functools.partial(mw.checkpoint.load, world=world)
    torch_load = functools.partial(dcp.load, process_group=group)

    mw.checkpoint.save({"model": model, "step": 1}, world, checkpoint_id=folder / "ours")
    saving = mw.checkpoint.async_save(
        {"model": model, "step": 1}, world, checkpoint_id=folder / "a"
    )
    train(model, world.rank, world.size, [1])
    assert "model.0.weight" in saving.result().state_dict_metadata
    assert_holds("a", our_load, 1)

    state = {"model": model, "step": 2}
    if not dist.is_initialized():
        for save in dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result():
            with pytest.raises(dcp.CheckpointException, match=r"multiworld\.checkpoint\.save"):
                save(state, checkpoint_id=folder / "refused", process_group=group)
    with needs_default(world):
        dcp.save(state, checkpoint_id=folder / "torch", process_group=group)
        dcp.async_save(state, checkpoint_id=folder / "b", process_group=group).result()
        assert_holds("ours", torch_load, 1)
        assert_holds("b", torch_load, 2)
    assert_holds("torch", our_load, 2)

    with world.as_default():  # Each rank writes metadata of its own.
        dcp.save(state, checkpoint_id=folder / "per_rank", use_collectives=False)
    other = sharded(mlp(seed=7), world.mesh("cpu"))
    our_load({"model": other}, checkpoint_id=folder / "per_rank")
    assert_same_weights(other, model, atol=0, rtol=0)


CLIENTS = [
    dtensors,
    fsdp2,
    partial_resharding,
    hsdp,
    tensor_parallel,
    functional_collectives,
    pipeline,
    full_state_dicts,
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_sharding(cluster, setting, tmp_path):
    clients = CLIENTS + [
        functools.partial(client, tmp_path) for client in (fsdp2_with_tensor_parallel, checkpoints)
    ]
    run_in(cluster, setting, lambda *args: [client(*args) for client in clients], 4)


def compiled(backend, world, group):
    mesh = world.mesh("cpu", (1, 2), ("dp", "tp"))
    data = random(0, 4, 4)

    @torch.compile(backend=backend, fullgraph=True)
    def step(own, rows):
        total = functional.all_reduce(own * 2, "sum", group)
        dist.all_reduce(total, group=group)
        return total, (rows + 1).redistribute(placements=[Replicate()]).to_local()

    rows = distribute_tensor(data, mesh["tp"], [Shard(0)], src_data_rank=None)
    total, gathered = step(torch.tensor([world.rank + 1.0]), rows)
    assert total.tolist() == [12]
    assert torch.equal(gathered, data + 1)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def with_mesh(own):
        total = DTensor.from_local(own, mesh["tp"], [Partial()]).full_tensor()
        total = functional.all_reduce(total, "sum", mesh._flatten())
        return functional.all_reduce(total, "sum", mesh.get_group("tp")) + mesh.get_local_rank(1)

    if torch.__version__ >= "2.13":  # Older Dynamo cannot trace a subclass of DeviceMesh.
        assert with_mesh(torch.ones(1)).tolist() == [8 + world.rank]


@pytest.mark.parametrize("setting", SETTINGS)
def test_compile(cluster, setting):
    run_in(cluster, setting, functools.partial(compiled, "aot_eager"), 2)


@pytest.mark.slow
def test_compile_with_inductor(cluster, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    run_in(cluster, "alone", functools.partial(compiled, "inductor"), 2)


def test_checkpoint_of_a_subgroup_without_global_rank_0(cluster, tmp_path):
    def client(world, group):
        subgroup = dist.new_group([1, 2])
        if world.rank == 0:
            return
        mesh = mw.world_of(subgroup).mesh("cpu")
        model, other = sharded(mlp(), mesh), sharded(mlp(seed=1), mesh)
        dcp.save({"model": model}, checkpoint_id=tmp_path, process_group=subgroup)
        dcp.load({"model": other}, checkpoint_id=tmp_path, process_group=subgroup)
        assert mesh.mesh.tolist() == [1, 2]
        assert_same_weights(other, mlp(), atol=0, rtol=0)

    run_in(cluster, "default", client, 3)
