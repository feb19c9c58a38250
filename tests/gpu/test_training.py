"""`Replicas` with models and state on GPUs."""

import itertools
import signal
import threading

import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here is faster than in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import multiworld as mw
from multiworld.training import Replicas, _transfer

from docs.manual import Sample
from harness import Flags, die, free_address, free_port, until
from training.runs import (
    JoinGate,
    Net,
    assert_fault_free,
    batch,
    ddp_replicas,
    in_subprocess,
    join,
    loss_of,
    raises_if,
    snapshot,
    train,
    training_state,
)


def net_on(device, seed=0):
    """Returns a model on `device` that accepts the CPU batches of `train`."""
    model = Net(seed).to(device)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    return model


def test_the_training_sample_survives_a_kill_and_a_join(gpus, cluster):
    sample, wanted, steps = Sample("training.md", "replicas.share"), Flags(), 8
    sample.use_port(free_port())
    assert "device" not in sample.text
    sample.text = sample.text.replace("steps(1000)", f"steps({steps})")

    def problem(device, seed=0, before=lambda step: None):
        def global_batch(step):
            before(step)
            return batch(step).to(device), batch(step + steps)[:, :3].to(device)

        state = training_state(Net(seed).to(device))
        names = {"global_batch": global_batch, "loss_fn": nn.functional.mse_loss}
        return state | names | {"scheduler": state["lr"]}

    def without_faults():
        names = problem("cpu")
        for x, y in map(names["global_batch"], range(steps)):
            names["optimizer"].zero_grad()
            names["loss_fn"](names["model"](x), y).backward()
            names["optimizer"].step()
            names["scheduler"].step()
        return snapshot(names)

    def main(rank, device):
        sizes = []

        def before(step):
            sizes.append((world := mw.get_world("dp")).size)
            if (rank, step) == (2, 2):
                die()
            if step == 4:
                wanted.set()
                until(lambda: world.waiting)

        if is_newcomer := rank == 3:
            wanted.wait()
        names = sample.run(**problem(device, int(is_newcomer), before))
        assert names["world"].device == device
        assert sizes == [3] * 3 if is_newcomer else sizes[0] == sizes[-1] == 3 > min(sizes)
        return snapshot(names)

    cluster.start_store(sample.address)
    members = gpus.start_ranks(main, 4)
    first, *others = gpus.results([members[rank] for rank in (0, 1, 3)])
    assert members[2].status() == -signal.SIGKILL
    assert others == [first, first]
    assert first == pytest.approx(in_subprocess(without_faults), rel=1e-7, abs=1e-10)


@pytest.mark.virtual
def test_a_step_whose_kernel_was_aborted_over_garbage_is_dropped(gpus):
    running = Flags(2)

    def main(world, device):
        import virtual_gpu

        rank = world.rank
        replicas, ddp = ddp_replicas(world, net_on(device, seed=rank))

        def signal_once_running():
            until(lambda: virtual_gpu.get("kernels"))
            running.set(rank)

        def at(*here):
            if here == ("forward", 2) and world.epoch == 0:
                if rank == 2:
                    running.wait()
                    die()
                threading.Thread(target=signal_once_running).start()

        assert [committed for *_, committed in train(replicas, ddp, 4, at)] == [1, 1, 0, 1, 1]
        assert (world.device, world.epoch) == (device, 1)
        return snapshot(replicas.state)

    assert_fault_free(gpus.results(gpus.start_world(main, 3)[:2]), 4)


@pytest.mark.virtual
def test_a_failed_commit_leaves_the_stream_behind_the_aborted_kernels(gpus):
    """A broadcast of CPU buffers raises, and the program reuses an aborted kernel's tensor."""
    running = Flags()

    def main(world, device):
        import virtual_gpu

        (replicas := Replicas(world)).ddp(nn.BatchNorm1d(1))
        total = torch.ones(4096, device=device)
        next(steps := replicas.steps())
        dist.all_reduce(total, group=world.group)  # The first one needs the peer, to connect.
        world.synchronize()
        if world.rank == 1:
            running.wait()
            die()
        virtual_gpu.set("die_slowly", 1)
        dist.all_reduce(total, group=world.group, async_op=True)
        until(lambda: virtual_gpu.get("kernels"))
        running.set()
        until(lambda: world.error)
        assert not replicas.commit()
        total.zero_()
        virtual_gpu.set("die_slowly", 0)
        until(lambda: not virtual_gpu.get("kernels"))
        steps.close()
        return total.sum().item()

    assert gpus.results(gpus.start_world(main, 2)[:1]) == [0]


