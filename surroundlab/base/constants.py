"""Constants that must be known before any heavy library is imported."""

VERSION = "0.1.0"
MAX_PIXELS = 100_000_000
