"""Makes a sample of each format with whichever release is imported.

`python -m formats.samples FOLDER` stores them. Each release stores its samples only once.
"""

import contextlib
import os
import pickle
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import multiworld as mw
from multiworld import serving
from multiworld._cli import main

from formats.scripted_peer import ScriptedPeer, real_member
from harness import Cluster, client_of, free_address, until

STORED = Path(__file__).parent / "release-0.3.0"
SERVING_KEY = "multiworld/serving/p"


def objects():
    return [
        mw.Options(),
        mw.Options(
            device="cpu",
            transport="tcp",
            timeout=timedelta(seconds=7),
            join_timeout=8,
            heartbeat_timeout=0.5,
            min_size=2,
            arbiter="majority",
            secret=b"secret",
        ),
        mw.BrokenWorldError("rank 2 exited", "w", 3, (2,), "exited"),
        mw.JoinError("rank 1 never came"),
        mw.RegroupError("no majority"),
        mw.EvictedError("the others went on"),
        serving.ServingError("closed"),
        serving.StageError("it raised", 1),
        serving.GivenUpError("it was lost", 2),
        serving.DeadlineError("too late", 0),
    ]


def conversation(cluster):
    address = cluster.start_store()
    member = cluster.start(real_member, address)
    lines = ScriptedPeer(address, member.process.pid).run()
    member.kill()
    return lines


def serving_record(cluster):
    """The store record of a pipeline with one worker, which is stage 1 of 2."""
    address = cluster.start_store()
    worker = cluster.start(lambda: serving.serve("p", abs, address, stage=1, stages=2))
    store = client_of(address)
    record = until(lambda: (text := store.compare_set(SERVING_KEY, "-", "-")) != b"-" and text)
    worker.kill()
    return record.decode()


def run_command(*arguments):
    """Runs a CLI command and returns its output. Call this in a separate process."""
    sys.argv = ["multiworld", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as printed, contextlib.redirect_stdout(printed):
        assert not main()
        printed.seek(0)
        return printed.read()


def benchmark(cluster):
    port = free_address().split(":")[1]

    def rank_of_two(rank, path):
        where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update(where, RANK=str(rank), WORLD_SIZE="2")
        what = [
            "--operations",
            "all_reduce",
            "--sizes",
            "4",
            "--seconds",
            "0.001",
            "--rivals",
            "gloo",
        ]
        run_command("bench", *what, "--json", path)

    with tempfile.NamedTemporaryFile("r") as file:
        cluster.run_ranks(lambda rank: rank_of_two(rank, file.name), 2)
        return file.read()


def status(cluster):
    address = cluster.start_store()

    def member():
        with mw.create_world("w", 0, 1, address):
            until(lambda: "formed" in run_command("status", address))
            return run_command("status", address, "--json")

    return cluster.start(member).result()


def names(cluster):
    """The names of sub-worlds and their groups, which stored DTensors may hold."""

    def member(world):
        found = []
        for _ in range(2):
            mesh = world.mesh("cpu", (2, 2), ("a", "b"))
            groups = [world.group, mesh.get_group("a"), mesh.get_group("b")]
            found += [f"{mw.world_of(each).name} {each.group_name}" for each in groups]
            with contextlib.suppress(mw.BrokenWorldError):  # A peer may have aborted already.
                dist.barrier(group=world.group)
            world.abort()
            world.regroup()
        return found

    return cluster.run_world(member, 4)[1]


def file_store(path):
    """Writes a file store that holds a world's record and one user key."""
    store = dist.FileStore(str(path), -1)
    store.set("kept", "value")
    mw.create_world("w", 0, 1, f"file://{path}")
    until(lambda: "formed" in run_command("status", f"file://{path}"))
    os._exit(0)


def store_all(folder):
    folder.mkdir()
    os.environ["MULTIWORLD_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with contextlib.closing(Cluster()) as cluster:
        (folder / "objects.pickle").write_bytes(pickle.dumps(objects(), 2))
        (folder / "conversation.txt").write_text("\n".join(conversation(cluster)) + "\n")
        (folder / "names.txt").write_text("\n".join(names(cluster)) + "\n")
        (folder / "serving.json").write_text(serving_record(cluster))
        (folder / "benchmark.json").write_text(benchmark(cluster))
        (folder / "status.json").write_text(status(cluster))
        cluster.start(file_store, folder / "store.bin").status()


if __name__ == "__main__":
    store_all(Path(sys.argv[1]).resolve())
