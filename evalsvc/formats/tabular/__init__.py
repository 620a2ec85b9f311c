"""Readers for tables with one row per box: CSV, Parquet and data frames."""
