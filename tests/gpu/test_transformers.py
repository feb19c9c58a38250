"""`ElasticTrainer` on GPUs, in the environment that `multiworld run` gives a replica."""

import os

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from transformers import Trainer

from multiworld.integrations.transformers import ElasticTrainer

from harness import free_port
from integrations.trainer_runs import (
    Faults,
    build,
    describe_world,
    like,
    outcome,
    sentences,
    survivors,
)


@pytest.mark.parametrize("fp16", [False, True], ids=["float32", "float16 with a scaler"])
def test_a_run_with_a_kill_and_a_join_ends_like_the_stock_run(gpus, cluster, tmp_path, fp16):
    settings = {"use_cpu": False, "fp16": fp16, "max_steps": 4, "max_grad_norm": 1.0}
    settings |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_train_batch_size": 3}
    store, faults = cluster.start_store(), Faults(kill_in=1, join_after=2)
    ports = [free_port() for _ in range(4)]

    def main(kind, index, device, **changes):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[index]), WORLD_SIZE="1")
        os.environ.update(RANK="0", LOCAL_RANK=str(device.index))
        describe_world(store, size=2)
        callbacks = [faults] if kind is ElasticTrainer else []
        parts = {"eval_dataset": sentences(5), "callbacks": callbacks}
        trainer = build(kind, tmp_path, settings | changes, **parts)
        trainer.train()
        assert trainer.model.device == device
        scaler = trainer.accelerator.scaler
        assert (scaler is not None) == fp16
        return outcome(trainer) | (scaler.state_dict() if scaler else {})

    (expected,) = gpus.run_ranks(
        lambda _, device: main(Trainer, 3, device, per_device_train_batch_size=6), 1, 180
    )

    def replica(index, device):
        if index == 2:
            faults.wait_until_wanted()
        return main(ElasticTrainer, index, device)

    replicas = survivors(gpus.start_ranks(replica, 3))
    assert replicas == [like(expected, "total_flos", tolerance=5e-3 if fp16 else 2e-4)] * 2
