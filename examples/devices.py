"""Gives the processes of an example their devices, for `--device cpu` and `--device cuda`."""

import argparse
import os
import sys
from collections.abc import Hashable, Sequence

import torch


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")


def choose_devices(kind: str, roles: Sequence[Hashable]) -> list[torch.device]:
    """Returns a device for each process. Processes with the same role never share a world.

    NCCL needs only the members of each world to have different GPUs. This function does not start
    CUDA, so the caller may still fork.
    """
    if kind == "cpu":
        return [torch.device("cpu")] * len(roles)
    # Otherwise `is_available()` would start CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if (count := torch.cuda.device_count()) == 0:
        sys.exit(f"--device cuda needs a GPU, and torch {torch.__version__} sees none")
    distinct = list(dict.fromkeys(roles))
    if count >= len(roles):
        indices, plan = list(range(len(roles))), "have a GPU each, and use NCCL"
    else:
        indices, plan = [distinct.index(role) % count for role in roles], "share GPUs, and use NCCL"
        if count < len(distinct):
            os.environ["MULTIWORLD_TRANSPORT"] = "host"
            plan = f'share GPUs, and use transport="host": NCCL needs {len(distinct)}'
    print(f"GPUs: {count}. The {len(roles)} processes {plan}.", flush=True)
    return [torch.device("cuda", index) for index in indices]


def use_device(device: torch.device) -> None:
    """Initialises CUDA if the device is a GPU. Fork before this call, never after."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
