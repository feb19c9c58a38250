"""File stores whose users die or pause, and files that are shared with torch's FileStore.

Release 0.3.0 used torch's FileStore, so that class also represents members of that release.
"""

import fcntl
import os
import random
import signal
import struct
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import multiworld as mw

from harness import Flags, die, results, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def open_store(path):
    return mw.connect_store(f"file://{path}")


def entry(key, value):
    return struct.pack("<I", len(key)) + key + struct.pack("<I", len(value)) + value


def test_a_write_that_was_cut_at_any_byte_is_skipped(cluster, path):
    def main():
        store = open_store(path)
        store.set("key", "old")
        before = path.read_bytes()
        store.set("key", "new")
        for write in path.read_bytes()[len(before) :], entry(b"/key", b"new"):
            for cut in range(1, len(write)):
                torn = path.with_name(f"{len(write)}-{cut}")
                torn.write_bytes(before + write[:cut])
                first = open_store(torn)
                assert first.compare_set("key", "old", "next") == b"next"
                assert dist.FileStore(str(torn), -1).get("key") == b"next"
                del first
                assert open_store(torn).get("key") == b"next"

    cluster.start(main).result()


@pytest.mark.parametrize("as_object", [False, True], ids=["address", "torch's store"])
def test_survivors_regroup_after_a_death_in_the_middle_of_a_write(cluster, path, as_object):
    formed, done = Flags(3), Flags(2)

    def main(rank):
        store = (
            dist.PrefixStore("job", dist.FileStore(str(path))) if as_object else f"file://{path}"
        )
        world = mw.create_world("w", rank, 3, store)
        formed.barrier(rank)
        if rank == 2:
            with path.open("ab", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(entry(b"/key", b"value")[:8])
                die()
        until(lambda: world.error)
        world.regroup()
        done.barrier(rank)
        return world.size

    assert results(cluster.start_ranks(main, 3)[:2]) == [2, 2]


def test_a_paused_or_killed_writer_blocks_nobody_and_no_update_is_lost(cluster, path):
    stop, started = Flags(), Flags(3)

    def count(index):
        store, added = open_store(path), 0
        while not stop.is_set():
            store.add("kept" if index < 2 else "lost", 1)
            store.set("large", str(added % 10) * 9000 if index == 2 else "")
            added += 1
            started.set(index)
        return added

    def main():
        store, rng = open_store(path), random.Random(1)
        store.set_timeout(timedelta(seconds=10))
        started.wait()
        for _ in range(20):
            for writer in writers:
                os.kill(writer.process.pid, signal.SIGSTOP)
            for writer in writers:
                writer.wait_until_frozen()
            store.add("kept", 1)
            for writer in writers:
                os.kill(writer.process.pid, signal.SIGCONT)
            time.sleep(rng.random() / 500)
        os.kill(writers[2].process.pid, signal.SIGKILL)
        stop.set()

    writers = cluster.start_ranks(count, 3)
    cluster.start(main).result()
    total = 20 + sum(results(writers[:2]))
    assert open_store(path).add("kept", 0) == dist.FileStore(str(path), -1).add("kept", 0) == total


def test_torchs_store_and_ours_update_one_key_atomically(cluster, path):
    ready = Flags(4)

    def main(index):
        store = dist.FileStore(str(path), -1) if index == 0 else open_store(path)
        ready.barrier(index)
        won = []
        while len(won) < 200:
            old = store.compare_set("counter", "", "0").decode()
            number = int(old.partition(" ")[0]) + 1
            if store.compare_set("counter", old, new := f"{number} {index}").decode() == new:
                won.append(number)
        return won

    numbers = [number for won in cluster.run_ranks(main, 4) for number in won]
    assert sorted(numbers) == list(range(1, 801))


def test_a_write_that_lost_a_race_is_corrected_for_torchs_store(path):
    store = open_store(path)
    store.set("key", "first")
    start = path.stat().st_size
    store.set("key", "loser")
    late = path.read_bytes()[start:]
    store.set("key", "winner")
    with path.open("ab") as file:
        file.write(late)
    assert store.get("key") == dist.FileStore(str(path), -1).get("key") == b"winner"


def test_the_condition_of_a_dead_writer_does_not_apply_to_torchs_next_write(path):
    ours, theirs = open_store(path), dist.FileStore(str(path), -1)
    ours.set("key", "first")
    start = path.stat().st_size
    ours.set("key", "second")
    with path.open("ab") as file:
        file.write(path.read_bytes()[start:].removesuffix(entry(b"/key", b"second")))
    assert theirs.compare_set("lock", "", "torch's") == b"torch's"
    assert ours.compare_set("lock", "", "ours") == b"torch's"


def test_a_replaced_file_with_the_same_tail_is_read_again(tmp_path):
    stores = [open_store(tmp_path / name) for name in "ab"]
    for store, value in zip(stores, "ab", strict=True):
        store.set("key", value)
        store.set("last", "the same in both files")
    (tmp_path / "a").write_bytes((tmp_path / "b").read_bytes())
    assert stores[0].get("key") == b"b"


def test_results_match_those_of_torchs_store(path):
    def trace(store):
        store.set("a", "1")
        store.set("empty", "")
        store.append("a", "2")
        store.multi_set(["b", "c"], ["x", "y"])
        store.wait(["a", "empty"])
        return [
            [store.compare_set(*case) for case in ("ax!", "bx!", "mx!", ("n", "", "!"))],
            [store.add("a", -20), store.add("new", 0), store.clone().get("a")],
            [store.delete_key("c"), store.delete_key("c"), store.check(["c"]), store.check(["b"])],
            [store.multi_get(["b", "empty"]), store.path[-5:]],
        ]

    assert trace(open_store(path)) == trace(dist.FileStore(f"{path}.store", -1))
    assert sorted(open_store(path).list_keys()) == ["a", "b", "empty", "n", "new"]
    with pytest.raises(dist.DistStoreError, match="Timeout waiting for key 'absent'"):
        open_store(path).wait(["absent"], timedelta(milliseconds=1))


def test_torch_keeps_the_file_while_we_use_it_and_a_deleted_one_starts_empty(path):
    ours, theirs = open_store(path), dist.FileStore(str(path), 1)
    ours.set("key", "value")
    del theirs
    assert ours.get("key") == b"value"
    path.unlink()
    open_store(path).set("other", "long" * 100)
    assert ours.list_keys() == ["other"]


@pytest.mark.parametrize("contents", [b"\n", b"my notes\n" * 100, bytes(4096)])
def test_a_file_that_is_not_a_store_is_rejected_and_unchanged(cluster, path, contents):
    def main():
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"'{path}' as a store: it holds other data"):
            mw.create_world("w", 0, 1, f"file://{path}")
        os.mkfifo(pipe := path.with_name("pipe"))
        with pytest.raises(ValueError, match=f"'{pipe}' as a store: it is no regular file"):
            mw.create_world("w", 0, 1, f"file://{pipe}")

    cluster.start(main).result()
    assert path.read_bytes() == contents


def test_a_locked_file_blocks_neither_the_deadline_nor_ctrl_c(cluster, path):
    def main():
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            with pytest.raises(mw.JoinError, match=f"'{path}' is locked by another process"):
                mw.create_world("w", 0, 1, f"file://{path}", join_timeout=1)
            store = open_store(path)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                store.set("key", "value")
        return mw.create_world("w", 0, 1, store).size

    assert cluster.start(main).result() == 1
