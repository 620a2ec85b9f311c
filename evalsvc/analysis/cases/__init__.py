"""Cases: the individual predictions and annotations that make up each count."""
