"""Weights that are CUDA tensors."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from multiworld._codec.digest import condense
from multiworld.weights import Publisher, Subscriber, _intake, _node

from gpu.support import CYCLES, nccl_threads
from harness import Flags, die, free_port
from weights.support import PATIENT, WAIT, assert_same, on_call

needs_nccl = pytest.mark.skipif(
    os.environ.get("MULTIWORLD_TRANSPORT") == "host", reason="this run does without NCCL"
)


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def weights_of(version, device):
    """Four pieces on the GPU and one on the CPU. Each version changes a few elements."""
    large = (torch.arange(300_000) % 251).to(torch.bfloat16).view(300, -1)
    large[0, :version] = -1
    large = large.to(device)
    bias = torch.full((3,), float(version), device=device)
    return {"embedding": large, "bias": bias, "head": large, "step": torch.tensor(version)}


def follow(subscriber, version, device):
    got, state = subscriber.latest(after=version - 1, timeout=WAIT)
    assert got == version
    assert [each.device for each in state.values()] == [device] * 3 + [torch.device("cpu")]
    assert state["head"] is state["embedding"]
    assert_same(state, weights_of(version, "cpu"))


def count_pieces():
    """Returns a list that gets the type of each reply to a request for a piece."""
    kinds, serve = [], _node.Node._serve

    def counting(*arguments):
        outgoing = serve(*arguments)
        kinds.append((outgoing.message[0].name, outgoing.over_nccl))
        return outgoing

    _node.Node._serve = counting
    return kinds


def test_a_gpu_and_the_cpu_compute_the_same_digest(gpus):
    def main(rank, device):
        for count in 1, 4096, 70_001:
            data = torch.randint(256, (count,), dtype=torch.uint8)
            assert torch.equal(condense(data.to(device), b"seed").cpu(), condense(data, b"seed"))

    gpus.run_ranks(main, 1)


@needs_nccl
def test_pieces_and_deltas_go_over_nccl_also_between_subscribers(gpus, store):
    """The second subscriber comes late, and the third takes the tensors on its CPU.

    The third comes only after version 2, since it could otherwise relay all deltas over the host.
    """
    got = [Flags(4) for _ in range(4)]

    def main(rank, device):
        served = count_pieces()
        if rank == 0:
            with Publisher("w", store, deltas=True, **PATIENT) as publisher:
                for version in 1, 2, 3:
                    with torch.cuda.stream(torch.cuda.Stream()):
                        state = weights_of(version, device)
                        state["bias"].zero_()
                        torch.cuda._sleep(CYCLES)  # The copy must wait for this stream.
                        state["bias"].fill_(version)
                        publisher.publish(state, version)
                        state["head"].zero_()
                    got[version].wait(*range(1, 3 if version == 1 else 4))
            return set(served)
        if rank > 1:
            got[rank - 1].wait(*range(1, rank))
        target = torch.device("cpu") if rank == 3 else device
        with Subscriber("w", store, device=target if rank == 3 else None, **PATIENT) as subscriber:
            for version in range(2 if rank == 3 else 1, 4):
                follow(subscriber, version, target)
                got[version].set(rank)
            got[3].wait(1, 2, 3)
            assert bool(nccl_threads()) == (rank < 3)
        return set(served)

    served = gpus.run_ranks(main, 4)
    assert ("CUDA_PIECE", True) in served[0] & served[1]
    assert ("DELTAS", True) in set().union(*served)


@needs_nccl
@pytest.mark.parametrize("victim", ["subscriber", "trainer"])
def test_a_death_inside_a_transfer_harms_no_one(gpus, store, victim):
    struck, done = Flags(), Flags()
    doomed = 1 if victim == "subscriber" else 0

    def main(rank, device):
        if rank == doomed:
            place = (_intake.Intake, "take_copy") if rank else (_node.Node, "_serve")
            on_call(*place, 2, lambda: (struck.set(), die()))
        if rank == 2:
            struck.wait()
        if rank == 0 or (rank == 2 and victim == "trainer"):
            with Publisher("w", store) as publisher:
                publisher.publish(weights_of(2 if rank else 1, device), 2 if rank else 1)
                done.wait()
            return
        with Subscriber("w", store) as subscriber:
            follow(subscriber, 1 if victim == "subscriber" else 2, device)
            done.set()

    members = gpus.start_ranks(main, 3)
    gpus.results(members[:doomed] + members[doomed + 1 :])


@needs_nccl
def test_an_fsdp2_trainer_on_nccl(gpus, store):
    port, done = free_port(), Flags()

    def make_model():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(301, 300), nn.Linear(300, 301))
        model[1].weight = model[0].weight
        return model

    def main(rank, device):
        if rank == 2:
            with Subscriber("w", store, device=device, **PATIENT) as subscriber:
                state = subscriber.latest(timeout=WAIT)[1]
                done.set()
            assert state["0.weight"] is state["1.weight"]
            assert all(each.device == device for each in state.values())
            return assert_same(state, make_model().state_dict())
        dist.init_process_group(
            "nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2, device_id=device
        )
        fully_shard(model := make_model().to(device), mesh=init_device_mesh("cuda", (2,)))
        with Publisher("w", store, **PATIENT) as publisher:
            publisher.publish(model.state_dict(), 1)
            done.wait()
        return dist.destroy_process_group()

    gpus.run_ranks(main, 3)


@pytest.mark.parametrize("options", [{}, {"transport": "host"}, {"device": "cpu"}], ids=str)
def test_a_trainer_and_a_subscriber_on_one_gpu_go_through_host_memory(gpus, store, options):
    def main(rank, device):
        with Subscriber("w", store) as subscriber, Publisher("w", store, **options) as publisher:
            for version in 1, 2:
                publisher.publish(weights_of(version, device), version)
                follow(subscriber, version, device)

    gpus.run_ranks(main, 1)
