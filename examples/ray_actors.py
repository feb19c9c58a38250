"""Ray actors form a world. One is killed; the others learn who, and form a world with a new actor.

python examples/ray_actors.py
"""

import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist

import multiworld as mw

SIZE = 3


class Worker:
    def join(self, rank: int, store: str) -> None:
        self.world = mw.create_world("actors", rank, SIZE, store)

    def total(self) -> str:
        tensor = torch.tensor(self.world.rank + 1)
        try:
            dist.all_reduce(tensor, group=self.world.group)
        except mw.BrokenWorldError as error:
            self.world.destroy()  # Frees the name.
            return f"{error.cause}: {list(error.ranks)}"
        return f"sum {tensor.item()}"


def main() -> None:
    # Keep Ray on loopback, without usage reports. Ray reads both variables at import.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    ray.init(num_cpus=SIZE, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False)
    actor: Any = ray.remote(Worker)
    with tempfile.TemporaryDirectory() as folder:
        # Across machines, use "host:port" with the address of rank 0's node.
        store = f"file://{folder}/store"

        def form_and_sum(actors: list[Any]) -> None:
            ray.get([each.join.remote(rank, store) for rank, each in enumerate(actors)])
            print(ray.get([each.total.remote() for each in actors]))

        workers = [actor.remote() for _ in range(SIZE)]
        form_and_sum(workers)
        # Keep the handle: without it, Ray might stop the actor cleanly first.
        victim = workers.pop()
        ray.kill(victim)
        print(ray.get([worker.total.remote() for worker in workers]))
        form_and_sum([*workers, actor.remote()])
        ray.shutdown()


if __name__ == "__main__":
    main()
