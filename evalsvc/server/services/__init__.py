"""The service layer: operations on stored datasets and runs."""
