"""Benchmarks that compare evalsvc's speed with that of other evaluators, called peers."""
