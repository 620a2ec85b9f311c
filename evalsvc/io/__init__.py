"""Sources, archives, local paths, dataset layouts and splits."""
