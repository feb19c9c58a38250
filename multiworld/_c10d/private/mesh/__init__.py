"""Subclasses of DeviceMesh. Torch has no API for them, so they override its private members."""
