"""The command's flags. This imports no torch, so that `--help` is quick."""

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
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "new_group",  # Makes one, has it do an all_reduce, and destroys it.
)
RIVALS = ("gloo", "mpi", "nccl", "fake")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=_ranks, default=2, help="local processes; a launcher's count overrides it")
    add(
        "--operations",
        type=_some_of(OPERATIONS),
        default=["round_trip", "all_reduce"],
        help=f"some of {','.join(OPERATIONS)}",
    )
    add("--sizes", type=_sizes, default="4,1K,64K,1M,16M,64M", help="bytes (%(default)s)")
    add(
        "--rivals",
        type=_some_of(RIVALS),
        help=f"some of {','.join(RIVALS)} (all that can run here); fake moves no data",
    )
    add(
        "--dtype",
        type=_word,
        choices=["float32", "float64", "float16", "bfloat16"],
        default="float32",
    )
    add("--device", type=_word, choices=["cpu", "cuda"], default="cpu")
    add("--transport", type=_word, choices=["auto", "tcp", "host"], default="auto")
    add("--seconds", type=_seconds, default=0.5, help="per row and backend (%(default)s)")
    add("--json", type=_new_file, metavar="FILE", help="write the results there")
    add("--plot", type=_new_file, metavar="FILE", help="draw them there; needs matplotlib")


def describe_size(size: int) -> str:
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}{'iB' if unit else 'B'}"


def _word(text: str) -> str:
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


def _some_of(valid: tuple[str, ...]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = [_word(word) for word in text.split(",") if word.strip()]
        for word in words:
            if word not in valid:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(valid)}")
        return list(dict.fromkeys(words))

    return parse


def _new_file(text: str) -> Path:
    """Checked now, and not after minutes of measuring."""
    path = Path(text)
    allowed = os.access(path if os.path.exists(path) else path.parent, os.W_OK)
    if not allowed or not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
