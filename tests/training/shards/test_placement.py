import itertools
import random
from collections import Counter

from multiworld.training._shards.placement import (
    Census,
    Holding,
    place_mirrors,
    select_safest,
    select_source,
    take_census,
)


def layouts():
    rng = random.Random(0)
    for _ in range(300):
        size = rng.randint(1, 12)
        yield [rng.randrange(rng.randint(1, 4)) for _ in range(size)], rng.randint(1, 3), rng


def test_mirrors_lie_on_other_ranks_and_on_as_many_other_hosts_as_there_are():
    for hosts, copies, _ in layouts():
        for owner, holders in enumerate(place_mirrors(hosts, copies)):
            assert len(set(holders) - {owner}) == len(holders) == min(copies, len(hosts) - 1)
            others = {hosts[rank] for rank in holders} - {hosts[owner]}
            assert len(others) == min(copies, len(set(hosts)) - 1)


def test_a_rank_holds_one_mirror_unless_one_of_several_hosts_has_most_ranks():
    for hosts, _, _ in layouts():
        largest = max(Counter(hosts).values())
        if len(hosts) > 1 and (largest == len(hosts) or 2 * largest <= len(hosts)):
            assert sorted(itertools.chain(*place_mirrors(hosts, 1))) == list(range(len(hosts)))


def test_equal_hosts_share_the_mirrors_equally():
    for count, ranks, copies in itertools.product(range(1, 6), range(1, 6), range(1, 4)):
        hosts = [rank % count for rank in range(count * ranks)]
        loads = Counter(itertools.chain(*place_mirrors(hosts, copies)))
        assert set(loads.values()) <= {min(copies, len(hosts) - 1)}, (count, ranks, copies)


def test_ranks_that_leave_take_no_redundancy_with_them():
    for hosts, copies, rng in layouts():
        leaving = set(rng.sample(range(len(hosts)), rng.randrange(len(hosts))))
        for owner, holders in enumerate(place_mirrors(hosts, copies, leaving)):
            assert len({owner, *holders} - leaving) == min(copies + 1, len(hosts) - len(leaving))


def test_the_latest_whole_snapshot_is_loaded_and_the_safest_is_kept():
    old = [Holding((0, 1), 1, 3, [0, 1, 2])] * 2
    new = [Holding((0, 2), 2, 3, [0, 2]), Holding((0, 2), 2, 3, [1])]
    snapshots = take_census(list(zip(old, new, strict=True)))
    assert (select_source(snapshots).step, select_safest(snapshots).step) == (2, 1)
    snapshots = take_census([[old[0], new[0]], []])
    assert (select_source(snapshots).step, snapshots[0].lost) == (1, [1])
    assert select_source(take_census([[new[0]]])) is None


def test_of_equally_safe_snapshots_the_one_that_needs_no_newcomer_is_kept():
    later, earlier = Census((1, 0), 3, [[0, 1], [1], [2]]), Census((0, 3), 3, [[0]])
    assert select_safest([later, earlier], proven={0}) == earlier
    assert select_safest([later, earlier], proven={0, 1, 2}) == later
