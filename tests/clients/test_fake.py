"""transport="fake": one rank runs alone, and assumes that its peers make the same calls."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import multiworld as mw

from clients.settings import assert_same_weights, forked, mlp, train
from harness import blame, broken_by, until

Op = dist.ReduceOp


def fake():
    return mw.create_world("dry", 1, 3, None, transport="fake")


@pytest.fixture
def world():
    with fake() as made:
        yield made


def unset(*shape):
    return torch.full(shape, float("nan"))


def collectives(world):
    """Yields every collective's result when all ranks make the same calls with the same tensors."""
    group, data = world.group, torch.arange(6.0).view(3, 2)
    for dtype in torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex64:
        for op in Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX, Op.BAND, Op.BOR, Op.BXOR:
            tensor = data.to(dtype, copy=True).t()
            try:
                dist.all_reduce(tensor, op, group)
            except (TypeError, ValueError) as error:
                tensor = str(error)
            yield tensor
    for root in range(3):
        mine = root == world.rank
        dist.broadcast(tensor := data.clone(), group=group, group_src=root)
        yield tensor
        dist.reduce(tensor := data.clone(), group=group, group_dst=root)
        yield tensor
        outputs = list(unset(3, 3, 2)) if mine else None
        dist.gather(data, outputs, group=group, group_dst=root)
        yield outputs
    dist.scatter(
        tensor := unset(2), list(data) if world.rank == 1 else None, group=group, group_src=1
    )
    yield tensor
    dist.all_gather(outputs := list(unset(3, 3, 2)), data, group)
    yield outputs
    dist.all_gather_into_tensor(tensor := unset(2, 9).t(), data, group)
    yield tensor
    dist.all_gather_into_tensor(tensor := unset(0), data[0, :0], group)
    yield tensor
    dist.reduce_scatter(tensor := unset(2), list(data), group=group)
    yield tensor
    dist.reduce_scatter_tensor(tensor := unset(1, 2), data, Op.AVG, group)
    yield tensor
    dist.all_to_all(outputs := list(unset(3, 2)), list(data), group)
    yield outputs
    rows = world.rank + 1
    dist.all_to_all_single(tensor := unset(3 * rows), data.flatten(), [rows] * 3, [1, 2, 3], group)
    yield tensor
    dist.all_reduce(tensor := data.to_sparse(), group=group)
    yield tensor.to_dense()
    with dist._coalescing_manager(group):
        dist.all_reduce(first := data.clone(), group=group)
        dist.all_reduce(second := data + 1, group=group)
    yield [first, second]
    dist.all_gather_object(outputs := [None] * 3, "same", group)
    yield repr(outputs)
    dist.barrier(group)


def test_results_are_those_of_a_real_world_of_identical_ranks(world):
    real = mw.testing.run_ranks(lambda each: list(collectives(each)), 3)[world.rank]
    for index, (faked, expected) in enumerate(zip(collectives(world), real, strict=True)):
        if isinstance(expected, str):
            assert faked == expected
        else:
            torch.testing.assert_close(faked, expected, msg=f"result {index}: {faked}")


def test_data_from_a_peer_arrives_as_zeros(world):
    group = world.group
    scattered, received, from_any, broadcast, uneven = tensors = list(unset(5, 2))
    dist.scatter(scattered, src=0, group=group)
    assert dist.recv(received, src=0, group=group) == 0
    assert dist.recv(from_any, group=group) == 2
    dist.broadcast(broadcast, src=2, group=group)
    dist.all_gather([uneven, unset(1), unset(1)], torch.ones(1), group)
    assert torch.stack(tensors).tolist() == [[0, 0]] * 5

    moves = [dist.P2POp(op, unset(2), 0, group) for op in (dist.isend, dist.irecv)]
    assert all(work.wait() for work in dist.batch_isend_irecv(moves))
    assert moves[1].tensor.tolist() == [0, 0]


