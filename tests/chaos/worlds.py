"""Five processes in four overlapping worlds, which run every kind of operation on known data."""

import contextlib
import random
import time

import torch
import torch.distributed as dist

import multiworld as mw

from chaos.mistakes import join_with_a_wrong_secret, refused
from chaos.node import OPTIONS, WrongResultError

# For each world's name: the slots of its processes, and its settings.
_WORLDS = {
    "a": ((0, 1, 2), {"arbiter": "store"}),
    "b": ((0, 2, 3, 4), {"arbiter": "majority"}),
    "c": ((1, 3, 4), {"arbiter": "store", "transport": "tcp"}),
    "d": ((0, 1), {"arbiter": "majority"}),
}
_GIVEN_A_DEVICE = "a", "c"  # The other worlds take the device of their first CUDA tensor.

_SMALL = 1, 7, 300, 9000
_LARGE = 2**18, 2**18 + 13, 3 * 2**18  # Counts of float32, so 1 MiB and up.
_OFFSETS = 2**16
_DATA = torch.randint(
    1000, (4 * max(_LARGE) + _OFFSETS,), generator=torch.Generator().manual_seed(0)
).float()


def _all_reduce(world, mine, theirs, scratch):
    dist.all_reduce(mine, group=world.group)
    return mine, sum(theirs[1:], theirs[0])


def _broadcast(world, mine, theirs, scratch):
    dist.broadcast(mine, group=world.group, group_src=world.size - 1)
    return mine, theirs[-1]


def _all_gather(world, mine, theirs, scratch):
    dist.all_gather_into_tensor(out := scratch(len(mine) * world.size), mine, world.group)
    return out, torch.cat(theirs)


def _reduce_scatter(world, mine, theirs, scratch):
    blocks = [each.chunk(world.size)[world.rank] for each in theirs]
    dist.reduce_scatter_tensor(out := scratch(len(blocks[0])), mine, group=world.group)
    return out, sum(blocks[1:], blocks[0])


def _all_to_all(world, mine, theirs, scratch):
    dist.all_to_all_single(out := scratch(len(mine)), mine, group=world.group)
    return out, torch.cat([each.chunk(world.size)[world.rank] for each in theirs])


def _ring_shift(world, mine, theirs, scratch):
    if world.size == 1:
        return mine, theirs[0]
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sent = dist.isend(mine, group=world.group, group_dst=after)
    try:
        dist.recv(out := scratch(len(mine)), group=world.group, group_src=before)
    finally:
        sent.wait()
    return out, theirs[before]


def _batched_ring_shift(world, mine, theirs, scratch):
    if world.size == 1:
        return mine, theirs[0]
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    try:
        send = dist.P2POp(dist.isend, mine, group=world.group, group_peer=after)
        receive = dist.P2POp(dist.irecv, scratch(len(mine)), group=world.group, group_peer=before)
    except ValueError:
        if world in mw.worlds():
            raise
        # Torch refuses a destroyed group here. A plain transfer raises the world's own error.
        return _ring_shift(world, mine, theirs, scratch)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return receive.tensor, theirs[before]


_OPERATIONS = _all_reduce, _broadcast, _all_gather, _reduce_scatter, _all_to_all, _ring_shift
# Over NCCL a batch uses the world's communicator, and a single transfer that of its pair.
_CUDA_OPERATIONS = *_OPERATIONS, _batched_ring_shift


def _operate(node, loop, world, number, large):
    """Runs one operation. Its data depends on member, epoch and round, so stale data is caught."""
    members = world.members
    rng = random.Random(hash((members, world.epoch, number)))
    operation = rng.choice(_CUDA_OPERATIONS if node.uses_cuda else _OPERATIONS)
    count = rng.choice(_LARGE if large else _SMALL)
    if operation in (_reduce_scatter, _all_to_all):
        count *= len(members)
    theirs = [_DATA.narrow(0, rng.randrange(_OFFSETS), count) for _ in members]
    mine = theirs[world.rank].to(node.device, copy=True)
    try:
        node.shared.busy |= large
        got, expected = operation(world, mine, theirs, lambda n: mine.new_full((n,), -1))
        if got is not mine:
            mine.fill_(-2)  # Poisons the input, to catch a peer that reads it after completion.
        if node.uses_cuda:
            world.synchronize()
        if not torch.equal(got.cpu(), expected):
            raise WrongResultError(f"{operation.__name__} of {count} elements in {world!r}")
    except mw.BrokenWorldError:
        node.shared.interrupted[loop] += large
        raise
    finally:
        mine.fill_(-2)


def _call_wrongly(node, world):
    """Makes invalid calls on this member only. If one had any effect, a mismatch would follow."""
    with refused(node, "a meaningless reduction", TypeError, "BAND"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND, world.group)
    with refused(node, "an output that is too long", ValueError, "all_gather|output"):
        dist.all_gather_into_tensor(torch.ones(99), torch.ones(2), world.group)


def _work(node, loop, world, size):
    epoch, number = world.epoch, 0
    while not node.over:
        began = time.monotonic()
        try:
            flags = torch.tensor([world.waiting, node.under_load])
            dist.all_reduce(flags, dist.ReduceOp.MAX, world.group)
            waiting, large = flags.tolist()
            if not waiting:
                if node.makes_bad_requests and number % 16 == world.rank:
                    _call_wrongly(node, world)
                _operate(node, loop, world, number := number + 1, bool(large))
                node.succeeded(loop, began, full_size=world.size == size, large=large)
                time.sleep(0 if large else 0.04)
                continue
        except mw.BrokenWorldError:
            if node.over:
                return
        world.regroup()
        if world.epoch != epoch:
            epoch, number = world.epoch, 0
            node.record_view(world)


def _run_member(node, loop, name, store):
    slots, settings = _WORLDS[name]
    if node.uses_cuda and name in _GIVEN_A_DEVICE:
        settings = settings | {"device": node.device}
    while not node.over:
        world = node.join(name, store, len(slots), **settings)
        with node.membership(world):
            _work(node, loop, world, len(slots))


def _wrong_secret(node, store):
    join_with_a_wrong_secret(node, "a", store, 3)


def _second_rank_0(node, store):
    with refused(node, "a name in use", mw.JoinError, "earlier world of this name"):
        mw.create_world("a", 0, 2, store, **OPTIONS | {"join_timeout": 1}).destroy()


def _other_settings_and_calls(node, store):
    """The newcomer is admitted, as only rank 0's settings count. Its first call then differs."""
    settings = {"min_size": 3, "arbiter": "majority", "transport": "tcp"}
    with node.observe(mw.join_world("a", store, **OPTIONS | settings)) as world:
        while True:
            with contextlib.suppress(mw.BrokenWorldError):
                with refused(node, "another call", mw.BrokenWorldError, r"float32\[5\]"):
                    dist.all_reduce(torch.ones(5), group=world.group)
                return
            world.regroup()
            node.record_view(world)


MISTAKES = _wrong_secret, _second_rank_0, _other_settings_and_calls


def programs(store):
    def program_for(names):
        def run(node):
            for loop, name in enumerate(names):
                node.spawn(_run_member, node, loop, name, store)
            node.wait()

        return run, len(names)

    return [
        program_for([name for name in _WORLDS if slot in _WORLDS[name][0]]) for slot in range(5)
    ]
