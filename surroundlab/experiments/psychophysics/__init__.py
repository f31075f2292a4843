"""Simulated thresholds and matches in a surround."""
