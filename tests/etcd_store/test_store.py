"""An "etcd://" address on a healthy cluster: as a store, and wherever a store is taken."""

import asyncio
import contextlib
import gc
import http.server
import io
import json
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import status
from multiworld.serving import Client, serve

from etcd_store.servers import address_of
from harness import HANG_TIMEOUT, Flags, free_address, free_port, results, run_script, until


def total(group, value=1):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


@pytest.mark.parametrize("through_cpp", [False, True], ids=["direct", "PrefixStore"])
def test_random_calls_give_what_a_tcp_store_gives(cluster, address, through_cpp):
    def main():
        stores = [mw.connect_store(each) for each in (address, reference)]
        if through_cpp:
            stores = [dist.PrefixStore("p", each) for each in stores]
        pick = random.Random(0).choice
        keys, values = ["a", "a/b", "é"], [b"", b"\0\xff", "text"]
        for _ in range(120):
            key = pick(keys)
            method, *arguments = pick(
                [
                    ("set", key, pick(values)),
                    ("compare_set", key, pick(values), pick(values)),
                    ("append", key, pick(values)),
                    ("delete_key", pick([key, "count"])),
                    ("add", "count", pick([-3, 0, 2**40])),
                    ("check", [key, pick(keys)]),
                    ("get", key) if stores[1].check([key]) else ("check", [key]),
                ]
            )
            ours, theirs = (getattr(each, method)(*arguments) for each in stores)
            assert ours == theirs, (method, arguments)
        ours, theirs = (mw.connect_store(each).list_keys() for each in (address, reference))
        assert ours == sorted(key for key in theirs if not key.startswith("init/"))
        assert mw.connect_store(address).num_keys() == len(ours) > 0

    reference = cluster.start_store()
    cluster.start(main).result()


def test_threads_and_forked_children_share_a_counter(cluster, address):
    def count(store):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda _: store.add("n", 1), range(10)))

    def main():
        store = mw.connect_store(address)  # The children inherit its open connection.
        children = [cluster.start(count, store) for _ in range(2)]
        return sorted(each for part in (count(store), *results(children)) for each in part)

    assert cluster.start(main).result() == list(range(1, 31))


def test_waits_prefixes_and_the_size_limit(cluster, address):
    def main():
        store, neighbour = mw.connect_store(address), mw.connect_store(address + "2")
        neighbour.set("key", "other")
        with pytest.raises(dist.DistStoreError, match="Timeout waiting for key 'key'"):
            store.wait(["key"], timedelta(milliseconds=50))
        assert store.list_keys() == []
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(store.get, "key")
            mw.connect_store(f" {address.replace('etcd', 'ETCD', 1)}/ ").set("key", b"x" * 2**20)
            assert waiting.result() == b"x" * 2**20
        for size in 1600_000, 2200_000:  # Etcd and its gRPC server each have a limit.
            with pytest.raises(dist.DistStoreError, match="--max-request-bytes"):
                store.set("large", b"x" * size)
        assert store.list_keys() == ["key"]

    cluster.start(main).result()


def test_a_world_forms_admits_a_newcomer_is_listed_and_removes_its_key(cluster, address):
    formed, listed, keys_gone = Flags(2), Flags(), Flags()

    def worlds():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status.show(address, as_json=True)
        return json.loads(output.getvalue())

    def member(rank):
        if rank == 2:
            world = mw.join_world("w", address)
        else:
            world = mw.create_world("w", rank, 2, address)
            assert total(world.mesh("cpu", (1, 2), ("a", "b")).get_group("b")) == 2
            formed.set(rank)
            listed.wait()
            until(lambda: world.waiting)
            world.regroup()
        with world:
            result = total(world.group, 10**world.rank)
        keys_gone.wait()
        return result

    members = cluster.start_ranks(member, 2)
    formed.wait()

    def formed_world():
        return [each for each in worlds() if (each["name"], each["state"]) == ("w", "formed")]

    (world,) = cluster.start(until, formed_world).result()
    assert (world["arbiter"], len(world["members"])) == ("store", 2)
    members.append(cluster.start(member, 2))
    listed.set()
    cluster.start(until, lambda: worlds() == []).result()
    keys_gone.set()
    assert results(members) == [111] * 3


