"""Canaries: each checks a fact about torch's internals that one of our workarounds relies on.

Run them first on a new torch. A failure names the workaround that needs attention.
"""

import contextlib
import fcntl
import functools
import inspect
import os
import pickle
import socket
import struct
import threading

import pytest
import torch
import torch._dynamo  # Importing it once here is faster than in every forked process.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed import distributed_c10d as c10d
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Shard

import multiworld as mw
from multiworld._c10d.private import (
    backends,
    checkpoint,
    flight_recorder,
    no_op,
    sharded,
    tables,
    tensors,
    versions,
    weights,
)
from multiworld._c10d.private.mesh import base, elastic, layout, world
from multiworld._c10d.private.training import ddp, fsdp, rollback
from multiworld._c10d.private.training.group import PythonGroup, never_compiled
from multiworld._extension import C

from harness import ROOT, Cluster, free_port, until

PRIVATE = "multiworld/_c10d/private"
CPU = torch.device("cpu")

covered = set()


def canary(workaround, fact):
    """Runs the test in a forked process, since it may change torch's global state or crash."""
    path = workaround if workaround.startswith("csrc/") else f"{PRIVATE}/{workaround}"
    covered.add(path)

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            with contextlib.closing(Cluster()) as cluster:
                try:
                    cluster.start(lambda: test(**arguments)).result(180)
                except (AssertionError, pytest.fail.Exception) as failure:
                    headline = f"On torch {torch.__version__}, {path} may be broken. It assumes"
                    message = f"{headline}: {fact}.\n{failure}"
                    raise pytest.fail.Exception(message, pytrace=False) from None

        return run

    return decorate


def test_every_private_module_has_a_canary():
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / PRIVATE).rglob("[!_]*.py")}
    assert modules - covered == set()
    assert [path for path in covered if not (ROOT / path).exists()] == []


def init_gloo():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def unregistered_group():
    return backends.make_group(dist.ProcessGroupGloo(dist.HashStore(), 0, 1), "name", "description")


def fake_world(rank=0, size=2):
    return mw.create_world("canary", rank, size, None, transport="fake")


class RecordingGroup(PythonGroup):
    """A group of one that records the tensors that it is asked to reduce."""

    def __init__(self):
        super().__init__()
        self.reduced = []

    def rank(self):
        return 0

    def size(self):
        return 1

    def reduce_now(self, tensor, op):
        self.reduced.append(tensor.clone())

    def broadcast_now(self, tensor, source):
        pass


# Groups and torch's tables


@canary("backends.py", "a ProcessGroup can be assembled around a backend, which can be found again")
def test_assembling_a_group():
    init_gloo()
    group = unregistered_group()
    assert (group.group_name, group.group_desc, group.size()) == ("name", "description", 1)
    assert list(map(type, backends.backends_of(group))) == [dist.ProcessGroupGloo] * 2
    group.allreduce([torch.ones(1)]).wait()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrapped = dist.new_group()
    assert not backends.has_only(wrapped, (dist.ProcessGroupGloo,))
    assert isinstance(backends.backends_of(wrapped)[0], dist.ProcessGroupGloo)


@canary("tables.py", "torch lists a group in no table that `register` does not know")
def test_the_set_of_tables():
    init_gloo()
    group = dist.new_group()
    found = {
        name
        for name, table in inspect.getmembers(c10d._world, lambda each: isinstance(each, dict))
        if group in table or [group] in table.values()
    }
    keyed_by_group = {"pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"}
    assert found == keyed_by_group | {"tags_to_pg"}
    assert c10d._world.pg_to_tag[group] == f"ptd:{group.group_name}"
    assert [type(each) for each in c10d._world.pg_group_ranks.values()] == [dict, dict]
    assert tables.group_named(group.group_name) is group
    assert tables.group_of_backend(group._get_backend(CPU)) is group
    assert tables.default_store() is c10d._world.pg_map[dist.group.WORLD][1]


@pytest.mark.parametrize("remove", ["destroy_process_group", "_abort_process_group"])
@pytest.mark.parametrize("with_default", [False, True])
@canary("tables.py", "one frame removes a group from all the tables, starting with `pg_map`")
def test_the_destructor_that_detects_a_removal(remove, with_default):
    init_gloo()
    group, calls = unregistered_group(), []

    def on_removed():
        with pytest.raises(RuntimeError):
            tables.group_named("name")
        calls.append((tables.global_ranks(group), group in c10d._world.pg_names))

    tables.register(group, {0: 0, 1: 1}, on_removed)
    getattr(c10d, remove)(None if with_default else group)
    assert calls == [(None, False)]


