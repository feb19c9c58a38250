"""Checks the command line and the settings, opens what the supervisor needs, and runs it."""

import argparse
import contextlib

from multiworld._core.store import is_environment, join_address, parse_store
from multiworld._extension import C
from multiworld._launcher.arguments import Job
from multiworld._launcher.descendants import Guard
from multiworld._launcher.environment import LOOPBACK, serve_on_loopback
from multiworld._launcher.output import Console
from multiworld._launcher.supervisor import Supervisor
from multiworld._options import Settings


def main(arguments: argparse.Namespace) -> int:
    job, settings = Job.of(arguments), Settings.of({})
    if job.store is None:
        own_store = serve_on_loopback()
        own_store.set(C.STANDALONE_KEY, "1")
        address = join_address(LOOPBACK, own_store.port)
    else:
        parsed, address = parse_store(job.store), job.store
        if is_environment(address) and isinstance(parsed, tuple):
            # The processes get another MASTER_ADDR and MASTER_PORT.
            address = join_address(*parsed)
    with (
        contextlib.closing(Console(job.log_dir, job.name)) as console,
        contextlib.closing(Guard()) as guard,
    ):
        if job.store is None:
            console.event(f"serving a store on {address}")
        return Supervisor(job, settings, address, console, guard).run()
