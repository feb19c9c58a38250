"""Every operation against a reference, for real GPUs and for the virtual one.

Each check takes a world and a device. Values are small integers, exact in every dtype.
"""

import copy
import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Op = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def data(rank, count, device="cpu", dtype=torch.float32):
    values = (torch.arange(count) * 7 + rank * 5) % 3
    return (values * (1 - 2j) if dtype.is_complex else values).to(dtype).to(device)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    wide = torch.complex128 if actual.is_complex() else torch.float64
    assert torch.equal(actual.cpu().to(wide), expected.cpu().to(wide)), (actual, expected)


def total(world, count, dtype=torch.float32):
    return sum(data(rank, count, dtype=dtype) for rank in range(world.size))


def reductions(world, device):
    functions = {
        Op.SUM: torch.add,
        Op.PRODUCT: torch.mul,
        Op.MIN: torch.minimum,
        Op.MAX: torch.maximum,
    }
    logic = {Op.BAND: torch.logical_and, Op.BOR: torch.logical_or}
    cases = [
        (dtype, *function)
        for dtype in [*FLOATS, *INTEGERS, torch.bool]
        for function in functions.items()
    ]
    cases += [(torch.bool, *function) for function in logic.items()]
    cases += [(dtype, Op.SUM, torch.add) for dtype in (torch.complex64, torch.complex128, *FLOAT8)]
    for dtype, op, function in cases:
        wide = torch.float32 if dtype in FLOAT8 else dtype
        parts = [data(rank, 33, dtype=wide) for rank in range(world.size)]
        expected = functools.reduce(function, parts).to(dtype)
        dist.all_reduce(tensor := data(world.rank, 33, device, dtype), op, world.group)
        same(tensor, expected)
        dist.reduce(
            tensor := data(world.rank, 33, device, dtype), None, op, world.group, group_dst=0
        )
        same(tensor, expected if world.rank == 0 else data(world.rank, 33, dtype=dtype))


def scaled_reductions(world, device):
    for dtype in FLOATS:
        dist.all_reduce(tensor := data(world.rank, 9, device, dtype), Op.AVG, world.group)
        expected = total(world, 9, dtype) / world.size
        torch.testing.assert_close(tensor.cpu(), expected, rtol=0.02, atol=0)
        for factor in (0.5, torch.tensor([0.5], device=device, dtype=dtype)):
            tensor = data(world.rank, 9, device, dtype)
            dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor), world.group)
            same(tensor, total(world, 9, dtype) / 2)


def averages_of_narrow_integers(world, device):
    """Their sum does not fit their dtype."""
    for dtype in torch.uint8, torch.int8, torch.int16, torch.int32:
        extremes = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
        dist.all_reduce(tensor := extremes.to(device, copy=True), Op.AVG, world.group)
        same(tensor, extremes)


def broadcasts(world, device):
    for root in range(world.size):
        for dtype in (torch.bool, torch.int16, torch.complex64, *FLOAT8):
            for count in (0, 1, 70_000):
                tensor = data(world.rank, count, device, dtype)
                dist.broadcast(tensor, group=world.group, group_src=root)
                same(tensor, data(root, count, dtype=dtype))


def gathers(world, device):
    rank, size, group = world.rank, world.size, world.group
    everything = torch.cat([data(peer, 5) for peer in range(size)])
    flat = torch.empty(5 * size, device=device)
    dist.all_gather_into_tensor(flat, data(rank, 5, device), group)
    same(flat, everything)

    blocks = list(flat.zero_().chunk(size))
    dist.all_gather_into_tensor(flat, blocks[rank].copy_(data(rank, 5)), group)
    same(flat, everything)

    # On rank 0 only, the output tensors are adjacent in memory.
    blocks = blocks if rank == 0 else [torch.empty(5, device=device) for _ in range(size)]
    flat.zero_()
    dist.all_gather(blocks, data(rank, 5, device), group)
    same(torch.cat(blocks), everything)

    uneven = [torch.empty(peer, device=device) for peer in range(size)]
    dist.all_gather(uneven, data(rank, rank, device), group)
    same(torch.cat(uneven), torch.cat([data(peer, peer) for peer in range(size)]))

    for root in range(size):
        blocks = [torch.empty(5, device=device) for _ in range(size)] if rank == root else None
        dist.gather(data(rank, 5, device), blocks, group=group, group_dst=root)
        if blocks:
            same(torch.cat(blocks), everything)
        dist.scatter(own := torch.empty(5, device=device), blocks, group=group, group_src=root)
        same(own, data(rank, 5))


def reduce_scatters(world, device):
    rank, size, group = world.rank, world.size, world.group
    expected = total(world, 4 * size).chunk(size)[rank]
    output = torch.empty(4, device=device)
    dist.reduce_scatter_tensor(output, data(rank, 4 * size, device), group=group)
    same(output, expected)

    for block in (rank, (rank + 1) % size):  # In place, and over another rank's block.
        flat = data(rank, 4 * size, device)
        dist.reduce_scatter_tensor(output := flat.chunk(size)[block], flat, group=group)
        same(output, expected)

    inputs = [data(rank, peer + 1, device) for peer in range(size)]
    dist.reduce_scatter(output := torch.empty(rank + 1, device=device), inputs, group=group)
    same(output, total(world, rank + 1))
    same(torch.cat(inputs), torch.cat([data(rank, peer + 1) for peer in range(size)]))


