"""Readers that parse each supported file format into raw annotations."""
