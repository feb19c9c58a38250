"""`mw.Channel`: sending and receiving payloads."""

import asyncio
import collections
import random
import resource
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import multiworld as mw
from multiworld._aio import endpoint
from multiworld._aio.launch_order import LaunchOrder
from multiworld._aio.peer_link import PeerLink, Tag
from multiworld._aio.service_channel import ServiceChannel
from multiworld._codec import payload

from aio.payloads import DTYPES, nested, random_payload, same
from harness import Flags, blame, die, memory, results, until

HEADER_FIELDS = struct.Struct("<H?I")
HEADER_SIZE = 512
HEADER_CAPACITY = HEADER_SIZE - HEADER_FIELDS.size


def owns_its_memory(tensor):
    storage = tensor.untyped_storage()
    return storage.nbytes() == tensor.nbytes and storage.resizable() and tensor.data_ptr() % 64 == 0


def on_channels(cluster, main, run=asyncio.run, **options):
    return cluster.start_world(lambda w: run(main(w, mw.Channel(w, 1 - w.rank))), 2, **options)


def test_random_payloads_cross_both_ways_at_once(cluster, run, transport):
    def payloads(rank):
        rng = random.Random(rank)
        return [random_payload(rng) for _ in range(300)] + [torch.arange(2**18), nested(64)]

    async def main(world, channel):
        sends = [asyncio.create_task(channel.send(each)) for each in payloads(world.rank)]
        receives = [asyncio.create_task(channel.recv()) for _ in sends]
        assert same(await asyncio.gather(*receives), payloads(1 - world.rank))
        await asyncio.gather(*sends)

    results(on_channels(cluster, main, run, transport=transport))


def test_subclasses_arrive_as_their_plain_types_beside_other_traffic(cluster):
    weights = torch.nn.Linear(2, 2, bias=False).requires_grad_()
    sent = [collections.OrderedDict(w=weights.weight), torch.Size([2]), np.int8(3), np.float32(1)]
    sent += [np.bool_(True), np.array(2.5), np.array(False)]

    async def main(world, channel):
        plain = torch.tensor([world.rank])
        if world.rank == 0:
            await channel.send(sent)
            dist.send(plain, group=world.group, group_dst=1)
            return
        dist.recv(plain, group=world.group, group_src=0)
        until(lambda: world.departed)
        assert same(
            await channel.recv(), [{"w": weights.weight.detach()}, (2,), 3, 1.0, True, 2.5, False]
        )
        with pytest.raises(mw.BrokenWorldError) as caught:
            await channel.recv()
        assert blame(caught.value) == ("left", (0,))

    results(on_channels(cluster, main))


def test_a_payload_that_fits_its_header_is_one_message_and_its_tensors_own_memory(cluster):
    def filled(size):
        odd = torch.arange(size).to(torch.uint8)  # It misaligns the tensors after it.
        return [odd, torch.tensor([size + 1j]).conj(), torch.empty(0, 2), torch.eye(2, 3).T]

    metadata, tensors = payload.encode(filled(0), 2**20)
    room = HEADER_CAPACITY - len(metadata) - sum(tensor.nbytes for tensor in tensors)
    sizes = [1, room, room + 1, 3]

    async def main(world, channel):
        messages, received = [], []
        for size in sizes:
            before = world.stats()["operations"]
            received.append(await (channel.recv() if world.rank else channel.send(filled(size))))
            messages.append(world.stats()["operations"] - before)
        if world.rank == 1:
            assert same(received, list(map(filled, sizes)))
            assert all(owns_its_memory(tensor) for each in received for tensor in each)
        return messages

    assert results(on_channels(cluster, main)) == [[1, 1, 4, 1]] * 2


def test_both_formats_of_a_small_payload_keep_their_bytes(cluster):
    sent = torch.tensor([1, 2], dtype=torch.uint8)
    metadata = struct.pack("<I?BB5sQ1sI", 1, False, 1, 5, b"uint8", 2, b"t", 0)
    inline = bytearray(b"\2\0\0\x19\0\0\0" + metadata + b"\1\2").ljust(512, b"\0")

    async def main(world, channel):
        link = PeerLink(world, world._core.epoch, 1 - world.rank)
        await channel.send(sent)
        await mw.wait(link.recv_bytes(Tag.HEADER, header := bytearray(HEADER_SIZE)))
        assert header == inline
        works = [link.send_bytes(Tag.HEADER, each) for each in (forge(1, 25, metadata), inline)]
        works += link.transfer(True, [sent])
        assert same([await channel.recv(), await channel.recv()], [sent, sent])
        await asyncio.gather(*map(mw.wait, works))

    results(on_channels(cluster, main))


