"""The buffers of one operation at one size, and the check of its result."""

import torch

_PERIOD = 7  # Values repeat with this period. They are small, so their sums are exact in 16 bits.


class Case:
    """As in nccl-tests, `size` is the bytes of the larger buffer, rounded to whole blocks."""

    def __init__(self, operation: str, size: int, rank: int, ranks: int, like: torch.Tensor):
        self.operation, self.rank, self.ranks = operation, rank, ranks
        blocks = ranks if operation in ("all_gather", "reduce_scatter", "all_to_all") else 1
        self._block = max(size // like.itemsize // blocks, 1)
        self.size = self._block * blocks * like.itemsize
        self.input = like.new_zeros(self._block * (1 if operation == "all_gather" else blocks))
        outputs = 1 if operation == "reduce_scatter" else blocks
        self.output = like.new_zeros(self._block * outputs) if blocks > 1 else self.input

    @property
    def is_all_reduce(self) -> bool:
        return self.operation in ("all_reduce", "direct_all_reduce")

    @property
    def partner(self) -> int | None:
        """The peer in a round trip, or None for the last of an odd number of ranks."""
        return self.rank ^ 1 if self.rank ^ 1 < self.ranks else None

    @property
    def bus_bytes(self) -> float:
        """The bytes that the busiest link carries one way, by the convention of nccl-tests."""
        others = (self.ranks - 1) / self.ranks
        factors = {"round_trip": 2, "broadcast": 1, "all_reduce": 2 * others}
        factors["new_group"] = factors["direct_all_reduce"] = factors["all_reduce"]
        return self.size * factors.get(self.operation, others)

    def fill(self) -> None:
        self.output.fill_(-1)
        for index, block in enumerate(self.input.split(self._block)):
            block.copy_(self._values(self.rank, index))

    def clear(self) -> None:
        """Zeroes the input, so that repeated in-place sums cannot overflow."""
        self.input.zero_()

    def is_correct(self) -> bool:
        blocks = enumerate(self.output.split(self._block))
        return all(torch.equal(block, self._expected(index)) for index, block in blocks)

    def _values(self, rank: int, index: int) -> torch.Tensor:
        period = (torch.arange(_PERIOD) + rank + 2 * index) % _PERIOD - _PERIOD // 2
        return period.to(self.input).repeat(self._block // _PERIOD + 1)[: self._block]

    def _expected(self, index: int) -> torch.Tensor:
        if self.is_all_reduce or self.operation in ("new_group", "reduce_scatter"):
            mine = self.rank if self.operation == "reduce_scatter" else 0
            total = self._values(0, mine)
            for rank in range(1, self.ranks):
                total += self._values(rank, mine)
            return total
        sources = {
            "round_trip": (self.rank & ~1, 0),
            "broadcast": (0, 0),
            "all_gather": (index, 0),
            "all_to_all": (index, self.rank),
        }
        return self._values(*sources[self.operation])
