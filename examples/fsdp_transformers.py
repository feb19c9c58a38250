"""Trains a Hugging Face language model with FSDP2, and saves a sharded checkpoint.

    torchrun --nproc-per-node 2 examples/fsdp_transformers.py [--model NAME] [--save FOLDER]

Without --model it makes a tiny GPT-2 from a config, and downloads nothing.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import multiworld as mw

BATCH = 8


def make_model(name: str | None) -> Any:
    torch.manual_seed(0)
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    config = transformers.AutoConfig.for_model(
        "gpt2", vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    # Without dropout, the losses do not depend on the number of processes.
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def batch(step: int) -> torch.Tensor:
    """Runs of consecutive tokens, which a model soon learns to continue."""
    starts = torch.randint(64, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(16)) % 64


def shard(model: Any, mesh: dist.DeviceMesh) -> None:
    blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", metavar="FOLDER")
    arguments = parser.parse_args()

    dist.init_process_group("multiworld")
    world = mw.world_of()
    if BATCH % world.size:
        parser.error(f"the number of processes must divide {BATCH}")
    model = make_model(arguments.model)
    shard(model, world.mesh("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(arguments.steps):
        tokens = batch(step).chunk(world.size)[world.rank]
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        if world.rank == 0:
            print(f"step {step}: loss {mean:.6f}")

    if arguments.save:
        mw.checkpoint.save({"model": model}, world, checkpoint_id=arguments.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
