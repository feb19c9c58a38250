"""Training whose state is sharded over a world, and mirrored in the host memory of its members."""
