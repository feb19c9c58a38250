"""At a resource limit, a new world fails with an error that names it. Other worlds go on."""

import contextlib
import os
import resource
import threading

import pytest
import torch.distributed as dist

import multiworld as mw

from guards import outsider
from guards.outsider import all_reduce_works
from harness import HANG_TIMEOUT, blame, free_address, memory, resources, results, run_script, until


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    with limited(resource.RLIMIT_NOFILE, 256), contextlib.ExitStack() as held:
        opened = []
        with contextlib.suppress(OSError):
            while True:
                opened.append(os.open(os.devnull, os.O_RDONLY))
        for number, descriptor in enumerate(opened):
            os.close(descriptor) if number < count else held.callback(os.close, descriptor)
        yield


def failure_of(name, rank, size, address, **options):
    """Returns the error's text if a new world fails to form or work, and None otherwise."""
    try:
        with mw.create_world(name, rank, size, address, **options) as world:
            assert all_reduce_works(world)
    except (mw.JoinError, mw.BrokenWorldError) as error:
        return str(error)
    return None


@pytest.mark.parametrize("starved", [0, 1], ids=["rank-0", "rank-1"])
def test_running_out_of_descriptors_at_any_step_spares_other_worlds(cluster, starved):
    address = cluster.start_store()

    def main(rank):
        old, failures = mw.create_world("old", rank, 2, address), []
        assert all_reduce_works(old)
        for spare in range(9):
            resources()
            with spare_descriptors(spare) if rank == starved else contextlib.nullcontext():
                # A different secret keeps it from sharing the old world's control connections.
                options = {"secret": "new", "join_timeout": 0.5, "heartbeat_timeout": 3}
                failures.append(failure_of(f"new{spare}", rank, 2, address, **options))
                assert all_reduce_works(old)
        assert failure_of("new", rank, 2, address) is None
        return failures

    failures = cluster.run_ranks(main, 2)[starved]
    assert failures[0] is not None
    assert all(text is None or "`ulimit -n` is 256" in text for text in failures), failures


def test_a_rank_0_without_descriptors_for_a_store_lives_on(cluster):
    def main(spare, address):
        old = mw.create_world("old", 0, 1, dist.HashStore())
        resources()
        with spare_descriptors(spare):
            text = failure_of("new", 0, 1, address, join_timeout=HANG_TIMEOUT)
        assert all_reduce_works(old)
        assert failure_of("new", 0, 1, address) is None
        return text

    # Use a new process for each count, since a process's first store needs the most.
    spares = 1, 3, 6, 9, 12, 16, 24
    *refusals, last = results([cluster.start(main, spare, free_address()) for spare in spares])
    assert all("`ulimit -n` is 256" in text for text in refusals), refusals
    assert last is None


def test_a_store_is_not_blamed_for_a_lack_of_descriptors(cluster, tmp_path):
    address, file = cluster.start_store(), f"file://{tmp_path}/store"

    def main():
        with spare_descriptors(0):
            for store in address, file:
                with pytest.raises(ConnectionError, match="`ulimit -n` is 256"):
                    mw.connect_store(store)
            return failure_of("w", 0, 1, file)

    assert "`ulimit -n` is 256" in cluster.start(main).result()


@contextlib.contextmanager
def no_more_threads():
    if os.geteuid() == 0:
        outsider.become_nobody()  # The limit does not hold for root.
    with limited(resource.RLIMIT_NPROC, 1):
        yield "`ulimit -u` is 1 "


@contextlib.contextmanager
def no_more_memory(stacks=0):
    """Leaves room for only `stacks` more threads, after using up the C library's cached stacks."""
    over, limit = threading.Event(), memory("VmSize") + 2**22
    with limited(resource.RLIMIT_AS, limit), contextlib.suppress(RuntimeError):
        for _ in range(100):
            threading.Thread(target=over.wait, daemon=True).start()
    limit += stacks * max(resource.getrlimit(resource.RLIMIT_STACK)[0], 2**21)
    with limited(resource.RLIMIT_AS, limit):
        yield f"`ulimit -v` is {limit // 1024}"
    over.set()


