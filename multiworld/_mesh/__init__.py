"""Device meshes over worlds."""
