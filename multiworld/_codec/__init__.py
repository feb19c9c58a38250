"""Encodings of channel payloads and of training state."""
