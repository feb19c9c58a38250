"""`multiworld bench` between two hosts that are a 10 ms round trip apart. Needs root.

python benchmarks/python/distance.py [--milliseconds 10] [flags of multiworld bench]

The hosts are network namespaces, joined by the switch that the tests use.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

DEFAULTS = ["--rivals", "gloo", "--sizes", "4,64K,1M,2M,16M"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--milliseconds", type=float, default=10, help="round-trip time")
    arguments, flags = parser.parse_known_args()
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    hosts = importlib.import_module("networks.hosts")

    # Use large frames, or the user-space switch would dominate the result.
    with hosts.Network(2, delay=arguments.milliseconds / 2e3, mtu=65000) as network:
        shared = {"MASTER_ADDR": network.hosts[0].ip(), "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        shared |= {"GLOO_SOCKET_IFNAME": "eth0", "MULTIWORLD_SOCKET_IFNAME": "eth0"}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "multiworld", "bench", *DEFAULTS, *flags],
                env={**os.environ, **shared, "RANK": str(rank)},
                preexec_fn=host.enter,
            )
            for rank, host in enumerate(network.hosts)
        ]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
