"""What a replica's processes find in their environment, and the stores that it names."""

import os
import socket

import torch.distributed as dist

from multiworld._launcher.arguments import Job

LOOPBACK = "127.0.0.1"


def serve_on_loopback() -> dist.TCPStore:
    """The store serves until it is dropped. Torch's own socket would listen on every address."""
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def label_of(job: Job, slot: int, start: int) -> str:
    """Names a replica. `start` counts its slot's replicas, from 0."""
    return f"{job.name}-r{slot}.{start}"


def environment_of(
    job: Job, store: str, slot: int, start: int, rank: int, master_port: int
) -> dict[str, str]:
    """To torch, a replica is a job of one node, whose agent serves a store at `master_port`."""
    size, label = job.procs_per_replica, label_of(job, slot, start)
    of_join = {"STORE": store, "INITIAL_SIZE": job.initial_size, "MAX_SIZE": job.max_size}
    variables: dict[str, object] = {
        **{f"MULTIWORLD_{name}": value for name, value in of_join.items()},
        "MULTIWORLD_LABEL": f"{label}-s{rank}" if size > 1 else label,
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_RANK": slot * size + rank,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": master_port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": start,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
    }
    # As with torchrun, so that the processes do not each start a thread for every core.
    defaults = {"OMP_NUM_THREADS": 1} if (job.replicas + job.spares) * size > 1 else {}
    merged: dict[str, object] = {**defaults, **os.environ, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}
