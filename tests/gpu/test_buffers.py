"""CUDA tensors that overlap or are resized, and batches and models that outlive a regroup."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from harness import Flags, broken_by

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "host"])


def exchange(world, *pairs):
    peer = 1 - world.rank
    batch = [dist.P2POp(call, tensor, group=world.group, group_peer=peer) for call, tensor in pairs]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


@TRANSPORTS
def test_tensors_of_one_call_that_overlap(gpus, transport):
    def main(world, device):
        group, tied = world.group, torch.full((4,), 1.0 + world.rank, device=device)
        with dist._coalescing_manager(group, device):
            dist.all_reduce(tied, group=group)
            dist.all_reduce(tied, group=group)
        group.allreduce_coalesced([tied, tied]).wait()
        group.allreduce([tied[::2], tied[1::2]]).wait()
        assert tied.tolist() == [24] * 4
        with pytest.raises(ValueError, match="share memory"):
            group.allreduce_coalesced([tied[:3], tied[2:]])
        with pytest.raises(ValueError, match="share memory"):
            dist.all_gather([tied[:2]] * 2, tied[2:], group)

        data = torch.full((4,), 1.0 + world.rank, device=device)
        if transport == "auto":
            with pytest.raises(ValueError, match="share memory"):
                exchange(world, (dist.isend, data), (dist.irecv, data))
            exchange(world, (dist.isend, data[::2]), (dist.irecv, data[1::2]))
        else:
            exchange(world, (dist.isend, data), (dist.irecv, data))
        world.synchronize()
        return data[1].item()

    assert gpus.run_world(main, 2, transport=transport) == [2, 1]


@TRANSPORTS
@pytest.mark.parametrize("finish", ["wait", "future", "synchronize", "barrier"])
def test_a_tensor_cannot_be_resized_before_the_wait(gpus, transport, finish):
    tried = Flags()

    def main(world, device):
        tensor = torch.ones(4, device=device)
        dist.all_reduce(tensor, group=world.group)
        if world.rank == 1:
            tried.wait()
        work = dist.all_reduce(tensor, group=world.group, async_op=True)
        if world.rank == 0:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
            tried.set()
        waits = {"wait": work.wait, "future": lambda: work.get_future().wait()}
        if transport == "auto":
            waits["barrier"] = lambda: dist.barrier(world.group)
        waits.get(finish, world.synchronize)()
        return tensor.resize_(1000)[:4].tolist()

    assert gpus.run_world(main, 2, transport=transport) == [[4] * 4] * 2


def test_a_batch_and_a_sharded_model_do_not_follow_a_regroup(gpus):
    """Rank 1 leaves while rank 0 has a batch open, and rank 2 inherits its number."""

    def main(world, device):
        group, data = world.group, torch.ones(1, device=device)
        model = fully_shard(torch.nn.Linear(1, 6), mesh=world.mesh("cuda"))
        dist.all_reduce(data, group=group)
        dist.barrier(group)
        if world.rank == 1:
            return world.destroy()
        if world.rank == 0:
            group._start_coalescing(device)
            dist.isend(data * 100, group=group, group_dst=1)
        while world.size == 3:
            world.regroup()
        if world.rank == 0:
            assert broken_by(lambda: group._end_coalescing(device).wait()).epoch == 0
            dist.send(data * 2, group=group, group_dst=1)
        else:
            dist.recv(data, group=group, group_src=0)
        with pytest.raises(ValueError, match="it had 3 members and has 2"):
            model(data)
        world.synchronize()
        return data.item()

    assert gpus.run_world(main, 3) == [3, None, 6]
