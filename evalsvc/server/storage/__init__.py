"""The storage layer: the database and the blob store."""
