"""Three model replicas serve batches. One is killed, one is frozen, and a replacement joins.

The front end shares one world with each replica, so a failure costs only that replica. Every answer
is checked against a local run. With no arguments it uses a small built-in model; or try

    python examples/demo.py --model distilbert/distilbert-base-uncased-finetuned-sst-2-english

With --device cuda the model runs on GPUs, and the batches and their answers go over NCCL.
"""

import argparse
import itertools
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event
from pathlib import Path

import torch
import torch.distributed as dist
from classifier import Classifier, load_classifier
from devices import add_device_option, choose_devices, use_device

import multiworld as mw

HEARTBEAT_TIMEOUT = 1.0
BATCH_SIZE = 4
FRONT_END, REPLICA = 0, 1


def create_pair(name: str, rank: int, store: str, device: torch.device) -> mw.World:
    return mw.create_world(name, rank, 2, store, device=device, heartbeat_timeout=HEARTBEAT_TIMEOUT)


def run_replica(
    name: str, store: str, classifier: Classifier, device: torch.device, go: Event
) -> None:
    use_device(device)
    classifier.model.to(device)
    go.wait()
    with create_pair(name, REPLICA, store, device) as world:
        shape = torch.empty(2, dtype=torch.int64)
        while True:
            dist.recv(shape, FRONT_END, world.group)
            if not shape.any():
                return
            tokens = torch.empty(shape.tolist(), dtype=torch.int64, device=device)
            dist.recv(tokens, FRONT_END, world.group)
            world.synchronize()  # On a GPU, a receive that fails later would leave garbage.
            dist.send(classifier.logits(tokens), FRONT_END, world.group)


class FrontEnd:
    """Keeps every replica busy, and gives a failed one's batch to another."""

    def __init__(
        self, store: str, classifier: Classifier, device: torch.device, batches: list[torch.Tensor]
    ) -> None:
        use_device(device)
        classifier.model.to(device)
        self.store, self.device = store, device
        self.batches = [batch.to(device) for batch in batches]
        self.expected = [classifier.logits(batch).cpu() for batch in self.batches]
        self.numbers = itertools.count()
        self.retries: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.answers: dict[int, bool] = {}  # Maps a batch number to whether it was right.
        self.answered_by: dict[str, int] = {}
        self.failures: queue.SimpleQueue[tuple[float, int, mw.BrokenWorldError]] = (
            queue.SimpleQueue()
        )
        self.stopping = False
        self.threads: list[threading.Thread] = []

    def add_replica(self, name: str) -> None:
        world = create_pair(name, FRONT_END, self.store, self.device)
        self.answered_by[name] = 0
        self.threads.append(threading.Thread(target=self.feed, args=(world,), daemon=True))
        self.threads[-1].start()

    def feed(self, world: mw.World) -> None:
        use_device(self.device)
        if self.device.type == "cuda":  # A shared stream would wait for a frozen replica.
            torch.cuda.set_stream(torch.cuda.Stream())
        with world:
            while (number := self.next_batch()) is not None:
                try:
                    self.ask(world, number)
                except mw.BrokenWorldError as error:
                    self.retries.put(number)
                    self.failures.put((time.perf_counter(), number, error))
                    return
            dist.send(torch.zeros(2, dtype=torch.int64), REPLICA, world.group)

    def next_batch(self) -> int | None:
        try:
            return self.retries.get_nowait()
        except queue.Empty:
            return None if self.stopping else next(self.numbers)

    def ask(self, world: mw.World, number: int) -> None:
        tokens, expected = (each[number % len(each)] for each in (self.batches, self.expected))
        dist.send(torch.tensor(tokens.shape), REPLICA, world.group)
        dist.send(tokens, REPLICA, world.group)
        dist.recv(logits := torch.empty_like(expected, device=self.device), REPLICA, world.group)
        world.synchronize()
        self.answers[number] = torch.allclose(logits.cpu(), expected, atol=1e-5)
        self.answered_by[world.name] += 1

    def serve(self, batches: int) -> None:
        """Returns once `batches` more batches have been answered."""
        goal = len(self.answers) + batches
        while len(self.answers) < goal:
            if not any(thread.is_alive() for thread in self.threads):
                sys.exit("every replica has failed")
            time.sleep(0.005)

    def finish(self) -> int:
        """Returns how many batches were handed out."""
        self.stopping = True
        for thread in self.threads:
            thread.join()
        return next(self.numbers)


