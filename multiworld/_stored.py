"""What pickles name. Every release must keep this module's name and read all earlier formats.

`import torch` loads it, to let `torch.load` through, so it imports nothing until it is called.
"""

from typing import Any

MESH_FORMAT = 1


def mesh(version: int, record: dict[str, Any]) -> Any:
    """The mesh that `record` describes, in this process's world of the same name."""
    if version != MESH_FORMAT:
        raise ValueError(
            f"this mesh was stored in format {version!r}, but this release of multiworld reads"
            f" format {MESH_FORMAT}: upgrade it"
        )
    from multiworld._mesh.context import restore

    return restore(record)
