"""Published values, and summary curves of human data, derived from public data.

``tests/data/test_measured_curves.py`` derives each curve from its source files.
"""

from dataclasses import dataclass
from typing import NamedTuple

CAVANAUGH = "Cavanaugh et al. 2002"
SAWADA = "Sawada & Petrov 2017"


@dataclass(frozen=True)
class Histogram:
    """Counts of macaque V1 cells from Cavanaugh et al. (2002), as binned by Brain-Score."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


_OCTAVE_EDGES_DEGREES = tuple(2.0**power for power in range(-4, 5))

SUPPRESSION_INDEX = Histogram((0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2), (66, 44, 38, 23, 16, 3))
SUMMATION_FIELD = Histogram(_OCTAVE_EDGES_DEGREES, (0, 9, 30, 55, 42, 10, 2, 0))
SURROUND_DIAMETER = Histogram(_OCTAVE_EDGES_DEGREES, (0, 0, 2, 20, 33, 49, 40, 4))
SURROUND_RATIO = Histogram((1, 2, 4, 8, 16, 32), (69, 38, 31, 10, 0))

MEAN_SUPPRESSION = 0.38
"""Cavanaugh et al. 2002."""
OTHER_MEAN_SUPPRESSION = 0.67
"""Jones et al. 2001."""
TUNING_CORRELATION = -0.858
"""Jones et al. 2002, as quoted by Pan et al."""
LOW_CONTRAST_WIDENING = 2.3
"""Sceniak et al. 1999."""
AREA_EFFECT = 2.7
"""Petrov & McKee 2006. The exact definition of this ratio is not confirmed."""


class MeasuredCurve(NamedTuple):
    """A published curve with its axis labels. If `is_log` is true, its y axis is logarithmic."""

    name: str
    title: str
    x_label: str
    y_label: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    source: str
    is_log: bool = False


_ORIENTATION_LABEL = "surround orientation (degrees)"

MATCHES = MeasuredCurve(
    "matches",
    "human: matches",
    _ORIENTATION_LABEL,
    "matched / true contrast",
    (0, 20, 45, 70, 90),
    (0.891, 0.905, 0.926, 0.929, 0.934),
    "the mean of 29 subjects in a near surround, with both contrasts taken as 80% (Pokorny, "
    "Schallmo, Sponheim & Olman 2023)",
)
THRESHOLDS = MeasuredCurve(
    "thresholds",
    "human: thresholds",
    _ORIENTATION_LABEL,
    "threshold / no-surround threshold",
    (0, 90),
    (11.4, 0.89),
    "the geometric mean of 20 subjects in a 25% surround (inferred to be Canoluk, Moors & Goffaux "
    "2023)",
    is_log=True,
)
MEASURED_CURVES = (MATCHES, THRESHOLDS)

HUMAN_DISPLAY = {"diameter": 3, "outer_diameter": 20}
"""In periods. Neither study's geometry is confirmed, so this is Mannion, Donkin & Whitford's."""
