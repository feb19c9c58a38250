"""Process groups and rank tables: how a world appears to torch.distributed."""