def all_to_alls(world, device):
    rank, peers = world.rank, range(world.size)
    inputs = [data(rank + 2 * peer, rank + peer, device) for peer in peers]
    expected = torch.cat([data(peer + 2 * rank, rank + peer) for peer in peers])
    outputs = [torch.empty_like(tensor) for tensor in inputs]
    dist.all_to_all(outputs, inputs, world.group)
    same(torch.cat(outputs), expected)

    splits = [rank + peer for peer in peers]
    flat = torch.cat(inputs)
    dist.all_to_all_single(flat, flat, splits, splits, world.group)
    same(flat, expected)


def transfers(world, device):
    rank, size, group = world.rank, world.size, world.group
    for count in (0, 3, 300_000):
        if rank > 0:
            dist.recv(got := torch.empty(count, device=device), group=group, group_src=rank - 1)
            same(got, data(rank - 1, count))
        if rank < size - 1:
            dist.send(data(rank, count, device), group=group, group_dst=rank + 1)

    for step in (1, 0):  # Round the ring, and to oneself.
        got = torch.empty(300_000, device=device)
        own = data(rank, 300_000, device)
        batch = [
            dist.P2POp(dist.irecv, got, group=group, group_peer=(rank - step) % size),
            dist.P2POp(dist.isend, own, group=group, group_peer=(rank + step) % size),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(got, data((rank - step) % size, 300_000))


def coalesced(world, device):
    rank, size, group = world.rank, world.size, world.group
    counts = (3, 0, 8)
    tensors = [data(rank, count, device) for count in counts]
    flats = [torch.empty(count * size, device=device) for count in counts]
    with dist._coalescing_manager(group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    with dist._coalescing_manager(group):
        for flat, tensor in zip(flats, tensors, strict=True):
            dist.all_gather_into_tensor(flat, tensor, group)
    with dist._coalescing_manager(group):
        for flat, tensor in zip(flats, tensors, strict=True):
            dist.reduce_scatter_tensor(tensor, flat, group=group)
    for tensor, count in zip(tensors, counts, strict=True):
        same(tensor, total(world, count) * size)


def strided_tensors(world, device):
    """The output is ready after every way of waiting, and the gaps in it are untouched."""
    for finish in (
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: work.get_future_result().wait(),
        lambda work: world.synchronize(),
    ):
        tensor = data(world.rank, 12, device)
        finish(dist.all_reduce(tensor[::2], group=world.group, async_op=True))
        same(tensor[::2], total(world, 12)[::2])
        same(tensor[1::2], data(world.rank, 12)[1::2])


def chains(world, device):
    """Collectives on one tensor stay in order without waits, even those that need a copy."""
    doubling = dist._make_nccl_premul_sum(2.0)
    tensor = data(world.rank, 9, device)
    for op in (Op.SUM, doubling, doubling, Op.SUM):
        dist.all_reduce(tensor, op, world.group, async_op=True)
    world.synchronize()
    same(tensor, total(world, 9) * 4 * world.size**3)


def sparse_tensors(world, device):
    dist.all_reduce(tensor := data(world.rank, 9, device).to_sparse(), group=world.group)
    same(tensor.to_dense(), total(world, 9))


def futures(world, device):
    work = dist.all_reduce(data(world.rank, 9, device), group=world.group, async_op=True)
    same(work.get_future().then(lambda done: done.value()[0] * 2).wait(), total(world, 9) * 2)
    dist.barrier(world.group)


def trained(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model


def training_problem(world, device):
    """A model, this rank's inputs, and the model as one process trains it on all the inputs."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)]
    model = torch.nn.Sequential(*layers).to(device, torch.float64)
    inputs = torch.randn(4 * world.size, 8).to(device, torch.float64)
    return model, inputs.chunk(world.size)[world.rank], trained(copy.deepcopy(model), inputs)


def ddp(world, device):
    model, inputs, reference = training_problem(world, device)
    trained(DistributedDataParallel(model, process_group=world.group, bucket_cap_mb=1e-4), inputs)
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


def fsdp(world, device):
    """`world` must be the world of the default process group."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, inputs, reference = training_problem(world, device)
    mesh = init_device_mesh(torch.device(device).type, (world.size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    gathered = [parameter.full_tensor() for parameter in trained(model, inputs).parameters()]
    torch.testing.assert_close(gathered, list(reference.parameters()))


ALL = [
    reductions,
    scaled_reductions,
    averages_of_narrow_integers,
    broadcasts,
    gathers,
    reduce_scatters,
    all_to_alls,
    transfers,
    coalesced,
    strided_tensors,
    chains,
    sparse_tensors,
    futures,
    ddp,
]
