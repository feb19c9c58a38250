"""Every collective against a local reference."""

import ctypes
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import multiworld as mw

from harness import Flags, free_address, memory


def data(rank, count, salt=0):
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    return torch.randint(-99, 99, (count,), generator=generator).float()


def check_every_collective(world, count, root):
    rank, size, group = world.rank, world.size, world.group
    everyone = [data(other, count) for other in range(size)]
    total = sum(everyone)

    tensor = data(rank, count)
    dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor, total)

    tensor = data(rank, count)
    dist.broadcast(tensor, src=root, group=group)
    assert torch.equal(tensor, everyone[root])

    tensor = data(rank, count)
    dist.reduce(tensor, dst=root, group=group)
    assert torch.equal(tensor, total if rank == root else everyone[rank])

    outputs = [torch.empty(count) for _ in range(size)]
    dist.all_gather(outputs, everyone[rank], group=group)
    assert all(map(torch.equal, outputs, everyone))

    flat = torch.empty(size * count)
    dist.all_gather_into_tensor(flat, everyone[rank], group=group)
    assert torch.equal(flat, torch.cat(everyone))

    outputs = [torch.empty(count) for _ in range(size)] if rank == root else None
    dist.gather(everyone[rank], outputs, dst=root, group=group)
    assert rank != root or all(map(torch.equal, outputs, everyone))

    dist.scatter(tensor, everyone if rank == root else None, src=root, group=group)
    assert torch.equal(tensor, everyone[rank])

    blocks = [data(rank, count, salt=other) for other in range(size)]
    mine = [data(other, count, salt=rank) for other in range(size)]
    dist.reduce_scatter(tensor, blocks, group=group)
    assert torch.equal(tensor, sum(mine))
    dist.reduce_scatter_tensor(tensor.zero_(), torch.cat(blocks), group=group)
    assert torch.equal(tensor, sum(mine))

    outputs = [torch.empty(count) for _ in range(size)]
    dist.all_to_all(outputs, blocks, group=group)
    assert all(map(torch.equal, outputs, mine))
    dist.all_to_all_single(flat, torch.cat(blocks), group=group)
    assert torch.equal(flat, torch.cat(mine))

    dist.barrier(group=group)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8])
def test_every_collective_at_every_scale(cluster, transport, size):
    def main(world):
        for index, count in enumerate([0, 1, 7, 8191, 8193, 300_001]):
            check_every_collective(world, count, root=index % size)
        return set(world.stats()["transports"].values())

    expected = set() if size == 1 else {"tcp" if transport == "tcp" else "shm"}
    assert cluster.run_world(main, size, transport=transport) == [expected] * size


def test_one_world_mixes_shared_memory_and_tcp(cluster):
    address = free_address()

    def main(rank):
        world = mw.create_world("w", rank, 3, address, transport="tcp" if rank == 2 else "auto")
        check_every_collective(world, 100_000, root=1)
        return world.stats()["transports"]

    assert cluster.run_ranks(main, 3) == [
        {1: "shm", 2: "tcp"},
        {0: "shm", 2: "tcp"},
        {0: "tcp", 1: "tcp"},
    ]


LIBC = ctypes.CDLL(None)
PROBED = ctypes.c_char()  # It has the same address in every forked process.


