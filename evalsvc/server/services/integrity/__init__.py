"""Integrity checks of stored data."""
