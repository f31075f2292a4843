"""Each speed claim beside its baseline. Run ``python -m benchmarks --help``."""
