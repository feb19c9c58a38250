"""The internals of DDP, FSDP2, modules and process groups that multiworld.training needs."""
