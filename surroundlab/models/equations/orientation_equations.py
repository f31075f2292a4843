"""Effects of a surround's orientation, in degrees relative to the center's, and of its gap."""

from typing import Any

import numpy as np

from surroundlab.base.arrays import Array
from surroundlab.base.parameters import Parameter
from surroundlab.models.curves.curve_model import TableFacts, equation
from surroundlab.models.equations import ranges
from surroundlab.models.equations.contrast_equations import is_contrast_table

_SIGMA = Parameter((10, 50), (5, 90))
_POOL = {
    "Rmax": ranges.make_gain_range(0.5, 3),
    "s": ranges.SEMISATURATION,
    "n": ranges.EXPONENT,
    "R0": ranges.BASELINE,
}
_TUNING = {
    "untuned": ranges.make_weight_range(0.003, 1),
    "tuned": ranges.make_weight_range(0.01, 3),
    "sigma": _SIGMA,
}
_LEVEL = Parameter((0.3, 1.2), (-10, 10), "response", small=0.5)
_DEPTH = Parameter((0.05, 1), (-10, 10), "response", small=0.5)
_REACH = {"reach": Parameter((0.3, 3), (1e-2, 1e3), "gap")}
_ROLES: dict[str, Any] = {"gain": "Rmax", "baseline": "R0"}
_MIN_CURVE_LEVELS = 3
_POOL_SYMBOLS = "Rmax is the gain, s the half-saturation contrast and n the exponent."
_TUNING_SYMBOLS = (
    "G is a Gaussian of the surround's orientation, with width sigma, and is 1 when parallel."
)


def _wrap_orientation(angle: Array) -> Array:
    """Wrap `angle` to -90..90 degrees, since orientation has a period of 180 degrees."""
    return angle - 180 * np.rint(angle / 180)


def _compute_tuning(angle: Array, sigma: Array) -> Array:
    return np.exp(-0.5 * _wrap_orientation(angle) ** 2 / sigma**2)


def _compute_normalized_drive(
    center: Array, surround: Array, weight: Array, s: Array, n: Array
) -> Array:
    power = center**n
    return power / (s**n + power + weight * surround**n)


def _is_curve(table: TableFacts, column: str) -> bool:
    return is_contrast_table(table) and table.levels.get(column, 0) >= _MIN_CURVE_LEVELS


def _has_contrasts(table: TableFacts) -> bool:
    """Return whether `table` has more than one contrast pair, as a contrast response needs."""
    contrasts = {"center_contrast", "surround_contrast"}
    has_columns = contrasts <= set(table.levels)
    return table.measure == "threshold" or (has_columns and table.has_variation(*contrasts))


@equation(
    name="tuned-surround",
    parameters=_POOL | _TUNING,
    per_condition=["untuned", "tuned"],
    suits=lambda table: _is_curve(table, "surround_orientation") and _has_contrasts(table),
    **_ROLES,
    formula="R0 + Rmax Ct^n / (s^n + Ct^n + k Cs^n), with k = untuned + tuned G(angle; sigma)",
    symbols=f"{_POOL_SYMBOLS} untuned and tuned are the two parts of the surround's weight. "
    + _TUNING_SYMBOLS,
)
def tuned_surround(
    center_contrast: Array,
    surround_contrast: Array,
    surround_orientation: Array,
    Rmax: Array = 30.0,
    s: Array = 0.1,
    n: Array = 2.0,
    untuned: Array = 0.05,
    tuned: Array = 0.3,
    sigma: Array = 25.0,
    R0: Array = 0.0,
) -> Array:
    """Return the response normalized by an orientation-tuned surround."""
    weight = untuned + tuned * _compute_tuning(surround_orientation, sigma)
    return R0 + Rmax * _compute_normalized_drive(center_contrast, surround_contrast, weight, s, n)


@equation(
    name="surround-gap",
    parameters={**_POOL, "k": ranges.make_weight_range(0.01, 3), **_REACH},
    per_condition=["k"],
    suits=lambda table: _is_curve(table, "gap"),
    **_ROLES,
    formula="R0 + Rmax Ct^n / (s^n + Ct^n + k exp(-gap / reach) Cs^n)",
    symbols=f"{_POOL_SYMBOLS} k is an abutting surround's weight, which falls to 37% at a gap of "
    "reach.",
)
def surround_gap(
    center_contrast: Array,
    surround_contrast: Array,
    gap: Array,
    Rmax: Array = 30.0,
    s: Array = 0.1,
    n: Array = 2.0,
    k: Array = 0.3,
    reach: Array = 1.0,
    R0: Array = 0.0,
) -> Array:
    """Return the response normalized by a surround whose weight decays with its gap."""
    weight = k * np.exp(-gap / reach)
    return R0 + Rmax * _compute_normalized_drive(center_contrast, surround_contrast, weight, s, n)


@equation(
    name="tuned-surround-gap",
    parameters=_POOL | _TUNING | _REACH,
    per_condition=["untuned", "tuned"],
    suits=lambda table: _is_curve(table, "surround_orientation") and table.has_variation("gap"),
    **_ROLES,
    formula="R0 + Rmax Ct^n / (s^n + Ct^n + (untuned + tuned G) exp(-gap / reach) Cs^n)",
    symbols=f"{_POOL_SYMBOLS} untuned and tuned are the two parts of the surround's weight, which "
    f"falls to 37% at a gap of reach. {_TUNING_SYMBOLS}",
)
def tuned_surround_gap(
    center_contrast: Array,
    surround_contrast: Array,
    surround_orientation: Array,
    gap: Array,
    Rmax: Array = 30.0,
    s: Array = 0.1,
    n: Array = 2.0,
    untuned: Array = 0.05,
    tuned: Array = 0.3,
    sigma: Array = 25.0,
    reach: Array = 1.0,
    R0: Array = 0.0,
) -> Array:
    """Return the response normalized by a tuned surround whose weight decays with its gap."""
    weight = (untuned + tuned * _compute_tuning(surround_orientation, sigma)) * np.exp(-gap / reach)
    return R0 + Rmax * _compute_normalized_drive(center_contrast, surround_contrast, weight, s, n)


