"""The former path of this module, which extensions built before it moved still import."""
