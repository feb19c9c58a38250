"""Random programs give the same results on multiworld, on Gloo and in plain arithmetic."""

import collections
import functools

import pytest
import torch.distributed as dist

import multiworld as mw

from differential.checker import Checker, seeds
from differential.operations import OPERATIONS
from harness import HANG_TIMEOUT, free_address

SEEDS = seeds(8)

pytestmark = pytest.mark.timeout(300 + 10 * len(SEEDS))


def run(cluster, size, chosen, prepare=lambda rank: None, **options):
    address = free_address()

    def main(rank):
        prepare(rank)
        dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=size)
        store = dist.distributed_c10d._get_default_store()
        with mw.create_world("test", rank, size, store, **options) as world:
            outcome = Checker(world, gloo=dist.group.WORLD).run(chosen)
            dist.barrier()
        return outcome

    outcomes = cluster.run_ranks(main, size, HANG_TIMEOUT + 10 * len(chosen))
    findings = [line for lines, _ in outcomes for line in lines]
    return findings, sum((counts for _, counts in outcomes), collections.Counter())


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "auto"), (3, "tcp"), (4, "auto")])
def test_random_programs(cluster, size, transport):
    findings, counts = run(cluster, size, SEEDS, transport=transport)
    print(dict(counts))
    assert not findings, "\n".join(findings[:20])
    if len(SEEDS) >= 8:
        assert all(counts[row] for row in (*OPERATIONS, "overlapping", "equal on Gloo"))


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [(0, 1, 1, 0), (0, 1, 0, 2)], ids=str)
def test_random_programs_on_several_hosts(cluster, pretend_host, hosts):
    findings, counts = run(cluster, len(hosts), SEEDS, lambda rank: pretend_host(hosts[rank]))
    assert not findings, "\n".join(findings[:20])
    if len(SEEDS) >= 8:
        assert all(counts[row] for row in OPERATIONS)


def change_an_input(call, output, tensor, *arguments, **kwargs):
    work = call(output, tensor, *arguments, **kwargs)
    tensor[:1].zero_()
    return work


def refuse_strides(call, output, tensor, *arguments, **kwargs):
    if not tensor.is_contiguous():
        raise ValueError("they overlap")
    return call(output, tensor, *arguments, **kwargs)


@pytest.mark.parametrize(
    ("plant", "finding"), [(change_an_input, "wrong result"), (refuse_strides, "needless refusal")]
)
def test_a_planted_bug_is_found(cluster, monkeypatch, plant, finding):
    monkeypatch.setattr(dist, "all_to_all_single", functools.partial(plant, dist.all_to_all_single))
    assert any(finding in line for line in run(cluster, 1, range(8))[0])
