"""Runs programs on a world and on Gloo, and checks both against the reference result.

- The world must give the reference's result, bit for bit. It may instead raise a ValueError that
  names an overlap, but only where there is one, and it must then have changed and started nothing.
- Gloo must give the reference's result too, on every step that it supports. With strided or
  overlapping tensors Gloo can be wrong, race, or raise on one rank while the others wait. There it
  gets separate dense copies, and so shows the result of reading all inputs first.
"""

import collections
import os
import random
import re
import warnings

import torch

from differential.programs import program


def seeds(default):
    """DIFFERENTIAL_SEEDS is a count, or a range such as 40:41."""
    first, _, end = os.environ.get("DIFFERENTIAL_SEEDS", str(default)).rpartition(":")
    return range(int(first or 0), int(end))


class Call:
    """One rank's call of a step. If `packed`, it passes dense copies that share no memory."""

    def __init__(self, step, rank, group, device, packed=False):
        self.buffer = step.buffer(rank).to(device)
        inputs = [view.of(self.buffer) for view in step.inputs[rank]]
        self._targets = outputs = [view.of(self.buffer) for view in step.outputs[rank]]
        if packed:
            inputs, outputs = (
                [each.clone(memory_format=torch.contiguous_format) for each in tensors]
                for tensors in (inputs, outputs)
            )
        self._tensors, self._step, self._rank, self._group = (inputs, outputs), step, rank, group
        self._works = []

    def start(self):
        kwargs = {"group": self._group, "async_op": self._step.async_op}
        started = self._step.operation.call(self._step, self._rank, *self._tensors, **kwargs)
        self._works = started if isinstance(started, list) else [started]
        return self

    def finish(self):
        """Returns the buffer."""
        for work in filter(None, self._works):
            work.wait()
        buffer = self.buffer.cpu()
        if self._tensors[1] is not self._targets:
            indices = torch.arange(len(buffer))
            for view, output in zip(self._step.outputs[self._rank], self._tensors[1], strict=True):
                buffer[view.of(indices)] = output.cpu()
        return buffer


class Checker:
    """Runs on each rank. It collects findings instead of raising, so that the peers go on."""

    def __init__(self, world, device="cpu", gloo=None):
        self.findings, self.counts = [], collections.Counter()
        self._world, self._rank, self._device, self._gloo = world, world.rank, device, gloo
        self._where = ""

    def run(self, seeds, bitwise=True):
        warnings.simplefilter("ignore", FutureWarning)  # Torch has deprecated some of the calls.
        for seed in seeds:
            self._where = f"seed {seed}, rank {self._rank} of {self._world.size}"
            rng = random.Random(f"{seed} {self._rank}")
            for steps in program(seed, self._world.size, bitwise):
                calls = [(step, self._start(step)) for step in steps]
                rng.shuffle(calls)
                for step, call in calls:
                    self._check(step, *call)
                if self._gloo is not None:
                    for step in filter(_gloo_supports, steps):
                        self._compare_gloo(step)
        return self.findings, self.counts

    def _report(self, step, text):
        views = f"from {step.inputs[self._rank]} to {step.outputs[self._rank]}"
        self.findings.append(f"{self._where}: {text}: {step} {views}")

    def _start(self, step):
        """Starts a step. If that is rejected, retries without overlap, since the peers wait."""
        arguments = step, self._rank, self._world.group, self._device
        call = Call(*arguments)
        try:
            return call.start(), False
        except ValueError as error:
            self.counts["refused"] += 1
            if step.aliasing != "random" or not step.overlaps(self._rank):
                self._report(step, f"a needless refusal ({error})")
            elif not re.search("overlap|(share|same) memory", str(error)):
                self._report(step, f"an unclear refusal ({error})")
            if not call.buffer.cpu().equal(step.buffer(self._rank)):
                self._report(step, "a refused call changed its tensors")
        return Call(*arguments, packed=True).start(), True

    def _check(self, step, call, was_refused):
        got, expected = call.finish(), step.expected(self._rank)
        self.counts[step.name] += 1
        self.counts["overlapping"] += step.overlaps(self._rank)
        if expected is None:
            if not was_refused:
                self._report(step, "no result can be right, but the call was accepted")
        elif not got.equal(expected):
            self._report(step, f"a wrong result at {(got != expected).nonzero()[:5, 0].tolist()}")

    def _compare_gloo(self, step):
        packed = step.is_strided or (step.aliasing == "random" and step.overlaps(self._rank))
        call = Call(step, self._rank, self._gloo, "cpu", packed).start()
        got, expected = call.finish(), step.expected(self._rank)
        if expected is None or (step.name == "reduce" and self._rank != step.root):
            return  # Gloo leaves partial results on the other ranks.
        if got.equal(expected):
            self.counts["equal on Gloo"] += 1
        else:
            self._report(step, "Gloo and the reference differ")


def _gloo_supports(step):
    return not (
        step.dtype in (torch.int16, torch.complex64)
        or step.reduction == "AVG"
        or (step.is_uneven and step.name != "all_to_all_single")
        or (step.name == "all_to_all" and torch.__version__ < "2.12")
    )
