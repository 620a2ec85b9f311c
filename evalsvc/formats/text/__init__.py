"""Readers for text files with one line per box."""
