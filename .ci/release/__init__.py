"""Builds and checks the manylinux wheel. It is not part of the installed package."""
