"""What users of backend="nccl" rely on: options, variables, timing and torch's tracing tools."""

import json
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from gpu_checks import same, total

import multiworld as mw

from gpu.engine.helpers import LONG, data, gpu, ones, reduce_async, transfer, warm, works
from harness import Flags, blame, broken_by, die, free_address, until

needs_recorder = pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="torch exports its recorder only in 2.14"
)


def nccl_options(high_priority=False, **config):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=high_priority)
    for name, value in config.items():
        setattr(options.config, name, value)
    return options


@pytest.mark.virtual
@pytest.mark.parametrize("how", ["init_process_group", "new_group", "split_group", "create_world"])
def test_nccl_options_reach_nccl(gpus, how):
    address = free_address()

    def main(rank, device):
        options = nccl_options(True, min_ctas=2, max_ctas=4, cga_cluster_size=2, net_name="Socket")
        dist.init_process_group(
            "multiworld",
            f"tcp://{address}",
            rank=rank,
            world_size=2,
            device_id=device,
            pg_options=options if how == "init_process_group" else None,
        )
        if how == "create_world":
            world = mw.create_world("w", rank, 2, address, nccl=options)
        elif how == "split_group":
            world = mw.world_of(dist.split_group(split_ranks=[[0, 1]], pg_options=options))
        else:
            world = mw.world_of(dist.new_group(pg_options=options) if how == "new_group" else None)
        before = gpu["high_priority_streams"]
        reduce_async(world).wait(LONG)
        assert gpu["high_priority_streams"] == before + 1
        assert [gpu[name] for name in ("min_ctas", "max_ctas", "cga_cluster_size")] == [2, 4, 2]

    gpus.run_ranks(main, 2)


def test_a_tuned_group_works(gpus):
    options = nccl_options(True, min_ctas=1, max_ctas=2, blocking=0)
    gpus.run_world(lambda world, device: warm(world), 2, nccl=options)


