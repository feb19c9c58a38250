"""Creation of worlds, their registry, sub-worlds, and the hooks that the extension calls."""
