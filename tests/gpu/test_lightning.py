"""Lightning's `ElasticStrategy` with a model on a GPU."""

import pytest

pytest.importorskip("lightning")

from lightning.pytorch import callbacks

from integrations.lightning_runs import (
    SIZE,
    Faults,
    Module,
    await_newcomer,
    close_to,
    elastic,
    kill,
    loader,
    outcome,
    run_stock,
    survivors,
    trainer_with,
)


class Remembering(Module):
    """It keeps tensors from the GPU and from the CPU, which must come back where they were."""

    def __init__(self, at):
        super().__init__(at)
        self.losses = []

    def validation_step(self, batch, batch_idx):
        loss, _, targets = self(batch)
        self.log("val_loss", loss, batch_size=len(targets), sync_dist=True)
        self.losses.append((loss, loss.cpu()))
        self.at("evaluation", self)

    def on_validation_epoch_end(self):
        assert {(a.device, b.device.type) for a, b in self.losses} == {(self.device, "cpu")}
        self.losses.clear()


def program(strategy, folder, at, **options):
    watchers = [
        callbacks.ModelCheckpoint(folder, monitor="val_loss"),
        callbacks.EarlyStopping("val_loss"),
    ]
    options |= {"callbacks": watchers, "enable_checkpointing": True, "gradient_clip_val": 0.4}
    trainer = trainer_with(strategy, max_epochs=2, accumulate_grad_batches=2, **options)
    # Stock Lightning rounds down the ranks' mean batch size, which would bias its `val_loss`. These
    # 12 sentences have 48 tokens, which three ranks divide evenly.
    trainer.fit(Remembering(at), loader(18), loader(12))
    return outcome(trainer) | {"best": watchers[0].best_model_score.item()}


def test_a_run_with_a_death_and_a_newcomer_ends_as_the_stock_one_on_cpus(gpus, cluster, tmp_path):
    store = cluster.start_store()
    faults = Faults(kill("evaluation", 2, 0), ("training", 2, 0, await_newcomer))

    def main(rank, device):
        if rank == SIZE:
            faults.wait_for(1)
        on_gpu = {"accelerator": "cuda", "devices": [device.index]}
        return program(elastic(store), tmp_path / "elastic", faults, **on_gpu)

    outcomes = survivors(gpus.start_ranks(main, SIZE + 1), killed=1)
    expected = run_stock(
        cluster,
        lambda strategy, **more: program(strategy, tmp_path / "stock", lambda *_: 0, **more),
    )
    assert len(outcomes) == SIZE
    for numbers in outcomes:
        assert numbers == close_to(expected, 1e-5)
