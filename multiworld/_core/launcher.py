"""Reads this process's rank and its job's size from the variables that a launcher has set."""

import os

from multiworld._checks import integer

# The innermost launcher counts. Torchrun may run under mpirun, and either inside a Slurm job, and
# each passes the outer one's variables on to its processes.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def checked_rank_and_size(rank: object, size: object, from_launcher: bool) -> tuple[int, int]:
    """With `from_launcher`, None stands for a variable's value, and errors name that variable."""
    named_size = _read("size", _SIZE) if from_launcher and size is None else ("size", size)
    named_rank = _read("rank", _RANK) if from_launcher and rank is None else ("rank", rank)
    count = integer(*named_size, lowest=1)
    return integer(*named_rank, lowest=0, highest=count - 1), count


def _read(argument: str, variables: tuple[str, ...]) -> tuple[str, object]:
    for name in variables:
        if text := os.environ.get(name, "").strip():
            if not text.removeprefix("-").isdecimal():
                raise ValueError(f"{name} must be an integer, not {text!r}")
            return name, int(text)
    raise ValueError(f"{argument}=None needs one of {', '.join(variables)} to be set")