def test_a_replica_that_bypasses_ddp_stops_alone_and_blocks_nobody(gpus):
    def main(world, device):
        rank, (replicas, ddp) = world.rank, ddp_replicas(world, net_on(device))
        if rank == 0:
            with pytest.raises(ValueError, match="never averaged in step 0"):
                train(replicas, ddp.module, 3)
            return None
        train(replicas, ddp, 3, lambda *_: torch.cuda.current_stream().synchronize())
        return snapshot(replicas.state)

    assert_fault_free(gpus.run_world(main, 3)[1:], 3)


def test_cuda_gradients_and_weights_are_compared_by_value(gpus):
    def main(world, device):
        rank, model = world.rank, net_on(device)
        replicas = Replicas(world, {"model": model})

        def run(averages, rate):
            for step in replicas.steps(3):
                model.zero_grad()
                loss_of(model(batch(step)[replicas.share(8)])).backward()
                for parameter in model.parameters() if averages else ():
                    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, world.group)
                if replicas.commit():
                    torch.optim.SGD(model.parameters(), rate).step()

        with pytest.raises(ValueError, match="never averaged"):
            run(False, 0.1)
        with raises_if(rank == 1, "weights drift"):
            run(True, 0.2 if rank else 0.1)
        return replicas.step

    assert gpus.run_world(main, 2) == [3, 1]


def test_a_replica_with_another_transport_for_cuda_tensors_is_refused(gpus):
    address = free_address()

    def main(rank, device):
        world = mw.create_world("dp", rank, 2, address, transport="host" if rank else "auto")
        replicas, ddp = ddp_replicas(world, net_on(device))
        with raises_if(rank == 1, "CUDA tensors is the host here, but NCCL there"):
            return train(replicas, ddp, 1)

    assert gpus.run_ranks(main, 2)[0] == [(0, 1, True)]


