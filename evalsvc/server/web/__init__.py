"""The web UI's routes."""