def test_tensors_that_arrive_before_their_receive_are_like_any_others(cluster, transport):
    """They keep the buffers in which they have waited."""
    sent = [torch.arange(size).to(dtype) for size in (600, 2**15) for dtype in DTYPES]

    async def main(world, channel):
        if world.rank == 0:
            await channel.send(sent)
            return dist.send(torch.ones(1), group=world.group, group_dst=1)
        dist.recv(torch.ones(1), group=world.group, group_src=0)
        received = await channel.recv()
        assert all(map(owns_its_memory, received))
        received[0].resize_(2**20).resize_(600)
        received[1].share_memory_()
        received[2] = torch._lazy_clone(received[2])
        assert same(received, sent)
        return None

    results(on_channels(cluster, main, transport=transport))


def test_started_payloads_keep_their_order_and_leave_while_the_loop_is_blocked(cluster, transport):
    received = Flags()
    sent = [torch.full((size,), size) for size in (1, 2**16, 2**20, 3, 2**16)]

    async def main(world):
        channel = ServiceChannel(world, 1 - world.rank)
        if world.rank == 0:
            for each in sent:
                channel.start_send(each.clone())
            received.wait()
        else:
            got = []
            await channel.listen(lambda each: got.append(each) or len(got) < len(sent))
            assert same(got, sent)
            received.set()

    cluster.run_world(lambda world: asyncio.run(main(world)), 2, transport=transport)


def test_the_timeout_of_the_world_ends_a_receive(cluster):
    timed_out = Flags()

    async def main(world):
        channel = ServiceChannel(world, 1 - world.rank)
        channel.start_send(None)
        await channel.listen(lambda _: False)
        if world.rank == 1:
            return timed_out.wait()
        world.group.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(mw.BrokenWorldError) as caught:
            await channel.listen(pytest.fail)
        timed_out.set()
        return blame(caught.value)

    assert cluster.run_world(lambda world: asyncio.run(main(world)), 2)[0] == ("timeout", (1,))


def test_a_listener_that_is_cancelled_or_raises_loses_no_later_payload(cluster):
    cancelled = Flags()

    async def main(world):
        if world.rank == 0:
            cancelled.wait()
            for number in range(3):
                await mw.Channel(world, 1).send(number)
            return None
        channel, got = ServiceChannel(world, 0), []
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(channel.listen(pytest.fail), 0.01)
        cancelled.set()
        with pytest.raises(ZeroDivisionError):
            await channel.listen(lambda number: 1 / number)
        with pytest.raises(mw.BrokenWorldError) as caught:
            await channel.listen(lambda number: got.append(number) or True)
        return got, blame(caught.value)

    assert cluster.run_world(lambda w: asyncio.run(main(w)), 2)[1] == ([1, 2], ("left", (0,)))


def test_a_large_tensor_is_not_copied(cluster):
    size = 2**27

    async def main(world, channel):
        before = memory()
        if world.rank == 0:
            await channel.send({"big": torch.ones(size, dtype=torch.uint8)})
        else:
            assert (await channel.recv())["big"][-1] == 1
        assert memory("VmHWM") - before < 1.25 * size

    results(on_channels(cluster, main))


def test_cancelled_calls_lose_nothing_even_through_new_channels(cluster):
    def numbered(number):
        return number, bytes(number % 3 * 2**20), torch.full((number % 4 * 2**17,), number)

    async def main(world, channel):
        rng, timeouts = random.Random(0), 0
        for number in range(48):
            while True:
                channel = mw.Channel(world, 1 - world.rank)
                call = channel.recv() if world.rank else channel.send(numbered(number))
                try:
                    got = await asyncio.wait_for(call, rng.choice([1e-5, 3e-4, 2e-3]))
                except asyncio.TimeoutError:
                    timeouts += 1
                    if world.rank:
                        continue
                assert world.rank == 0 or same(got, numbered(number))
                break
        await mw.wait(dist.barrier(world.group, async_op=True))
        return timeouts

    assert min(results(on_channels(cluster, main))) > 0


def test_a_cancelled_receive_does_not_need_the_peer_to_stay(cluster):
    cancelled = Flags()

    async def main(world):
        if world.rank == 2:
            return cancelled.wait()
        if world.rank == 0:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(mw.Channel(world, 2).recv(), 0.05)
            cancelled.set()
        until(lambda: 2 in world.departed)
        channel = mw.Channel(world, 1 - world.rank)
        await channel.send(world.rank)
        return await channel.recv()

    assert cluster.run_world(lambda world: asyncio.run(main(world)), 3) == [1, 0, None]


