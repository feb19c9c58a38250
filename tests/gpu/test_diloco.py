"""`Replicas.diloco` with models on GPUs."""

import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
from torch import nn

from harness import Flags, die, until
from training.diloco import STREAMING, Method, Reference, weights
from training.runs import Net, join, train
from training.unattended import survivors


def net_on(device, seed=0):
    model = Net(seed).to(device)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    return model


@pytest.mark.parametrize(("bits", "tolerance"), [(None, 1e-9), (8, 3e-3)])
def test_overlapped_rounds_survive_a_death_and_a_newcomer(gpus, cluster, bits, tolerance):
    store, method = cluster.start_store(), Method(fragments=2, delay=2, bits=bits)
    flags, wanted = Flags(3), Flags()

    def main(index, device):
        if index == 3:
            wanted.wait()
        world = join(store, None if index == 3 else 3)
        model = nn.Sequential(net_on(device, seed=index // 3))
        model.register_buffer("owner", torch.tensor(index, device=device))
        rank, (replicas, _) = world.rank, method.start(world, model)

        def at(*here):
            if here == ("start", 5):
                flags.barrier(rank)
                model.owner.fill_(rank)
                if rank == 2:
                    die()
            if here == ("start", 7):
                wanted.set()
                until(lambda: world.waiting)

        train(replicas, model, 11, at)
        assert model.owner.item() == 0
        return weights(model)

    reference = Reference(method, 3, 11, deaths={2: 5}, joins={3: 8})
    reference.check(survivors(gpus.start_ranks(main, 4)), tolerance)


def test_an_fsdp2_replica_outlives_another(gpus, cluster):
    store, flags = cluster.start_store(), Flags(4)

    def main(rank, device):
        _, replicas, model = STREAMING.start_sharded(store, rank, 2, model=net_on(device))

        def at(*here):
            if here == ("start", 6):
                torch.cuda.current_stream().synchronize()
                flags.barrier(rank)
                if replicas.rank == 1:
                    die()

        train(replicas, model, 8, at)
        return weights(model)

    finals = survivors(gpus.start_ranks(main, 4))
    assert len(finals) == 2
    Reference(STREAMING, 2, 8, deaths={1: 6}, shards=2).check(finals)