@pytest.mark.parametrize("shortage", [no_more_threads, no_more_memory])
@pytest.mark.parametrize("first", [True, False], ids=["first-world", "later-world"])
def test_running_out_of_threads_or_memory_spares_other_worlds(cluster, shortage, first):
    address = cluster.start_store()

    def main(rank):
        old = [] if first else [mw.create_world("old", rank, 2, address)]
        assert all(map(all_reduce_works, old))
        if old:
            resources()
        with shortage() as limit:
            assert limit in failure_of("new", rank, 2, address)
            assert all(map(all_reduce_works, old))
        return failure_of("new", rank, 2, address)

    assert cluster.run_ranks(main, 2) == [None, None]


# A fresh interpreter has no spare malloc arenas, and the first limit leaves no room for one of
# 64 MiB. So our threads must ask the kernel for every block, and the second limit leaves none.
STARVED = """
import resource, sys, time
import torch.distributed as dist
import multiworld as mw

def leave_room(room):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))

mw.create_world, dist.barrier
leave_room(60 * 2**20)
world = mw.create_world("w", 1, 2, sys.argv[1])
dist.barrier(world.group)
time.sleep(0.1)
leave_room(0)
time.sleep(1.5)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(world.error)
world.regroup()
dist.barrier(world.group)
"""


def test_a_process_outlives_a_time_without_any_memory(cluster):
    address = cluster.start_store()

    def peer():
        world = mw.create_world("w", 0, 2, address)
        dist.barrier(world.group)
        # This process finds the name taken and keeps probing the members, which need memory to
        # answer.
        rival = cluster.start(lambda: mw.create_world("w", 0, 1, address))
        try:
            error = until(lambda: world.error, 10)
        finally:
            rival.kill()
        world.regroup()
        dist.barrier(world.group)
        return blame(error), str(error)

    other, starved = cluster.start(peer), run_script(STARVED, address)
    assert starved.returncode == 0, starved.stderr
    culprit, text = other.result()
    assert culprit == ("aborted", (1,))
    assert "cannot allocate memory (`ulimit -v` is" in text
    assert starved.stdout.strip() == text


def test_a_store_that_gets_no_thread_names_the_limit_and_frees_its_port(cluster):
    def main():
        old, address = mw.create_world("old", 0, 1, dist.HashStore()), free_address()
        resources()
        with no_more_memory(stacks=1) as limit:  # The one stack is for the join's store thread.
            text = failure_of("new", 0, 1, address)
        assert "cannot host a store" in text
        assert limit in text
        assert all_reduce_works(old)
        return failure_of("new", 0, 1, address)

    assert cluster.start(main).result() is None


@pytest.mark.parametrize(
    ("name", "size", "refusal"),
    [
        ("", 1, "must be 1 to 255 bytes long, not 0"),
        ("é" * 128, 1, "must be 1 to 255 bytes long, not 256"),
        ("w" * 10**6, 1, "must be 1 to 255 bytes long, not 1000000"),
        ("w", 65537, "size must be 1 to 65536, not 65537"),
    ],
    ids=["empty", "long", "huge", "members"],
)
def test_a_name_or_size_past_its_limit_is_refused_before_any_store_is_asked(name, size, refusal):
    with pytest.raises(ValueError, match=refusal):
        mw.create_world(name, 0, size, free_address(), join_timeout=float("inf"))


def test_the_longest_name_and_the_largest_size_are_accepted(cluster):
    address = free_address()
    names = cluster.run_ranks(lambda rank: failure_of("é" * 127 + "w", rank, 2, address), 2)
    assert names == [None, None]
    largest = cluster.start(lambda: failure_of("w", 0, 65536, address, join_timeout=0.3)).result()
    assert "16 and 65519 more never came" in largest
