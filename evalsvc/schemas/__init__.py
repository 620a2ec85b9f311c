"""Pydantic models of the options and the responses."""
