"""Any world name is printed safely, and a slow join logs which ranks are missing."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from guards.outsider import all_reduce_works
from harness import HANG_TIMEOUT, Flags, broken_by, client_of, free_address, results, until

NAMES = ["../w", "w/", "%s{0}$(id)", "w\nERROR forged", "\x1b[2J\x9b", "w\0x", "w\u2028\u202e", "w"]


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("multiworld").addHandler(self)
        logging.getLogger("multiworld").setLevel(logging.INFO)

    def emit(self, record):
        self.lines.append(record.getMessage())


def test_any_name_is_a_key_of_its_own_and_printable_in_logs_and_errors(cluster):
    address = cluster.start_store()

    def main(rank):
        log, texts = Log(), []
        worlds = [mw.create_world(name, rank, 2, address) for name in NAMES]
        assert client_of(address).check([f"multiworld/world/{name}" for name in NAMES])
        for name, world in zip(NAMES, worlds, strict=True):
            assert all_reduce_works(world)
            if rank == 0:
                dist.recv(torch.empty(1), 1, world.group)
                world.abort(f"because of {name}")
            else:
                dist.send(torch.empty(1), 0, world.group)
            error = broken_by(dist.barrier, world.group)
            assert error.world == world.name == name
            with pytest.raises(mw.JoinError) as caught:
                mw.create_world(f"{name}{rank}", 0, 2, address, join_timeout=0.01)
            texts += [str(error), str(caught.value), repr(world), repr(world.group)]
        until(lambda: sum("because of" in line for line in log.lines) == len(NAMES))
        return texts + log.lines

    for texts in cluster.run_ranks(main, 2):
        assert [text for text in texts if not text.isprintable()] == []
        assert any("because of %s{0}$(id)" in text for text in texts)


def test_a_join_that_waits_logs_who_is_missing(cluster):
    address, logged = free_address(), Flags(2)
    missing = r"world 'w' is still joining after \d+ s; rank 2 did not come yet"
    remedy = (
        "; its store listens only on loopback, so for ranks on other hosts give rank 0 an address"
        r" that they can reach, or 0\.0\.0\.0 \[rank 0 is '.+'\]"
    )

    def main(rank):
        log, message = Log(), re.compile(missing + remedy if rank == 0 else missing)
        with ThreadPoolExecutor() as pool:
            joining = pool.submit(mw.create_world, "w", rank, 3, address, join_timeout=HANG_TIMEOUT)
            if rank < 2:
                until(lambda: any(map(message.fullmatch, log.lines)))
                logged.set(rank)
            with joining.result() as world:
                return all_reduce_works(world)

    early = cluster.start_ranks(main, 2)
    logged.wait()
    assert results([*early, cluster.start(main, 2)]) == [True] * 3
