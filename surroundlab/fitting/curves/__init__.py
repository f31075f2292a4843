"""Fitting of curve models to a lab's table, and model comparison."""