@canary("tables.py", "destroying the default group shuts down only the groups in `pg_names`")
def test_a_world_outlives_the_default_group():
    group = mw.create_world("canary", 0, 1, dist.HashStore()).group
    init_gloo()
    dist.destroy_process_group()
    assert functional.all_reduce(torch.ones(1), "sum", group).item() == 1


@canary("tables.py", "torch looks up every global rank in `pg_group_ranks`, without caching")
def test_rank_lookups():
    init_gloo()
    group = unregistered_group()
    tables.register(group, ranks := {0: 0, 7: 1}, lambda: None)
    assert (dist.get_rank(group), dist.get_group_rank(group, 7)) == (0, 1)
    ranks.update({0: 1, 7: 0})
    assert (dist.get_rank(group), dist.get_global_rank(group, 0)) == (1, 7)
    assert dist.get_process_group_ranks(group) == [0, 7]


@canary("tables.py", "`default_pg` is the default group, and `new_group` needs that group's store")
def test_overriding_the_default_group():
    init_gloo()
    previous, count = dist.group.WORLD, c10d._world.group_count
    with tables.default_override(group := fake_world(rank=1).group):
        assert (dist.group.WORLD, dist.get_rank()) == (group, 1)
        with pytest.raises((ValueError, RuntimeError), match="has no new_group"):
            dist.new_group(backend="gloo")
    assert dist.group.WORLD is previous
    assert dist.new_group().group_name == str(count)


@canary("tables.py", "a group's entry in `pg_coalesce_state` is what defers its collectives")
def test_an_open_batch():
    group = fake_world().group
    batch = c10d._coalescing_manager(group)
    batch.__enter__()
    dist.all_reduce(deferred := torch.ones(1), group=group)
    tables.forget_batch(backends.backends_of(group)[0].world)
    dist.all_reduce(reduced := torch.ones(1), group=group)
    assert (deferred.item(), reduced.item()) == (1, 2)


@canary("sharded.py", "these classes keep their group in these attributes")
def test_the_holders_of_shards():
    init_gloo()
    old, new = dist.new_group(), dist.new_group()
    mesh, equal_mesh = DeviceMesh.from_group(old, "cpu"), DeviceMesh.from_group(new, "cpu")
    fsdp1 = FullyShardedDataParallel(nn.Linear(2, 2), old, device_id=CPU)
    fsdp2 = fully_shard(nn.Linear(2, 2), mesh=mesh)
    zero = ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), torch.optim.SGD, old)
    chunks = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"])
    tensor = sharded_tensor.empty(chunks, 2, process_group=old)
    stage = PipelineStage(nn.Linear(2, 2), 0, 1, CPU, group=old)
    assert mesh == equal_mesh
    sharded.replace_groups([old], lambda: new)
    assert mesh != equal_mesh
    assert mesh.get_group() is new
    assert fsdp1.process_group is fsdp1._handle.process_group is new
    assert fsdp2._get_fsdp_state()._fsdp_param_group._all_gather_process_group is new
    assert zero.process_group is tensor._process_group is stage.group is new


# Guards that inspect the call stack


@pytest.mark.parametrize("name", ["broadcast", "scatter", "recv"])
@canary("callers.py", "the functions that unpickle a peer's objects have these names")
def test_the_object_collectives(name):
    with pytest.raises(ValueError, match=f"cannot answer {name}_object_list"):
        getattr(dist, f"{name}_object_list")([None], src=1, group=fake_world().group)


@canary("callers.py", "the default save planner calls `get_coordinate` below a `no_dist` local")
def test_a_save_without_a_default_group(tmp_path):
    tensor = DTensor.from_local(torch.ones(1), fake_world().mesh("cpu"), [Shard(0)])
    with pytest.raises(dcp.CheckpointException, match="would write as rank 0"):
        dcp.save({"tensor": tensor}, checkpoint_id=tmp_path)


@canary("callers.py", "FSDP2's `_get_post_forward_mesh_info` reads `mesh.mesh`")
def test_partial_resharding():
    with pytest.raises(ValueError, match="for an integer reshard_after_forward"):
        fully_shard(nn.Linear(4, 4), mesh=fake_world(size=4).mesh("cpu"), reshard_after_forward=2)


# Meshes


def torch_cube():
    """Rank 5's view of a 2x2x2 mesh that torch has made."""
    no_op.register()
    dist.init_process_group("fake", store=dist.HashStore(), rank=5, world_size=8)
    return init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))


