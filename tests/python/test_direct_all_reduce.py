"""`World.all_reduce`, which must do what `dist.all_reduce` does on the world's group."""

import importlib
import os
import re
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import multiworld as mw

from harness import Flags, blame, broken_by, die, free_address, results, until

OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BXOR]
DTYPES = [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32]
DTYPES += [torch.float64, torch.complex64, torch.float8_e5m2]


def through_torch(world):
    return lambda tensor, op=ReduceOp.SUM: dist.all_reduce(tensor, op, group=world.group)


def random(world, count, dtype=torch.float32):
    return (4 * torch.randn(count, generator=torch.Generator().manual_seed(world.rank))).to(dtype)


def outcome(call, tensor, *op):
    """All that a program can see of one call."""
    try:
        assert call(tensor, *op) is None
    except (TypeError, ValueError, RuntimeError) as error:
        return type(error), re.sub("0x[0-9a-f]+", "an address", str(error))
    dense = tensor.detach().to_dense().resolve_neg().flatten().contiguous()
    version = None if tensor.is_inference() else tensor._version
    return dense.view(torch.uint8).numpy().tobytes(), version, type(tensor.grad_fn).__name__


def same_outcome(world, make, *op):
    direct = outcome(world.all_reduce, make(), *op)
    assert direct == outcome(through_torch(world), make(), *op)
    return direct


def has_called(world, count):
    return world.stats()["collectives"] == count


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "auto"), (2, "tcp"), (3, "auto")])
def test_results_are_those_of_torch_and_the_same_on_all_ranks(cluster, size, transport):
    def main(world):
        cases = [(37, dtype, op) for dtype in DTYPES for op in OPS]
        cases += [(count, torch.bfloat16, ReduceOp.SUM) for count in (0, 1, 513, 70001, 200001)]
        return [
            same_outcome(world, lambda case=case: random(world, *case[:2]), case[2])
            for case in cases
        ]

    first, *others = cluster.run_world(main, size, transport=transport)
    assert all(other == first for other in others)


def test_small_16_bit_sums_are_rounded_once(cluster):
    def main(world):
        tensor = torch.tensor([256.0 if world.rank == 0 else 1.0], dtype=torch.bfloat16)
        world.all_reduce(tensor)
        return tensor.item()

    assert cluster.run_world(main, 5) == [260] * 5


def test_unusual_tensors_and_bad_arguments(cluster):
    def emptied():
        tensor = torch.ones(4)
        tensor.untyped_storage().resize_(0)
        return tensor

    def main(world):
        values = random(world, 12)
        for make in [
            lambda: values.clone()[::2],
            lambda: values.clone()[3:7],
            lambda: values.clone().view(3, 4).t(),
            lambda: values[0].clone(),
            lambda: values.clone()._lazy_clone(),
            lambda: values.to_sparse(),
            lambda: torch.nn.Parameter(values.clone()),
            lambda: torch.nn.Parameter(values.clone(), requires_grad=False),
            torch.inference_mode()(values.clone),
        ]:
            assert isinstance(same_outcome(world, make)[0], bytes)
        same_outcome(world, values.clone, ReduceOp(ReduceOp.MAX))
        same_outcome(world, values.clone, dist._make_nccl_premul_sum(2.0))
        for make in [lambda: [values], lambda: None, emptied, lambda: values[:1].expand(3)]:
            assert same_outcome(world, make)[0] in (TypeError, ValueError)
        for op in ("sum", None, ReduceOp.RedOpType.PREMUL_SUM):
            assert same_outcome(world, values.clone, op)[0] in (TypeError, ValueError, RuntimeError)
        assert world.error is None

    cluster.run_world(main, 2)


def test_a_negated_view_is_reduced(cluster):
    def main(world):
        world.all_reduce(view := torch.tensor([1j, 2j]).conj().imag)
        return view.resolve_neg().tolist()

    assert cluster.run_world(main, 2) == [[-2, -4]] * 2


