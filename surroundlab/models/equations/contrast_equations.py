"""Responses to a center contrast Ct in a surround contrast Cs.

The gain and subtraction models are recalled from Cavanaugh et al. (2002), and not checked against
the paper.
"""

from dataclasses import replace

import numpy as np

from surroundlab.base.arrays import Array
from surroundlab.base.parameters import Parameter
from surroundlab.models.curves.curve_model import CurveModel, TableFacts, equation
from surroundlab.models.equations import ranges

_GAIN_CONTROL = {"a": ranges.EXPONENT, "b": ranges.EXPONENT, "s": ranges.SEMISATURATION}
_NAKA_RUSHTON = {
    "Rmax": ranges.make_gain_range(0.5, 2),
    "c50": ranges.SEMISATURATION,
    "n": ranges.EXPONENT,
    "R0": ranges.BASELINE,
}
_NAKA_RUSHTON_SYMBOLS = "Rmax is the gain, c50 the half-saturation contrast and n the exponent."
MIN_CONTRAST_LEVELS = 3


def is_contrast_table(table: TableFacts) -> bool:
    """Return whether `table` measures contrast effects, not size tuning, pedestals or tilt."""
    is_size_tuning = table.is_rate and table.has_variation("diameter")
    is_pedestal_or_tilt = (
        table.has_variation("pedestal_contrast") or table.measure == "tilt_illusion"
    )
    return not is_size_tuning and not is_pedestal_or_tilt


def _is_contrast_only_table(table: TableFacts) -> bool:
    return is_contrast_table(table) and not table.has_variation("surround_orientation", "gap")


@equation(
    name="contrast-ratio",
    parameters={"gain": ranges.make_gain_range(0.2, 10), "v": ranges.DIVISOR},
    gain="gain",
    per_condition=["v"],
    suits=lambda table: is_contrast_table(table) and not table.is_rate,
    formula="gain Ct / (1 + v Cs)",
    symbols="v is the surround's strength, and gain only sets the scale. The surround divides "
    "every center contrast by the same factor.",
)
def contrast_ratio(
    center_contrast: Array, surround_contrast: Array, gain: Array = 20.0, v: Array = 0.5
) -> Array:
    """Return the simplest surround effect, which a few matches or thresholds can determine.

    A negative v enhances.
    """
    return gain * center_contrast / (1 + v * surround_contrast)


@equation(
    parameters={
        "Rmax": ranges.make_gain_range(0.5, 3),
        **_GAIN_CONTROL,
        "k": ranges.make_weight_range(0.01, 3),
        "R0": ranges.BASELINE,
    },
    gain="Rmax",
    baseline="R0",
    per_condition=["k"],
    suits=is_contrast_table,
    derived={"k/s^b": lambda p: p["k"] / p["s"] ** p["b"]},
    formula="R0 + Rmax Ct^a / (s^b + Ct^b + k Cs^b)",
    symbols="Yao's eq. 1, which can only suppress. Rmax is the gain, s the half-saturation "
    "contrast and k the surround's weight; a and b are exponents.",
)
def normalization(
    center_contrast: Array,
    surround_contrast: Array,
    Rmax: Array = 30.0,
    a: Array = 2.0,
    b: Array = 2.0,
    s: Array = 0.1,
    k: Array = 0.3,
    R0: Array = 0.0,
) -> Array:
    """Return the divisively normalized response."""
    pool = s**b + k * surround_contrast**b + center_contrast**b
    return R0 + Rmax * (center_contrast**a / pool)


@equation(
    name="xing-heeger",
    parameters={
        "k": ranges.make_gain_range(5, 500),
        "p": ranges.EXPONENT,
        "q": ranges.EXPONENT,
        "a": Parameter((5, 500), (1e-2, 1e7)),
        "We": ranges.make_weight_range(0.1, 3),
        "pe": Parameter((0.15, 1), (0.02, 8)),
        "Wi": ranges.make_weight_range(1, 300),
        "qi": ranges.EXPONENT,
        "R0": ranges.BASELINE,
    },
    gain="k",
    baseline="R0",
    per_condition=["We", "Wi"],
    suits=_is_contrast_only_table,
    formula="R0 + k (1 + We Cs^pe) Ct^p / (1 + a Ct^q + Wi Cs^qi)",
    symbols="k is the gain and a the center's saturation. We and Wi are the surround's weights in "
    "enhancement and suppression; p, q, pe and qi are exponents.",
)
def xing_heeger(
    center_contrast: Array,
    surround_contrast: Array,
    k: Array = 1000.0,
    p: Array = 2.3,
    q: Array = 2.0,
    a: Array = 100.0,
    We: Array = 0.4,
    pe: Array = 0.3,
    Wi: Array = 50.0,
    qi: Array = 2.0,
    R0: Array = 0.0,
) -> Array:
    """Return the response with both surround enhancement and suppression.

    The form is recalled from Xing & Heeger (2001), and not checked against the paper.
    """
    enhancement = 1 + We * surround_contrast**pe
    pool = 1 + Wi * surround_contrast**qi + a * center_contrast**q
    return R0 + k * enhancement * center_contrast**p / pool


