"""Builds the extension: at install time, or on first use with another torch."""
