"""Runs the two examples of pipeline parallelism as `multiworld run` would, on any device."""

import itertools
import os
import runpy

import torch
import torch._dynamo  # Optimizers need it. Importing it here saves time in every forked rank.
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import multiworld as mw

from harness import ROOT, die

REPLICAS = runpy.run_path(str(ROOT / "examples/pipeline_parallel_replicas.py"))
SPARE = runpy.run_path(str(ROOT / "examples/pipeline_parallel_spare.py"))
STEPS, EVERY = 7, 2


def weights_of(layers):
    return [each.tolist() for each in layers.parameters()]


def fault_free_weights(example, stages):
    """Trains the uncut model on whole batches. Returns each stage's weights."""
    model = nn.Sequential(*map(example["make_layers"], range(stages)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(STEPS):
        inputs, targets = example["global_batch"](step)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return [weights_of(layers) for layers in model]


def after_update(number, action):
    """Calls `action()` when this process has updated its weights that many times."""
    counter = itertools.count(1)

    def hook(optimizer, *_):
        is_real = optimizer.param_groups[0]["lr"] > 0  # `get_state_dict` takes a step of zero.
        if is_real and next(counter) == number:
            action()

    register_optimizer_step_post_hook(hook)


def die_in_the_next_step():
    """Dies in the second micro-batch, when the neighbouring stages have transfers pending."""
    counter = itertools.count(1)

    def hook(module, *_):
        if isinstance(module, nn.Tanh) and next(counter) == 2:
            die()

    nn.modules.module.register_module_forward_hook(hook)


def run_stage_of_replica(store, initial_size, port, stage, device):
    """Returns the stage and its weights."""
    os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_INITIAL_SIZE=str(initial_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(stage), WORLD_SIZE="2")
    return stage, weights_of(REPLICAS["train"](STEPS, device))


def run_stage_or_spare(store, folder, device):
    """Returns the rank that the process ends with, and its weights."""
    os.environ.update(MULTIWORLD_STORE=store, MULTIWORLD_INITIAL_SIZE=str(SPARE["STAGES"]))
    layers = SPARE["train"](folder, STEPS, EVERY, device)
    return own_stage(), weights_of(layers)


def world_named(name):
    (world,) = (each for each in mw.worlds() if each.name == name)
    return world


def own_stage():
    return world_named("pipeline").rank


def assert_fault_free(cluster, example, stages, outcomes):
    """`outcomes` are pairs of a stage and its weights."""
    expected = cluster.start(fault_free_weights, example, stages).result()
    assert {stage for stage, _ in outcomes} == set(range(stages))
    for stage, weights in outcomes:
        torch.testing.assert_close(weights, expected[stage], atol=1e-5, rtol=0)