@canary("mesh/layout.py", "torch orders and merges a mesh's sizes and strides as we do")
def test_mesh_arithmetic():
    cube, axes = torch_cube(), layout.row_major((2, 2, 2), 8)
    assert base.axes_of(cube._layout) == axes
    for names, chosen in [("ab", axes[:2]), ("ac", axes[::2])]:
        flat, axis = cube[tuple(names)]._flatten(), layout.flatten(chosen)
        assert base.axes_of(flat._layout) == (axis,)
        assert base.axes_of(base.torch_layout_of((axis,))) == (axis,)
        # Before 2.13, torch writes one flattened dimension without the tuple around it.
        assert base.torch_layout_of((axis,))[0] == flat._layout[0]
        assert tuple(flat.mesh.tolist()) == layout.ranks_along(axis, 5)


@canary("mesh/base.py", "mesh equality and hashing read `_flatten_rank_map` and `_thread_id`")
def test_mesh_equality():
    torch_cube()

    def make(rank_ids, cache_key):
        axes, rank_map = layout.row_major((8,), 8), torch.arange(8, dtype=torch.int)
        return base.CustomMesh("cpu", axes, None, None, rank_map, rank_ids, cache_key)

    meshes = [make((1,), "a"), make((1,), "a"), make((2,), "a"), make((1,), "b")]
    assert [meshes[0] == each for each in meshes] == [True, True, False, False]
    assert len(set(map(hash, meshes))) == 3


@canary("mesh/world.py", "DeviceMesh has the private members that our subclasses override")
def test_mesh_overrides():
    fields = {"_rank_map", "_pg_registry", "_coordinate_on_dim", "_dim_group_names"}
    assert fields <= vars(torch_cube()).keys()
    for name in "_create_sub_mesh", "_flatten", "_create_flatten_mesh", "_create_unflatten_mesh":
        ours, theirs = (
            inspect.signature(getattr(kind, name)) for kind in (world.WorldMesh, DeviceMesh)
        )
        assert list(ours.parameters) == list(theirs.parameters), name


@canary("mesh/world.py", "torch derives and joins meshes only through the members that we override")
def test_deriving_meshes():
    mesh = fake_world(rank=3, size=4).mesh("cpu", (2, 2), ("a", "b"))
    flat = mesh._flatten()
    for derived in mesh["a"], flat, flat._unflatten(0, (2, 2), ("x", "y")):
        assert type(derived) is world.WorldMesh
    with mw.get_world("canary").as_default():
        joined = DeviceMesh._concatenate([mesh["a"], mesh["b"]])
    assert joined.get_all_groups() == mesh.get_all_groups()
    assert tuple(joined.get_coordinate()) == (1, 1)


@canary("mesh/elastic.py", "a mesh keeps its hash, and can be joined, while its `size()` changes")
def test_a_mesh_that_changes_its_size():
    class Root:
        inner, flattened, replicas = torch_cube(), {}, 2

        def replica_position(self):
            return 1, self.replicas

        def group(self, dimension):
            return self.inner.get_group("a")

    root = Root()
    mesh = elastic.ElasticMesh(root, (elastic.Dimension("dp", True, ()),), is_root=True)
    before = hash(mesh)
    root.replicas = 3
    assert (mesh.shape, mesh.get_coordinate(), hash(mesh)) == ((3,), (1,), before)
    assert DeviceMesh._concatenate([mesh, root.inner["b"]]).shape == (1, 2)
    assert {"_flatten", "_unflatten"} <= vars(DeviceMesh).keys()


# Training


@canary("training/group.py", "torch's C++ and functional collectives can call a group in Python")
def test_a_group_in_python():
    group = RecordingGroup()
    group.register("python")
    assert functional.all_reduce(torch.ones(1), "sum", group).tolist() == [1]
    assert [each.tolist() for each in group.reduced] == [[1]]
    is_compiling = never_compiled(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: is_compiling(), backend="eager")()


@pytest.mark.parametrize("static_graph", [False, True])
@canary("training/ddp.py", "these steps replace DDP's reducer, and leave nothing of the old one")
def test_replacing_the_reducer(static_graph):
    calls, group = [], RecordingGroup()
    model = ddp.ReplaceableReducerDDP(nn.Linear(2, 2), group, static_graph=static_graph)

    def hook(generation, _, bucket):
        calls.append(generation)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    for generation in range(2):
        model._replace_reducer(group, functools.partial(hook, generation))
        assert not model._has_rebuilt_buckets
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
        assert model._has_rebuilt_buckets
    assert calls == [0, 0, 0, 1, 1, 1]


