"""Trains a weight that falls by 1 in each step, until the file `end` exists.

Its argument is the folder of that file and of the checkpoints. A file LABEL.waits there delays that
process. Several processes shard the weight.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

folder = Path(sys.argv[1])
dist.init_process_group("multiworld")
is_sharded = dist.get_world_size() > 1
model = torch.nn.Linear(1, 2, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)
if is_sharded:
    fully_shard(model, mesh=mw.world_of().mesh("cpu"))

while (folder / f"{os.environ['MULTIWORLD_LABEL']}.waits").exists():
    time.sleep(0.01)
world = mw.join_world(f"shard{dist.get_rank()}", heartbeat_timeout=60)
checkpoints = Checkpoints(folder / "checkpoints", every=10)
replicas = Replicas(world, {"model": model}, checkpoints=checkpoints, drain_on=signal.SIGTERM)
parallel = replicas.hsdp(model) if is_sharded else replicas.ddp(model)

for _ in replicas.steps():
    model.zero_grad()
    parallel(torch.ones(1, 1, dtype=torch.float64)).sum().backward()
    if replicas.commit():
        with torch.no_grad():
            model.weight -= model.weight.grad
        weight = model.weight.to_local() if is_sharded else model.weight
        print(f"step {replicas.step} size {replicas.size} weight {weight.mean().item():.6f}")
        dist.all_reduce(ends := torch.tensor(int((folder / "end").exists())))  # Over the shards.
        if ends:
            break
    time.sleep(0.05)
