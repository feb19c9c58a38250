"""The settings of `Trainer` that cannot work with replicas that come and go."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

_WHOLE_MODEL = "every replica holds the whole model on one device"


def _refuse(*rows: tuple[object, str, str]) -> None:
    for is_used, name, reason in rows:
        if is_used:
            raise ValueError(f"ElasticTrainer does not support {name}: {reason}")


def check_arguments(args: TrainingArguments) -> None:
    """Runs before `Trainer.__init__`, which would set some of these up."""
    optimizer = getattr(args.optim, "value", args.optim)
    accelerator: Any = args.accelerator_config
    _refuse(
        (args.deepspeed, "deepspeed", _WHOLE_MODEL),
        (args.fsdp, "fsdp", _WHOLE_MODEL),
        (args.parallelism_config, "parallelism_config", _WHOLE_MODEL),
        (args.world_size > 1, "torchrun or accelerate launch", "use `multiworld run`"),
        (args.n_gpu > 1, "DataParallel", "use `multiworld run`, or set CUDA_VISIBLE_DEVICES"),
        (args.auto_find_batch_size, "auto_find_batch_size", "the global batch is fixed"),
        (accelerator.split_batches, "split_batches", "the batch size is per device"),
        (
            args.train_sampling_strategy == "batch_rebalance",
            "batch_rebalance",
            "it divides the data for a fixed number of processes",
        ),
        (
            optimizer.endswith(("lomo", "layerwise")),
            f"optim={optimizer!r}",
            "it changes the weights during backward, before the step has committed",
        ),
        (args.save_on_each_node, "save_on_each_node", "any replica may save, so share output_dir"),
        (args.enable_jit_checkpoint, "enable_jit_checkpoint", "use drain_on and checkpoints"),
    )


def check_model(model: nn.Module | None) -> None:
    """Runs before `Trainer.__init__` too, whose errors for these would suggest other remedies."""
    if model is None:
        return
    is_sharded = (
        getattr(model, "is_distributed_loading_by_transformers", False)
        or (getattr(model, "tp_size", None) or 1) > 1
        or any(isinstance(each, DTensor) for each in model.parameters())
    )
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    is_wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    _refuse(
        (is_sharded, "tensor parallelism or a sharded model", _WHOLE_MODEL),
        (len(devices) > 1, "a device_map with several devices", _WHOLE_MODEL),
        (is_wrapped, type(model).__name__, "pass the model that it wraps"),
    )


def check_trainer(trainer: Trainer) -> None:
    """Finds what the environment or `model_init` has turned on."""
    check_model(trainer.model)
    _refuse(
        (trainer.is_deepspeed_enabled, "DeepSpeed", _WHOLE_MODEL),
        (trainer.is_fsdp_enabled, "FSDP", _WHOLE_MODEL),
        (trainer.get_tp_size() > 1, "tensor parallelism", _WHOLE_MODEL),
        (trainer.is_model_parallel, "a device_map with another device", _WHOLE_MODEL),
    )
