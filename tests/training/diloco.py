"""Runs `Replicas.diloco`, and simulates in one process what it must compute."""

import copy
import dataclasses

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Replicas

from clients.settings import full_tensor
from training.runs import BATCH, Net, apply, batch, in_subprocess, join, loss_of, training_state

LR, MOMENTUM = 0.7, 0.9

# The fragments of `Net`, whose weights have 48, 64 and 24 elements, by their number.
FRAGMENTS = {
    1: ["first.weight first.bias second.weight second.bias last.weight last.bias"],
    2: ["second.weight first.bias second.bias", "first.weight last.weight last.bias"],
    3: ["second.weight", "first.weight", "last.weight first.bias second.bias last.bias"],
}


@dataclasses.dataclass(frozen=True)
class Method:
    every: int = 4
    fragments: int = 1
    delay: int = 0
    bits: int | None = None
    has_outer: bool = True

    def apply_to(self, replicas, model):
        outer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, nesterov=True)
        return replicas.diloco(
            model,
            every=self.every,
            outer=outer if self.has_outer else None,
            fragments=self.fragments,
            delay=self.delay,
            bits=self.bits,
        )

    def start(self, world, model=None, **options):
        state = training_state(model or Net())
        replicas = Replicas(world, state, **options)
        return replicas, self.apply_to(replicas, state["model"])

    def start_sharded(self, store, rank, count, dimensions="shard", model=None, **options):
        """Makes process `rank` shard `rank % 2` of replica `rank // 2`. Returns its world too."""
        replica, shard = divmod(rank, 2)
        inner = mw.create_world(f"replica{replica}", shard, 2, store)
        world = join(store, count, f"shard{shard}")
        model, replicas = model or Net(), Replicas(world, replica=inner, **options)
        device_type = next(model.parameters()).device.type
        mesh = replicas.mesh(device_type, (1, 2), ("replicate", "shard"))
        for module in *list(model.children())[1:], model:
            fully_shard(module, mesh=mesh[dimensions])
        replicas.state.update(training_state(model))
        return world, replicas, self.apply_to(replicas, model)


PLAIN, LOCAL_SGD = Method(), Method(has_outer=False)
STREAMING = Method(fragments=2, delay=1)
OVERLAPPING = Method(every=6, fragments=3, delay=5)  # Three rounds are under way at once.


def weights(model):
    return [x for each in model.parameters() for x in full_tensor(each.detach()).flatten().tolist()]


@dataclasses.dataclass
class Reference:
    """Algorithm 2 of Streaming DiLoCo, which with one fragment and no delay is DiLoCo.

    Replicas are numbered by rank. The keys of the dicts are such numbers.
    """

    method: Method
    size: int
    steps: int
    deaths: dict = dataclasses.field(default_factory=dict)  # The first step that one does not take.
    joins: dict = dataclasses.field(
        default_factory=dict
    )  # Its first step. It copies the first one.
    drains: dict = dataclasses.field(default_factory=dict)  # The step at which it leaves.
    skips: tuple = ()  # Pairs of a replica and a step.
    loop_ends: tuple = ()  # The totals of earlier loops.
    shards: int = 1

    def check(self, results, tolerance=1e-9):
        assert all(each == results[0] for each in results), "the replicas differ"
        assert results[0] == pytest.approx(in_subprocess(self.run), abs=tolerance)

    def run(self):
        every, delay = self.method.every, self.method.delay
        fragments = [each.split() for each in FRAGMENTS[self.method.fragments]]
        offsets = [index * every // len(fragments) for index in range(len(fragments))]
        self._replicas = {each: training_state(Net()) for each in range(self.size)}
        self._global = {name: each.data.clone() for name, each in Net().named_parameters()}
        self._momenta = {name: torch.zeros_like(each) for name, each in self._global.items()}
        sent = {}
        for done in range(1, self.steps + 1):
            self._take_step(done - 1)
            if done in (*self.loop_ends, self.steps):
                sent.clear()
                self._receive(done, self._send(list(self._global)), alpha=0)
                continue
            due = [
                names
                for names, offset in zip(fragments, offsets, strict=True)
                if done >= every and (done - offset) % every == 0
            ]
            if delay and done in sent:
                self._receive(done, sent.pop(done), alpha=0.5)
            for names in due:
                if delay:
                    sent[done + delay] = self._send(names)
                else:
                    self._receive(done, self._send(names), alpha=0)
        return weights(next(iter(self._replicas.values()))["model"])

    def _take_step(self, step):
        # FSDP2's shards take consecutive parts of the batch, so a replica has their union.
        parts = torch.arange(BATCH).tensor_split(len(self._replicas) * self.shards)
        for rank, (number, state) in enumerate(self._replicas.items()):
            if (number, step) not in self.skips:
                share = torch.cat(parts[rank * self.shards : (rank + 1) * self.shards])
                state["optimizer"].zero_grad()
                loss_of(state["model"](batch(step)[share])).backward()
                apply(state)

    def _send(self, names):
        return {
            name: {
                number: self._global[name] - state["model"].get_parameter(name).data
                for number, state in self._replicas.items()
            }
            for name in names
        }

    def _receive(self, done, sent, alpha):
        for number, step in self.deaths.items():
            if step < done:
                self._replicas.pop(number, None)
        for name, deltas in sent.items():
            update = torch.stack([deltas[n] for n in deltas if n in self._replicas]).mean(0)
            if self.method.has_outer:
                self._momenta[name] = MOMENTUM * self._momenta[name] + update
                update = LR * (update + MOMENTUM * self._momenta[name])
            self._global[name] = self._global[name] - update
            for state in self._replicas.values():
                own = state["model"].get_parameter(name)
                own.data = alpha * own.data + (1 - alpha) * self._global[name]
        self._replicas = {n: s for n, s in self._replicas.items() if self.drains.get(n) != done}
        for number in (each for each, step in self.joins.items() if step == done):
            donor, state = next(iter(self._replicas.values())), training_state(Net())
            for key, value in state.items():
                value.load_state_dict(copy.deepcopy(donor[key].state_dict()))
            self._replicas[number] = state
