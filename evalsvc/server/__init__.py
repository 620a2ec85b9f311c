"""All that has state or speaks HTTP."""
