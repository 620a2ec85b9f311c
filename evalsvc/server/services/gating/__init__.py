"""Gating stored runs: the baseline, the scored pair, the verdict and its acceptance."""
