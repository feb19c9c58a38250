"""DiLoCo (arXiv 2311.08105), Streaming DiLoCo (arXiv 2501.18512) and LocalSGD."""
