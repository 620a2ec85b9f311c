"""Decoding of large JSON arrays into NumPy columns."""
