"""Experiments with stimuli relative to each unit's preferred grating."""
