"""Worlds on an asyncio event loop."""