def run_scenario(
    front: FrontEnd, replicas: dict[str, tuple[int, Event]], report: Callable[[str], None]
) -> None:
    def start(name: str) -> None:
        began = time.perf_counter()
        replicas[name][1].set()
        front.add_replica(name)
        report(
            f"replica {name} joins, in a new world that formed in {ms(began, time.perf_counter())}"
        )

    def inject_fault(name: str, how: signal.Signals, verb: str) -> None:
        front.serve(max(30, len(front.batches)))
        report(f"replica {name} is {verb} ({how.name}), after {len(front.answers)} answers")
        signalled, before = time.perf_counter(), len(front.answers)
        os.kill(replicas[name][0], how)
        noticed, number, error = front.failures.get(timeout=60)
        report(f"  {ms(signalled, noticed)} later: {error}")
        others = len(front.answers) - before
        report(f"  batch {number} goes to another replica; {others} were answered meanwhile")

    for name in "ABC":
        start(name)
    inject_fault("A", signal.SIGKILL, "killed")
    inject_fault("B", signal.SIGSTOP, "frozen")
    start("D")
    while front.answered_by["D"] < 10:
        front.serve(1)


def ms(start: float, end: float) -> str:
    return f"{(end - start) * 1000:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", help="a Hugging Face text classifier; needs transformers")
    add_device_option(parser)
    sample = Path(__file__).with_name("sentences.txt")
    parser.add_argument("text", nargs="?", type=Path, default=sample, help="one sentence per line")
    arguments = parser.parse_args()
    try:
        sentences = [line for line in arguments.text.read_text().splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    if not sentences:
        parser.error(f"{arguments.text} holds no sentences")

    torch.set_num_threads(1)
    os.environ.setdefault("MULTIWORLD_SOCKET_IFNAME", "lo")
    own, *devices = choose_devices(arguments.device, ["front end", *["replica"] * 4])
    classifier = load_classifier(arguments.model)
    starts = range(0, len(sentences), BATCH_SIZE)
    batches = [classifier.tokenize(sentences[at : at + BATCH_SIZE]) for at in starts]
    print(f"{arguments.model or 'A small built-in transformer'}, {len(sentences)} sentences\n")

    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        fork = multiprocessing.get_context("fork")
        signals = {name: fork.Event() for name in "ABCD"}
        processes = {
            name: fork.Process(target=run_replica, args=(name, store, classifier, device, go))
            for (name, go), device in zip(signals.items(), devices, strict=True)
        }
        try:
            for process in processes.values():
                process.start()
            # Create this after the forks, because it initialises CUDA.
            front = FrontEnd(store, classifier, own, batches)
            began = time.perf_counter()
            replicas = {name: (processes[name].pid or 0, go) for name, go in signals.items()}
            run_scenario(
                front, replicas, lambda line: print(f"{time.perf_counter() - began:7.3f} s  {line}")
            )
            asked = front.finish()
        finally:
            for child in multiprocessing.active_children():
                child.kill()

    right = sum(front.answers.values())
    shares = ", ".join(f"{name}: {count}" for name, count in front.answered_by.items())
    print(f"\n{right} of {asked} batches were answered as a local run answers them ({shares}).")
    if arguments.model:
        for sentence, logits in zip(sentences, front.expected[0], strict=False):
            print(f"  {classifier.labels[int(logits.argmax())]:>10}  {sentence[:80]!r}")
    sys.exit(0 if right == asked and front.failures.empty() else 1)


if __name__ == "__main__":
    main()