def test_an_invalid_payload_is_rejected_before_anything_is_sent(cluster):
    cycle = []
    cycle.append(cycle)
    freed = torch.ones(4, 4)
    strided = freed.T[1:]
    freed.untyped_storage().resize_(8)
    invalid = [
        ({1}, TypeError, "cannot hold a set"),
        (np.ones(2), TypeError, "cannot hold a ndarray"),
        (torch.eye(2).to_sparse(), TypeError, "must be dense"),
        (torch.ones(1, device="meta"), ValueError, "not ones on meta"),
        (freed, ValueError, "needs 64 bytes of its storage, which has been resized to 8"),
        (strided, ValueError, "needs 64 bytes of its storage, which has been resized to 8"),
        (nested(64), ValueError, "levels of nesting: 65"),
        (cycle, ValueError, "levels of nesting"),
        ([None] * 2**20, ValueError, "too many values"),
        ([torch.ones(1)] * 2**14, ValueError, "too many tensors"),
        (torch.ones(1).expand(2**31), ValueError, "the limit is 8,589,934,592"),
    ]

    async def main(world, channel):
        for peer, kind in [(world.rank, ValueError), (2, ValueError), ("1", TypeError)]:
            with pytest.raises(kind, match="peer must be"):
                mw.Channel(world, peer)
        for value, kind, text in invalid:
            with pytest.raises(kind, match=text):
                await channel.send([torch.ones(1), value])
        await channel.send("fine")
        return await channel.recv()

    assert results(on_channels(cluster, main)) == ["fine", "fine"]


def forge(version, length, metadata=b""):
    fields = HEADER_FIELDS.pack(version, False, length)
    return bytearray(fields + metadata).ljust(HEADER_SIZE, b"\0")


def forge_inline(is_cuda, size):
    metadata = struct.pack("<I?BB5sQ1sI", 1, is_cuda, 1, 5, b"uint8", size, b"t", 0)
    return forge(2, len(metadata), metadata)


@pytest.mark.parametrize(
    ("forged", "reason"),
    [
        (None, "too many bytes: 4,0"),
        (forge(3, 1), "format 3"),
        (forge(1, 2**32 - 1), "bytes outside tensors"),
        (forge(1, 5), "corrupt"),
        (forge(2, 5), "corrupt"),
        (forge(2, HEADER_CAPACITY + 1), "bytes for its header"),
        (forge_inline(False, 2**40), "too many bytes"),
        (forge_inline(False, HEADER_CAPACITY), "lacks the data"),
        (forge_inline(True, 1), "lacks the data"),
    ],
)
def test_a_payload_that_cannot_be_accepted_breaks_the_world_with_the_reason(
    cluster, forged, reason
):
    async def exchange(world, channel):
        if world.rank == 1:
            channel = mw.Channel(world, 0, max_bytes=1000)
        elif forged:
            PeerLink(world, world._core.epoch, 1).send_bytes(Tag.HEADER, forged)
        else:
            await channel.send(torch.ones(1000))  # The refusal may come before its tensor is sent.
        await channel.recv()

    async def main(world, channel):
        with pytest.raises(mw.BrokenWorldError, match=f"refused a payload from rank 0.*{reason}"):
            await exchange(world, channel)

    results(on_channels(cluster, main))


def test_a_channel_follows_its_member_through_a_regroup(cluster):
    ready = Flags(3)

    async def main(world):
        rank = world.rank
        first, other = (mw.Channel(world, peer) if rank else None for peer in (0, 3 - rank))
        ready.barrier(rank)
        if rank == 0:
            die()
        with pytest.raises(mw.BrokenWorldError):
            await other.recv()
        world.regroup()
        with pytest.raises(mw.BrokenWorldError, match="regrouped without rank 0"):
            await first.send(None)
        await other.send(rank)
        return await other.recv()

    assert results(cluster.start_world(lambda world: asyncio.run(main(world)), 3)[1:]) == [2, 1]


def test_a_payload_that_a_regroup_cuts_in_half_takes_nothing_from_the_next_epoch(cluster):
    asked, sent = Flags(), Flags(2)

    async def main(world, channel):
        if world.rank == 1:
            receives = asyncio.gather(channel.recv(), channel.recv(), return_exceptions=True)
            await asyncio.sleep(0)
            asked.set()
        else:
            asked.wait()
            await channel.send(torch.ones(HEADER_SIZE))  # Too large to be one message.
        dist.barrier(world.group)
        sent.barrier(world.rank)
        world.abort()
        world.regroup()
        if world.rank == 0:
            return await channel.send(torch.tensor(2))
        assert [type(each) for each in await receives] == [mw.BrokenWorldError] * 2
        return (await channel.recv()).item()

    assert results(on_channels(cluster, main)) == [None, 2]


