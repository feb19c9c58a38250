"""All Python code that depends on torch's internals.

It replaces none of torch's functions, but it does write to torch's private state: the tables of
groups, and attributes of DDP, FSDP and meshes. So do renumber.cc and storage_guard.cc in
csrc/torch, to a group's rank and size and to a storage's deleter.

Each module has canaries in tests/python/test_torch_canaries.py, which fail when torch changes what
the module relies on.
"""
