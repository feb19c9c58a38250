"""Measures a step of each framework's integration against the stock framework on Gloo.

python benchmarks/python/frameworks.py [FRAMEWORK...] [--rounds 5]

Two replicas train a model with about 4 MiB of gradients. Its forward also sleeps, as it would for a
GPU, so that a step takes about 50 ms. The two ways take turns, each time in new processes.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # DDP imports it, which is faster here than in every forked process.

from training import FORK, free_port, host_store, processes

REPLICAS, STEPS, WARM_UP = 2, 45, 5
SLEEP = 0.025

# Trains for `STEPS` steps, elastically or not, and calls its last argument after each.
Train = Callable[[bool, str, Callable[[], None]], None]


def transformers_case() -> Train:
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from multiworld.integrations.transformers import ElasticTrainer

    with contextlib.suppress(ImportError):
        importlib.import_module("deepspeed")  # Or else accelerate would, in every process.

    def train(is_elastic: bool, folder: str, on_step: Callable[[], None]) -> None:
        class Clock(TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                on_step()

        sizes: dict[str, Any] = {"vocab_size": 2048, "n_embd": 128, "n_layer": 3, "n_head": 4}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        model.loss_type = "ForCausalLM"
        model.register_forward_hook(lambda *_: time.sleep(SLEEP))
        samples = [{"input_ids": each, "labels": each} for each in torch.randint(2048, (512, 8))]
        args = TrainingArguments(
            folder, use_cpu=True, max_steps=STEPS, per_device_train_batch_size=2, save_strategy="no"
        )
        kind = ElasticTrainer if is_elastic else Trainer
        kind(model, args, train_dataset=samples, callbacks=[Clock()]).train()

    return train


def lightning_case() -> Train:
    from lightning.pytorch import LightningModule, Trainer

    from multiworld.integrations.lightning import ElasticStrategy

    logging.disable(logging.INFO)

    def train(is_elastic: bool, folder: str, on_step: Callable[[], None]) -> None:
        class Model(LightningModule):
            def __init__(self) -> None:
                super().__init__()
                self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))

            def training_step(self, batch: torch.Tensor) -> torch.Tensor:
                time.sleep(SLEEP)
                loss: torch.Tensor = self.layers(batch).square().mean()
                self.log("loss", loss)
                return loss

            def on_train_batch_end(self, *_: Any) -> None:
                on_step()

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return torch.optim.AdamW(self.parameters())

        samples: Any = list(torch.randn(8192, 256))
        Trainer(
            strategy=ElasticStrategy() if is_elastic else "ddp",
            accelerator="cpu",
            devices=REPLICAS,
            max_steps=STEPS,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(Model(), torch.utils.data.DataLoader(samples, batch_size=48))

    return train


CASES = {"transformers": transformers_case, "lightning": lightning_case}


def median_step(train: Train, is_elastic: bool) -> float:
    """Gives each process the variables of `multiworld run`, or else those of torchrun."""
    store, ports, median = free_port(), [free_port() for _ in range(REPLICAS)], FORK.Value("d")

    def serve() -> None:
        _store = host_store(store)
        time.sleep(3600)

    def replica(index: int, folder: str) -> None:
        rank, size, port = (0, 1, ports[index]) if is_elastic else (index, REPLICAS, ports[0])
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(LOCAL_RANK=str(index), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_RUN_ID="benchmark", MULTIWORLD_STORE=f"127.0.0.1:{store}")
        os.environ.update(MULTIWORLD_INITIAL_SIZE=str(REPLICAS))
        times: list[float] = []
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            train(is_elastic, folder, lambda: times.append(time.perf_counter()))
        if index == 0:
            median.value = statistics.median(b - a for a, b in itertools.pairwise(times[WARM_UP:]))

    with tempfile.TemporaryDirectory() as folder, processes() as start:
        start(serve)
        for each in [start(replica, index, folder) for index in range(REPLICAS)]:
            each.join()
            if each.exitcode:
                raise multiprocessing.ProcessError("a replica has failed")
    return float(median.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", metavar="FRAMEWORK", help=" or ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(CASES):
        parser.error(f"there is no case for {', '.join(unknown)}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MULTIWORLD_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    for name in options.frameworks or CASES:
        train = CASES[name]()
        rounds = [[median_step(train, way) for way in (False, True)] for _ in range(options.rounds)]
        stock, elastic = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratios = [ours / theirs - 1 for theirs, ours in rounds]
        print(
            f"{name}: stock on Gloo {stock:.1f} ms, elastic {elastic:.1f} ms,"
            f" {statistics.median(ratios):+.1%} (rounds: {min(ratios):+.1%} to {max(ratios):+.1%})"
        )


if __name__ == "__main__":
    main()
