"""`World.all_reduce` with CUDA tensors."""

import pytest
import torch
import torch.distributed as dist
from gpu_checks import data, same, total

from gpu.support import CYCLES


@pytest.mark.parametrize("transport", ["auto", "host"])
def test_it_is_ordered_on_the_current_stream(gpus, transport):
    def main(world, device):
        source = data(world.rank, 1000, device)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(CYCLES)
            world.all_reduce(tensor := source.clone())
            world.all_reduce(tensor, dist.ReduceOp.MAX)
            same(tensor.clone(), total(world, 1000))
        world.all_reduce(on_host := torch.ones(1))
        world.synchronize()
        return on_host.item(), world.stats()["collectives"]

    assert gpus.run_world(main, 2, transport=transport) == [(2, 3)] * 2
