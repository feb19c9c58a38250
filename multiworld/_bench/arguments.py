"""The command's flags. This module must not import torch, so that `--help` stays fast."""

import argparse
import contextlib
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

OPERATIONS = (
    "round_trip",
    "broadcast",
    "all_reduce",
    "direct_all_reduce",  # World.all_reduce, beside the rivals' ordinary all_reduce.
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "new_group",  # Creates a group, runs one all_reduce on it, and destroys it.
)
RIVALS = ("gloo", "mpi", "nccl", "fake", "deepspeed")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=_ranks, default=2, help="local processes; a launcher's count overrides it")
    add(
        "--operations",
        type=_subset_of(OPERATIONS),
        default=["round_trip", "all_reduce"],
        help=f"some of {','.join(OPERATIONS)}",
    )
    add("--sizes", type=_sizes, default="4,1K,64K,1M,16M,64M", help="bytes (%(default)s)")
    add(
        "--rivals",
        type=_subset_of(RIVALS),
        help=f"some of {','.join(RIVALS)} (all that can run here, except deepspeed); "
        "fake moves no data",
    )
    add(
        "--mpi",
        type=_mpi_prefix,
        metavar="FOLDER",
        help="the environment of another MPI than this Python's, such as impi-rt's or openmpi's",
    )
    add("--fresh", action="store_true", help="write the input anew before every call, untimed")
    add(
        "--dtype",
        type=_normalized,
        choices=["float32", "float64", "float16", "bfloat16"],
        default="float32",
    )
    add("--device", type=_normalized, choices=["cpu", "cuda"], default="cpu")
    add("--transport", type=_normalized, choices=["auto", "tcp", "host"], default="auto")
    add("--seconds", type=_seconds, default=0.5, help="per row and backend (%(default)s)")
    add("--json", type=_output_file, metavar="FILE", help="write the results there")
    add("--plot", type=_output_file, metavar="FILE", help="draw them there; needs matplotlib")


def format_size(size: int) -> str:
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}{'iB' if unit else 'B'}"


def _normalized(text: str) -> str:
    return text.strip().lower()


def _ranks(text: str) -> int:
    if not text.strip().isdecimal() or not 2 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"must be 2 to 256, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]*) ?([KMG]?)(?:I?B)?", word.strip().upper())
        if match is None:
            raise argparse.ArgumentTypeError(f"{word!r} is no size such as 4, 64K or 1M")
        sizes.append(int(match[1]) * _UNITS[match[2]])
        if sizes[-1] > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise argparse.ArgumentTypeError(f"{word!r} is more than this machine's memory")
    return sizes


def _subset_of(valid: tuple[str, ...]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = [_normalized(word) for word in text.split(",") if word.strip()]
        for word in words:
            if word not in valid:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(valid)}")
        return list(dict.fromkeys(words))

    return parse


def _mpi_prefix(text: str) -> Path:
    prefix = Path(text).resolve()
    if not (prefix / "bin/mpiexec").is_file() or not any(prefix.glob("lib/libmpi.so*")):
        raise argparse.ArgumentTypeError(f"{text!r} has no bin/mpiexec and lib/libmpi.so")
    return prefix


def _output_file(text: str) -> Path:
    """Checks that the file can be written, so that minutes of measuring are not lost."""
    path = Path(text)
    allowed = os.access(path if os.path.exists(path) else path.parent, os.W_OK)
    if not allowed or not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
