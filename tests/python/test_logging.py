"""A healthy world logs nothing, and all log lines go through Python's logging."""

import asyncio
import logging
import sys

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._extension import C
from multiworld.training import Replicas

from harness import (
    Flags,
    broken_by,
    die,
    free_address,
    results,
    run_script,
    until,
    without_lookup_warnings,
)


class Lines(logging.Handler):
    """Collects what the package logs in this process, at `level` or above."""

    def __init__(self, level=logging.INFO):
        super().__init__()
        self.records = []
        logging.getLogger("multiworld").addHandler(self)
        logging.getLogger("multiworld").setLevel(level)

    def emit(self, record):
        self.records.append(record)

    def all(self):
        """Flushes the core's queued lines and returns all. The core logs nothing afterwards."""
        C.stop_callbacks()
        return [record.getMessage() for record in self.records]


def test_a_healthy_run_logs_nothing(cluster, capfd, transport, tmp_path):
    address = free_address()

    async def chat(world):
        channel = mw.Channel(world, world.rank ^ 1)
        await asyncio.gather(channel.send({"x": torch.ones(3)}), channel.recv())

    def main(rank):
        lines = Lines()
        logging.getLogger("multiworld.training").setLevel(logging.WARNING)  # It logs each healing.
        dist.init_process_group("multiworld", f"file://{tmp_path}/store", rank=rank, world_size=4)
        dist.barrier(dist.new_group())
        with mw.create_world("w", rank, 4, address, transport=transport) as world:
            dist.all_reduce(torch.ones(1 << 20), group=world.group)
            dist.barrier(world.mesh("cpu", (2, 2), ("a", "b")).get_group("a"))
            asyncio.run(chat(world))
            world.regroup()
            replicas = Replicas(world)
            assert [replicas.commit() for _ in replicas.steps(2)] == [True, True]
        dist.destroy_process_group()
        return lines.all()

    assert cluster.run_ranks(main, 4) == [[]] * 4
    assert without_lookup_warnings("".join(capfd.readouterr())) == ""


def test_a_program_without_logging_setup_prints_nothing():
    script = """
import multiworld as mw, torch, torch.distributed as dist
mw.testing.run_ranks(lambda world: dist.all_reduce(torch.ones(1), group=world.group), 3)
world = mw.create_world("left to the exit", 0, 1, dist.HashStore())
"""
    done = run_script(script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_break_and_a_regroup_log_one_line_each_with_the_name_escaped(cluster, capfd):
    address, ready = free_address(), Flags(3)

    def main(rank):
        lines = Lines()
        world = mw.create_world("%s\n\x1b[2J", rank, 3, address)
        ready.barrier(rank)
        if rank == 2:
            die()
        for _ in range(3):
            broken_by(dist.barrier, world.group)
        world.regroup()
        dist.barrier(world.group)
        return lines.all()

    for broke, regrouped in results(cluster.start_ranks(main, 3)[:2]):
        assert r"world '%s\x0a\x1b[2J' broke in epoch 0: rank 2 exited" in broke
        assert r"world '%s\x0a\x1b[2J'" in regrouped
        assert "epoch 1" in regrouped
    assert without_lookup_warnings("".join(capfd.readouterr())) == ""


def test_a_handler_that_raises_or_uses_the_world_harms_nothing(cluster):
    def main(world):
        seen, lines = [], Lines()
        lines.addFilter(lambda record: seen.append(world.stats()["epoch"]) or 1 / 0)
        sys.unraisablehook = lambda report: seen.append(report.exc_type)
        world.abort()
        until(lambda: len(seen) == 2)
        world.regroup()
        until(lambda: len(seen) == 4)
        dist.barrier(world.group)
        return seen

    assert cluster.run_world(main, 1) == [[0, ZeroDivisionError, 1, ZeroDivisionError]]
