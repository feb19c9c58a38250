"""The command's flags, and the job that they describe."""

import argparse
import dataclasses
import hashlib
import os
import socket
from pathlib import Path

from multiworld._checks import integer, seconds

_MAX_NAME_BYTES = 96  # A label adds a replica's numbers to it, and has at most 128 bytes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.allow_abbrev = False  # Or else a flag of the script could count as an ambiguous one.
    add("--replicas", type=int, default=1, metavar="N", help="on this host (%(default)s)")
    add("--procs-per-replica", type=int, default=1, metavar="N", help="processes (%(default)s)")
    add("--spares", type=int, default=0, metavar="N", help="on this host (%(default)s)")
    add("--store", metavar="ADDRESS", help="the store of all hosts (a new one on loopback)")
    add("--initial-size", type=int, metavar="N", help="the replicas of all hosts (--replicas)")
    add("--max-restarts", type=int, metavar="N", help="for each replica (until it keeps failing)")
    add(
        "--grace-period",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long a replica may take to stop after a signal (%(default)s)",
    )
    add("--run-id", metavar="ID", help="the same on all hosts (a digest of SCRIPT and its words)")
    add("--log-dir", type=Path, metavar="DIR", help="also write the output and the timeline there")
    add("-m", action="store_true", dest="is_module", help="SCRIPT is a module, as for python -m")
    add("words", nargs=argparse.PARSER, metavar="SCRIPT", help="the program, and its arguments")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The flags, once they are checked and have their defaults."""

    program: tuple[str, ...]  # Python's arguments.
    replicas: int
    procs_per_replica: int
    spares: int
    store: str | None
    initial_size: int
    max_size: int | None
    max_restarts: int | None
    grace_period: float
    run_id: str
    is_named: bool  # Whether the id is the user's, and not a digest of the program.
    # False if the flags describe a job of one host, which cannot be late for a run of its own.
    may_be_late: bool
    log_dir: Path | None
    name: str  # The start of each label.

    @staticmethod
    def of(arguments: argparse.Namespace) -> "Job":
        def count(flag: str, lowest: int, highest: int | None = 65536) -> int | None:
            value = getattr(arguments, flag[2:].replace("-", "_"))
            return None if value is None else integer(flag, value, lowest=lowest, highest=highest)

        program = _program(arguments.words, arguments.is_module)
        replicas = integer("--replicas", arguments.replicas, lowest=1)
        spares = integer("--spares", arguments.spares, lowest=0)
        initial_size = count("--initial-size", 1) or replicas
        if arguments.store is None and initial_size > replicas + spares:
            raise ValueError(
                f"--initial-size {initial_size} needs replicas of other hosts, which cannot reach a"
                " store on loopback: give --store"
            )
        is_named = arguments.run_id is not None
        if is_named and not arguments.run_id.strip():
            raise ValueError("--run-id is empty")
        grace = arguments.grace_period
        return Job(
            program=program,
            replicas=replicas,
            procs_per_replica=integer("--procs-per-replica", arguments.procs_per_replica, lowest=1),
            spares=spares,
            store=arguments.store,
            initial_size=initial_size,
            max_size=max(initial_size, replicas) if spares else None,
            max_restarts=count("--max-restarts", 0, None),
            grace_period=grace and seconds("--grace-period", grace, shortest=0),
            run_id=arguments.run_id or _digest(program),
            is_named=is_named,
            may_be_late=is_named or arguments.initial_size is not None,
            log_dir=arguments.log_dir,
            name=_name(shares_store=arguments.store is not None),
        )


def _digest(program: tuple[str, ...]) -> str:
    """Covers the script's text too, so that an edited script is not taken for a finished one."""
    script = Path(program[1])
    text = script.read_bytes() if program[0] != "-m" and script.is_file() else b""
    return hashlib.sha256(b"\0".join([*map(os.fsencode, program), text])).hexdigest()[:12]


def _program(words: list[str], is_module: bool) -> tuple[str, ...]:
    script, *rest = words[1:] if words[0] == "--" else words
    if is_module:
        return "-m", script, *rest
    if not os.path.exists(script):
        raise ValueError(
            f"there is no script {script!r}; give a Python file without the interpreter's name, or"
            " a module with -m"
        )
    return "--", script, *rest


def _name(shares_store: bool) -> str:
    """Launchers that share a store may share a host name too, so theirs includes the pid."""
    if name := os.environ.get("MULTIWORLD_LABEL", "").strip():
        if not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(
                f"MULTIWORLD_LABEL must be printable text of at most {_MAX_NAME_BYTES} bytes, not"
                f" {name!r}"
            )
        return name
    host = ascii(socket.gethostname().partition(".")[0])[1:-1][:64]
    return f"{host}-{os.getpid()}" if shares_store else host
