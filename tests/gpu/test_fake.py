"""transport="fake" with CUDA tensors."""

import torch
import torch.distributed as dist

import multiworld as mw


def test_a_fake_world_computes_on_the_tensors_device(gpus):
    def main(rank, device):
        # The current device stays cuda:0, on which the second process must get no context.
        group = mw.create_world("dry", 1, 3, None, transport="fake").group
        matrix = torch.ones(4, 2, device=device)
        group.allreduce_coalesced(list(matrix.unbind(1))).wait()
        gathered = torch.ones(6, device=device)
        gathered[:2] = 5
        dist.all_gather_into_tensor(gathered, gathered[:2], group)
        dist.recv(received := torch.ones(2, device=device), group=group, group_src=0)
        dist.all_reduce(empty := torch.ones(0, device=device), group=group)
        return [each.flatten().tolist() for each in (matrix, gathered, received, empty)]

    assert gpus.run_ranks(main, 2, set_device=False) == [[[3] * 8, [5] * 6, [0, 0], []]] * 2
