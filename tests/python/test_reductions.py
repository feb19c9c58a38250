"""Every operation, dtype and reduction: equal to torch's local result, or clearly refused."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *UNSIGNED, *FLOATS, *FLOAT8, *COMPLEX]

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def mean(stack):
    if stack.dtype == torch.int64:
        return stack.sum(0).div(len(stack), rounding_mode="trunc")
    return stack.mean(0)


REFERENCES = {
    "SUM": lambda stack: stack.sum(0),
    "AVG": mean,
    "PRODUCT": lambda stack: stack.prod(0),
    "MIN": lambda stack: stack.amin(0),
    "MAX": lambda stack: stack.amax(0),
    "BAND": lambda stack: functools.reduce(torch.bitwise_and, stack),
    "BOR": lambda stack: functools.reduce(torch.bitwise_or, stack),
    "BXOR": lambda stack: functools.reduce(torch.bitwise_xor, stack),
}


def is_defined(name, dtype):
    if dtype.is_complex:
        return name in ("SUM", "AVG", "PRODUCT")
    if dtype.is_floating_point:
        return not name.startswith("B")
    return (name, dtype) != ("AVG", torch.bool)


def widened(tensor):
    """Converts to the dtype that torch itself accumulates in."""
    dtype = tensor.dtype
    if dtype.is_complex:
        return tensor.to(torch.complex64) if dtype == torch.complex32 else tensor
    if dtype.is_floating_point:
        return tensor.float() if dtype.itemsize < 4 else tensor
    return tensor.long()


def sample(rank, count, dtype):
    generator = torch.Generator().manual_seed(rank)
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    lowest, highest = (-5, 6) if dtype.is_floating_point or dtype.is_complex else (-128, 128)
    parts = torch.randint(
        lowest if dtype.is_signed else 0, highest, (2, count), generator=generator
    )
    return (torch.complex(*parts.float()) if dtype.is_complex else parts[0]).to(dtype)


def same(left, right):
    # Torch divides complex numbers through a reciprocal, and we divide each component.
    if left.is_complex():
        return torch.allclose(widened(left), widened(right), rtol=2 * torch.finfo(left.dtype).eps)
    if left.dtype in FLOAT8:  # A product can overflow, which these types show as NaN.
        return torch.allclose(left.float(), right.float(), rtol=0, atol=0, equal_nan=True)
    return torch.equal(widened(left), widened(right))


@pytest.mark.parametrize(("size", "count"), [(2, 1003), (3, 0), (3, 201), (3, 40_011), (5, 35)])
def test_every_reduction_of_every_dtype(cluster, size, count):
    def main(world):
        rank, group, checked = world.rank, world.group, 0
        for dtype in DTYPES:
            inputs = [sample(other, count * size, dtype) for other in range(size)]
            stack = torch.stack([widened(each) for each in inputs])
            for name, reference in REFERENCES.items():
                op, tensor = getattr(ReduceOp, name), inputs[rank].clone()
                if not is_defined(name, dtype):
                    with pytest.raises(TypeError, match=f"{name} has no meaning for"):
                        group.allreduce([tensor], op)
                    continue
                expected = reference(stack).to(dtype)
                group.allreduce([tensor], op).wait()
                assert same(tensor, expected), (dtype, name)
                group.reduce(tensor := inputs[rank].clone(), 1, op).wait()
                assert same(tensor, expected if rank == 1 else inputs[rank]), (dtype, name)
                part = torch.empty(count, dtype=dtype)
                dist.reduce_scatter_tensor(part, inputs[rank], op, group=group)
                assert same(part, expected[rank * count : (rank + 1) * count]), (dtype, name)
                checked += 1
        assert world.error is None
        return checked

    assert cluster.run_world(main, size) == [7 + 8 * 8 + 8 * 5 + 3 * 3] * size


def test_an_average_of_integers_is_exact_at_the_limits_of_their_dtype(cluster):
    def main(world):
        for dtype in *INTEGERS, *UNSIGNED:
            # Only the sum of 64-bit integers can overflow.
            info, share = torch.iinfo(dtype), world.size if dtype.itemsize == 8 else 1
            limits = [-(-info.min // share), info.max // share]
            tensor = torch.tensor(limits, dtype=dtype)
            if world.rank == 0:
                world.all_reduce(tensor, ReduceOp.AVG)
            else:
                dist.all_reduce(tensor, ReduceOp.AVG, world.group)
            assert tensor.tolist() == limits, dtype

    cluster.run_world(main, 3)


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduce_at_the_ends_of_its_segments(cluster, size):
    segment = 128 * 2**10 * size
    cases = [
        (torch.int8, "SUM"),
        (torch.bfloat16, "AVG"),
        (torch.float16, "MAX"),
        (torch.float32, "SUM"),
        (torch.float32, "AVG"),
        (torch.complex128, "SUM"),
    ]

    def main(world):
        for dtype, name in cases:
            per_segment = segment // dtype.itemsize
            inputs = [sample(other, 3 * per_segment + 2, dtype) for other in range(size)]
            expected = REFERENCES[name](torch.stack([widened(each) for each in inputs])).to(dtype)
            for segments, more in itertools.product((1, 2, 3), (-1, 0, 1)):
                count, tensor = segments * per_segment + more, inputs[world.rank].clone()
                dist.all_reduce(tensor[:count], getattr(ReduceOp, name), group=world.group)
                assert same(tensor[:count], expected[:count]), (dtype, name, count)
                assert torch.equal(tensor[count:], inputs[world.rank][count:]), (dtype, name, count)

    cluster.run_world(main, size)


def test_every_dtype_moves_unchanged(cluster):
    def main(world):
        rank, group = world.rank, world.group
        for dtype in [*DTYPES, torch.float8_e8m0fnu]:
            raw = [sample(other, 96, torch.bool).view(torch.uint8) for other in range(3)]
            mine, outputs = raw[rank].view(dtype), [torch.empty_like(raw[0]) for _ in range(3)]
            views = [output.view(dtype) for output in outputs]

            dist.all_gather(views, mine, group=group)
            assert all(map(torch.equal, outputs, raw))
            dist.gather(mine, views[::-1] if rank == 0 else None, dst=0, group=group)
            dist.scatter(views[1], views if rank == 0 else None, src=0, group=group)
            assert torch.equal(outputs[1], raw[2 - rank])
            dist.all_to_all(views, [mine] * 3, group=group)
            assert all(map(torch.equal, outputs, raw))
            dist.broadcast(views[rank], src=2, group=group)
            assert torch.equal(outputs[rank], raw[2])

    cluster.run_world(main, 3)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_narrow_floats_are_rounded_once(cluster, size):
    def main(world):
        for count in (5, 3_000_001):
            near_limit = torch.full((count,), 60000.0, dtype=torch.float16)
            dist.all_reduce(near_limit, ReduceOp.AVG, group=world.group)
            assert (near_limit == 60000).all()

            # 256 + 1 is 256 in bfloat16, so rounding after each addition would lose every 1.
            tensor = torch.full((count,), 1.0 if world.rank else 256.0, dtype=torch.bfloat16)
            dist.all_reduce(tensor, group=world.group)
            assert (tensor == torch.tensor(255.0 + size).bfloat16()).all()

    cluster.run_world(main, size)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_all_ranks_get_the_same_bits(cluster, transport, size):
    def main(world):
        outcomes = []
        for count in (999, 70_001):
            for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
                torch.manual_seed(world.rank)
                tensor = torch.randn(count) * 10 ** torch.randint(-8, 8, (count,)).float()
                tensor[::7] = -0.0 if world.rank % 2 else 0.0
                tensor.view(torch.int32)[::11] = 0x7FC00001 + world.rank
                tensor[1] = torch.nan if world.rank == 1 else 1.0
                dist.all_reduce(tensor, getattr(ReduceOp, name), group=world.group)
                assert tensor[1].isnan()
                outcomes.append(tensor.numpy().tobytes())
        return outcomes

    first, *others = cluster.run_world(main, size, transport=transport)
    assert all(other == first for other in others)


def test_a_rank_that_flushes_denormals_gets_the_same_bits_and_keeps_its_mode(cluster):
    def main(world):
        flushes = world.rank == 1 and torch.set_flush_denormal(True)
        bits = torch.full((100,), 1000, dtype=torch.int32)
        dist.all_reduce(tiny := bits.view(torch.float32), group=world.group)
        assert (tiny * 1.5).view(torch.int32).unique().tolist() == [0 if flushes else 3000]
        return bits.unique().tolist()

    assert cluster.run_world(main, 2) == [[2000]] * 2


def test_premultiplied_sum(cluster):
    def main(world):
        op = dist._make_nccl_premul_sum(0.5 * (world.rank + 1))
        dist.all_reduce(tensor := torch.full((3,), 4.0), op, group=world.group)
        full = torch.full((4,), 4.0)
        op = dist._make_nccl_premul_sum(torch.tensor([0.25]))
        dist.reduce_scatter_tensor(part := torch.empty(2), full, op, group=world.group)
        with pytest.raises(TypeError, match="PREMUL_SUM has no meaning for int64"):
            dist.all_reduce(torch.arange(3), op, group=world.group)
        return tensor.tolist(), part.tolist(), full.tolist()

    assert cluster.run_world(main, 2) == [([6.0] * 3, [2.0] * 2, [4.0] * 4)] * 2
