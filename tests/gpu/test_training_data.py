"""Streams that feed a model on a GPU, and healing that skips the CUDA tensors a newcomer has."""

import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
from torch import nn
from torch.utils.data import DataLoader

from multiworld.training import Replicas, _digest, _transfer

from harness import die
from training.runs import CommitLog, Net, ddp_replicas, join, snapshot
from training.streams import Sharded, assert_trained_on, train_on
from training.test_unchanged_state import (
    ADAPTER_BYTES,
    OVERHEAD,
    count_received,
    subtle_differences,
    train_adapters,
)


def test_a_split_stream_survives_a_kill(gpus, tmp_path):
    log, dataset = CommitLog(tmp_path), Sharded([9, 4, 7, 8])

    def main(world, device):
        replicas, ddp = ddp_replicas(world, Net().to(device))
        loader, is_victim = DataLoader(dataset, batch_size=8), world.rank == 2

        def at(step):
            if is_victim and step == 2:
                die()

        train_on(replicas, lambda x: ddp(x.to(device)), loader, 1, log, at)
        return snapshot(replicas.state)

    assert_trained_on(dataset.batches(8), log, gpus.results(gpus.start_world(main, 3)[:2]))


def test_a_lora_run_sends_only_its_adapters(gpus, cluster, monkeypatch):
    store = cluster.start_store()

    def main(rank, device):
        return train_adapters(join(store, None if rank else 1), monkeypatch, device=device)

    (_, expected), (received, weights) = gpus.run_ranks(main, 2)
    assert weights == expected
    assert ADAPTER_BYTES < received < ADAPTER_BYTES + OVERHEAD


def test_pieces_are_compared_on_the_gpu_in_every_bit(gpus, monkeypatch):
    piece = 2 * _digest._CONDENSED_ABOVE
    monkeypatch.setattr(_transfer, "_PIECE_BYTES", piece)

    def main(world, device):
        received, tensors = count_received(monkeypatch), subtle_differences(world.rank == 0, device)
        replicas = Replicas(world, {"model": nn.Linear(1, 1, device=device), "tensors": tensors})
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        assert [replicas.commit() for _ in replicas.steps(1)] == [True]
        assert torch.cuda.max_memory_allocated(device) - before < 4 * piece
        return received.count(piece), _digest.samples_digest(tensors)

    (_, expected), healed = gpus.run_world(main, 2)
    assert healed == (3, expected)
