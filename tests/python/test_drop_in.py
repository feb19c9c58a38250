"""backend="multiworld" as a drop-in replacement for another backend."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw

from harness import (
    ROOT,
    Flags,
    blame,
    broken_by,
    die,
    free_port,
    results,
    run_program,
    run_script,
    until,
)


def init(tmp_path, rank, size, **options):
    store = dist.FileStore(f"{tmp_path}/store")
    dist.init_process_group("multiworld", store=store, rank=rank, world_size=size, **options)


def total(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()


def test_it_needs_no_import_and_loads_nothing_until_used():
    done = run_script("""
import glob, sys, torch, torch.distributed as dist
print(sorted(name for name in sys.modules if name.startswith("multiworld")))
print([path for path in glob.glob("/proc/self/task/*/comm") if "mw-" in open(path).read()])
dist.init_process_group("multiworld", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
print(dist.get_backend())
""")
    loaded = ["multiworld", "multiworld._registration", "multiworld._stored"]
    assert done.stdout == f"{loaded}\n[]\nmultiworld\n", done.stderr


def test_importing_it_first_registers_it_without_entry_points():
    done = run_script(
        "import multiworld, torch.distributed as dist; print(dist.Backend.MULTIWORLD)",
        env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
    )
    assert done.stdout == "multiworld\n", done.stderr


def test_registration_cannot_break_the_import_of_torch(monkeypatch):
    monkeypatch.setattr(mw._registration, "register", lambda: 1 / 0)
    assert mw._registration.try_to_register() is None


def test_every_group_is_a_world_that_fails_alone(cluster, tmp_path):
    ready = Flags(3)

    def main(rank):
        init(tmp_path, rank, 3)
        safe, exposed = dist.new_group([0, 2]), dist.new_group([0, 1])
        ready.barrier(rank)
        if rank == 1:
            die()
        assert blame(broken_by(total)) == ("exited", (1,))
        assert blame(mw.world_of().error) == ("exited", (1,))
        assert rank == 2 or blame(broken_by(total, exposed)) == ("exited", (1,))
        outcome = total(safe), mw.world_of(safe).rank, mw.world_of(safe).error
        dist.destroy_process_group()
        assert mw.worlds() == []
        return outcome

    assert results(cluster.start_ranks(main, 3)[::2]) == [(2, 0, None), (2, 1, None)]


def test_init_and_destroy_repeat_on_one_store(cluster, tmp_path):
    def main(rank):
        for _ in range(30):
            init(tmp_path, rank, 3)
            assert total() == 3
            dist.destroy_process_group()

    cluster.run_ranks(main, 3)


def test_settings_come_from_options_then_the_environment(cluster, tmp_path):
    def transport_of(group):
        total(group)
        return set(mw.world_of(group).stats()["transports"].values())

    def main(rank):
        os.environ["MULTIWORLD_TRANSPORT"] = " TCP "
        with pytest.raises(TypeError, match=r"must be a multiworld\.Options"):
            init(tmp_path, rank, 2, pg_options={})
        dist.distributed_c10d._world.group_count = 0
        init(tmp_path, rank, 2, pg_options=mw.Options(transport="auto"))
        groups = [None, dist.new_group(), dist.new_group(pg_options=mw.Options())]
        return list(map(transport_of, groups))

    assert cluster.run_ranks(main, 2) == [[{"shm"}, {"shm"}, {"tcp"}]] * 2


def test_the_groups_timeout_and_abort_apply(cluster, tmp_path):
    def main(rank):
        init(tmp_path, rank, 2)
        options = mw.Options(join_timeout=60)
        hasty = dist.new_group(timeout=timedelta(seconds=0.3), pg_options=options)
        if rank == 0:
            broken_by(dist.barrier, hasty)
        late = blame(until(lambda: mw.world_of(hasty).error))
        world = mw.world_of()
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._abort_process_group()
            assert mw.worlds() == []
        return late, blame(until(lambda: world.error))

    assert cluster.run_ranks(main, 2) == [(("timeout", (1,)), ("aborted", (0,)))] * 2


def test_world_of_says_what_is_wrong(cluster, tmp_path):
    def main():
        with pytest.raises(ValueError, match="no default group"):
            mw.world_of()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        with pytest.raises(ValueError, match="does not use the multiworld backend"):
            mw.world_of()
        return mw.world_of(dist.new_group(backend="multiworld")).size

    assert cluster.start(main).result() == 1


@pytest.mark.slow
def test_a_ddp_script_trains_under_torchrun_as_it_does_on_gloo():
    def losses(backend):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [*launcher, *rendezvous, ROOT / "examples/ddp.py", "--backend", backend]
        done = run_program(*command)
        assert done.returncode == 0, done.stderr
        return [float(line.split()[-1]) for line in done.stdout.splitlines() if "loss" in line]

    ours = losses("multiworld")
    assert ours[-1] < ours[0] / 2
    assert ours == losses("gloo")
