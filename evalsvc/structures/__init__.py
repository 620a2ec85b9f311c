"""The types that flow from the readers to the engine."""
