"""A payload as it was at one moment, for a sender that sends it later, or more than once."""

import collections

from multiworld._c10d.private import storages
from multiworld._codec import packing, payload


class Snapshot(payload.Encoded):
    """Encodes a payload, and raises TypeError or ValueError if a channel cannot carry it.

    Its tensors still share memory with the payload's until `copy_shared_tensors` is called.
    """

    def copy_shared_tensors(self) -> None:
        """Copies each tensor whose memory anything else can reach, and so could change.

        The caller should drop its references to the payload first, or every tensor is copied.
        """
        # These are new tensors, so an original that is held elsewhere counts as one more owner.
        self.tensors = list(map(packing.pack, self.tensors))
        keys = list(map(storages.identity, self.tensors))
        ours = collections.Counter(keys)
        shared = {
            key
            for key, tensor in zip(keys, self.tensors, strict=True)
            if storages.is_shared(tensor, ours[key])
        }
        self.tensors = [
            packing.copy(tensor) if key in shared else tensor
            for key, tensor in zip(keys, self.tensors, strict=True)
        ]