@equation(
    name="tuned-ratio",
    parameters={
        "gain": ranges.make_gain_range(0.2, 10),
        "v_untuned": ranges.DIVISOR,
        "v_tuned": ranges.DIVISOR,
        "sigma": _SIGMA,
    },
    gain="gain",
    per_condition=["v_untuned", "v_tuned"],
    suits=lambda table: _is_curve(table, "surround_orientation") and not table.is_rate,
    formula="gain Ct / max(1 + v Cs, 0.01), with v = v_untuned + v_tuned G(angle; sigma)",
    symbols="v_untuned and v_tuned are the two parts of the surround's strength, which is negative "
    f"for facilitation, and gain only sets the scale. {_TUNING_SYMBOLS}",
)
def tuned_ratio(
    center_contrast: Array,
    surround_contrast: Array,
    surround_orientation: Array,
    gain: Array = 20.0,
    v_untuned: Array = 0.2,
    v_tuned: Array = 0.5,
    sigma: Array = 25.0,
) -> Array:
    """Return `contrast_ratio` with an orientation-tuned surround strength."""
    weight = v_untuned + v_tuned * _compute_tuning(surround_orientation, sigma)
    return gain * center_contrast / np.maximum(1 + weight * surround_contrast, 0.01)


def _is_single_curve(table: TableFacts) -> bool:
    return table.is_rate and _is_curve(table, "surround_orientation") and not _has_contrasts(table)


@equation(
    name="orientation-curve",
    parameters={"level": _LEVEL, "depth": _DEPTH, "sigma": _SIGMA},
    baseline="level",
    gain="depth",
    per_condition=["level", "depth"],
    derived={"tuned_share": lambda p: p["depth"] / p["level"]},
    suits=_is_single_curve,
    formula="level - depth G(angle; sigma)",
    symbols=f"level is the response far from the dip, and depth the dip's depth. {_TUNING_SYMBOLS}",
)
def orientation_curve(
    surround_orientation: Array, level: Array = 1.0, depth: Array = 0.5, sigma: Array = 25.0
) -> Array:
    """Return a Gaussian dip, for responses measured at a single pair of contrasts."""
    return level - depth * _compute_tuning(surround_orientation, sigma)


@equation(
    name="direction-curve",
    parameters={"level": _LEVEL, "depth": _DEPTH, "opposite": _DEPTH, "sigma": _SIGMA},
    baseline="level",
    per_condition=["level", "depth", "opposite"],
    suits=lambda table: _is_single_curve(table) and table.spans["surround_orientation"] > 180,
    formula="level - depth G(angle) - opposite G(180 - angle)",
    symbols="level is the response far from both dips. depth is that of the dip in the center's "
    "drift direction, and opposite that of the other dip. G is a Gaussian with width sigma.",
)
def direction_curve(
    surround_orientation: Array,
    level: Array = 1.0,
    depth: Array = 0.5,
    opposite: Array = 0.3,
    sigma: Array = 25.0,
) -> Array:
    """Return two Gaussian dips 180 degrees apart, for a drifting surround."""
    distance = np.abs(surround_orientation - 360 * np.rint(surround_orientation / 360))
    same_dip, opposite_dip = (
        np.exp(-0.5 * (distance / sigma) ** 2),
        np.exp(-0.5 * ((180 - distance) / sigma) ** 2),
    )
    return level - depth * same_dip - opposite * opposite_dip


def _compute_tilt_lobes(angle: Array, peak: Array) -> Array:
    """Return a Gaussian's derivative, scaled to 1 at `peak` and repeated every 180 degrees."""
    wrapped_angle = _wrap_orientation(angle)
    return sum(
        offset / peak * np.exp(0.5 - 0.5 * (offset / peak) ** 2)
        for offset in (wrapped_angle, wrapped_angle - 180 * np.sign(wrapped_angle))
    )


@equation(
    parameters={
        "repulsion": Parameter((0.3, 1.2), (-10, 10), "response", small=0.5),
        "peak": Parameter((8, 30), (2, 45)),
        "attraction": Parameter((0.02, 0.5), (-10, 10), "response", small=0.5),
        "bias": Parameter((-0.5, 0.5), (-2, 2), "response", small=0.5),
    },
    baseline="bias",
    per_condition=["repulsion", "peak", "attraction", "bias"],
    suits=lambda table: table.measure == "tilt_illusion",
    formula="bias + repulsion L(angle) - attraction L(90 - angle)",
    symbols="L(x) = (x / peak) exp(1/2 - x^2 / (2 peak^2)), repeated every 180 degrees, is 1 at "
    "the angle peak. repulsion is greatest that far from parallel, and attraction as far from "
    "orthogonal. bias is the subject's bias without a surround.",
)
def tilt(
    surround_orientation: Array,
    repulsion: Array = 2.0,
    peak: Array = 15.0,
    attraction: Array = 0.5,
    bias: Array = 0.0,
) -> Array:
    """Return the tilt illusion."""
    direct = _compute_tilt_lobes(surround_orientation, peak)
    indirect = _compute_tilt_lobes(90 - surround_orientation, peak)
    return bias + repulsion * direct - attraction * indirect
