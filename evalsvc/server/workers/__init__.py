"""Worker processes that run all expensive tasks, within memory and time limits."""
