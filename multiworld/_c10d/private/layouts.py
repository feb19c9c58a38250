"""Torch's private module of mesh layouts, which subclasses of DeviceMesh need."""

from torch.distributed import _mesh_layout

__all__ = ["_mesh_layout"]
