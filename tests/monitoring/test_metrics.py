"""`multiworld.metrics.Collector`."""

import itertools
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import multiworld as mw
from multiworld.metrics import Collector
from multiworld.training import Replicas

from harness import Flags, die, free_address, results, run_script, until


def scrape():
    """Goes through the text format. A key is a sample's name, followed by its labels' values."""
    import prometheus_client
    from prometheus_client.parser import text_string_to_metric_families

    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    families = text_string_to_metric_families(prometheus_client.generate_latest(registry).decode())
    return {
        (each.name.removeprefix("multiworld_"), *(each.labels[k] for k in sorted(each.labels))): (
            each.value
        )
        for family in families
        for each in family.samples
    }


def test_every_world_is_there_until_it_is_destroyed_and_text_stays_text(cluster):
    name, label = 'a"} 1\nb\\', 'x"\\n{é}'

    def main():
        world = mw.create_world(name, 0, 1, dist.HashStore(), label=label)
        mw.create_world("fake", 3, 9, None, transport="fake").abort()
        dist.barrier(world.group)
        before = scrape()
        world.destroy()
        return before, scrape()

    before, after = cluster.start(main).result()
    assert before["member_info", label, name] == before["collectives_total", name] == 1
    assert [before[key, "fake"] for key in ("rank", "size", "epoch", "broken")] == [3, 9, 0, 1]
    assert (before["broken", name], ("training_step", name) in before) == (0, False)
    assert {key[-1] for key in after} == {"fake"}


def test_counters_never_go_back_while_the_world_regroups(cluster):
    address, reduced = free_address(), Flags(3)

    def main(rank):
        world = mw.create_world("w", rank, 3, address, label=f"m{rank}")
        scrapes, stop = [], threading.Event()

        def keep_scraping():
            while not stop.wait(0.005):
                scrapes.append(scrape())

        scraper = threading.Thread(target=keep_scraping, daemon=True)
        if rank == 0:
            scraper.start()
        has_waited = torch.tensor([False])
        while not has_waited:
            time.sleep(0.02 if rank == 2 else 0)
            has_waited[0] = rank == 0 and world.stats()["waited_for"].get(2, 0) > 0.01
            dist.all_reduce(has_waited, dist.ReduceOp.MAX, group=world.group)
        reduced.barrier(rank)
        if rank == 1:
            die()
        called = 0
        for _ in range(5):
            until(lambda: world.error)
            called += world.stats()["collectives"]
            world.regroup()
            if rank == 0:
                dist.broadcast(torch.ones(9), group=world.group, group_src=1)
                world.abort()
            else:
                dist.broadcast(torch.ones(9), group=world.group, async_op=True, group_src=1)
        if rank == 2:
            return until(lambda: world.error) and None
        stop.set()
        scraper.join()
        return [*scrapes, scrape()], called + 1

    members = cluster.start_ranks(main, 3)
    (scrapes, called), _ = results(members[::2])
    for before, after in itertools.pairwise(scrapes):
        assert all(after[key] >= value for key, value in before.items() if "_total" in key[0])
    last = scrapes[-1]
    assert (last["collectives_total", "w"], last["epoch", "w"]) == (called, 5)
    assert last["received_bytes_total", "w"] > 5 * 36
    assert last["waited_seconds_total", "m2", "w"] > 0.01  # It has become rank 1.


def test_the_figures_of_replicas(cluster):
    def main(world):
        replicas = Replicas(world)
        for step in replicas.steps(5):
            replicas.commit(ok=step != 2)
        return scrape(), replicas.stats()

    for figures, stats in cluster.run_world(main, 2):
        counts = [figures[f"training_{key}_total", "test"] for key in ("steps", "skips", "drops")]
        assert (counts, figures["training_step", "test"]) == ([4, 1, 0], 5)
        assert figures["training_lost_seconds_total", "test"] == stats["seconds_lost"]
        assert figures["training_slowest_info", stats["slowest"], "test"] == 1


def test_the_error_without_the_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match=r'needs prometheus_client: .*install "\.\[metrics\]"'):
        Collector()


def test_nothing_is_loaded_before_it_is_needed():
    source = """if True:
        import sys, multiworld
        assert "multiworld.metrics" not in sys.modules
        multiworld.metrics.Collector
        assert not {"prometheus_client", "multiworld.training"} & sys.modules.keys()
    """
    outcome = run_script(source)
    assert outcome.returncode == 0, outcome.stderr
