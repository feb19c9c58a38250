"""Operations captured in CUDA graphs, and captures while a world is active."""

import pytest
import torch
import torch.distributed as dist
from gpu_checks import same, total

from gpu.engine.helpers import LONG, batch, data, failure_of, gpu, ones, reduce_async, warm, works
from gpu.support import is_tearing_down
from harness import Flags, blame, broken_by, die, until


def capturing(graph):
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def captured_sum(world, tensor):
    with capturing(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, group=world.group)
    return graph


def test_capture_is_refused_by_default(gpus):
    def main(world, device):
        works(world)
        tensor = ones(4)
        with capturing(torch.cuda.CUDAGraph()):
            tensor.add_(1)
            with pytest.raises(ValueError, match="cuda_graphs=True"):
                reduce_async(world, tensor)
        works(world)

    gpus.run_world(main, 2)


def test_a_capture_can_wait_for_nothing_outside_it(gpus):
    def main(world, device):
        (earlier := reduce_async(world, tensor := ones(4))).wait(LONG)
        with capturing(torch.cuda.CUDAGraph()):
            tensor.add_(1)
            for action in earlier.wait, lambda: dist.barrier(world.group):
                with pytest.raises(ValueError, match="CUDA graph"):
                    action()
        works(world)

    gpus.run_world(main, 2, cuda_graphs=True)


@pytest.mark.parametrize("warmed", [True, False])
def test_replays_give_the_right_values(gpus, monkeypatch, warmed):
    monkeypatch.setenv("MULTIWORLD_CUDA_GRAPHS", "1")

    def main(world, device):
        rank, peer, group = world.rank, 1 - world.rank, world.group
        source, swapped, passed = ones(9), ones(9), ones(9)
        blocks = [ones(9), ones(9)]

        def step():
            dist.all_reduce(doubled := source * 2, group=group)
            gathering = dist.all_gather(blocks, source + 0, group, async_op=True)
            future = reduce_async(world, source + 0).get_future()
            batch(world, (dist.isend, source, peer), (dist.irecv, swapped, peer)).wait()
            dist.send(source, 0, group) if rank else dist.recv(passed, 1, group)
            gathering.wait()
            return doubled + future.wait()[0]

        if warmed:
            step()
        with capturing(graph := torch.cuda.CUDAGraph()):
            result = step()
        for shift in range(3):
            source.copy_(data(rank, 9) + shift)
            graph.replay()
            dist.barrier(group)
            same(result, 3 * (total(world, 9) + 2 * shift))
            for got in swapped, blocks[peer], *([] if rank else [passed]):
                same(got, data(peer, 9) + shift)
            works(world)

    gpus.run_world(main, 2)


def test_calls_that_differ_are_found_at_the_capture(gpus):
    def main(world, device):
        works(world)
        tensor = ones(9)
        if world.rank == 0:
            assert failure_of(reduce_async(world, tensor)) == ("mismatch", (0, 1))
        else:
            with capturing(torch.cuda.CUDAGraph()):
                tensor.add_(1)
                work = reduce_async(world, tensor)
                assert failure_of(work) == ("mismatch", (0, 1))
        assert "in a CUDA graph" in str(world.error)

    gpus.run_world(main, 2, cuda_graphs=True)


def test_a_death_ends_a_replay_and_the_old_graph_cannot_pass_for_a_new_one(gpus):
    replaying, regrouped = Flags(2), Flags(2)

    def main(world, device):
        warm(world)
        old = captured_sum(world, tensor := ones(9))
        dist.barrier(world.group)
        if world.rank == 2:
            replaying.wait()
            die()
        old.replay()
        replaying.set(world.rank)
        assert blame(broken_by(world.synchronize)) == ("exited", (2,))

        world.regroup()
        works(world)
        regrouped.barrier(world.rank)  # Otherwise rank 1 could break rank 0's check above.
        if world.rank == 1:
            old.replay()
            broken_by(world.synchronize)
        error = until(lambda: world.error)
        assert "rank 1 replayed a CUDA graph from epoch 0" in str(error)

        world.regroup()
        new = captured_sum(world, tensor)
        tensor.copy_(data(world.rank, 9))
        new.replay()
        dist.barrier(world.group)
        same(tensor, total(world, 9))
        assert is_tearing_down(), "NCCL frees nothing while a graph holds the communicator"
        del old
        until(lambda: not is_tearing_down())

    gpus.results(gpus.start_world(main, 3, cuda_graphs=True)[:2])


@pytest.mark.virtual
def test_polling_breaks_neither_a_capture_nor_the_world(gpus):
    def main(world, device):
        works(world)
        graph, tensor = torch.cuda.CUDAGraph(), ones(4)
        gpu["hold_kernels"] = 1
        work = reduce_async(world)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            tensor.add_(1)
            assert not any(work.is_completed() for _ in range(100))
            graph.capture_end()
        gpu["hold_kernels"] = 0
        works(world)

    gpus.run_world(main, 2)
