"""Divides the tests into the suites that `pytest --suite=NAME` and the Makefile run.

Every test belongs to exactly one of "quick", "long" and "gpu". "version-bound" repeats some of the
first two with another torch or Python. Each entry below is a prefix of test ids, relative to this
folder. A test that no entry names, or that is marked slow, is in "long" unless it needs a GPU.
"""

from pathlib import Path
from typing import NamedTuple

import pytest

FOLDER = Path(__file__).resolve().parent


class Selection(NamedTuple):
    included: tuple[str, ...]
    excluded: tuple[str, ...] = ()

    def has(self, name):
        return name.startswith(self.included) and not name.startswith(self.excluded)

    def reaches(self, path):
        """Whether a file or folder may hold one of these tests."""
        return self.has(path) or any(entry.startswith(path) for entry in self.included)


# The main cases of every layer. `make test` has ten minutes on two cores, and building from a fresh
# clone takes about half of them.
QUICK = Selection(
    included=(
        "aio/",
        "clients/test_checkpoint.py",
        "clients/test_data_parallel.py",
        "clients/test_fake.py",
        "clients/test_frameworks.py::test_the_numbers",
        "clients/test_groups.py",
        "clients/test_meshes.py",
        "clients/test_run_ranks.py",
        "differential/",
        "docs/",
        "etcd_store/test_store.py",
        "faults/",
        "formats/",
        "guards/",
        "integrations/test_job.py",
        "integrations/test_lightning.py::test_a_run_that_loses_all",
        "integrations/test_transformers.py::test_a_lora_run",
        "launcher/",
        "monitoring/",
        "python/",
        "serving/",
        "training/shards/test_deaths.py::test_the_survivors_reshard",
        "training/shards/test_programs.py",
        "training/test_checkpoints.py",
        "training/test_diloco.py",
        "training/test_diloco_faults.py::test_a_death_loses",
        "training/test_healing.py",
        "training/test_hsdp.py::test_a_replica_rejoins",
        "training/test_misuse.py",
        "training/test_sampler.py",
        "training/test_steps.py",
        "training/test_stored.py",
        "weights/",
    ),
    excluded=(
        "faults/test_churn.py",
        "faults/test_dead_links.py",
        "faults/test_leaving.py",
        "faults/test_resources.py",
    ),
)

GPU = Selection(included=("gpu/", "virtual_gpu/"), excluded=("gpu/runner/",))

# The other tests exercise the core, which sees neither torch nor Python.
VERSION_BOUND = Selection(
    included=(
        "aio/",
        "clients/",
        "differential/",
        "faults/test_leaving.py",
        "faults/test_torch_hooks.py",
        "formats/test_stored_samples.py",
        "integrations/test_job.py",
        "nccl/test_doctor.py",
        "python/",
        "serving/test_calls.py",
        "training/",
        "weights/test_sharding.py",
    ),
    excluded=(
        # These vary only the core's settings, sizes or the moments of faults. Other tests in the
        # same folders make the same calls into torch.
        "python/test_cli.py::test_a_standalone_store_and_its_status",
        "python/test_collectives.py::test_every_collective_at_every_scale",
        "python/test_collectives.py::test_extra_memory_does_not_grow",
        "python/test_collectives.py::test_large_blocks_arrive_where_process_vm_readv_is_denied",
        "python/test_labels.py",
        "python/test_ports.py",
        "python/test_reductions.py::test_all_ranks_get_the_same_bits",
        "python/test_reductions.py::test_all_reduce_at_the_ends",
        "python/test_rendezvous.py::test_one_name_serves_a_hundred_generations",
        "python/test_transports.py",
        "training/shards/test_deaths.py::test_a_death",
        "training/shards/test_deaths.py::test_a_newcomer",
        "training/shards/test_deaths.py::test_a_whole_host",
        "training/shards/test_deaths.py::test_spares",
        "training/shards/test_deaths.py::test_the_error",
        "training/shards/test_deaths.py::test_the_run",
        "training/shards/test_deaths.py::test_two_copies",
        "training/shards/test_deaths.py::test_with_a_spare",
        "training/shards/test_memory.py::test_a_rank_needs",
        "training/shards/test_memory.py::test_steps_go_on",
        "training/shards/test_placement.py",
        "training/shards/test_unattended.py",
        "training/test_diloco_checkpoints.py",
        "training/test_diloco_differences.py",
        "training/test_diloco_faults.py",
        "training/test_hangs.py",
        "training/test_healing.py::test_a_large_state_needs_little_extra_memory",
        "training/test_hsdp.py::test_a_replica_rejoins_and_its_donor_dies",
        "training/test_hsdp.py::test_all_shards_agree_when_one_world_breaks",
        "training/test_hsdp.py::test_kills_freezes_and_joins",
        "training/test_hsdp.py::test_shards_that_are_admitted_apart",
        "training/test_skips.py",
        "training/test_steps.py::test_replicas_whose_vote_failed",
        "training/test_steps.py::test_survivors_give_the_same_answers",
        # CI's second torch runs their counterparts in the GPU suite.
        "clients/test_frameworks.py",
        "training/test_pipeline_recipes.py",
        "training/test_spares.py",
        "training/test_unattended.py",
    ),
)

SUITES = {
    "quick": QUICK,
    "long": Selection(included=("",), excluded=("gpu/engine/", "gpu/test_", "virtual_gpu/")),
    "gpu": GPU,
    "version-bound": VERSION_BOUND,
}


def belongs(suite, name, is_slow):
    if suite == "gpu":
        return GPU.has(name)
    if suite == "long":
        return not GPU.has(name) and not belongs("quick", name, is_slow)
    return SUITES[suite].has(name) and not is_slow


class Suite:
    """The plugin. It does not even import other suites' files, whose libraries may be missing."""

    def __init__(self, name):
        self._name = name

    def pytest_ignore_collect(self, collection_path):
        if not collection_path.is_relative_to(FOLDER) or collection_path == FOLDER:
            return None
        path = f"{collection_path.relative_to(FOLDER)}{'/' if collection_path.is_dir() else ''}"
        return None if SUITES[self._name].reaches(path) else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        chosen, others = [], []
        for item in items:
            name, is_slow = item.nodeid.removeprefix("tests/"), item.get_closest_marker("slow")
            (chosen if belongs(self._name, name, bool(is_slow)) else others).append(item)
        config.hook.pytest_deselected(items=others)
        items[:] = chosen
