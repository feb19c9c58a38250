"""Device meshes over worlds, and checkpoints of what is sharded over them."""
