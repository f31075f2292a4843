"""Fitting normalization weights to images, and validating them."""