@canary("training/ddp.py", "DDP's forward broadcasts buffers only if `will_sync_module_buffers`")
def test_ddp_buffers():
    broadcasts, group = [], RecordingGroup()
    group.broadcast_now = lambda tensor, source: broadcasts.append(tensor.dtype)
    model = ddp.ReplaceableReducerDDP(nn.BatchNorm1d(2), group)
    model(torch.ones(2, 2))
    assert broadcasts == []
    model._broadcast_buffers_now()
    assert set(broadcasts) == {torch.float32, torch.int64}


@canary("training/ddp.py", "wrappers add only the known parts to a parameter's name")
def test_the_names_of_wrapped_parameters():
    model = nn.Sequential(torch.compile(checkpoint_wrapper(nn.Linear(2, 2)), backend="eager"))
    names = [ddp.unwrapped_name(name) for name, _ in model.named_parameters()]
    assert names == ["0.weight", "0.bias"]


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
@canary("training/fsdp.py", "FSDP2 reduces through `_reduce_scatter_comm`, then the replicate step")
def test_hooking_fsdp2(shape):
    mesh = fake_world().mesh("cpu", shape, ("replicate", "shard")[-len(shape) :])
    model, group, events = fully_shard(nn.Linear(2, 2), mesh=mesh), RecordingGroup(), []
    (unit,) = fsdp.FsdpUnit.all_of(model)
    assert unit.shard_group is mesh.get_group("shard")
    assert unit.parameters == list(model.parameters())
    unit.before_reduce_scatter(lambda: events.append("begin"), lambda each: each.zero_())
    unit.replicate_over(group)
    model(torch.ones(2)).sum().backward()
    assert events
    assert [each.tolist() for each in group.reduced] == [[0, 0, 0]]
    hooks, arguments = unit.hooks, unit.arguments()
    model.set_gradient_divide_factor(3)
    model.set_custom_reduce_scatter(object())
    assert unit.hooks != hooks
    assert unit.arguments() != arguments


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@canary("training/fsdp.py", "FSDP2 keeps unreduced gradients only where `clear_gradients` looks")
def test_fsdp2s_unreduced_gradients(switch, dtype):
    mesh = fake_world(size=4).mesh("cpu", (2, 2), ("replicate", "shard"))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    model = fully_shard(nn.Linear(2, 2), mesh=mesh, mp_policy=policy)
    (unit,), shard = fsdp.FsdpUnit.all_of(model), model.weight
    getattr(model, switch)(False)
    model(torch.ones(2)).sum().backward()
    assert unit.holds_unaveraged_gradients()
    unit.clear_gradients()
    getattr(model, switch)(True)
    model(torch.ones(2)).sum().backward()
    assert not unit.holds_unaveraged_gradients()
    assert shard.grad.to_local().tolist() == [[1, 1]]
    model.unshard()
    assert model.weight is unit.unsharded_parameters()[0]
    assert fsdp.stored_parameters(model)["weight"] is shard


@canary("training/rollback.py", "modules and scalers keep their state in these attributes")
def test_rolling_back_a_step():
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    model.register_buffer("count", torch.zeros(1), persistent=False)
    assert list(rollback.non_persistent_buffers(model)) == [".count"]
    snapshot, optimizer = rollback.BufferSnapshot([model]), torch.optim.SGD(model.parameters())
    for _ in range(2):
        snapshot.take()
        model.count = model.count.add_(1) + 1
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.unscale_(optimizer)
        snapshot.restore()
        rollback.reset_scaler(scaler)
        assert model.count.item() == 0


# Tensors, checkpoints and tools


@canary("tensors.py", "every owner of a storage shows in its use count or reference count")
def test_counting_owners():
    tensor = torch.ones(4)
    for share in torch.Tensor.detach, torch.Tensor.untyped_storage, torch.Tensor.numpy:
        assert not tensors.is_shared(tensor, 1)
        owner = share(tensor)
        assert tensors.is_shared(tensor, 1), share
        del owner
    assert tensors.is_shared(torch.ones(4).share_memory_(), 1)


@canary("tensors.py", "functional collectives return an `AsyncCollectiveTensor`")
def test_async_tensors():
    pending = functional.all_reduce(torch.ones(1), "sum", fake_world().group)
    result = tensors.unwrap_async(pending)
    assert type(pending) is not torch.Tensor
    assert (type(result), result.item()) == (torch.Tensor, 2)


@canary("weights.py", "`__create_chunk_list__` gives the place of a DTensor's local shard")
def test_the_bounds_of_a_shard():
    mesh = fake_world(rank=1).mesh("cpu")
    tensor = DTensor.from_local(torch.ones(3, 2), mesh, [Shard(1)], shape=(3, 5), stride=(5, 1))
    assert weights.shard_bounds(tensor) == ((0, 3), (3, 2))


