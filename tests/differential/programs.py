"""Random programs, and the results that they must have. Every rank draws the same from a seed.

Each step has one buffer on each rank, and all its tensors are views of that buffer. So comparing
whole buffers also finds a changed input, and a write into the gaps of a strided tensor.
"""

import random
from typing import NamedTuple

import torch

from differential.operations import OPERATIONS

_ORDERED = "MIN", "MAX"
_BITWISE = "BAND", "BOR", "BXOR"
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_REDUCTIONS = {
    **dict.fromkeys(_FLOATS, ("SUM", "SUM", "AVG", "PRODUCT", *_ORDERED)),
    **dict.fromkeys(_INTEGERS, ("SUM", "SUM", "PRODUCT", *_ORDERED, *_BITWISE)),
    torch.bool: (*_ORDERED, *_BITWISE),
    torch.complex64: ("SUM",),
}

# Weights by row limit. Larger limits reach other schedules and transfer protocols.
_MAX_ROWS = {0: 4, 1: 10, 6: 60, 300: 18, 9_000: 6, 70_000: 2}
_IN_PLACE_FORMS = "all_gather_into_tensor", "reduce_scatter_tensor"


class View(NamedTuple):
    shape: tuple
    strides: tuple
    offset: int

    def of(self, buffer):
        return buffer.as_strided(*self)

    @property
    def end(self):
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (reach + 1 if all(self.shape) else 0)


class Message(NamedTuple):
    source: int
    target: int
    rows: int
    tag: int


