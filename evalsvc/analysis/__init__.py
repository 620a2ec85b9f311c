"""Analyses of a matched run beyond AP and AR: error types, thresholds, slices and cases."""
