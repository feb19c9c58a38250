"""examples/weight_sync.py, through kills on both sides."""

import contextlib
import itertools
import os
import re
import runpy
import signal
import sys

import pytest
import torch
import torch._dynamo  # Optimizers need it. Importing it here saves time in every forked rank.
import torch.distributed.checkpoint
import torch.distributed.fsdp

from multiworld.weights import Publisher

from harness import ROOT, Flags, die, free_port, results, until
from weights.support import on_call

EXAMPLE = str(ROOT / "examples/weight_sync.py")
STEPS = 40


def test_workers_generate_what_the_trainer_would_through_kills(stream, cluster, tmp_path):
    def run(role):
        sys.argv[1:] = [role, "--store", stream.store, "--steps", str(STEPS), "--pause", "0"]
        sys.argv += ["--checkpoints", str(tmp_path / "checkpoints")]
        runpy.run_path(EXAMPLE, run_name="__main__")

    def start_worker(name):
        def main():
            with log.open("w") as file, contextlib.redirect_stdout(file):
                run("worker")

        (log := tmp_path / f"{name}.log").touch()
        return cluster.start(main)

    def start_trainer(prepare):
        def main(rank):
            os.environ.update(
                MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2"
            )
            prepare(rank)
            run("trainer")

        port = str(free_port())
        return cluster.start_ranks(main, 2)

    def generated(name):
        log = (tmp_path / f"{name}.log").read_text()
        lines = re.findall(r"version (\d+), loss (\S+): (.*)\n", log)
        return {int(version): (float(loss), text) for version, loss, text in lines}

    def losses_without_faults():
        example = runpy.run_path(EXAMPLE)
        model, losses = example["LanguageModel"](), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        for _ in range(STEPS + 1):
            optimizer.zero_grad()
            (loss := model.loss(example["WINDOWS"])).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    doomed = Flags()
    lasting, killed = start_worker("lasting"), start_worker("killed")
    # The first call publishes version 0, so rank 1 dies inside version 15.
    trainer = start_trainer(
        lambda rank: rank and on_call(Publisher, "_copy_pieces", 16, lambda: (doomed.wait(), die()))
    )
    until(lambda: 14 in generated("lasting") and 14 in generated("killed"))
    killed.kill()
    doomed.set()
    assert [each.status() for each in trainer] == [1, -signal.SIGKILL]
    late = start_worker("late")
    until(lambda: 14 in generated("late"))  # From its peer, since there is no trainer.
    results([*start_trainer(lambda rank: None), lasting, late])

    expected = cluster.start(losses_without_faults).result()
    assert min(before - after for before, after in itertools.pairwise(expected)) > 1e-3
    for name in "lasting", "killed", "late":
        for version, (loss, _) in generated(name).items():
            assert loss == pytest.approx(expected[version], abs=1e-4)
    assert generated("late")[STEPS][1] == repr("weights flow from the trainer to every worker.")
