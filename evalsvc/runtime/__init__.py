"""JIT compilation, threads, resource limits, logging and text encoding."""
