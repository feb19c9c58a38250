"""Four ranks of `Shards` with FSDP2. The state after any step is known in closed form."""

import time

import torch
import torch._dynamo  # Optimizers need it, and each new rank would take a second to import it.
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import multiworld as mw
from multiworld.training import Checkpoints, Shards

from chaos.mistakes import refused
from chaos.node import OPTIONS, WrongResultError

COPIES = 2

_RANKS = 4
_BATCH = torch.arange(11, dtype=torch.float64)  # 11 is prime, so the shares are always uneven.
_RAMP = torch.arange(2**17).view(-1, 256)  # 1 MiB, so that a snapshot is a large transfer.


class _Model(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, 3, dtype=torch.float64))

    def forward(self, samples):
        return samples.mean() * self.weight.sum()


def _shard_of(whole, mesh):
    return distribute_tensor(whole.to(mesh.device_type), mesh, [Shard(0)], src_data_rank=None)


def _build(world, mesh, rows=5):
    """Every other full membership has two dimensions, and so groups that are worlds themselves."""
    grid = mesh
    if mesh.size() == _RANKS and world.epoch % 2:
        grid = world.mesh(mesh.device_type, (2, 2), ("replicate", "shard"))
    model = fully_shard(_Model(rows), mesh=grid)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    return {"model": model, "optimizer": optimizer, "ramp": _shard_of(_RAMP.clone(), mesh)}


def _check(state, done, thoroughly):
    """The gradient of step s is 5 + s, the momentum is their sum, and a step adds 1 to `ramp`."""
    expected = -(5 * done * (done + 1) / 2 + (done + 1) * done * (done - 1) / 6)
    weights = state["model"].weight.detach().to_local().flatten().tolist()
    if not all(abs(each - expected) <= -1e-9 * expected for each in weights):
        raise WrongResultError(f"{weights} after {done} steps, not {expected}")
    ramp = state["ramp"]
    if thoroughly and not ramp.to_local().equal(
        _shard_of(_RAMP + done, ramp.device_mesh).to_local()
    ):
        raise WrongResultError(f"the ramp after {done} steps")


def _shards(node, world, rows=5, every=2):
    checkpoints = Checkpoints(node.history.folder / "checkpoints", every=10)
    options = {"copies": COPIES, "every": every, "checkpoints": checkpoints}
    return Shards(world, lambda mesh: _build(world, mesh, rows), **options)


def _train(node, world):
    shards, batch, epoch = _shards(node, world), _BATCH.to(node.device), None
    for step in shards.steps():
        if node.over:
            return
        began, is_rebuilt, epoch = time.monotonic(), world.epoch != epoch, world.epoch
        if is_rebuilt:
            node.record_view(world)
        with shards.attempt():
            state = shards.state
            _check(state, step, thoroughly=is_rebuilt)
            node.shared.busy = True
            state["optimizer"].zero_grad()
            state["model"]((batch + step)[shards.share(len(batch))]).backward()
            state["optimizer"].step()
            state["ramp"].to_local().add_(1)
        if shards.step > step:
            node.succeeded(0, began, full_size=shards.size == _RANKS, large=is_rebuilt)
            time.sleep(0 if node.under_load else 0.02)


def _run_rank(node, store):
    while not node.over:
        world = node.join("fsdp", store, _RANKS, device=node.device if node.uses_cuda else None)
        with node.membership(world):
            try:
                _train(node, world)
            except (ValueError, RuntimeError) as error:
                # Torch has many ways to say that a command has just destroyed its group.
                if isinstance(error, mw.RegroupError) or world not in node.told_to_destroy:
                    raise


def _misconfigured(what, pattern, **difference):
    def mistake(node, store):
        world = node.observe(mw.join_world("fsdp", store, **OPTIONS))
        member = world.members[world.rank]
        try:
            with world, refused(node, what, ValueError, pattern):
                next(_shards(node, world, **difference).steps())
        except mw.RegroupError as error:  # The checker examines whether the shards could be lost.
            node.history.write("no regroup", member=member, text=str(error))

    mistake.__name__ = what
    return mistake


MISTAKES = (
    _misconfigured("another model", "does not match", rows=6),
    _misconfigured("other snapshots", "every=3", every=3),
)


def programs(store):
    def run(node):
        node.spawn(_run_rank, node, store)
        node.wait()

    return [(run, 1)] * _RANKS
