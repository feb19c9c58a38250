"""Builds mean.cc, and calls it in two processes, one of which is then killed. Needs ninja.

python examples/cpp_extension/run.py
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

import multiworld as mw


def build() -> Any:
    source = str(Path(__file__).with_name("mean.cc"))
    return cpp_extension.load("mean", [source], **mw.extension_options())


def member(extension: Any, rank: int, store: str) -> None:
    with mw.create_world("pair", rank, 2, store) as world:
        own = torch.tensor([10.0 * (rank + 1)])
        mean = extension.mean(world, own)
        if rank == 1:
            dist.recv(torch.empty(1), src=0, group=world.group)
            os.kill(os.getpid(), signal.SIGKILL)
        print(f"mean: {mean.item()}")
        dist.send(own, dst=1, group=world.group)

        result, report = extension.mean_or_own("pair", own)
        print(f"caught in C++: {report}; going on with {result.item()}")
        try:
            extension.require_healthy(world)
        except mw.BrokenWorldError as error:
            print(f"caught in Python: {error}")


def main() -> None:
    extension = build()
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        peer = multiprocessing.get_context("fork").Process(
            target=member, args=(extension, 1, store)
        )
        peer.start()
        member(extension, 0, store)
        peer.join()


if __name__ == "__main__":
    main()
