"""For `multiworld run`. Rank 0 dies once, and the others wait for its replacement."""

import sys
from pathlib import Path

from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import CSVLogger

from multiworld.integrations.lightning import ElasticStrategy

from harness import die, until
from integrations.lightning_runs import SIZE, Module, loader, trainer_with, world_of_run

folder = Path(sys.argv[1])


class Prepared(Module):
    def prepare_data(self):
        (folder / "samples").write_text("20")

    def train_dataloader(self):
        return loader(int((folder / "samples").read_text()))


def at(_, module):
    world = world_of_run()
    if (module.global_step, module.global_rank, world.epoch) == (2, 0, 0):
        die()
    # The survivors may repeat step 2 under their old ranks, so the new rank 0 waits a step later.
    if (module.global_step, module.global_rank) == (3, 0):
        until(lambda: world.size + world.waiting == SIZE)


trainer = trainer_with(
    ElasticStrategy(),
    max_epochs=2,
    logger=CSVLogger(folder),
    log_every_n_steps=1,
    callbacks=RichProgressBar(),
    enable_checkpointing=True,
    enable_progress_bar=True,
)
trainer.fit(Prepared(at))
print("finished step", trainer.global_step)
