"""The evaluation engine: ranking, matching, accumulation and summary metrics on arrays."""
