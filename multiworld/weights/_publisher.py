"""`Publisher`, with which a trainer offers its weights."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from multiworld._checks import large_integer
from multiworld._codec.tensors import CPU
from multiworld.weights import _deltas
from multiworld.weights._background import Background
from multiworld.weights._copies import Snapshot
from multiworld.weights._layout import Layout
from multiworld.weights._local_state import Bounds, LocalState
from multiworld.weights._manifest import Manifest, digest_of
from multiworld.weights._origin import Claim, Origin, strongest
from multiworld.weights._plan import Description, Shard, plan
from multiworld.weights._ranks import Ranks, group_of_shards


class Publisher:
    """Makes versions of a model's weights available to every `Subscriber` of the same name.

    It never waits for a subscriber, except in `close`, and no subscriber can make it fail.

    Args:
        name: What both sides call these weights. If two trainers publish one name, subscribers get
            the weights of the last call of `publish`, even if the hosts' clocks disagree.
        store: Where both sides meet, as for `create_world`. Neither side starts the store.
        group: The ranks that publish together, on any backend. None means those over which the
            state dict's DTensors are sharded, or else this process alone. So give it if the state
            dict of some rank may hold no shard, or the others would wait for that rank.
        deltas: Send a subscriber only the elements that differ from the version that it has.
            Each such element costs 4 more bytes for its position. A subscriber gets all the
            elements of a piece, the unit of transfer, where that is cheaper, or if it is more than
            eight versions behind.
        **options: The keyword arguments of `create_world`, except `timeout`. `device` is where
            the copy of CUDA tensors is kept: by default on their GPU, or with "cpu" in host memory.
    """

    def __init__(
        self,
        name: str,
        store: str | dist.Store,
        *,
        group: dist.ProcessGroup | None = None,
        deltas: bool = False,
        **options: Any,
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group, such as world.group, not {group!r}")
        if not isinstance(deltas, bool):
            raise TypeError(f"deltas must be True or False, not {deltas!r}")
        self._group, self._sends_deltas = group, deltas
        self._origin = Origin(name, store, options)
        self._device = self._origin.device
        self._lock = threading.RLock()  # Held during `publish`, for the fields below.
        self._bounds: Bounds = {}
        # The last layout, and the place and description that this rank had in it.
        self._layout: Layout | None = None
        self._planned_for: tuple[int, int, Description] | None = None
        self._background = Background(self._origin)

    def publish(self, state_dict: Mapping[str, Any], version: int) -> None:
        """Publishes a copy of the state dict. Every rank of the group calls it.

        It returns once the caller may change its tensors. The last call wins, even if its version
        is not above earlier ones, as after a restart from a checkpoint. The ranks exchange
        descriptions and digests, but no tensors. If one of them fails, the call raises on the
        others as a collective would, and works again after a `regroup()`.

        Args:
            state_dict: Dense tensors and DTensors, by name. It may also hold numbers, strings,
                bytes, None, and containers of these. Subscribers get the keys of all ranks. A plain
                tensor that several ranks have is taken from the lowest of them, so give shards as
                DTensors.
            version: A number from 0 up, the same on every rank.

        Raises:
            TypeError, ValueError: The arguments of some rank are invalid, or contradict another's.
                Nothing was published, and subscribers still get the previous version.
        """
        self._background.check_open()
        with self._lock, torch.inference_mode(False), torch.no_grad():
            ranks = Ranks(group_of_shards(state_dict) if self._group is None else self._group)
            with ranks.failing_together():
                version = large_integer("version", version)
                state = LocalState(state_dict, self._bounds)
                stamp, claims = self._background.call(self._origin.prepare)
            place = ranks.rank, ranks.size, state.description
            known = self._layout.id if self._layout and place == self._planned_for else None
            reports = ranks.gather([version, known, stamp, claims, state.values])
            versions, layouts, stamps, all_claims, all_values = zip(*reports, strict=True)
            if len(set(versions)) > 1:
                raise ValueError(f"the ranks must publish one version, not {list(versions)}")
            if self._layout is None or known is None or len(set(layouts)) > 1:
                self._layout, self._planned_for = _plan_together(ranks, state), place
            self._device = self._device or state.gpu

            with ranks.failing_together():
                pieces, digests = self._copy_pieces(state, self._layout, ranks.rank)
                chains = self._chains(self._layout, pieces) if self._sends_deltas else {}
                gpu = next((each.device for each in pieces.values() if each.is_cuda), None)
                if gpu is not None:  # Another stream sends them.
                    torch.cuda.current_stream(gpu).synchronize()
            by_rank = [iter(each) for each in ranks.gather(list(digests.values()))]
            all_digests = [next(by_rank[piece.owner]) for piece in self._layout.pieces]
            values = {key: node for each in reversed(all_values) for key, node in each.items()}
            manifest = Manifest.of(version, self._layout, all_digests, values)
            snapshot = Snapshot(manifest, max(stamps), pieces, chains)
            keep = strongest([Claim(*claim) for each in all_claims for claim in each])
            self._background.call(lambda: self._origin.add(snapshot, keep, gpu))

    def close(self) -> None:
        """Leaves once the subscribers have the last version. It may be repeated.

        It stops waiting after a `heartbeat_timeout` in which no subscriber has received any data.
        Only the subscribers that were there at the call count for that limit.
        """
        self._background.close()

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _copy_pieces(
        self, state: LocalState, layout: Layout, rank: int
    ) -> tuple[dict[int, torch.Tensor], dict[int, str]]:
        pieces, digests, pack = {}, {}, state.packer(layout)
        for index, piece in enumerate(layout.pieces):
            if piece.owner == rank:
                device = (self._device or CPU) if piece.is_cuda else CPU
                pieces[index] = self._origin.memory.empty((piece.words,), piece.word, device)
                pack(piece, pieces[index])
                digests[index] = digest_of(pieces[index])
        return pieces, digests

    def _chains(self, layout: Layout, pieces: dict[int, torch.Tensor]) -> dict[int, _deltas.Chain]:
        if (last := self._origin.newest) is None or last.manifest.layout.id != layout.id:
            return {}
        return {
            index: _deltas.extend(last.chains.get(index, []), last.id, last.pieces[index], words)
            for index, words in pieces.items()
            if index in last.pieces  # A regroup may have changed this process's rank.
        }


def _plan_together(ranks: Ranks, state: LocalState) -> Layout:
    return plan(
        [
            {key: fields and Shard.from_json(fields) for key, fields in description.items()}
            for description in ranks.gather(state.description)
        ],
        ranks,
    )