@canary("weights.py", "a tensor's `_version` counts the writes through its views too")
def test_counting_writes():
    before = weights.write_count(tensor := torch.ones(2))
    with torch.inference_mode():
        tensor.detach()[1].zero_()
    assert weights.write_count(tensor) > before


@canary("checkpoint.py", "`_storage_setup` creates or redirects a checkpoint's storage")
def test_checkpoint_storage(tmp_path):
    assert isinstance(checkpoint.storage_for(None, tmp_path, reader=True), dcp.StorageReader)
    writer = dcp.FileSystemWriter(tmp_path / "old")
    assert checkpoint.storage_for(writer, tmp_path, reader=False).checkpoint_id == tmp_path


@canary("flight_recorder.py", "`_dump_fr_trace` returns pickled entries with these keys")
def test_the_flight_recorder(tmp_path):
    os.environ.update(TORCH_FR_BUFFER_SIZE="10", TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/rank_")
    init_gloo()
    dist.all_reduce(torch.ones(1))
    flight_recorder.dump(0)
    entry = pickle.loads((tmp_path / "rank_0").read_bytes())["entries"][-1]
    assert {"profiling_name", "is_p2p", "retired", "state"} <= entry.keys()


@canary("no_op.py", 'importing `fake_pg` registers the backend "fake"')
def test_the_no_op_backend():
    torch_cube()
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 1


@canary("versions.py", "backward survives the end of a thread that has used DTensor")
def test_dtensor_on_a_thread():
    versions.prepare_for_dtensors()
    tensor = DTensor.from_local(torch.ones(1), fake_world().mesh("cpu"))
    (thread := threading.Thread(target=tensor.mul, args=(2,))).start()
    thread.join()
    torch.ones(1, requires_grad=True).backward()


# Workarounds in C++


@canary("csrc/torch/renumber.cc", "a group's rank and size are read from its fields at every call")
def test_renumbering_a_group():
    init_gloo()
    group = dist.group.WORLD
    backend = group._get_backend(CPU)
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    C.renumber(group, 2, 3)
    assert (dist.get_rank(), dist.get_world_size()) == (backend.rank(), backend.size()) == (2, 3)


@canary("csrc/torch/storage_guard.cc", "CPU memory is freed only through its replaceable deleter")
def test_replacing_a_deleter():
    count, emptied = 1 << 24, threading.Event()  # Freeing so much unmaps it, so a read would crash.

    def member(world):
        tensor, shared = torch.full([count], float(world.rank)), torch.ones(1).share_memory_()
        if world.rank == 1:
            work = dist.isend(tensor, group=world.group, group_dst=0)
            tensor.untyped_storage().resize_(0)
            emptied.set()
            work.wait()
        else:
            assert emptied.wait(60)
            dist.recv(tensor, group=world.group, group_src=1)
            assert tensor.min() == 1
        dist.all_reduce(shared, group=world.group)
        assert shared.is_shared()  # Torch recognizes shared memory by its deleter.

    mw.testing.run_ranks(member, 2)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
@canary("csrc/torch/gpu.cc", "the id of a stream that torch did not create is the stream's address")
def test_adopting_a_stream():
    address = 0x7F0000001000
    assert torch._C._cuda_getStreamFromExternal(address, 0)[0] == address


@canary("csrc/store/tcp_store_client.cc", "TCPStore's server uses these opcodes and key names")
def test_the_protocol_of_a_tcp_store():
    port, key = free_port(), "multiworld/world/canary"
    listener = socket.create_server(("127.0.0.1", port)).detach()
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)
    with mw.create_world("canary", 0, 1, f"127.0.0.1:{port}", join_timeout=30):
        until(lambda: server.check([key]))
    until(lambda: not server.check([key]))


@canary("csrc/torch/file_store.cc", "FileStore appends keys and values to its file, under flock")
def test_the_format_of_a_file_store(tmp_path):
    def entry(*fields):
        return b"".join(struct.pack("<I", len(field)) + field for field in fields)

    path = tmp_path / "store"
    theirs, ours = dist.FileStore(str(path), -1), mw.connect_store(f"file://{path}")
    theirs.set("key", "value")
    theirs.delete_key("key")
    assert path.read_bytes().endswith(entry(b"/key", b"value") + entry(b"-/key", b""))
    ours.set("ours", "1")  # Torch must read the entries before this write as harmless deletions.
    assert theirs.add("ours", 1) == int(ours.get("ours")) == 2

    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        (writer := threading.Thread(target=theirs.set, args=("late", ""))).start()
        writer.join(0.2)
        assert writer.is_alive()
    writer.join()
