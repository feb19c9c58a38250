"""Operators on CUDA tensors give what the CPU gives, and fail as CUDA does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

MODELS = {
    "embedding": lambda: (
        nn.Sequential(
            nn.Embedding(9, 4), nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSNorm(8)
        ),
        torch.randint(9, (5, 3)),
    ),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        torch.randn(2, 2, 8, 8),
    ),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.randn(3, 2, 8)),
}


@pytest.mark.parametrize(
    ("name", "kind"), [("embedding", "foreach"), ("convolution", "fused"), ("attention", "foreach")]
)
def test_training_equals_the_cpus_bit_for_bit(run, name, kind):
    def train(model, inputs):
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        for _ in range(2):
            optimizer.zero_grad()
            model(inputs).sin().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
        return model.cpu().state_dict()

    def main():
        model, inputs = MODELS[name]()
        on_gpu = train(copy.deepcopy(model).cuda(), inputs.cuda())
        torch.testing.assert_close(on_gpu, train(model, inputs), rtol=0, atol=0)

    assert run(main) == []


def test_mixed_precision_skips_a_step_that_overflows(run):
    def main():
        model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=2.0**40)
        optimizer, before = torch.optim.SGD(model.parameters()), model.weight.clone()
        with torch.autocast("cuda"):
            outputs = model(torch.ones(2, 4, device="cuda"))
            loss = outputs.log_softmax(1)[:, 0].sum()
        assert (outputs.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0**39
        assert torch.equal(model.weight, before)

    assert run(main) == []


def test_synchronized_batch_norm_equals_one_large_batch(run_nccl):
    def main(rank):
        torch.manual_seed(0)
        inputs, weights = torch.randn(2, 4, 3, 5).cuda()
        results = []
        for layer, rows in ((nn.SyncBatchNorm(3), slice(rank, None, 2)), (nn.BatchNorm1d(3), ...)):
            leaf = inputs.clone().requires_grad_()
            (layer.cuda()(leaf[rows]) * weights[rows]).sum().backward()
            results.append([leaf.grad, layer.weight.grad, layer.bias.grad, layer.running_var])
        for gradient in results[0][:3]:
            dist.all_reduce(gradient)
        torch.testing.assert_close(*results)

    assert run_nccl(main) == []


def test_random_numbers_follow_the_devices_generator_alone(run):
    def draw():
        return torch.dropout(torch.randn(16, device="cuda"), 0.5, True).tolist()

    def main():
        torch.manual_seed(3)
        host_state, first, state, second = (
            torch.get_rng_state(),
            draw(),
            torch.cuda.get_rng_state(),
            draw(),
        )
        assert first != second
        assert torch.equal(torch.get_rng_state(), host_state)
        torch.cuda.set_rng_state(state)
        assert draw() == second
        torch.manual_seed(3)
        assert draw() == first

    assert run(main) == []


def test_kernels_run_in_inference_mode(run):
    def main():
        with torch.inference_mode():
            assert torch.ones(2, device="cuda").mul(3).add_(1).tolist() == [4, 4]

    assert run(main) == []


def test_copies_convert_and_cross_devices(run):
    def main():
        source = torch.arange(6.0).view(2, 3)
        for origin in ("cpu", "cuda:1"):
            for target in ("cpu", "cuda:1", "cuda:2"):
                strided = torch.zeros(3, 4, dtype=torch.int16, device=target)
                strided[:, ::2].copy_(source.to(origin).t())
                assert strided.tolist() == [[0, 0, 3, 0], [1, 0, 4, 0], [2, 0, 5, 0]]

    assert run(main) == []


def test_shapes_that_depend_on_data_and_sparse_tensors(run):
    def main():
        for values in ([0, 2, 3], [0, 0, 5]):
            tensor = torch.tensor(values, device="cuda")
            assert tensor[tensor > 0].tolist() == [value for value in values if value]
            sparse = tensor.to_sparse()
            assert (sparse + sparse).coalesce().to_dense().tolist() == [2 * n for n in values]

    assert run(main) == []


def test_bad_arguments_raise_at_the_call_and_bad_data_later(run, gpu):
    def main():
        tensor = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="must match the size"):
            tensor + tensor[:2]
        with pytest.raises(RuntimeError, match="single memory location"):
            tensor[1:].add_(tensor[:2])
        small = tensor.to(torch.int8).fill_(100)
        with pytest.raises(RuntimeError, match="without overflow"):
            small.fill_(300)
        for elsewhere in (torch.ones(3), torch.ones(3, device="cuda:2")):
            with pytest.raises(RuntimeError, match="on the same device"):
                tensor + elsewhere
        tensor.index_select(0, torch.tensor([3], device="cuda"))
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()

    assert run(main) == []


def test_a_device_runs_out_of_memory(run):
    def main():
        free, total = torch.cuda.mem_get_info()
        held = torch.empty(total // 2, dtype=torch.uint8, device="cuda")
        assert torch.cuda.mem_get_info() == (free - held.numel(), total)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(total, dtype=torch.uint8, device="cuda")

    assert run(main) == []


def test_what_is_not_imitated_fails_by_name(run):
    def main():
        with pytest.raises(NotImplementedError, match="_thnn_fused_lstm_cell"):
            nn.LSTM(2, 2).cuda()(torch.ones(1, 2, device="cuda"))
        with pytest.raises(RuntimeError, match="does not imitate"):
            torch.cuda.profiler.start()

    assert run(main) == ["cudaProfilerStart is not imitated"]


def test_the_profiler_sees_a_call_but_not_its_cpu_kernel(run):
    def main():
        tensor = torch.ones(3, device="cuda")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            tensor.mul_(tensor)
        assert [event.name for event in profile.events()] == ["aten::mul_"]

    assert run(main) == []
