"""What defines a release: its version, its layout, its pieces' digests and its other values."""

import hashlib
import json
from typing import Any

import torch

from multiworld._codec.digest import condense, memory_of
from multiworld._codec.manifest import Builder
from multiworld.weights._layout import Layout, id_of, to_json
from multiworld.weights._record import FORMAT

# A fixed seed gives equal weights the same id, also after a restart of the trainer.
_SEED = b"multiworld weights"


def digest_of(piece: torch.Tensor) -> str:
    return hashlib.sha256(memory_of(condense(piece, _SEED))).hexdigest()[:32]


def names_layout(manifest_text: bytes, layout_id: str) -> bool:
    """Whether the manifest refers to that layout.

    It parses nothing, so that a damaged layout can be told from one that this process cannot use.
    """
    return to_json({"layout": layout_id}).strip(b"{}") in manifest_text


class Manifest:
    """Its id is the digest of its text, and so of every bit of the release.

    The constructor raises ValueError if this process cannot use the text.
    """

    def __init__(self, text: bytes, layout: Layout) -> None:
        self.text, self.id, self.layout = text, id_of(text), layout
        try:
            fields = json.loads(text)
            if (found := fields["format"]) != FORMAT:
                raise ValueError(f"it has format {found!r:.20}, and this release reads {FORMAT}")
            self.version = int(fields["version"])
            self.digests: list[str] = list(fields["digests"])
            self._values = fields["values"]
            if fields["layout"] != layout.id or len(self.digests) != len(layout.pieces):
                raise LookupError("it does not match its layout")
            self.values()
        except (LookupError, TypeError, OverflowError, RecursionError, StopIteration) as error:
            raise ValueError(f"its manifest is corrupt: {error!r}") from None

    @staticmethod
    def of(version: int, layout: Layout, digests: list[str], values: dict[str, Any]) -> "Manifest":
        """`values` has a node of `_codec.manifest` for each key that is not a tensor's."""
        fields = {"format": FORMAT, "version": version, "layout": layout.id}
        return Manifest(to_json(fields | {"digests": digests, "values": values}), layout)

    def values(self) -> dict[str, Any]:
        """New copies of the values that are not tensors."""
        keys = [key for key, index in self.layout.keys.items() if index is None]
        return {key: Builder([], None).build(self._values[key], None, key) for key in keys}