def test_a_plain_tensor_skips_torch_and_counts_in_the_statistics(cluster):
    def main(world):
        tensors = [torch.ones(3), torch.ones(1 << 17), torch.inference_mode()(torch.ones)(3)]
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            for tensor in tensors:
                world.all_reduce(tensor)
                assert tensor.eq(2).all()
            with torch.inference_mode():
                world.all_reduce(tensors[2], op=ReduceOp.MAX)
        stats = world.stats()
        assert (stats["operations"], stats["collectives"]) == (4, 4)
        assert stats["recent_operations"][-1] == "all_reduce(float32[3], MAX) as collective 4: done"
        assert stats["bytes_sent"] == stats["bytes_received"] > 4 << 17

    cluster.run_world(main, 2)


def test_subclasses_modes_and_the_profiler_see_the_call(cluster):
    seen = []

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    def main(world):
        tensor = torch.ones(2)
        world.all_reduce(tensor.as_subclass(Subclass))
        with Functions():
            world.all_reduce(tensor)
        with Operators():
            world.all_reduce(tensor)
        assert [func.__name__ for func in seen] == ["all_reduce"] * 2 + ["allreduce_.default"]
        with torch.autograd.profiler.profile() as profile:
            world.all_reduce(tensor)
        assert "multiworld:all_reduce" in [event.name for event in profile.function_events]

    cluster.run_world(main, 1)


def test_autograd_behaves_as_through_torch(cluster):
    def main(world):
        def backward(call):
            leaf = torch.ones(2, requires_grad=True)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                call(product := leaf * 3)
                product.sum().backward()
            return product.tolist(), leaf.grad.tolist(), [str(each.message) for each in caught]

        assert backward(world.all_reduce) == backward(through_torch(world))

    cluster.run_world(main, 2)


@pytest.mark.slow
def test_it_compiles_without_a_graph_break(cluster):
    def main(world):
        @torch.compile(backend="eager", fullgraph=True)
        def doubled_sum(tensor):
            tensor = tensor * 2
            world.all_reduce(tensor)
            return tensor

        return doubled_sum(torch.ones(1)).item()

    importlib.import_module("torch._dynamo")  # Once, before the ranks are forked.
    assert cluster.run_world(main, 2) == [4, 4]


def test_a_fake_world(cluster):
    def main():
        world = mw.create_world("fake", 1, 4, None, transport="fake")
        for op in (ReduceOp.SUM, ReduceOp.MAX):
            assert isinstance(same_outcome(world, lambda: random(world, 5), op)[0], bytes)

    cluster.start(main).result()


def test_it_follows_pending_operations_and_may_be_mixed_with_torch(cluster):
    issued = Flags()

    def main(world):
        call = through_torch(world) if world.rank else world.all_reduce
        tensor = torch.ones(8)
        if world.rank == 1:
            issued.wait()
        works = [dist.all_reduce(tensor, group=world.group, async_op=True)]
        works += [dist.all_reduce(tensor[::2], group=world.group, async_op=True)]
        issued.set()
        call(tensor)
        assert all(work.is_completed() for work in works)
        call(tensor)
        assert tensor.tolist() == [16, 8] * 4

        with dist._coalescing_manager(world.group):
            call(tensor)
            assert tensor[0] == 16
        assert tensor[0] == 32

    cluster.run_world(main, 2)