@equation(
    parameters={
        "A": ranges.make_gain_range(0.1, 1.5),
        **_GAIN_CONTROL,
        "B": ranges.make_weight_range(0.2, 5),
        "q": Parameter((0.2, 3), (1e-3, 1e3)),
        "g": Parameter((1, 4), (0.2, 20)),
        "R0": ranges.BASELINE,
    },
    gain="A",
    baseline="R0",
    per_condition=["q"],
    suits=_is_contrast_only_table,
    formula="R0 + A Ct^a / (s^b + Ct^b) (1 + B / (1 + (q Cs / Ct)^g))",
    symbols="Yao's eq. 2. A is the gain and s the half-saturation contrast; a and b are exponents. "
    "B is the depth of suppression, which is half-maximal at Ct = q Cs, and g is its steepness.",
)
def multiplicative(
    center_contrast: Array,
    surround_contrast: Array,
    A: Array = 10.0,
    a: Array = 2.0,
    b: Array = 2.0,
    s: Array = 0.1,
    B: Array = 1.0,
    q: Array = 1.0,
    g: Array = 2.0,
    R0: Array = 0.0,
) -> Array:
    """Return the multiplicatively suppressed response, which is R0 at Ct = 0.

    Its suppression saturates at ``1 / (1 + B)``, whereas that of `normalization` tends to 0.
    """
    relative_surround = surround_contrast / np.maximum(center_contrast, 1e-12)
    release = 1 + B / (1 + (q * relative_surround) ** g)
    return R0 + A * (center_contrast**a / (s**b + center_contrast**b)) * release


@equation(
    parameters={
        "K": ranges.make_gain_range(0.5, 4),
        "p": Parameter((1.8, 3), (0.5, 8)),
        "q": Parameter((1.5, 2.5), (0.5, 8)),
        "z": Parameter((0.005, 0.1), (1e-4, 10)),
        "w": ranges.make_weight_range(0.001, 0.3),
    },
    gain="K",
    per_condition=["w"],
    suits=lambda table: table.has_variation("pedestal_contrast") and not table.is_rate,
    formula="K C^p / (z^q + C^q + w Cs^q)",
    symbols="C is the pedestal's plus the target's contrast, K the gain and w the surround's "
    "weight; p and q are exponents, and z is the contrast at which compression begins.",
)
def foley(
    center_contrast: Array,
    surround_contrast: Array = None,
    K: Array = 30.0,
    p: Array = 2.4,
    q: Array = 2.0,
    z: Array = 0.02,
    w: Array = 0.01,
) -> Array:
    """Return a transducer that accelerates below z, which gives the dipper, and then compresses.

    The form is recalled from Foley (1994), and not checked against the paper.
    """
    pool = z**q + center_contrast**q
    if surround_contrast is not None:
        pool = pool + w * surround_contrast**q
    return K * (center_contrast**p / pool)


def _has_curves(table: TableFacts) -> bool:
    condition_columns = set(table.levels) - {"center_contrast"}
    # Where a surround's contrast varies, the models that read it need fewer parameters.
    min_levels = MIN_CONTRAST_LEVELS + table.has_variation("surround_contrast")
    is_curve = table.levels.get("center_contrast", 0) >= min_levels
    return (
        table.is_rate
        and is_curve
        and table.has_variation(*condition_columns)
        and not table.has_variation("diameter")
    )


def _compute_naka_rushton(contrast: Array, c50: Array, n: Array) -> Array:
    power = contrast**n
    return power / (c50**n + power)


@equation(
    name="both-gains",
    parameters=_NAKA_RUSHTON,
    gain="Rmax",
    baseline="R0",
    per_condition=["Rmax", "c50"],
    suits=_has_curves,
    formula="R0 + Rmax Ct^n / (c50^n + Ct^n)",
    symbols=f"{_NAKA_RUSHTON_SYMBOLS} A surround both scales the curve and shifts it.",
)
def both_gains(
    center_contrast: Array, Rmax: Array = 30.0, c50: Array = 0.1, n: Array = 2.0, R0: Array = 0.0
) -> Array:
    """Return the Naka-Rushton response."""
    return R0 + Rmax * _compute_naka_rushton(center_contrast, c50, n)


@equation(
    parameters={**_NAKA_RUSHTON, "T": Parameter((0.02, 0.5), (0, 1e3), "response", small=0.3)},
    baseline="R0",
    per_condition=["T"],
    suits=_has_curves,
    formula="R0 + max(0, Rmax Ct^n / (c50^n + Ct^n) - T)",
    symbols=f"{_NAKA_RUSHTON_SYMBOLS} A surround subtracts T from the driven response.",
)
def subtraction(
    center_contrast: Array,
    Rmax: Array = 30.0,
    c50: Array = 0.1,
    n: Array = 2.0,
    T: Array = 1.0,
    R0: Array = 0.0,
) -> Array:
    """Return the Naka-Rushton response minus T, rectified."""
    driven = Rmax * _compute_naka_rushton(center_contrast, c50, n) - T
    return R0 + np.where(Rmax < 0, np.minimum(driven, 0), np.maximum(driven, 0))


def _make_gain_model(name: str, parameter: str, effect: str) -> CurveModel:
    symbols = f"{_NAKA_RUSHTON_SYMBOLS} A surround {effect}."
    return replace(both_gains, name=name, per_condition=(parameter,), symbols=symbols)


response_gain = _make_gain_model("response-gain", "Rmax", "scales the driven response")
contrast_gain = _make_gain_model("contrast-gain", "c50", "shifts the curve along log contrast")
SINGLE_PARAMETER_MODELS = (response_gain, contrast_gain, subtraction)
"""The models in which a surround changes exactly one parameter."""
