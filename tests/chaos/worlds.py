"""Five processes in four overlapping worlds, which run every kind of operation on known data."""

import contextlib
import random
import time

import torch
import torch.distributed as dist

import multiworld as mw

from chaos.actor import OPTIONS, WrongResultError
from chaos.mistakes import join_with_a_wrong_secret, refused

# By name: the places of its processes, and its settings.
_WORLDS = {
    "a": ((0, 1, 2), {"arbiter": "store"}),
    "b": ((0, 2, 3, 4), {"arbiter": "majority"}),
    "c": ((1, 3, 4), {"arbiter": "store", "transport": "tcp"}),
    "d": ((0, 1), {"arbiter": "majority"}),
}
_GIVEN_A_DEVICE = "a", "c"  # The others take that of their first CUDA tensor.

_SMALL = 1, 7, 300, 9000
_LARGE = 2**18, 2**18 + 13, 3 * 2**18  # Elements of four bytes, so from 1 MiB.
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


def _pass_on(world, mine, theirs, scratch):
    if world.size == 1:
        return mine, theirs[0]
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sent = dist.isend(mine, group=world.group, group_dst=after)
    try:
        dist.recv(out := scratch(len(mine)), group=world.group, group_src=before)
    finally:
        sent.wait()
    return out, theirs[before]


def _pass_on_in_a_batch(world, mine, theirs, scratch):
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
        return _pass_on(world, mine, theirs, scratch)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return receive.tensor, theirs[before]


_OPERATIONS = _all_reduce, _broadcast, _all_gather, _reduce_scatter, _all_to_all, _pass_on
# Over NCCL a batch uses the world's communicator, and a single transfer that of its pair.
_CUDA_OPERATIONS = *_OPERATIONS, _pass_on_in_a_batch


def _operate(actor, lane, world, number, large):
    """The data differs by member, epoch and round, so nothing stale can pass for it."""
    members = world.members
    chance = random.Random(hash((members, world.epoch, number)))
    operation = chance.choice(_CUDA_OPERATIONS if actor.uses_cuda else _OPERATIONS)
    count = chance.choice(_LARGE if large else _SMALL)
    if operation in (_reduce_scatter, _all_to_all):
        count *= len(members)
    theirs = [_DATA.narrow(0, chance.randrange(_OFFSETS), count) for _ in members]
    mine = theirs[world.rank].to(actor.device, copy=True)
    try:
        actor.board.busy |= large
        got, expected = operation(world, mine, theirs, lambda n: mine.new_full((n,), -1))
        if got is not mine:
            mine.fill_(-2)  # A peer that read it after its operation had ended would get this.
        if actor.uses_cuda:
            world.synchronize()
        if not torch.equal(got.cpu(), expected):
            raise WrongResultError(f"{operation.__name__} of {count} elements in {world!r}")
    except mw.BrokenWorldError:
        actor.board.cut_short[lane] += large
        raise
    finally:
        mine.fill_(-2)


def _call_wrongly(actor, world):
    """Only this member makes these calls, so its peers fall out of step if one has any effect."""
    with refused(actor, "a meaningless reduction", TypeError, "BAND"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND, world.group)
    with refused(actor, "an output that is too long", ValueError, "all_gather|output"):
        dist.all_gather_into_tensor(torch.ones(99), torch.ones(2), world.group)


def _work(actor, lane, world, size):
    epoch, number = world.epoch, 0
    while not actor.over:
        began = time.monotonic()
        try:
            news = torch.tensor([world.waiting, actor.should_hurry])
            dist.all_reduce(news, dist.ReduceOp.MAX, world.group)
            waiting, large = news.tolist()
            if not waiting:
                if actor.makes_bad_requests and number % 16 == world.rank:
                    _call_wrongly(actor, world)
                _operate(actor, lane, world, number := number + 1, bool(large))
                actor.succeeded(lane, began, whole=world.size == size, large=large)
                time.sleep(0 if large else 0.04)
                continue
        except mw.BrokenWorldError:
            if actor.over:
                return
        world.regroup()
        if world.epoch != epoch:
            epoch, number = world.epoch, 0
            actor.note_view(world)


def _stay(actor, lane, name, store):
    places, settings = _WORLDS[name]
    if actor.uses_cuda and name in _GIVEN_A_DEVICE:
        settings = settings | {"device": actor.device}
    while not actor.over:
        world = actor.join(name, store, len(places), **settings)
        with actor.staying_in(world):
            _work(actor, lane, world, len(places))


def _wrong_secret(actor, store):
    join_with_a_wrong_secret(actor, "a", store, 3)


def _second_founder(actor, store):
    with refused(actor, "a name in use", mw.JoinError, "earlier world of this name"):
        mw.create_world("a", 0, 2, store, **OPTIONS | {"join_timeout": 1}).destroy()


def _other_settings_and_calls(actor, store):
    """It is admitted, since only the founder's settings count. Then its first call differs."""
    settings = {"min_size": 3, "arbiter": "majority", "transport": "tcp"}
    with actor.observe(mw.join_world("a", store, **OPTIONS | settings)) as world:
        while True:
            with contextlib.suppress(mw.BrokenWorldError):
                with refused(actor, "another call", mw.BrokenWorldError, r"float32\[5\]"):
                    dist.all_reduce(torch.ones(5), group=world.group)
                return
            world.regroup()
            actor.note_view(world)


MISTAKES = _wrong_secret, _second_founder, _other_settings_and_calls


def parts(store):
    def part(names):
        def play(actor):
            for lane, name in enumerate(names):
                actor.beside(_stay, actor, lane, name, store)
            actor.wait()

        return play, len(names)

    return [part([name for name in _WORLDS if place in _WORLDS[name][0]]) for place in range(5)]