def test_cpu_tensors_go_to_the_backend_that_the_group_has_for_them(cluster):
    address = free_address()

    def main(rank):
        backends = "cpu:gloo,cuda:multiworld"
        dist.init_process_group(backends, f"tcp://{address}", rank=rank, world_size=2)
        world, tensor = mw.world_of(), torch.ones(1)
        world.all_reduce(tensor)
        return tensor.item(), world.stats()["collectives"]

    assert cluster.run_ranks(main, 2) == [(2, 0)] * 2


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("other", ["longer", "much longer", "max", "barrier", "broadcast"])
def test_a_mismatch_is_an_error_on_every_rank(cluster, size, other):
    ready, done = Flags(size), Flags(size)

    def main(world):
        tensor = torch.ones(4)
        world.all_reduce(tensor)
        ready.barrier(world.rank)
        calls = {
            "longer": lambda: world.all_reduce(torch.ones(5)),
            "much longer": lambda: world.all_reduce(torch.ones(4096)),
            "max": lambda: world.all_reduce(tensor, ReduceOp.MAX),
            "barrier": lambda: dist.barrier(world.group),
            "broadcast": lambda: dist.broadcast(tensor, 0, world.group),
        }
        error = broken_by(calls[other] if world.rank == 1 else lambda: world.all_reduce(tensor))
        done.barrier(world.rank)
        assert error.cause == "mismatch"
        assert "all_reduce(float32[4], SUM)" in str(error)

    cluster.run_world(main, size)


@pytest.mark.parametrize("size", [2, 3])
def test_no_sum_is_wrong_when_a_peer_dies_and_the_call_works_after_a_regroup(cluster, size):
    done = Flags(size - 1)

    def main(world):
        def sum_until_broken():
            for step in range(1 << 30):
                if step == 500 and world.rank == size - 1:
                    threading.Thread(target=die).start()
                world.all_reduce(tensor := torch.full((64,), step))
                assert tensor.eq(size * step).all()

        error = broken_by(sum_until_broken)
        assert blame(error) == ("exited", (size - 1,))
        assert str(broken_by(world.all_reduce, torch.ones(1))) == str(
            broken_by(through_torch(world), torch.ones(1))
        )
        world.regroup()
        world.all_reduce(tensor := torch.ones(1))
        done.barrier(world.rank)
        world.destroy()
        assert len(same_outcome(world, lambda: torch.ones(1))) == 2
        return tensor.item()

    members = cluster.start_world(main, size, min_size=1)
    assert results(members[:-1]) == [size - 1] * (size - 1)


def test_the_world_s_timeout_names_the_late_rank(cluster):
    over = Flags()

    def main(world):
        if world.rank == 1:
            return over.wait()
        error = broken_by(world.all_reduce, torch.ones(1))
        over.set()
        return blame(error)

    assert cluster.run_world(main, 2, timeout=0.2)[0] == ("timeout", (1,))


@pytest.mark.parametrize("count", [1, 1 << 17])
def test_a_wait_releases_the_gil_sleeps_and_ends_on_ctrl_c(cluster, count):
    interrupted = Flags()

    def main(world):
        tensor, used = torch.ones(count), []
        dist.barrier(world.group)
        if world.rank == 1:
            interrupted.wait()
            world.all_reduce(tensor)
            return tensor[-1].item()

        def interrupt():
            until(lambda: has_called(world, 2))
            start = time.process_time()
            time.sleep(0.3)
            used.append(time.process_time() - start)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            world.all_reduce(tensor)
        assert used[0] < 0.1
        interrupted.set()
        world.synchronize()  # As through torch, the operation goes on.
        return tensor[-1].item()

    assert cluster.run_world(main, 2) == [2, 2]


def test_a_tensor_that_is_emptied_during_the_wait_is_an_error_on_its_rank_alone(cluster):
    emptied = Flags()

    def main(world):
        tensor = torch.ones(1 << 16)
        if world.rank == 1:
            emptied.wait()
            world.all_reduce(tensor)
            return tensor[-1].item()

        def empty():
            until(lambda: has_called(world, 1))
            tensor.untyped_storage().resize_(0)
            emptied.set()

        threading.Thread(target=empty).start()
        with pytest.raises(RuntimeError, match="resized"):
            world.all_reduce(tensor)
        return world.error

    assert cluster.run_world(main, 2) == [None, 2]
