"""The job that the files in this folder start: each rank counts the members, once a step.

It takes its rank, the size and the store from torchrun's variables, or from those of Slurm or Open
MPI with MASTER_ADDR and MASTER_PORT. If a rank dies, the others go on without it, provided that
they are a majority, or half of the ranks including rank 0.
"""

import argparse
import time

import torch
import torch.distributed as dist

import multiworld as mw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps

    with mw.create_world("job", None, None, "env://") as world:
        done = 0
        while done < steps:
            # A failure may leave members one step apart, so they also agree on the furthest.
            count, furthest = torch.tensor(1), torch.tensor(done)
            try:
                dist.all_reduce(count, group=world.group)
                dist.all_reduce(furthest, dist.ReduceOp.MAX, group=world.group)
            except mw.BrokenWorldError:  # The log names the culprit.
                world.regroup()
                continue
            done = int(furthest) + 1
            print(f"step {done}: rank {world.rank} counts {count} members", flush=True)
            time.sleep(0.1)


if __name__ == "__main__":
    main()