class Step:
    """One call on every rank. `aliasing` is "none", "own block" (as NCCL allows) or "random"."""

    def __init__(self, rng, size):
        self.size = size
        self.name = rng.choice(list(OPERATIONS))
        self.operation = OPERATIONS[self.name]
        self.dtype = rng.choice(list(_REDUCTIONS))
        self.reduction = rng.choice(_REDUCTIONS[self.dtype]) if self.operation.reduces else None
        self.root = rng.randrange(size)
        self.async_op = rng.random() < 0.6
        self.is_uneven = self.operation.uneven and rng.random() < 0.5
        self.is_strided = rng.random() < 0.4
        self.aliasing = rng.choice(["none", "random"])
        if self.name in _IN_PLACE_FORMS and rng.random() < 0.3:
            self.aliasing, self.is_strided = "own block", False
        elif self.name == "send and recv":  # Separate calls must not share memory on any backend.
            self.aliasing = "none"
        self._row_shape = rng.choice([(), (), (1,), (3,)])
        self._data_seed = rng.getrandbits(32)

        (max_rows,) = rng.choices(list(_MAX_ROWS), _MAX_ROWS.values())

        def any_rows():
            return rng.choice([max_rows, rng.randint(0, max_rows)])

        ranks, even = range(size), any_rows()
        self.rows = [[any_rows() if self.is_uneven else even for _ in ranks] for _ in ranks]
        self.batch_rows = [any_rows() for _ in range(rng.randint(1, 3))]
        # NCCL needs every rank in a group's first batch, so a batch goes once round the ring.
        pairs = [(rank, (rank + 1) % size) for rank in ranks if size > 1]
        pairs += [rng.sample(ranks, 2) for _ in range(rng.randrange(3)) if size > 1]
        rng.shuffle(pairs)
        self.messages = [Message(*pair, any_rows(), rng.randrange(3)) for pair in pairs]

        shapes = [
            [(n, *self._row_shape) for n in self.operation.input_rows(self, r)] for r in ranks
        ]
        blanks = [[torch.empty(shape, dtype=self.dtype) for shape in each] for each in shapes]
        self.inputs, self.outputs = [], []  # Lists of views, by rank.
        for rank in ranks:
            results = self.operation.result(self, rank, blanks)
            self._place(rng, rank, shapes[rank], [tuple(each.shape) for each in results])

    def __repr__(self):
        fields = self.name, self.dtype, self.reduction, f"root {self.root}", f"{self.async_op=}"
        return " ".join(str(each) for each in fields if each)

    def _place(self, rng, rank, input_shapes, output_shapes):
        placed = []

        def place(shape, is_written):
            end = max((each.end for each in placed), default=0)
            strides = self._strides(rng, shape, is_written)
            if self.aliasing != "random" or not placed or rng.random() < 0.5:
                placed.append(View(shape, strides, end + rng.randrange(3)))
            elif (other := rng.choice(placed)).shape == shape and rng.random() < 0.5:
                placed.append(other)
            else:
                shift = rng.choice([0, 1, rng.randint(0, other.end - other.offset)])
                placed.append(View(shape, strides, other.offset + shift))
            return placed[-1]

        inputs = [place(shape, self.operation.in_place) for shape in input_shapes]
        outputs = inputs if self.operation.in_place else [place(s, True) for s in output_shapes]
        if self.aliasing == "own block":
            part, whole = (inputs, outputs) if "gather" in self.name else (outputs, inputs)
            length = part[0].end - part[0].offset
            part[0] = part[0]._replace(offset=whole[0].offset + rank * length)
        self.inputs.append(inputs)
        self.outputs.append(outputs)

    def _strides(self, rng, shape, is_written):
        width = shape[1] if len(shape) > 1 else 1
        dense = width, 1
        others = [(2 * width, 1), (2 * width, 2), (1, max(shape[0], 1))]
        if not is_written or (self.aliasing == "random" and rng.random() < 0.2):
            others.append((0, 1))  # As from `expand`.
        return rng.choice([dense, *others] if self.is_strided else [dense])[: len(shape)]

    def buffer(self, rank):
        """The initial buffer. Values are small, so reductions on 4 ranks are exact in any dtype."""
        length = max((each.end for each in self.inputs[rank] + self.outputs[rank]), default=0) + 2
        generator = torch.Generator().manual_seed(self._data_seed + rank)
        limit = 2 if self.dtype == torch.bool else {"PRODUCT": 4, "AVG": 15}.get(self.reduction, 31)
        values = torch.randint(limit, (length,), generator=generator)
        if self.dtype.is_complex:
            return torch.complex(values.float(), values.flip(0).float())
        return (values * (self.size if self.reduction == "AVG" else 1)).to(self.dtype)

    def expected(self, rank):
        """The buffer as if all inputs were read first. None if outputs contradict each other."""
        buffers = [self.buffer(each) for each in range(self.size)]
        inputs = [
            [view.of(buffer).clone() for view in views]
            for buffer, views in zip(buffers, self.inputs, strict=True)
        ]
        buffer, results = buffers[rank], self.operation.result(self, rank, inputs)
        outputs = list(zip(self.outputs[rank], results, strict=True))
        if self.operation.in_place:
            # A tensor may be listed twice. This rank cannot know that its peers list two different
            # tensors, so the later result wins.
            outputs = dict(outputs).items()
        writes = [(view.of(torch.arange(len(buffer))), values) for view, values in outputs]
        for where, values in writes:
            buffer[where] = values
        return buffer if all(buffer[where].equal(values) for where, values in writes) else None

    def overlaps(self, rank):
        """Whether an output's span of memory meets another tensor's, or it repeats an element."""
        outputs = [view for view in self.outputs[rank] if all(view.shape)]
        inputs = [] if self.operation.in_place else [v for v in self.inputs[rank] if all(v.shape)]
        return any(view.strides[0] == 0 and view.shape[0] > 1 for view in outputs) or any(
            view.offset < other.end and other.offset < view.end
            for index, view in enumerate(outputs)
            for other in outputs[:index] + inputs
        )


def program(seed, size, bitwise=True):
    """Rounds of steps. The asynchronous steps of a round are all pending at once."""
    rng = random.Random(f"{seed} {size}")
    rounds = [[Step(rng, size) for _ in range(rng.randint(1, 4))] for _ in range(10)]
    return [[s for s in steps if bitwise or s.reduction not in _BITWISE] for steps in rounds]
