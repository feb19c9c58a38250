"""DiLoCo beside DDP over a slow link, with the example's transformer. Needs root, `ip` and `tc`.

python benchmarks/python/diloco.py [--methods ddp streaming] [--megabits 100] [--plot loss.png]

Each replica is a host of `hosts.py`. Every method trains on the same batches over the link, and
again without one: on one host, in shared memory. Its throughput is the ratio of those two speeds.
The final loss is that of held-out text. For DDP, every step counts as a round.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked replica.
from hosts import bytes_sent, shaped_hosts
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, Subset

import multiworld as mw
from multiworld.training import Replicas, Sampler

sys.path.append(str(Path(__file__).parents[2] / "examples"))
example = importlib.import_module("train_transformer")

# The arguments of `diloco`, with the learning rate and the momentum of the outer optimizer.
Method = dict[str, Any]
METHODS: dict[str, Method] = {
    "ddp": {},
    "diloco-8": {"every": 5, "bits": 8, "lr": 1.0, "momentum": 0.4},
    "streaming": {"every": 20, "fragments": 2, "delay": 4, "lr": 0.7, "momentum": 0.9},
}
HELD_OUT = 32  # One passage in this many is kept out of training, for the final loss.


class Run(NamedTuple):
    times: list[float]  # When each step ended, from the start of the first.
    losses: list[float]  # Of the first replica's shares.
    seconds: float  # Of the whole run, including the last round.
    sent: int  # The bytes that left the first replica's host.
    final_loss: float


def loss_of(model: nn.Module, text: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(text).flatten(0, 1), following.flatten())


def train(world: mw.World, method: Method, arguments: argparse.Namespace) -> Run:
    torch.manual_seed(arguments.seed)
    model, passages = example.Transformer(), example.passages(None)
    dataset = Subset(passages, [index for index in range(len(passages)) if index % HELD_OUT])
    sampler = Sampler(dataset, example.BATCH, seed=arguments.seed, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    steps = arguments.epochs * len(sampler)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    replicas = Replicas(world, {"model": model, "optimizer": optimizer, "lr": scheduler})
    if method:
        options = dict(method)
        rate, momentum = options.pop("lr"), options.pop("momentum")
        outer = torch.optim.SGD(model.parameters(), rate, momentum, nesterov=True)
        parallel = replicas.diloco(model, outer=outer, **options)
    else:
        parallel = replicas.ddp(model)

    times, losses = list[float](), list[float]()
    for batch in replicas.batches(DataLoader(dataset, batch_sampler=sampler), arguments.epochs):
        if not times:
            began, sent_before = time.monotonic(), bytes_sent()
        optimizer.zero_grad()
        (loss := loss_of(parallel, *batch)).backward()
        if not replicas.commit():
            raise RuntimeError(f"step {replicas.step} failed: {world.error}")
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        times.append(time.monotonic() - began)
        losses.append(loss.item())
    seconds, sent = time.monotonic() - began, bytes_sent() - sent_before
    with torch.no_grad():
        return Run(times, losses, seconds, sent, loss_of(model, *passages[::HELD_OUT]).item())


def run(places: list[Any], method: Method, arguments: argparse.Namespace) -> Run:
    """Trains with one replica on each of these hosts, and returns what the first has seen."""

    def main(rank: int, folder: Path) -> None:
        places[rank].enter()
        os.environ["MULTIWORLD_SOCKET_IFNAME"] = "eth0"
        with mw.create_world("dp", rank, len(places), f"file://{folder}/store") as world:
            (folder / str(rank)).write_text(json.dumps(train(world, method, arguments)))

    with tempfile.TemporaryDirectory() as name:
        context, folder = multiprocessing.get_context("fork"), Path(name)
        processes = [context.Process(target=main, args=(r, folder)) for r in range(len(places))]
        for each in processes:
            each.start()
        for each in processes:
            each.join()
        if any(each.exitcode for each in processes):
            sys.exit("a replica failed")
        return Run(*json.loads((folder / "0").read_text()))


def plot(runs: dict[str, Run], megabits: int, path: Path) -> None:
    figure, window = Figure((8, 4), layout="constrained"), 20
    axes = figure.subplots()
    for name, each in runs.items():
        means = torch.tensor(each.losses).unfold(0, window, 1).mean(1)
        axes.plot(each.times[window - 1 :], means, label=f"{name}: {each.final_loss:.3f}")
    axes.set(
        xlabel=f"seconds at {megabits} Mbit/s", ylabel=f"training loss, mean of {window} steps"
    )
    axes.legend(title="final loss on held-out text")
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--replicas", type=int, default=2, help="each needs a core of its own")
    parser.add_argument("--megabits", type=int, default=100, help="each link's rate, per second")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1, help="how often to time each method")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=3e-3, help="that of the inner optimizer")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--keep", type=Path, help="a file that collects several calls for the plot")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    runs: dict[str, Run] = {}
    if arguments.keep and arguments.keep.exists():
        runs = {name: Run(*each) for name, each in json.loads(arguments.keep.read_text()).items()}
    print(f"{'':12}{'seconds':>9}{'no link':>9}{'throughput':>12}{'kB/round':>9}{'final loss':>12}")
    with shaped_hosts(arguments.replicas, arguments.megabits) as hosts:
        layouts = hosts, [hosts[0]] * len(hosts)
        for name in arguments.methods:
            pairs = [
                [run(places, METHODS[name], arguments) for places in layouts]
                for _ in range(arguments.repeats)
            ]
            pairs.sort(key=lambda pair: pair[1].seconds / pair[0].seconds)
            linked, unlinked = pairs[(len(pairs) - 1) // 2]  # The pair with the median ratio.
            runs[name] = linked
            rounds = math.ceil(len(linked.times) / METHODS[name].get("every", 1))
            print(
                f"{name:12}{linked.seconds:9.2f}{unlinked.seconds:9.2f}"
                f"{unlinked.seconds / linked.seconds:12.1%}{linked.sent / rounds / 1e3:9.1f}"
                f"{linked.final_loss:12.4f}",
                flush=True,
            )
            if arguments.keep:
                arguments.keep.write_text(json.dumps(runs))
    if arguments.plot:
        plot(runs, arguments.megabits, arguments.plot)


if __name__ == "__main__":
    main()
