"""Asyncio support: `wait`, `create_world_async` and `Channel`."""
