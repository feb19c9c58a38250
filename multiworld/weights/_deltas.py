"""The words of a piece that differ from an earlier release's. Bits are compared, not numbers."""

from typing import NamedTuple

import torch

# A subscriber that has skipped more versions than this gets whole pieces.
_MAX_STEPS = 8


class Delta(NamedTuple):
    base: str  # The id of the release to which it applies.
    positions: torch.Tensor  # int32
    words: torch.Tensor  # Their bytes, since NCCL lacks int16.

    def to(self, device: torch.device) -> "Delta":
        return Delta(self.base, self.positions.to(device), self.words.to(device))


# Deltas between consecutive releases, oldest first. The last leads to the release that has them.
Chain = list[Delta]


def extend(chain: Chain, base: str, old: torch.Tensor, new: torch.Tensor) -> Chain:
    """Appends the step from `old` to `new`, and keeps the steps that cost less than `new` does."""
    changed = old != new
    if int(changed.count_nonzero()) * (4 + new.itemsize) >= new.nbytes:
        return []
    positions = changed.nonzero().view(-1)
    steps = [*chain, Delta(base, positions.int(), new[positions].view(torch.uint8))][-_MAX_STEPS:]
    while sum(each.positions.nbytes + each.words.nbytes for each in steps) >= new.nbytes:
        del steps[0]
    return steps


def since(chain: Chain, base: str) -> Chain:
    """The steps that lead on from `base`. It is empty if the chain does not reach back to that."""
    starts = [index for index, each in enumerate(chain) if each.base == base]
    return chain[starts[-1] :] if starts else []


def apply(chain: Chain, piece: torch.Tensor) -> None:
    for _, positions, words in chain:
        if positions.numel():
            # A damaged position must fail the digest. Out of range, it would end a CUDA context.
            piece[positions.long().clamp_(0, len(piece) - 1)] = words.view(piece.dtype)
