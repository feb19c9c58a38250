"""The script that the launchers run. Its argument is the run's folder.

It reads its settings from `settings.json` there, and appends what it does to `events`.
"""

import ctypes
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

HANG, HANG_WITH_GIL = signal.SIGUSR1, signal.SIGUSR2
_BATCH = 11  # It is prime, so the shares are always uneven.
_STEP_SECONDS = 0.05


def _make_model():
    model = torch.nn.Linear(3, 2, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    return model


def _make_optimizer(model):
    """The rate is so low that the weights never converge, which would hide a wrong step."""
    return torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)


def _loss(model, step, share=slice(None)):
    generator = torch.Generator().manual_seed(step)
    batch = torch.randn(_BATCH, 5, dtype=torch.float64, generator=generator)[share]
    return (model(batch[:, :3]) - batch[:, 3:]).square().mean()


def fault_free_weights(steps):
    """Trains in one process, without multiworld. Item n has the weights after n steps."""
    model = _make_model()
    optimizer, weights = _make_optimizer(model), [model.weight.tolist()]
    for step in range(steps):
        optimizer.zero_grad()
        _loss(model, step).backward()
        optimizer.step()
        weights.append(model.weight.tolist())
    return weights


def _train(folder, report):
    requests = []
    for number in HANG, HANG_WITH_GIL:
        signal.signal(number, lambda number, _: requests.append(number))

    def hang_if_asked():
        if requests and random.random() < 1 / 3:  # So it may happen at any of the three places.
            report("hangs")
            library = ctypes.PyDLL if requests[0] == HANG_WITH_GIL else ctypes.CDLL
            while True:
                library(None).pause()

    os.posix_spawnp("sleep", ["sleep", "3600"], os.environ)  # The launcher must end this too.
    report("started", pid=os.getpid())
    settings, model = json.loads((folder / "settings.json").read_text()), _make_model()
    if is_sharded := int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("multiworld")
        fully_shard(model, mesh=mw.world_of().mesh("cpu"))
    optimizer = _make_optimizer(model)

    def weights():
        return (model.weight.to_local() if is_sharded else model.weight).tolist()

    with mw.join_world(f"shard{os.environ['RANK']}") as world:
        report("joined")
        replicas = Replicas(
            world,
            {"model": model, "optimizer": optimizer},
            step_timeout=settings["step_timeout"],
            checkpoints=Checkpoints(folder / "checkpoints", every=10),
            drain_on=signal.SIGTERM,
        )
        parallel = replicas.hsdp(model) if is_sharded else replicas.ddp(model)
        for step in replicas.steps(settings["steps"]):
            hang_if_asked()
            time.sleep(_STEP_SECONDS)
            optimizer.zero_grad()
            _loss(parallel, step, replicas.share(_BATCH)).backward()
            hang_if_asked()
            if replicas.commit():
                optimizer.step()
                report("committed", step=replicas.step, size=replicas.size, weights=weights())
            hang_if_asked()
        end = "drained" if replicas.stats()["drained"] else "finished"
        report(end, step=replicas.step, weights=weights())


def _main():
    folder = Path(sys.argv[1])
    events = os.open(folder / "events", os.O_WRONLY | os.O_APPEND)
    replica, shard = os.environ["MULTIWORLD_LABEL"].partition("-s")[0], int(os.environ["RANK"])

    def report(kind, **fields):
        event = {"kind": kind, "replica": replica, "shard": shard, "time": time.time(), **fields}
        os.write(events, f"\n{json.dumps(event)}\n".encode())  # A kill may cut a line short.

    try:
        _train(folder, report)
    except Exception as error:
        report("raised", error=f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    _main()