def drop_ptrace_capability():
    """Capabilities are per thread, so this must come before a world starts any thread."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert LIBC.capget(header, sets) == 0
    for index in range(3):
        sets[index] &= ~(1 << 19)  # CAP_SYS_PTRACE
    assert LIBC.capset(header, sets) == 0


def forbid_reading_this_process():
    assert LIBC.prctl(4, ctypes.c_ulong(0)) == 0  # PR_SET_DUMPABLE


def can_read(pid):
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(PROBED), 1)
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return LIBC.process_vm_readv(pid, vector, one, vector, one, flags) == 1


def check_zero_copy_blocks(world, counts, salt):
    rank, ranks, group = world.rank, range(world.size), world.group
    for count in counts:
        blocks = [data(other, count, salt) for other in ranks]
        dist.all_gather(outputs := [torch.empty(count) for _ in ranks], blocks[rank], group=group)
        assert all(map(torch.equal, outputs, blocks))
        dist.all_to_all(outputs, [blocks[rank] + other + 1 for other in ranks], group=group)
        assert all(map(torch.equal, outputs, (block + rank + 1 for block in blocks)))


@pytest.mark.parametrize("at_first", ["denied", "allowed"])
@pytest.mark.parametrize(("size", "closed"), [(2, [0, 1]), (3, [1])])
def test_large_blocks_arrive_where_process_vm_readv_is_denied(cluster, size, closed, at_first):
    address, probed = free_address(), Flags(size)
    counts = [2**20, 12 * 2**10, 300_001]  # The largest and smallest zero-copy sizes, and one more.

    def main(rank):
        drop_ptrace_capability()
        world = mw.create_world("w", rank, size, address)
        dist.all_gather_object(pids := [None] * size, os.getpid(), group=world.group)
        guarded = [pids[other] for other in closed if other != rank]
        could_read = all(map(can_read, guarded))
        probed.barrier(rank)
        if at_first == "allowed":
            check_zero_copy_blocks(world, counts, salt=1)
        if rank in closed:
            forbid_reading_this_process()
        dist.barrier(world.group)
        assert not any(map(can_read, guarded))
        check_zero_copy_blocks(world, counts, salt=2)
        assert set(world.stats()["transports"].values()) == {"shm"}
        return could_read

    if not all(cluster.run_ranks(main, size)) and at_first == "allowed":
        pytest.skip("this machine denies process_vm_readv from the start")


@pytest.mark.parametrize("seed", range(3))
def test_uneven_blocks(cluster, transport, seed):
    size = 3 + seed

    def main(world):
        rank, group, chance = world.rank, world.group, random.Random(seed)
        for _ in range(10):
            counts = [[chance.choice([0, 1, 50, 70_000]) for _ in range(size)] for _ in range(size)]

            outputs = [torch.empty(count) for count in counts[0]]
            dist.all_gather(outputs, data(rank, counts[0][rank]), group=group)
            assert all(torch.equal(out, data(i, len(out))) for i, out in enumerate(outputs))

            output = torch.empty(counts[1][rank])
            dist.reduce_scatter(output, [data(rank, count) for count in counts[1]], group=group)
            assert torch.equal(output, sum(data(other, len(output)) for other in range(size)))

            sent = [data(rank, 2 * n, salt=to).view(n, 2) for to, n in enumerate(counts[rank])]
            incoming = [row[rank] for row in counts]
            expected = [data(i, 2 * n, salt=rank).view(n, 2) for i, n in enumerate(incoming)]
            outputs = [torch.empty_like(block) for block in expected]
            dist.all_to_all(outputs, sent, group=group)
            assert all(map(torch.equal, outputs, expected))
            flat = torch.empty(sum(incoming), 2)
            dist.all_to_all_single(flat, torch.cat(sent), incoming, counts[rank], group=group)
            assert torch.equal(flat, torch.cat(expected))

    cluster.run_world(main, size, transport=transport)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_forms(cluster):
    def main(world):
        rank, group, counts = world.rank, world.group, [3, 0, 50_000]

        tensors = [data(rank, count) for count in counts]
        dist.all_reduce_coalesced(tensors, group=group)
        assert all(torch.equal(t, sum(data(r, len(t)) for r in range(3))) for t in tensors)

        outputs = [[torch.empty(count) for count in counts] for _ in range(3)]
        dist.all_gather_coalesced(outputs, [data(rank, count) for count in counts], group=group)
        assert all(torch.equal(t, data(r, len(t))) for r in range(3) for t in outputs[r])

        gathered = [torch.empty(3 * count) for count in counts]
        with dist._coalescing_manager(group):
            for output, count in zip(gathered, counts, strict=True):
                dist.all_gather_into_tensor(output, data(rank, count), group=group)
        scattered = [torch.empty(count) for count in counts]
        with dist._coalescing_manager(group, async_ops=True) as manager:
            for output, full in zip(scattered, gathered, strict=True):
                dist.reduce_scatter_tensor(output, full, group=group)
        manager.wait()
        assert all(torch.equal(t, 3 * data(rank, len(t))) for t in scattered)

    cluster.run_world(main, 3)


def test_many_collectives_in_flight_keep_their_order(cluster, transport):
    def main(world):
        tensors = [data(world.rank, 1 + 997 * i, salt=i) for i in range(60)]
        works = [dist.all_reduce(t, group=world.group, async_op=True) for t in tensors]
        for work in reversed(works):
            work.wait()
        for i, tensor in enumerate(tensors):
            assert torch.equal(tensor, sum(data(r, len(tensor), salt=i) for r in range(3)))

    cluster.run_world(main, 3, transport=transport)


def test_inputs_may_share_memory_with_outputs(cluster):
    def main(world):
        rank, group, count = world.rank, world.group, 200_000
        full_inputs = [data(other, 3 * count) for other in range(3)]
        for block in range(3):  # FSDP aliases this rank's own block, but any block must work.
            full = full_inputs[rank].clone()
            dist.all_gather_into_tensor(full, full.chunk(3)[block], group=group)
            assert torch.equal(full, torch.cat([each.chunk(3)[block] for each in full_inputs]))

            full = full_inputs[rank].clone()
            dist.reduce_scatter_tensor(full.chunk(3)[block], full, group=group)
            assert torch.equal(full.chunk(3)[block], sum(full_inputs).chunk(3)[rank])

        full = full_inputs[rank].clone()
        dist.all_to_all_single(full, full, group=group)
        assert torch.equal(full, torch.cat([each.chunk(3)[rank] for each in full_inputs]))

    cluster.run_world(main, 3)


def in_layout(tensor, layout):
    """Returns the same values with other strides, and their buffer, whose gaps hold -1."""
    around = torch.full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), -1.0)
    if layout == "columns":
        view = around[..., 1::2]
    elif layout == "transposed":
        view = torch.empty(tensor.shape[::-1]).permute(3, 2, 1, 0)
    elif layout == "channels_last":
        view = torch.empty(tensor.shape, memory_format=torch.channels_last)
    else:
        view = torch.empty(tensor.shape)
    return view.copy_(tensor), around[..., 0::2]


def test_layouts_may_differ_by_rank(cluster):
    layouts = ["contiguous", "columns", "transposed", "channels_last"]

    def main(world):
        rank, group = world.rank, world.group
        values = [data(other, 4 * 3 * 5 * 7).view(4, 3, 5, 7) for other in range(4)]
        guards = []

        def strided(tensor):
            view, guard = in_layout(tensor, layouts[rank])
            guards.append(guard)
            return view

        dist.all_reduce(tensor := strided(values[rank]), group=group)
        assert torch.equal(tensor, sum(values))
        dist.broadcast(tensor := strided(values[rank]), src=2, group=group)
        assert torch.equal(tensor, values[2])
        outputs = [strided(torch.zeros(4, 3, 5, 7)) for _ in range(4)]
        dist.all_gather(outputs, strided(values[rank]), group=group)
        assert all(map(torch.equal, outputs, values))
        dist.reduce_scatter(tensor, outputs, group=group)
        assert torch.equal(tensor, 4 * values[rank])
        dist.all_to_all_single(tensor, strided(values[rank]), group=group)
        assert torch.equal(tensor, torch.stack([value[rank] for value in values]))
        sending = dist.isend(strided(values[rank]), dst=(rank + 1) % 4, group=group)
        dist.recv(tensor, src=(rank - 1) % 4, group=group)
        sending.wait()
        assert torch.equal(tensor, values[rank - 1])
        assert all((guard == -1).all() for guard in guards)

    cluster.run_world(main, 4)


def test_parameters_and_inference_tensors(cluster):
    def main(world):
        group = world.group
        parameter = torch.nn.Parameter(torch.ones(3, 2).t())
        dist.all_reduce(parameter, group=group)
        assert torch.equal(parameter, torch.full((2, 3), 2.0))
        with torch.inference_mode():
            frozen = torch.ones(3, 2).t()
        dist.all_reduce(frozen, group=group, async_op=True).get_future().wait()
        assert torch.equal(frozen, torch.full((2, 3), 2.0))

    cluster.run_world(main, 2)


def test_object_collectives(cluster):
    def main(world):
        gathered = [None] * 3
        dist.all_gather_object(gathered, {"rank": "x" * world.rank}, group=world.group)
        return gathered

    assert cluster.run_world(main, 3) == [[{"rank": "x" * rank} for rank in range(3)]] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extra_memory_does_not_grow_with_the_tensor(cluster, transport, dtype):
    def main(world):
        group = world.group
        full = torch.ones(3 * 2**25 // dtype.itemsize, dtype=dtype)
        part = torch.ones(len(full) // 3, dtype=dtype)
        before = memory("VmHWM")
        dist.all_reduce(full, ReduceOp.AVG, group=group)
        dist.reduce(full, dst=0, group=group)
        dist.broadcast(full, src=1, group=group)
        dist.reduce_scatter_tensor(part, full, group=group)
        dist.all_gather_into_tensor(full, part, group=group)
        grown = memory("VmHWM") - before
        assert full.min() == full.max() == 3
        return grown

    assert max(cluster.run_world(main, 3, transport=transport)) < 24 * 2**20
