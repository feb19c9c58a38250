"""Trains under Ray Train on multiworld, and compares with Gloo. Run it through isolated_ray.py.

python ray_train.py cpu|cuda

Starting Ray's workers takes most of the time, so the same ones also train the model over Gloo.
"""

import os
import sys

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

SIZE = 2


def compare(config):
    import torch
    import torch.distributed as dist
    from ray.train.torch import prepare_data_loader, prepare_model

    import multiworld as mw

    def make_model():
        torch.manual_seed(0)
        return torch.nn.Linear(6, 2)

    def train(model, device):
        inputs = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(inputs, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch in prepare_data_loader(loader, move_to_device=device == "cuda"):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch[:, :2].sin()).backward()
            optimizer.step()
        return [each.cpu() for each in model.parameters()]

    ours = train(prepare_model(make_model()), config["device"])
    world = mw.world_of()
    assert world.stats()["collectives"] >= 24 // 2 // SIZE
    assert (world.device is not None) == (config["device"] == "cuda")
    gloo = dist.new_group(backend="gloo")
    gloos = train(
        torch.nn.parallel.DistributedDataParallel(make_model(), process_group=gloo), "cpu"
    )
    torch.testing.assert_close(ours, gloos)
    assert not ours[0].allclose(make_model().weight)


def main(device):
    gpus = SIZE if device == "cuda" else 0
    ray.init(num_cpus=SIZE, num_gpus=gpus, object_store_memory=100 << 20, include_dashboard=False)
    TorchTrainer(
        compare,
        train_loop_config={"device": device},
        torch_config=TorchConfig(backend="multiworld"),
        scaling_config=ScalingConfig(num_workers=SIZE, use_gpu=bool(gpus)),
        run_config=RunConfig(storage_path=os.environ["HOME"]),
    ).fit()
    ray.shutdown()
    print("the weights are those of Gloo")


if __name__ == "__main__":
    main(sys.argv[1])
