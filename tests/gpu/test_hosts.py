"""CUDA tensors that go through host memory take the two-level schedules across hosts."""

import torch
import torch.distributed as dist

import multiworld as mw

from harness import free_address


def test_only_the_leaders_of_uneven_hosts_use_the_network(gpus, pretend_host):
    address = free_address()

    def main(rank, device):
        pretend_host(rank % 2)
        torch.cuda.set_device(device)
        with mw.create_world("w", rank, 3, address, transport="host") as world:
            for count in 5, 50_000:
                dist.all_reduce(data := (torch.arange(count) + rank).to(device), group=world.group)
                assert torch.equal(data.cpu(), 3 * torch.arange(count) + 3)
            return world.stats()["transports"]

    links = gpus.run_ranks(main, 3, set_device=False)
    assert links == [{1: "tcp", 2: "shm"}, {0: "tcp"}, {0: "shm"}]
