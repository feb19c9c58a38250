"""All code that depends on torch's internals. None of it patches torch.

Each module has canaries in tests/python/test_torch_canaries.py, which fail when torch changes what
the module relies on.
"""
