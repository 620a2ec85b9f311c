"""One module for each resource. A handler parses its request and calls one service function."""