def test_coalesced_columns_of_one_matrix_are_each_reduced(world):
    matrix = torch.ones(1 << 16, 8)
    with dist._coalescing_manager(world.group):
        for column in matrix.unbind(1):
            dist.all_reduce(column, group=world.group)
    assert matrix.eq(3).all()


def test_a_broadcast_from_a_peer_keeps_a_strided_tensor(world):
    tensor = torch.tensor([[1.0, float("nan")], [3.0, 4.0]]).t()
    dist.broadcast(tensor, src=0, group=world.group)
    assert tensor.tolist() == [[1, 3], [0, 4]]


def test_objects_from_a_peer_are_refused(world):
    for call in dist.broadcast_object_list, dist.scatter_object_list, dist.recv_object_list:
        with pytest.raises(ValueError, match=f"{call.__name__}.*run_ranks"):
            call([None], src=0, group=world.group)
    with pytest.raises(ValueError, match="fake world"):
        mw.checkpoint.save({}, world, checkpoint_id="unused")


def test_bad_arguments_are_refused_as_by_a_real_world(world):
    with pytest.raises(ValueError, match="6 elements"):
        dist.all_gather_into_tensor(unset(5), unset(2), world.group)
    with pytest.raises(ValueError, match="0 to 2, not 3"):
        dist.send(unset(1), group=world.group, group_dst=3)
    with pytest.raises(ValueError, match="reserved"):
        dist.recv(unset(1), group=world.group, group_src=0, tag=-(2**31))
    with pytest.raises(TypeError, match="store"):
        mw.create_world("real", 0, 1, None)
    assert world.error is None


@forked
def test_ddp_in_a_fake_world_trains_like_one_process():
    world = fake()
    model = DDP(mlp(), process_group=world.group, bucket_cap_mb=1e-4)
    assert_same_weights(train(model), train(mlp()))


@pytest.mark.parametrize(("shape", "rows"), [((1024,), 2), ((128, 8), 256)])
@forked
def test_fsdp2_as_rank_3_of_1024(shape, rows):
    with mw.create_world("big", 3, 1024, None, transport="fake") as world:
        model = torch.nn.Sequential(torch.nn.Linear(6, 2048), torch.nn.Linear(2048, 5))
        fully_shard(model, mesh=world.mesh("cpu", shape, ("replicate", "shard")[-len(shape) :]))
        before = model[0].weight.to_local().clone()
        after = train(model, steps=[0])[0].weight.to_local()
        assert after.shape == (rows, 6)
        assert after.isfinite().all()
        assert not torch.equal(after, before)
        assert len(world.members) == 1024
    assert mw.worlds() == []


def test_distribute_tensor(world):
    with world.as_default():
        tensor = distribute_tensor(torch.ones(6, 2), world.mesh("cpu"), [Shard(0)])
    assert (tensor.to_local().shape, tensor.full_tensor().shape) == ((2, 2), (6, 2))


@forked
def test_abort_exercises_error_handling():
    world = fake()
    errors, model = [], DDP(mlp(), process_group=world.group)
    subworld = mw.world_of(world.mesh("cpu", (3, 1)).get_group(1))
    world.on_broken(errors.append)
    loss = model(torch.ones(1, 6)).sum()
    world.abort("a drill")
    assert blame(broken_by(loss.backward)) == ("aborted", (1,))
    work = dist.all_reduce(torch.ones(1), group=world.group, async_op=True)
    assert "a drill" in str(broken_by(work.wait))
    assert blame(until(lambda: errors)[0]) == blame(world.error)
    assert until(lambda: subworld.error).cause == "aborted"


def test_a_fake_default_group(cluster):
    def member():
        options = mw.Options(transport="fake")
        dist.init_process_group(
            "multiworld", store=dist.HashStore(), rank=5, world_size=64, pg_options=options
        )
        mesh = dist.init_device_mesh("cpu", (16, 4))
        dist.all_reduce(tensor := torch.ones(1), group=mesh.get_group(0))
        dist.destroy_process_group()
        return tensor.item(), mw.worlds()

    assert cluster.start(member).result() == (16, [])
