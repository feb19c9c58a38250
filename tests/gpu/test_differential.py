"""The random programs of tests/differential with CUDA tensors, against the plain reference."""

import pytest

from differential.checker import Checker, seeds
from harness import HANG_TIMEOUT

SEEDS = seeds(8)


@pytest.mark.timeout(300 + 20 * len(SEEDS))
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "host"), (3, "auto")])
def test_random_programs(gpus, size, transport):
    def main(world, device):
        # NCCL has no bitwise reductions.
        findings, _ = Checker(world, device).run(SEEDS, bitwise=transport == "host")
        world.synchronize()
        return findings

    outcomes = gpus.run_world(main, size, HANG_TIMEOUT + 20 * len(SEEDS), transport=transport)
    findings = [line for lines in outcomes for line in lines]
    assert not findings, "\n".join(findings[:20])
