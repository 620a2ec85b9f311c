"""The HTTP client for the service. It does not import the engine."""
