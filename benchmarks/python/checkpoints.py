"""Measures what background checkpoints cost a run whose steps take about 20 ms.

python benchmarks/python/checkpoints.py [--megabytes 12] [--every 100] [--rounds 10] [--folder DIR]

Two replicas take turns between a loop with checkpoints and one without. A turn has `every` steps,
and so one whole save. The steps mostly sleep, as they would for a GPU.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch
from torch import nn

import multiworld as mw
from multiworld.training import Checkpoints, Replicas

SLEEP_SECONDS = 0.016
TENSORS = 48


def loop(world: mw.World, megabytes: int, checkpoints: Checkpoints | None) -> Iterator[None]:
    model = nn.Linear(256, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    rest = [torch.rand(megabytes * 2**18 // TENSORS) for _ in range(TENSORS)]
    state = {"model": model, "optimizer": optimizer, "rest": rest}
    replicas = Replicas(world, state, checkpoints=checkpoints)
    ddp, x = replicas.ddp(model), torch.rand(8, 256)
    for _ in replicas.steps():
        optimizer.zero_grad()
        time.sleep(SLEEP_SECONDS)
        ddp(x[replicas.share(len(x))]).mean().backward()
        if replicas.commit():
            optimizer.step()
        yield


def measure(rank: int, arguments: argparse.Namespace, folder: str) -> list[list[float]]:
    """Returns the mean step of each turn, without and with checkpoints."""
    torch.set_num_threads(1)
    loops = []
    for index, given in enumerate([None, Checkpoints(f"{folder}/saved", every=arguments.every)]):
        own = mw.create_world(f"loop{index}", rank, 2, f"file://{folder}/store")
        loops.append(loop(own, arguments.megabytes, given))
    means: list[list[float]] = [[], []]
    for _, index in itertools.product(range(arguments.rounds + 1), range(2)):
        began = time.perf_counter()
        for _ in range(arguments.every):
            next(loops[index])
        means[index].append((time.perf_counter() - began) / arguments.every)
    return [each[1:] for each in means]  # The first turn has the start-up, and no save.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=12, help="the size of the state")
    parser.add_argument("--every", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", help="where to make a temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        other = multiprocessing.get_context("fork").Process(
            target=measure, args=(1, arguments, folder)
        )
        other.start()
        without, saving = measure(0, arguments, folder)
        other.join()
    costs = sorted(100 * (b / a - 1) for a, b in zip(without, saving, strict=True))
    print(
        f"{arguments.megabytes} MiB every {arguments.every} steps:"
        f" {1e3 * statistics.mean(without):.2f} ms without, {1e3 * statistics.mean(saving):.2f} ms"
        f" with; median cost {statistics.median(costs):+.2f}% ({costs[0]:+.2f} to {costs[-1]:+.2f})"
    )


if __name__ == "__main__":
    main()
