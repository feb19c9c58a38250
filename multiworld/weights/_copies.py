"""The memory in which a member holds a release: a publisher's snapshot, a subscriber's assembly."""

import abc
import collections
import time
from collections.abc import Iterable
from typing import Any

import torch

from multiworld._c10d.private.tensors import is_shared
from multiworld._c10d.private.weights import write_count
from multiworld._codec.digest import as_integers
from multiworld._codec.tensors import CPU
from multiworld.weights import _bitmaps
from multiworld.weights._deltas import Chain
from multiworld.weights._layout import Shape
from multiworld.weights._manifest import Manifest


class Recycler:
    """Reuses the host memory of a dropped release, as touching new pages costs more than a send."""

    def __init__(self) -> None:
        self._spare: dict[tuple[Shape, torch.dtype], list[torch.Tensor]] = {}

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        """Keeps these tensors for reuse, instead of the earlier ones.

        Whoever still uses one must hold a view of it, since that is how `empty` sees it is in use.
        """
        spare = collections.defaultdict(list)
        for tensor in tensors:
            if tensor.is_cpu:
                spare[tuple(tensor.shape), tensor.dtype].append(tensor)
        self._spare = spare

    def empty(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        spare = self._spare.get((shape, dtype)) if device == CPU else None
        while spare:
            tensor = spare.pop()
            if not is_shared(tensor, 1) and tensor.untyped_storage().nbytes() == tensor.nbytes:
                return tensor
        return torch.empty(shape, dtype=dtype, device=device)


class Copy(abc.ABC):
    """The pieces of one release that a member can pass on."""

    def __init__(self, manifest: Manifest, stamp: int) -> None:
        self.manifest, self.id = manifest, manifest.id
        self.stamp = stamp  # Orders releases: nanoseconds since 1970, above all earlier stamps.
        self.count = len(manifest.digests)
        self.holds = 0
        self.chains: dict[int, Chain] = {}

    @abc.abstractmethod
    def piece(self, index: int) -> torch.Tensor:
        """The words of a piece that it holds, as a tensor of one dimension."""


class Snapshot(Copy):
    """One rank's pieces, as they were during `publish`."""

    def __init__(
        self,
        manifest: Manifest,
        stamp: int,
        pieces: dict[int, torch.Tensor],
        chains: dict[int, Chain],
    ) -> None:
        super().__init__(manifest, stamp)
        self.pieces, self.chains = pieces, chains
        self.holds = _bitmaps.union(1 << index for index in pieces)
        self._published_at = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._published_at

    def piece(self, index: int) -> torch.Tensor:
        return self.pieces[index].detach()


class Assembly(Copy):
    """Whole tensors, which fill up piece by piece. CUDA tensors are on `gpu`, if there is one."""

    def __init__(
        self, manifest: Manifest, stamp: int, gpu: torch.device | None, memory: Recycler
    ) -> None:
        super().__init__(manifest, stamp)
        self.gpu = gpu
        self.tensors = [
            memory.empty(shape, dtype, self._device(is_cuda))
            for dtype, shape, is_cuda in manifest.layout.tensors
        ]
        self._pieces = manifest.layout.pieces
        self._write_counts: list[int] = []

    def piece(self, index: int) -> torch.Tensor:
        rows = [view.reshape(-1) for view in self._views(index)]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def device_of(self, index: int) -> torch.device:
        return self._device(self._pieces[index].is_cuda)

    def place_of(self, index: int) -> torch.Tensor | None:
        """The piece's final memory, if that is contiguous and so can receive it directly."""
        if len(self._pieces[index].segments) > 1:
            return None
        (view,) = self._views(index)
        return view.view(-1) if view.is_contiguous() else None

    def unpack(self, index: int, words: torch.Tensor) -> None:
        views = self._views(index)
        rows = words.to(self.device_of(index)).split([view.numel() for view in views])
        for view, row in zip(views, rows, strict=True):
            view.copy_(row.view(view.shape))

    def seal(self) -> None:
        """Ends the writing. The tensors are then valid on every stream."""
        if self.gpu is not None:
            torch.cuda.current_stream(self.gpu).synchronize()
        self._write_counts = list(map(write_count, self.tensors))

    def is_modified(self) -> bool:
        """Whether the program has changed a tensor of `state_dict` in place."""
        return list(map(write_count, self.tensors)) != self._write_counts

    def state_dict(self) -> dict[str, Any]:
        views, values = [tensor.detach() for tensor in self.tensors], self.manifest.values()
        for view in views:
            if view.is_cuda:  # Its memory must not be reused while the caller's kernels read it.
                view.record_stream(torch.cuda.current_stream(view.device))
        keys = self.manifest.layout.keys
        return {key: values[key] if index is None else views[index] for key, index in keys.items()}

    def _device(self, is_cuda: bool) -> torch.device:
        return self.gpu if is_cuda and self.gpu is not None else CPU

    def _views(self, index: int) -> list[torch.Tensor]:
        segments = self._pieces[index].segments
        return [each.of(as_integers(self.tensors[each.tensor])) for each in segments]
