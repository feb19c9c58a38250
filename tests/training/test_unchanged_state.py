"""Healing sends only the pieces of tensors that the newcomer lacks."""

import itertools
import random
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from multiworld._codec.digest import condense, condense_with_kernels
from multiworld.training import Replicas, _digest, _transfer

from clients.settings import forked, full_tensor
from harness import Flags, die, results, until
from training.runs import join
from training.test_hsdp import start_replica  # noqa: F401

PIECE = 1 << 16
OVERHEAD = 8000  # The manifest and the digests.


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_transfer, "_PIECE_BYTES", PIECE)


def count_received(monkeypatch):
    """Returns a list that gets the size of each message that this process receives."""
    sizes, recv = [], dist.recv

    def counted(tensor, *args, **kwargs):
        result = recv(tensor, *args, **kwargs)
        sizes.append(tensor.nbytes)
        return result

    monkeypatch.setattr(dist, "recv", counted)
    return sizes


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 4, bias=False), nn.Linear(4, 512, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def train_adapters(world, monkeypatch, shards=1, device="cpu", on_step=lambda: None):
    """Trains while a newcomer joins. Returns the bytes received, and the weights' digests."""
    received, replicas, model = count_received(monkeypatch), Replicas(world), Lora().to(device)
    if shards > 1:
        fully_shard(model, mesh=replicas.mesh("cpu", (1, shards), ("replicate", "shard"))["shard"])
    optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
    replicas.state.update(model=model, optimizer=optimizer)
    wrapped = replicas.hsdp(model) if shards > 1 else replicas.ddp(model)
    for step in replicas.steps(2):
        on_step()
        until(lambda: step or world.waiting)  # noqa: B023
        optimizer.zero_grad()
        wrapped(torch.ones(512, device=device)).square().mean().backward()
        assert replicas.commit()
        optimizer.step()
    weights = [full_tensor(each.detach()).cpu() for each in model.parameters()]
    return sum(received), _digest.samples_digest(weights)


ADAPTER_BYTES = 3 * 2 * 512 * 4 * 4  # With Adam's two moments.


def test_a_lora_run_sends_only_its_adapters(cluster, store, monkeypatch):
    def main(initial_size):
        return train_adapters(join(store, initial_size), monkeypatch)

    (_, expected), (received, weights) = results([cluster.start(main, n) for n in (1, None)])
    assert weights == expected
    assert ADAPTER_BYTES < received < ADAPTER_BYTES + OVERHEAD


def test_a_sharded_lora_run_sends_only_its_adapters(start_replica, store, monkeypatch):  # noqa: F811
    has_begun = Flags(2)

    def main(world, shard):
        return train_adapters(world, monkeypatch, shards=2, on_step=lambda: has_begun.set(shard))

    incumbent = start_replica(main, 1)
    has_begun.wait()  # Otherwise a shard that waits for its sibling may admit newcomers early.
    newcomer = start_replica(main)
    (_, expected), _, *newcomers = results([*incumbent, *newcomer])
    for received, weights in newcomers:
        assert weights == expected
        assert ADAPTER_BYTES / 2 < received < ADAPTER_BYTES / 2 + OVERHEAD


def subtle_differences(is_donor, device="cpu"):
    """Returns tensors of four pieces each. In the first three, one piece differs slightly."""
    rows = _transfer._PIECE_BYTES // 256
    numbers = torch.arange(4 * rows * 64, dtype=torch.float32).view(-1, 64)
    bit, sign, swapped = numbers.clone(), torch.zeros_like(numbers), numbers.clone()
    if is_donor:
        bit.view(torch.int32)[rows, 1] ^= 1
        sign[-1, 2] = -0.0
        swapped[0, 1], swapped[0, 2] = numbers[0, 2], numbers[0, 1]
    strided = numbers.clone() if is_donor else numbers.T.contiguous().T
    tensors = bit, sign, swapped, strided, torch.full_like(numbers, torch.nan)
    return [each.to(device) for each in tensors]


def test_only_the_pieces_that_differ_in_any_bit_are_sent(cluster, monkeypatch):
    def main(world):
        received, tensors = count_received(monkeypatch), subtle_differences(world.rank == 0)
        replicas = Replicas(world, {"tensors": tensors})
        assert [replicas.commit() for _ in replicas.steps(1)] == [True]
        return received.count(PIECE), _digest.samples_digest(tensors)

    (_, expected), healed = cluster.run_world(main, 2)
    assert healed == (3, expected)


def test_changed_state_is_not_hashed_in_full(cluster, monkeypatch):
    monkeypatch.delattr(_transfer, "tensor_digests")

    def main(world):
        replicas = Replicas(world, {"weights": torch.full((PIECE,), float(world.rank))})
        assert [replicas.commit() for _ in replicas.steps(1)] == [True]
        return replicas.state["weights"].any().item()

    assert cluster.run_world(main, 2) == [False, False]


@pytest.mark.parametrize("sends", [3, 4, 5, 8])
def test_the_next_donor_sends_what_a_dead_one_did_not(cluster, gate, monkeypatch, sends):
    """The donor dies before either answer to the digests, or before the first or fourth piece."""

    def main(initial_size):
        received, world = count_received(monkeypatch), gate.join(initial_size)
        state = {"frozen": torch.ones(PIECE), "trained": torch.zeros(8, PIECE // 4)}
        count, send = itertools.count(), dist.send
        for step in (replicas := Replicas(world, state)).steps(4):
            gate.admit(world)("start", step)
            if (step, world.rank, world.epoch) == (2, 0, 0):
                dist.send = lambda *a, **k: send(*a, **k) if next(count) < sends else die()
            assert replicas.commit()
            state["trained"] += 1
        assert (state["trained"] == 4).all()
        assert (state["frozen"] == 1).all()
        return received.count(PIECE)

    *incumbents, newcomer = (cluster.start(main, size) for size in (2, 2, None))
    assert newcomer.result() == 8
    assert sorted(each.status() for each in incumbents) == [-9, 0]


def test_a_thread_that_outlives_the_main_one_can_hash(cluster, tmp_path):
    def digests():
        return repr(_digest.tensor_digests([torch.ones(3), torch.zeros(3)], b"").tolist())

    def hash_later():
        threading.main_thread().join()
        (tmp_path / "digests").write_text(digests())

    def main():
        threading.Thread(target=hash_later).start()
        return digests()

    assert cluster.start(main).result() == (tmp_path / "digests").read_text()


@forked
def test_digests_ignore_strides_and_see_every_bit():
    rng, seed = random.Random(0), b"seed"
    dtypes = torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.complex128
    for dtype in dtypes * 4:
        shape = rng.randint(1, 90), rng.randint(1, 90)
        raw = bytearray(rng.randbytes(shape[0] * shape[1] * dtype.itemsize))
        tensor = torch.frombuffer(raw[:], dtype=dtype).view(shape)
        raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
        tensors = [tensor, tensor.T.contiguous().T, torch.frombuffer(raw, dtype=dtype).view(shape)]
        assert torch.equal(*_digest.spot_checks(tensors[:2]))
        condensed = [condense(each, seed) for each in tensors]
        assert torch.equal(condensed[1], condense_with_kernels(tensors[1], seed))
        for same, strided, changed in _digest.tensor_digests(tensors, seed), condensed:
            assert torch.equal(same, strided)
            assert not torch.equal(same, changed)