@pytest.mark.slow
def test_hsdp_with_tensor_parallelism_survives_a_kill_and_a_join(gpus, cluster):
    gate = JoinGate(store := cluster.start_store())
    addresses = [free_address() for _ in range(3)]
    survivor, victim, newcomer = range(3)

    def main(rank, device):
        replica, shard = divmod(rank, 4)
        dist.init_process_group(
            "multiworld", f"tcp://{addresses[replica]}", rank=shard, world_size=4
        )
        if replica == newcomer:
            gate.wait()
        world = join(store, None if replica == newcomer else 2, f"shard{shard}")
        model, replicas = Net(seed=replica // 2).to(device), Replicas(world)
        mesh = replicas.mesh("cuda", (2, 2, 2), ("replicate", "shard", "tp"))
        plan = {"first": ColwiseParallel(), "second": RowwiseParallel()}
        plan["last"] = RowwiseParallel(input_layouts=Replicate())
        parallelize_module(model, mesh["tp"], plan)
        for module in *model.children(), model:
            fully_shard(module, mesh=mesh["shard"])
        replicas.state.update(training_state(replicas.hsdp(model)))

        if replica == victim:
            with pytest.raises(RuntimeError):
                train(replicas, model, 5, lambda *at: (shard, *at) == (3, "forward", 1) and die())
            return replicas.step
        attempts = train(replicas, model, 5, gate.admit(world))
        assert attempts[-2:] == [(3, 2, True), (4, 2, True)]
        assert attempts[:-2] == [(0, 2, 1), (1, 2, 0), (1, 1, 1), (2, 1, 1)] * (replica == survivor)
        return snapshot(replicas.state)

    members = gpus.start_ranks(main, 12)
    assert_fault_free(gpus.results(members[:4] + members[8:], 180), 5)
    assert gpus.results(members[4:7]) == [1, 1, 1]


def test_a_mesh_puts_its_shards_on_the_device_of_the_world(gpus):
    address = free_address()

    def main(rank, device):
        replica = mw.create_world("replica", rank, 2, address)
        world = mw.create_world("dp", 0, 1, dist.HashStore(), device=device)
        replicas = Replicas(world, replica=replica)
        model = fully_shard(Net(), mesh=replicas.mesh("cuda", (1, 2), ("dp", "shard"))["shard"])
        return {each.device for each in model.parameters()} == {device}

    assert gpus.run_ranks(main, 2, set_device=False) == [True, True]


def test_a_shard_that_waits_for_its_sibling_regroups_on_the_programs_stream(gpus):
    """The regroup orders the current stream after the kernels of the broken epoch."""
    address, regrouped = free_address(), Flags()

    def main(rank, device):
        replica = mw.create_world("replica", rank, 2, address)
        world = mw.create_world("dp", 0, 1, dist.HashStore(), device=device)
        replicas, streams = Replicas(world, replica=replica), []

        def regroup(timeout):
            streams.append(torch.cuda.current_stream(device))
            mw.World.regroup(world, timeout)
            regrouped.set()

        def wait_for_shards(original=replicas._quorum.wait_for_shards):
            world.abort() if rank == 0 else regrouped.wait()
            original()

        world.regroup, replicas._quorum.wait_for_shards = regroup, wait_for_shards
        with torch.cuda.stream(own := torch.cuda.Stream(device)):
            assert [replicas.commit() for _ in replicas.steps(1)] == [True]
        return [each == own for each in streams]

    assert gpus.run_ranks(main, 2) == [[True], []]


def heal_a_newcomer(gpus, store, make_state, after_a_step, **options):
    """Two replicas take a step, then a third joins. `make_state` returns a state and a check."""
    wanted = Flags()

    def main(rank, device):
        state, check = make_state(rank, device)
        if rank == 2:
            wanted.wait()
        replicas = Replicas(world := join(store, 2), state)
        for step in replicas.steps(2):
            if step == 0:
                wanted.set()
                until(lambda: world.waiting)
            assert replicas.commit()
            if step == 0:
                after_a_step(state, device)
        return check(world)

    return gpus.run_ranks(main, 3, **options)


def test_cuda_tensors_that_only_the_donor_has_arrive_without_a_communicator(gpus, cluster):
    def make_state(rank, device):
        late = {}
        return {"late": late}, lambda world: (
            world.device,
            late["x"].device == device,
            late["x"].tolist(),
        )

    def add_a_tensor(state, device):
        state["late"]["x"] = torch.arange(4, device=device).view(2, 2).T

    checked = heal_a_newcomer(gpus, cluster.start_store(), make_state, add_a_tensor)
    assert checked == [(None, True, [[0, 2], [1, 3]])] * 3


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(_transfer, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(_transfer, "_BATCH_BYTES", 8192)


def numbers(device, start=0):
    """Returns 32 KiB of numbers, which `small_pieces` splits into 32 pieces, or four batches."""
    return torch.arange(start, start + 64 * 128, dtype=torch.float32, device=device).view(64, 128)


def test_state_on_other_devices_and_with_strides_goes_through_the_models_gpu(
    gpus, gpu_count, cluster, small_pieces
):
    """Every piece passes through one buffer on each side, which must be reused in stream order."""

    def make_state(rank, device):
        other = torch.device("cuda", (device.index + 1) % gpu_count)
        devices = {"other": other, "own": device, "host": "cpu"}
        tensors = {name: numbers(place, rank // 2).T for name, place in devices.items()}

        def check(world):
            assert world.device == device
            assert tensors["other"].device == other
            return [torch.equal(each.cpu(), numbers("cpu").T) for each in tensors.values()]

        return tensors | {"model": nn.Linear(1, 1, device=device)}, check

    checked = heal_a_newcomer(gpus, cluster.start_store(), make_state, lambda *_: None, check=False)
    assert checked == [[True] * 3] * 3


@pytest.mark.parametrize("route", ["auto", "host"])
def test_an_initial_replica_verifies_state_in_batches_of_bounded_size(gpus, small_pieces, route):
    """The current device stays cuda:0, and a rank on another GPU must create no context there."""
    address, kinds = free_address(), (torch.bool, torch.cdouble, torch.half)

    def main(rank, device):
        world = mw.create_world("dp", rank, 2, address, transport=route)
        state = {"model": nn.Linear(1, 1, device=device), "weights": numbers(device, world.rank)}
        state["odd"] = [torch.full((3,), world.rank, dtype=kind, device=device) for kind in kinds]
        waits, synchronize = itertools.count(), world.synchronize
        world.synchronize = lambda: (next(waits), synchronize())
        ddp = (replicas := Replicas(world, state)).ddp(state["model"])
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        for _ in replicas.steps(1):
            assert torch.cuda.max_memory_allocated(device) - before <= 8192
            assert next(waits) <= 6  # Four batches, the remainder, and the end of the transfer.
            ddp(torch.ones(1, device=device)).backward()
            assert replicas.commit()
        assert not any(each.any() for each in state["odd"])
        return torch.equal(state["weights"], numbers(device))

    assert gpus.run_ranks(main, 2, set_device=False) == [True, True]


def test_an_initial_replica_whose_donor_dies_keeps_every_element_old_or_new(
    gpus, cluster, small_pieces, monkeypatch
):
    store, waiting = cluster.start_store(), Flags()

    def main(rank, device):
        world = mw.create_world("dp", rank, 2, store, arbiter="store")
        model, sent, received = nn.Module(), itertools.count(), itertools.count()
        model.register_buffer("weights", numbers(device, 10000 * world.rank))
        send, recv = dist.send, dist.recv

        def send_twelve_pieces(tensor, **options):
            if tensor.is_cuda and next(sent) == 12:
                waiting.wait()
                die()
            send(tensor, **options)

        def recv_and_signal(tensor, **options):
            recv(tensor, **options)
            if tensor.is_cuda and next(received) == 15:  # Four pieces of this batch are never sent.
                waiting.set()

        monkeypatch.setattr(dist, "send", send_twelve_pieces)
        monkeypatch.setattr(dist, "recv", recv_and_signal)
        for _ in (replicas := Replicas(world, {"model": model})).steps(1):
            assert replicas.commit()
        return (model.weights - numbers(device)).cpu().view(4, -1).unique(dim=1).tolist()

    survivor = gpus.start_ranks(main, 2)[1]
    assert gpus.results([survivor]) == [[[0], [10000], [10000], [10000]]]


def test_models_that_are_averaged_must_be_on_the_gpu_of_the_world(gpus, gpu_count):
    if gpu_count < 2:
        pytest.skip("it takes two GPUs")

    def main(rank, device):
        world = mw.create_world("dp", 0, 1, dist.HashStore(), device="cuda:0")
        replicas = Replicas(world)
        replicas.ddp(nn.Linear(1, 1, device="cuda:1"))
        with pytest.raises(ValueError, match="is bound to cuda:0 and cannot use cuda:1"):
            next(replicas.steps())
        replicas.ddp(nn.Linear(1, 1, device="cuda:0"))
        with pytest.raises(ValueError, match="lie on cuda:0 and cuda:1"):
            next(replicas.steps())

    gpus.run_ranks(main, 1, check=False)


def test_an_empty_share_adds_nothing_to_gradients_accumulated_on_a_gpu(gpus, cluster):
    store = cluster.start_store()

    def main(rank, device):
        replicas = Replicas(mw.create_world("dp", rank, 2, store))
        ddp = replicas.ddp(model := nn.Linear(1, 1, bias=False, device=device))

        def backward(size):
            x = torch.zeros(size, 1, device=device)[replicas.share(size)]
            ((ddp(x).mean() + model.weight.sum()) * size / 4).backward()

        for _ in replicas.steps(1):
            with ddp.no_sync():
                backward(3)
            backward(1)
            assert replicas.commit()
        return model.weight.grad.item()

    assert gpus.run_ranks(main, 2) == [pytest.approx(1)] * 2
