"""The `multiworld` command."""

import argparse
import sys
from typing import Any

import multiworld
from multiworld._bench.arguments import add_arguments
from multiworld._launcher.arguments import add_arguments as add_run_arguments


class _Command(argparse.ArgumentParser):
    """Refuses an unknown flag itself, so that the error shows the flags of this command."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments, unknown


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="multiworld", description="Tools for multiworld.")
    parser.add_argument("--version", action="version", version=multiworld.__version__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Command)
    doctor = commands.add_parser("doctor", help="check this machine, or the way to another")
    doctor.add_argument("--peer", metavar="STORE", help="meet another host's doctor in this store")
    add_run_arguments(
        commands.add_parser("run", help="run this host's replicas, and replace those that fail")
    )
    store = commands.add_parser("store", help="serve a store that no member hosts")
    store.add_argument("--listen", required=True, metavar="HOST:PORT", help="the only address")
    status = commands.add_parser("status", help="list the worlds in a store")
    status.add_argument(
        "store", metavar="STORE", help="HOST:PORT, file:///path, env:// or etcd://HOST:PORT/PREFIX"
    )
    status.add_argument("--json", action="store_true", help="print JSON instead of a table")
    status.add_argument(
        "--live", action="store_true", help="ask the members; uses MULTIWORLD_SECRET"
    )
    add_arguments(
        commands.add_parser("bench", help="measure this backend beside Gloo, MPI and NCCL")
    )
    return parser


def main() -> int:
    words = sys.argv[1:]
    arguments = make_parser().parse_args([word.strip().lower() for word in words[:1]] + words[1:])
    try:
        return _run(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"multiworld {arguments.command}: {error}", file=sys.stderr)
        return 1


def _run(arguments: argparse.Namespace) -> int:
    """Imports only the chosen command, since importing one may have to build the extension."""
    if arguments.command == "doctor" and arguments.peer is not None:
        from multiworld._cli.peer.steps import main as check_peer

        return check_peer(arguments.peer)
    if arguments.command == "doctor":
        from multiworld._cli.doctor import main as doctor

        return doctor()
    if arguments.command == "run":
        from multiworld._launcher.main import main as run

        return run(arguments)
    if arguments.command == "bench":
        from multiworld._bench.launch import main as bench

        return bench(arguments)
    if arguments.command == "store":
        from multiworld._cli.store import serve

        serve(arguments.listen)
    else:
        from multiworld._cli.status import show

        show(arguments.store, arguments.json, arguments.live)
    return 0