@pytest.mark.virtual
def test_the_variable_for_high_priority(gpus, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_HIGH_PRIORITY", "1")

    def main(world, device):
        warm(world)
        return gpu["high_priority_streams"]

    assert gpus.run_world(main, 2) == [2, 2]


def test_bad_options_are_refused_and_ignored_ones_named(gpus, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "1")

    def main(rank, device):
        for options, error, words in [
            (nccl_options(max_ctas=0), ValueError, "config.max_ctas must be 1 to"),
            (nccl_options(min_ctas=8, max_ctas=4), ValueError, "must not exceed"),
            (nccl_options(blocking=2), ValueError, "config.blocking must be 0 to 1"),
            ({"max_ctas": 4}, TypeError, "nccl must be a ProcessGroupNCCL.Options"),
        ]:
            with pytest.raises(error, match=words):
                mw.Options(nccl=options)
        with pytest.warns(UserWarning, match=r"ignores config\.split_share, TORCH_NCCL_NAN_CHECK"):
            works(mw.create_world("w", 0, 1, dist.HashStore(), nccl=nccl_options(split_share=1)))

    gpus.run_ranks(main, 1)


def test_with_blocking_wait_a_plain_call_reports_a_later_failure(gpus, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")

    def main(world, device):
        warm(world)
        if world.rank == 0:
            world._backend._set_default_timeout(LONG / 100)
            broken_by(dist.all_reduce, data(0, 9), group=world.group)
        return blame(until(lambda: world.error))

    assert gpus.run_world(main, 2) == [("timeout", (1,))] * 2


@pytest.mark.parametrize("how", ["variable", "method"])
def test_timing(gpus, monkeypatch, how):
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", str(int(how == "variable")))

    def main(world, device):
        if how == "method":
            (untimed := reduce_async(world)).wait(LONG)
            with pytest.raises(RuntimeError, match="TORCH_NCCL_ENABLE_TIMING"):
                untimed._get_duration()
            world.group._enable_collectives_timing()
        warm(world)
        if world.rank == 0:
            pending = transfer(world, ones(1))
            with pytest.raises(RuntimeError, match="only once its kernel has ended"):
                pending._get_duration()
        (work := reduce_async(world)).wait(LONG)
        assert work._get_duration() > 0
        dist.barrier(world.group)
        if world.rank == 1:
            transfer(world, ones(1))
        world.synchronize()

    gpus.run_world(main, 2)


def test_the_profiler_gets_sizes_and_groups(gpus, tmp_path):
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=3)
        pair = dist.new_group([0, 2], group_desc="pair")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            dist.all_to_all_single(ones(3 * (rank + 1)), ones(6), [rank + 1] * 3, [1, 2, 3])
            if rank != 1:
                dist.all_gather_into_tensor(ones(10), ones(5), pair)
        dist.barrier()
        profile.export_chrome_trace(str(path := tmp_path / f"{rank}.json"))
        events = json.loads(path.read_text())["traceEvents"]
        return [each["args"] for each in events if each.get("name") == "record_param_comms"]

    exchange, gather = gpus.run_ranks(main, 3)[2]
    assert (exchange["Collective name"], exchange["In split size"]) == ("all_to_allv", "[1, 2, 3]")
    keys = "In msg nelems", "Out msg nelems", "dtype", "Group size", "Process Group Description"
    assert [gather[key] for key in keys] == [5, 10, "Float", 2, "pair"]
    assert gather["Process Group Ranks"] == "[0, 2]"


@needs_recorder
def test_the_flight_recorder_shows_which_operation_is_stuck(gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", f"{tmp_path}/rank_")

    def entries(record):
        return [
            (
                each["profiling_name"],
                each["collective_seq_id"],
                each["input_sizes"],
                each["retired"],
            )
            for each in pickle.loads(record)["entries"]
        ]

    def main(world, device):
        dump = torch._C._distributed_c10d._dump_fr_trace
        dist.all_reduce(torch.ones(3), group=world.group)
        reduce_async(world, tensor := data(world.rank, 9)).wait(LONG)
        same(tensor, total(world, 9))
        until(lambda: entries(dump()) == [("c10d:allreduce", 1, [[9]], True)])
        assert "reduce_async" in str(pickle.loads(dump())["entries"][0]["frames"])
        dist.barrier(world.group)
        if world.rank == 0:
            world._backend._set_default_timeout(LONG / 100)
            reduce_async(world, ones(2, 4))
        until((tmp_path / f"rank_{world.rank}").exists)

    gpus.run_world(main, 2)
    stuck, late = (entries((tmp_path / f"rank_{rank}").read_bytes()) for rank in range(2))
    assert stuck == [*late, ("nccl:all_reduce", 2, [[2, 4]], False)]

    from torch.distributed.flight_recorder.components import builder, config_manager, loader

    arguments = config_manager.JobConfig().parse_args([str(tmp_path), "--prefix", "rank_"])
    details, version = loader.read_dir(arguments)
    complete, incomplete = builder.build_db(details, arguments, version).collectives
    assert (complete.pass_check, incomplete.missing_ranks) == (True, {1})


def test_a_bad_value_of_a_variable_is_refused(gpu_count, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "banana")
    with pytest.raises(ValueError, match="TORCH_NCCL_BLOCKING_WAIT must be one of"):
        mw.Options()


def test_with_init_process_group_the_first_collective_is_launched_when_it_returns(gpus):
    address = f"tcp://{free_address()}"

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=2)
        tensor = data(rank, 9)
        time.sleep(0.3 * rank)
        dist.broadcast(tensor, 1, async_op=True)
        torch.cuda.synchronize()
        same(tensor, data(1, 9))
        dist.destroy_process_group()

    gpus.run_ranks(main, 2)


def test_a_receive_that_nobody_waited_for_does_not_prevent_a_clean_exit(gpus):
    address, posted = f"tcp://{free_address()}", Flags()

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=2)
        warm(mw.world_of())
        if rank == 0:
            dist.irecv(ones(1), 1)
            posted.set()
            torch.cuda.synchronize()  # The peer's leaving breaks the world, which ends the kernel.
        posted.wait()
        dist.destroy_process_group()

    gpus.run_ranks(main, 2)


@pytest.mark.parametrize("noticed", [False, True])
def test_destroying_a_group_reports_a_failure_that_nobody_has_noticed(gpus, noticed):
    address, launched = f"tcp://{free_address()}", Flags()

    def main(rank, device):
        dist.init_process_group("multiworld", address, rank=rank, world_size=2)
        for group in (groups := (dist.new_group(), dist.group.WORLD)):
            works(mw.world_of(group))
        dist.barrier()
        if rank == 1:
            launched.wait()
            die()
        tensor = data(rank, 9)
        for group in groups:
            dist.all_reduce(tensor, group=group)
        launched.set()
        tensor.cpu()
        if noticed:
            broken_by(dist.barrier)
            return dist.destroy_process_group()
        error = broken_by(dist.destroy_process_group)
        assert "may hold garbage" in str(error)
        assert blame(error) == ("exited", (1,))
        dist.destroy_process_group()
        assert not dist.is_initialized()
        return None

    gpus.results(gpus.start_ranks(main, 2)[:1])
