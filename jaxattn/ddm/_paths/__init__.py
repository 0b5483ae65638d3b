"""Simulated paths: their steps, and bridges to a given response."""