@pytest.mark.parametrize("backend", ["multiworld", "gloo"])
def test_torch_makes_groups_on_it(cluster, address, backend):
    def main(rank):
        dist.init_process_group(backend, store=mw.connect_store(address), rank=rank, world_size=2)
        gc.collect()  # Only torch's C++ refers to the store now.
        group = dist.new_group()
        result = total(group, 10**rank)
        done.barrier(rank)
        return result

    done = Flags(2)
    assert cluster.run_ranks(main, 2) == [11, 11]


def test_a_pipeline_serves(cluster, address):
    async def call():
        async with Client("p", address, timeout=HANG_TIMEOUT) as client:
            return await client.call(20)

    cluster.start(serve, "p", lambda number: number + 1, address)
    assert cluster.start(lambda: asyncio.run(call())).result() == 21


EXITS = """
import sys, threading, torch.distributed as dist, multiworld as mw

mw.create_world("other", 0, 1, dist.HashStore())
assert not {"multiworld._etcd", "etcd3gw"} & sys.modules.keys()
mw.create_world("left at exit", 0, 1, sys.argv[1])
threading.Thread(target=mw.create_world, args=("joining", 0, 2, sys.argv[1]), daemon=True).start()
mw.connect_store(sys.argv[1]).wait(["multiworld/world/joining"])
"""


def test_it_is_loaded_on_demand_and_python_exits_while_it_is_in_use(address):
    nowhere = f"http://{free_address()}"
    process = run_script(EXITS, address, env={"http_proxy": nowhere, "no_proxy": ""})
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr


def test_a_member_that_is_down_is_passed_over(cluster, etcd, prefix):
    endpoints = [f"127.0.0.1:{free_port()}", etcd.endpoints[0]]

    def main():
        del os.environ["MULTIWORLD_SOCKET_IFNAME"]
        return mw.create_world("w", 0, 1, address_of(endpoints, prefix)).size

    assert cluster.start(main).result() == 1


def test_without_the_extra_the_error_names_it(cluster):
    def main():
        sys.modules["etcd3gw"] = None
        with pytest.raises(ImportError, match=r'needs etcd3gw: .*install "\.\[etcd\]"'):
            mw.create_world("w", 0, 1, f"etcd://{free_address()}/job")

    cluster.start(main).result()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("etcd://127.0.0.1:1", "with a prefix"),
        ("etcd://127.0.0.1:1//", "with a prefix"),
        ("etcd://127.0.0.1/job", "with host:port, not '127.0.0.1'"),
        ("etcd://127.0.0.1:1,/job", "with host:port, not ''"),
        ("etcd://127.0.0.1#:1/job", "name or IP address, not '127.0.0.1#'"),
        ("etcd://127.0.0.1:70000/job", "port must be 1 to 65535"),
        ("etcd://me:hunter2@127.0.0.1:1/job", "ETCDCTL_PASSWORD"),
        ("etcd://me:hunter2/x@127.0.0.1:1/job", "ETCDCTL_PASSWORD"),
        ("etcd://127.0.0.1:1/job?password=hunter2", "ETCDCTL_PASSWORD"),
        ("etcds://me:hunter2@127.0.0.1:1/job", "not 'etcds://...@127.0.0.1:1/job'"),
        ("me:hunter2@127.0.0.1:1/job", "not '...@127.0.0.1:1/job'"),
        ("https://127.0.0.1:1/job?password=hunter2", "not 'https://127.0.0.1:1/job?...'"),
    ],
)
def test_a_bad_address_is_refused_without_its_password(address, message):
    with pytest.raises(ValueError, match="must be") as caught:
        mw.connect_store(address)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_password_that_etcd_does_not_need_is_ignored(cluster, address, monkeypatch):
    monkeypatch.setenv("ETCDCTL_USER", "me:hunter2")
    assert cluster.start(lambda: mw.connect_store(address).add("n", 2)).result() == 2


@pytest.mark.parametrize("code", [200, 307, 404])
def test_a_server_that_is_not_etcd_is_named_and_not_quoted(cluster, monkeypatch, code):
    pytest.importorskip("etcd3gw")
    monkeypatch.setenv("ETCDCTL_USER", "me:hunter2")

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

    def main():
        server = http.server.HTTPServer(("127.0.0.1", 0), Echo)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(mw.JoinError, match="it is not the JSON gateway of etcd") as caught:
            mw.create_world("w", 0, 1, f"etcd://127.0.0.1:{server.server_port}/job")
        return str(caught.value)

    assert "hunter2" not in cluster.start(main).result()