def test_a_channel_serves_one_loop_after_another_but_not_two_at_once(cluster):
    def main(world):
        channel = mw.Channel(world, 1 - world.rank)

        async def ask_twice():
            if world.rank == 1:
                for _ in range(2):
                    await channel.send(await channel.recv())
                return
            calls = channel.recv(), channel.recv(), channel.send("a"), channel.send("b")
            assert (await asyncio.gather(*calls))[:2] == ["a", "b"]

        async def use_from_a_second_loop():
            receive = asyncio.create_task(channel.recv())
            await asyncio.sleep(0)
            with pytest.raises(RuntimeError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, channel.recv())
            receive.cancel()

        for _ in range(2):
            asyncio.run(ask_twice())
        if world.rank == 0:
            asyncio.run(use_from_a_second_loop())
        dist.barrier(world.group)

    cluster.run_world(main, 2)


def test_the_result_of_a_functional_collective_is_sent_once_it_is_complete(cluster):
    async def main(world, channel):
        if world.rank == 1:
            await asyncio.sleep(0.05)
        await channel.send([functional.all_reduce(torch.ones(2, 2), "sum", world.group).T])
        return same(await channel.recv(), [torch.full((2, 2), 2.0)])

    assert results(on_channels(cluster, main)) == [True, True]


def test_a_tensor_that_its_sender_has_no_memory_to_pack_harms_nothing(cluster):
    async def main(world, channel):
        resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + 2**29, resource.RLIM_INFINITY))
        with pytest.raises(RuntimeError, match="allocate memory"):
            await channel.send(torch.ones(1).expand(2**30))
        await channel.send(torch.tensor([1j]).conj())
        return (await channel.recv()).item()

    assert results(on_channels(cluster, main)) == [-1j, -1j]


def test_a_send_from_a_signal_handler_that_interrupts_a_send_raises(cluster):
    async def main(world, channel):
        if world.rank == 1:
            return [await channel.recv() for _ in range(2)]
        check, refused = LaunchOrder.check_loop, []

        def handler(*_):
            with pytest.raises(RuntimeError, match="interrupted another"):
                channel.send("inner").send(None)
            refused.append(True)

        def interrupted(*arguments):
            signal.raise_signal(signal.SIGUSR1)
            return check(*arguments)

        signal.signal(signal.SIGUSR1, handler)
        LaunchOrder.check_loop = interrupted
        await channel.send("outer")
        LaunchOrder.check_loop = check
        await channel.send("next")
        return refused

    assert results(on_channels(cluster, main)) == [[True], ["outer", "next"]]


def test_payloads_that_loops_on_several_threads_send_do_not_interleave(cluster):
    async def send(channel, first):
        for number in range(first, first + 200):
            await channel.send((number, [torch.full((number % 2 * 99 + 1,), number)] * 3))

    async def main(world, channel):
        if world.rank == 0:
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(asyncio.run, [send(channel, 200 * n) for n in range(3)]))
            return await channel.recv()
        received = [await channel.recv() for _ in range(600)]
        await channel.send(0)
        return sum(tensor[-1].item() != number for number, each in received for tensor in each)

    assert results(on_channels(cluster, main)) == [0, 0]


def test_a_regroup_while_a_channel_finds_its_member_sends_nothing_to_another(cluster, monkeypatch):
    made = Flags(4)

    async def main(world):
        rank, init = world.rank, endpoint.Endpoint.__init__

        def regroup():
            until(lambda: world.departed)
            world.regroup()

        def regroup_first(*arguments):
            """Regroups as another thread might, just after the channel has read the peer's rank."""
            monkeypatch.setattr(endpoint.Endpoint, "__init__", init)
            regroup()
            init(*arguments)

        channel = mw.Channel(world, 2) if rank == 0 else None
        made.barrier(rank)
        world.abort()
        world.regroup()  # The channel must now look up its peer's rank again.
        if rank == 0:
            monkeypatch.setattr(endpoint.Endpoint, "__init__", regroup_first)
            await channel.send("for 2")
            await mw.Channel(world, 2).send("for 3")
        elif rank > 1:
            regroup()
            return await mw.Channel(world, 0).recv()
        return None

    assert cluster.run_world(lambda world: asyncio.run(main(world)), 4)[2:] == ["for 2", "for 3"]
