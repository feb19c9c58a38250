"""Names, firewalls and jobs for the tests of addresses."""

import logging
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld._cli import store as store_command
from multiworld._extension import C

from harness import HANG_TIMEOUT, until

needs_nft = pytest.mark.skipif(shutil.which("nft") is None, reason="nftables is not installed")


def set_rules(site, host, hook, rules, kind="filter"):
    """Adds a chain of nftables rules to a host."""
    table = (
        f"table inet test {{ chain {hook} {{ type {kind} hook {hook} priority 0; {rules}; }}; }}"
    )
    subprocess.run(["nft", table], preexec_fn=site.hosts[host].enter, check=True)


def turn_on(site, host, setting):
    """Turns on one of a host's settings under /proc/sys/net."""
    site.start(host, Path("/proc/sys/net", setting).write_text, "1").result()


def close_ports(site, host, *, but="1", verdict="drop"):
    """Has a host refuse connections from other hosts, except to the ports `but`."""
    allowed = f"iif lo accept; tcp dport {{ {but} }} accept"
    set_rules(site, host, "input", f"{allowed}; tcp flags & (syn | ack) == syn {verdict}")


def listening():
    """The addresses on which the caller's host listens."""
    table = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout
    return sorted(line.split()[3] for line in table.splitlines())


def name_hosts(site, segment=0):
    for host in site.hosts:
        host.add_names(*(f"{each.ip(segment)} node{each.index}" for each in site.hosts))


def serve_on_all_addresses(site, host):
    site.start(host, store_command.serve, "0.0.0.0:29400")
    site.start(host, until, lambda: C.store_answers("127.0.0.1", 29400)).result()


def collect_log(level=logging.WARNING):
    """Returns a list that receives the lines that multiworld logs from now on."""
    lines = []
    handler = logging.Handler(level)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("multiworld").addHandler(handler)
    logging.getLogger("multiworld").setLevel(level)
    return lines


def join(way, rank, size, address, **options):
    """Joins through `create_world`, `join_world` or a backend's name, and returns the group."""
    if way == "create_world":
        return mw.create_world("w", rank, size, address, **options).group
    if way == "join_world":
        return mw.join_world("w", address, initial_size=size, **options).group
    url = address if "://" in address else f"tcp://{address}"
    timeout = timedelta(seconds=HANG_TIMEOUT)
    dist.init_process_group(way, url, rank=rank, world_size=size, timeout=timeout)
    return dist.group.WORLD


def count_members(group):
    dist.all_reduce(total := torch.ones(1), group=group)
    return int(total)
