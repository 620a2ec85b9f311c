"""Box formats, shape types and their IoU, as functions on arrays."""
