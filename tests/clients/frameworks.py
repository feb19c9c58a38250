"""One small job, written for each stock framework, in which only the backend's name varies.

A job returns its model, and a function that trains for one more epoch. That function returns a
figure which the framework has reduced over the ranks.
"""

import collections
import importlib.util
import os

import pytest
import torch
import torch._dynamo  # Optimizers need it. Importing it here saves time in every forked rank.
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import multiworld as mw

SAMPLES, BATCH_SIZE, LEARNING_RATE = 24, 2, 0.1


class Samples(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        inputs = torch.randn(6, generator=torch.Generator().manual_seed(int(index)))
        return {"inputs": inputs, "labels": inputs[:2].sin(), "numbers": index}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
        self.trained_on = []

    def forward(self, inputs, labels, numbers):
        self.trained_on += numbers.tolist() if self.training else []
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)


def make_loader():
    return DataLoader(Samples(), BATCH_SIZE)


def trainer(backend, device, folder, **options):
    from transformers import Trainer, TrainingArguments

    if not options:
        dist.init_process_group(backend)
    arguments = TrainingArguments(
        str(folder),
        use_cpu=device.type == "cpu",
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    model = Model().to(device)
    optimizers = make_optimizer(model), None
    job = Trainer(model, arguments, train_dataset=Samples(), optimizers=optimizers)
    return model, lambda: job.train().training_loss + job.evaluate(Samples())["eval_loss"]


def accelerate(backend, device, folder):
    from accelerate import Accelerator

    dist.init_process_group(backend)
    accelerator, model = Accelerator(cpu=device.type == "cpu"), Model()
    wrapped, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader())

    def train():
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(loss := wrapped(**batch)["loss"])
            optimizer.step()
        return accelerator.gather(loss.detach()).sum().item()

    return model, train


def _as_one_node_per_rank(device):
    """Lightning refuses to list a GPU twice for one node, and the ranks may have to share one."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"])
    devices = 1 if device.type == "cpu" else [device.index]
    nodes = int(os.environ["WORLD_SIZE"])
    return {"accelerator": device.type, "devices": devices, "num_nodes": nodes}


def _wait_for_ddp(device):
    """Lightning makes DDP on a stream that it never waits for, which is a race on any backend."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def lightning(backend, device, folder):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Module(LightningModule):
        def on_train_start(self):
            _wait_for_ddp(device)

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self)

    module = Module()
    module.model = Model()
    job = Trainer(
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=0,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **_as_one_node_per_rank(device),
    )

    def train():
        job.fit_loop.max_epochs += 1
        job.fit(module, make_loader())
        return job.callback_metrics["loss"].item()

    return module.model, train


def fabric(backend, device, folder):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    job = Fabric(
        strategy=DDPStrategy(process_group_backend=backend), **_as_one_node_per_rank(device)
    )
    job.launch()
    wrapped, optimizer = job.setup(model := Model(), make_optimizer(model))
    _wait_for_ddp(device)
    loader = job.setup_dataloaders(make_loader())

    def train():
        for batch in loader:
            optimizer.zero_grad()
            job.backward(loss := wrapped(**batch)["loss"])
            optimizer.step()
        return job.all_reduce(loss.detach()).item() + job.all_reduce(job.global_rank**2).item()

    return model, train


def deepspeed(backend, device, folder, stage=2):
    import deepspeed

    # Otherwise DeepSpeed spends a minute compiling an all_reduce that only its inference uses.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    deepspeed.init_distributed(backend)
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 64)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
    engine, _, loader, _ = deepspeed.initialize(
        model=(model := Model()),
        optimizer=make_optimizer(model),
        training_data=Samples(),
        config={
            "train_micro_batch_size_per_gpu": BATCH_SIZE,
            "gradient_clipping": 1.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
        },
    )
    loader.num_local_io_workers = 0

    def train():
        for batch in loader:
            engine.backward(engine(**{key: batch[key].to(device) for key in batch})["loss"])
            engine.step()
        return float(engine.get_global_grad_norm())

    return model, train


def preload_deepspeed():
    """accelerate imports DeepSpeed wherever it is installed, so this saves each rank that time.

    With a GPU it does nothing: the import may initialise CUDA, and binds all ranks to that device.
    """
    if importlib.util.find_spec("deepspeed") and not torch.cuda.device_count():
        importlib.import_module("deepspeed")


def job_named(name):
    """Imports the job's library here, which is faster than in every forked rank."""
    module = {"trainer": "transformers.trainer", "fabric": "lightning"}.get(name, name)
    pytest.importorskip(module)
    preload_deepspeed()
    if name == "deepspeed":
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    return globals()[name]


def weights_of(model):
    if not hasattr(next(model.parameters()), "ds_id"):
        return [each.tolist() for each in model.parameters()]
    from deepspeed.utils import safe_get_full_fp32_param  # ZeRO's stage 3 has sharded them.

    return [safe_get_full_fp32_param(each).tolist() for each in model.parameters()]


def as_under_torchrun(port, rank, size, device):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(LOCAL_RANK=str(rank if device.type == "cpu" else device.index))
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(DS_ACCELERATOR=device.type)


def train_one_epoch(job, backend, port, rank, size, device, folder, **options):
    """Returns what must not depend on the backend or the device."""
    as_under_torchrun(port, rank, size, device)
    model, train = job(backend, device, folder, **options)
    outcome = {"figure": train(), "weights": weights_of(model), "samples": model.trained_on}
    assert outcome["weights"] != weights_of(Model())
    assert dist.get_backend() == backend
    if backend == "multiworld":
        assert sum(world.stats()["collectives"] for world in mw.worlds()) >= SAMPLES // size // 4
        assert mw.world_of().device == (None if device.type == "cpu" else device)
    dist.barrier()
    return outcome
