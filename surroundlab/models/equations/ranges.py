"""Search ranges that several equations share."""

from surroundlab.base.parameters import Parameter


def make_gain_range(low: float, high: float, unit: str = "response") -> Parameter:
    """Return the range of a positive gain, with starts from `low` to `high` times `unit`."""
    return Parameter((low, high), (1e-4, 1e7), unit)


def make_weight_range(low: float, high: float) -> Parameter:
    """Return the range of a non-negative surround weight, with starts from `low` to `high`."""
    return Parameter((low, high), (0, 1e6), small=low / 2)


EXPONENT = Parameter((1.2, 3), (0.2, 8))
SEMISATURATION = Parameter((0.02, 0.5), (1e-3, 10))
DIVISOR = Parameter((0.05, 3), (-0.99, 1e4), "per surround", small=0.3)
"""The v of ``1 + v Cs``, which must stay positive."""
BASELINE = Parameter((0, 0.3), (-2, 2), "response", small=0.5, is_rate=True)
