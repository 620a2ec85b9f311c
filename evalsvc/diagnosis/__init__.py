"""Detects likely input mistakes and suggests the options that fix them."""
