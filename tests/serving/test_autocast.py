"""Autocast keeps casts of the weights, which must never outlast a change of the weights."""

import contextlib

import pytest
import torch

from multiworld.serving._function import Action, Failure, StageFunction, Target


class Stage:
    """Runs functions as a replica runs its requests, on a model with one weight."""

    def __init__(self):
        self._function = StageFunction(lambda request: request(), 0)
        self._model = torch.nn.Linear(1, 1, bias=False)
        self.outputs = []
        self.load(1)

    def load(self, weight):
        self._model.load_state_dict({"weight": torch.full((1, 1), weight)})

    def forward(self):
        with torch.autocast("cpu"):
            self.outputs.append(self._model(torch.ones(1, 1)).item())

    def generate(self, **options):
        with torch.autocast("cpu", **options):
            while True:
                yield self.forward()

    def call(self, request, stream=None):
        self._run(Action.CALL, stream, [request])

    def step(self, stream):
        self._run(Action.STEP, stream, [])

    def close(self):
        self._function.run(Action.STOP, [], [])

    def _run(self, action, stream, payloads):
        (outcome,) = self._function.run(action, [Target(stream=stream)], payloads)
        assert not isinstance(outcome, Failure), outcome.text


@pytest.fixture
def run(cluster):
    def main(test):
        with contextlib.closing(Stage()) as stage:
            test(stage)
        return stage.outputs

    return lambda test: cluster.start(main, test).result()


def test_calls_and_streams_use_new_weights_while_a_generator_is_inside_autocast(run):
    def test(stage):
        stage.call(stage.generate, stream=0)
        stage.step(0)
        stage.call(lambda: stage.load(2))
        stage.step(0)
        stage.load(3)  # As another thread would.
        stage.call(stage.forward)
        stage.call(lambda: (stage.forward(), stage.load(4), stage.forward()))

    assert run(test) == [1, 2, 3, 3, 4]


def test_calls_use_new_weights_inside_an_autocast_around_serve(run):
    def test(stage):
        with torch.autocast("cpu"):
            stage.call(stage.forward)
            stage.call(lambda: stage.load(2))
            stage.call(stage.forward)

    assert run(test) == [1, 2]


def test_a_generator_keeps_cache_enabled_to_itself(run):
    def test(stage):
        stage.call(lambda: stage.generate(cache_enabled=False), stream=0)
        stage.step(0)
        assert torch.is_autocast_cache_enabled()

    run(test)
