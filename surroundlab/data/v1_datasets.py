"""`MeasuredDataset`, and summaries of seven published experiments on V1.

The summaries are averaged, folded by symmetry and rounded. ``tests/data/test_v1_datasets.py``
derives each from its source table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surroundlab.base.errors import InputError, check_choice
from surroundlab.base.files import compute_fingerprint

_FREE_TERMS = ("gain", "baseline", "scale")


@dataclass(frozen=True, eq=False)
class MeasuredDataset:
    """Neural responses to a design, on which observers are ranked and calibrated.

    Parameters
    ----------
    name
        Its name in tables and figures.
    design
        The columns of a design. Apertures are in summation fields, periods in preferred periods,
        and angles are relative to the center's. By default the center is the summation field,
        and a surround starts a quarter period outside it.
    response
        The measured value of each point.
    free
        What is fitted for each observer: ``gain`` >= 0, ``baseline``, and a ``scale`` of the
        apertures from 0.5 to 2. Without a gain, 1 is the response to the center alone.
    citation
        The source of the data.
    points
        For each row of `design`, the index of the point that averages it. By default each row is
        one point.
    x, series
        For figures: the column along the x axis, and each point's line label. By default the
        column with the most levels, and the levels of the others.
    phenomena
        The scoreboard's rows that measure the same effects, and so are no test of an observer
        that was calibrated on these data.

    Examples
    --------
    >>> design = {"surround_contrast": [0, 0.1, 0.3, 1]}
    >>> MeasuredDataset("surround-contrast", design, [31, 28, 20, 14], ("gain",)).name
    'surround-contrast'
    """

    name: str
    design: Mapping[str, Any]
    response: Sequence[float]
    free: tuple[str, ...] = ("gain", "baseline")
    citation: str = ""
    points: Sequence[int] | None = None
    x: str | None = None
    series: Sequence[str] = ()
    phenomena: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for term in self.free:
            check_choice(f"a term in `free` of {self.name}", term, _FREE_TERMS)
        if len(self.response) < self.min_point_count:
            raise InputError(
                f"{self.name}: has {len(self.response)} distinct stimuli, and an R² with "
                f"{len(self.free)} free terms needs {self.min_point_count}"
            )
        if not np.isfinite(self.response).all() or not np.ptp(self.response):
            raise InputError(f"{self.name}: `response` must be finite, and must not be constant")

    @property
    def fingerprint(self) -> str:
        """A digest of the responses, which identifies the data under any name or row order."""
        return compute_fingerprint(np.sort(self.response).astype(np.float32))

    @property
    def min_point_count(self) -> int:
        """The fewest points that get an R²: three, and two more than the free terms."""
        return max(3, len(self.free) + 2)


def _parse_numbers(text: str) -> list[float]:
    return [float(word) for word in text.split()]


_CAVANAUGH = "Cavanaugh, Bair & Movshon 2002, read off a figure by a third party"
_SIZE_ROWS = (
    *("size-suppression", "suppression-distribution", "surround-ratio-distribution"),
    *("summation-field-distribution", "surround-diameter-distribution"),
)
_SURROUND_ORIENTATION_ROWS = ("orientation-tuned-suppression", "clear-surround-orientation")

SIZE = MeasuredDataset(
    "size",
    {"diameter": 2 ** (np.arange(-2, 7) / 2)},
    _parse_numbers("0.70 0.81 0.95 0.94 0.87 0.75 0.62 0.54 0.48"),
    citation="64 macaque multi-units selected for suppression; Nurminen, Bijanzadeh & Angelucci "
    "2023",
    phenomena=_SIZE_ROWS,
)
_SIZE_BY_CONTRAST = MeasuredDataset(
    "size-by-contrast",
    {
        "diameter": np.tile([0.7, 1, 2, 3, 4, 5], 5),
        "center_contrast": np.repeat([0.06, 0.13, 0.25, 0.5, 1], 6),
    },
    _parse_numbers(
        "0.13 0.20 0.42 0.36 0.23 0.24  0.57 0.71 0.66 0.56 0.40 0.40  0.69 1 0.95 0.77 0.66 0.58"
    ),
    ("gain", "scale"),
    f"one macaque cell; {_CAVANAUGH}",
    points=(6 * np.repeat([0, 0, 1, 1, 2], 6) + np.tile(np.arange(6), 5)).tolist(),
    series=np.repeat(["6 and 13%", "25 and 50%", "100%"], 6).tolist(),
    phenomena=(*_SIZE_ROWS, "low-contrast-widening", "size-shifts-contrast"),
)
_DISC_AND_ANNULUS = MeasuredDataset(
    "disc-and-annulus",
    {"diameter": [0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4] * 2, "annulus": np.repeat([0, 1], 8)},
    _parse_numbers("0.31 0.83 0.98 0.65  0.61 0.35 0.06 0.03"),
    ("gain", "scale"),
    f"one macaque cell; {_CAVANAUGH}",
    points=np.repeat(range(8), 2).tolist(),
    series=["disc"] * 4 + ["annulus, by its hole"] * 4,
    phenomena=(*_SIZE_ROWS, "hole-lowers-response"),
)
_SURROUND_ORIENTATION = MeasuredDataset(
    "surround-orientation",
    {"surround_contrast": 1, "surround_orientation": [-90, -45, 0, 45, 90]},
    _parse_numbers("0.89 0.74 0.55 0.74 0.86"),
    (),
    f"the mean of 34 macaque cells; {_CAVANAUGH}",
    phenomena=_SURROUND_ORIENTATION_ROWS,
)
_CONTRAST_BY_SURROUND = MeasuredDataset(
    "contrast-by-surround",
    {
        "center_contrast": [0, 0.03, 0.06, 0.12, 0.25, 0.5] * 3,
        "surround_contrast": np.repeat([0, 0.5, 0.5], 6),  # The figure's is not confirmed.
        "surround_orientation": np.repeat([0, 90, 0], 6),
    },
    _parse_numbers("0 0.42 0.99  0.01 0.22 0.80  0 0.02 0.29"),
    ("gain",),
    f"one macaque cell; {_CAVANAUGH}",
    points=np.repeat(range(9), 2).tolist(),
    x="center_contrast",
    series=np.repeat(["no surround", "orthogonal", "parallel"], 3).tolist(),
    phenomena=("sigmoid-contrast-response", "divisive", "surround-orientation-lowers-gain"),
)
# At a center of 0 or 90 degrees, opposite surround angles are mirror images. NaN is no surround.
_SURROUNDS = [np.nan, 0, 30, 60, 90, *[np.nan, -60, -30, 0, 30, 60, 90] * 2, np.nan, 0, 30, 60, 90]
_CENTER_BY_SURROUND = MeasuredDataset(
    "center-by-surround",
    {
        "center_orientation": np.repeat([0, 30, 60, 90], [5, 7, 7, 5]),
        "surround_contrast": 1 * np.isfinite(_SURROUNDS),
        "surround_orientation": np.nan_to_num(_SURROUNDS),
    },
    _parse_numbers(
        "1 0.50 0.67 0.80 0.76  0.76 0.59 0.52 0.42 0.63 0.62 0.64 "
        "0.51 0.42 0.33 0.31 0.37 0.41 0.44  0.45 0.29 0.29 0.38 0.43"
    ),
    citation="a macaque population; Trott & Born 2015, read off a figure by the Serre laboratory",
    x="center_orientation",
    series=["no surround" if np.isnan(angle) else f"surround {angle:+g}°" for angle in _SURROUNDS],
    phenomena=(*_SURROUND_ORIENTATION_ROWS, "dip-follows-center", "orientation-tuning"),
)
# The source has five contrasts. These are every other one, and the number of angles for each pair.
_PLAIDS = {(0, 0): 1, (12, 0): 7, (12, 12): 4, (50, 0): 7, (50, 12): 7, (50, 50): 4}
_PLAID_CONTRASTS = np.repeat(list(_PLAIDS), list(_PLAIDS.values()), axis=0)
_PLAID = MeasuredDataset(
    "plaids",
    {
        "center_orientation": np.concatenate([15 * np.arange(count) for count in _PLAIDS.values()]),
        "center_contrast": _PLAID_CONTRASTS[:, 0] / 100,
        "plaid_contrast": _PLAID_CONTRASTS[:, 1] / 100,
        "plaid_phase": 90,  # The components then neither add nor cancel, as on average over cells.
    },
    _parse_numbers(
        "0.12  0.66 0.49 0.23 0.09 0.06 0.04 0.01  0.37 0.23 0.09 0.05 "
        "0.98 0.74 0.39 0.15 0.07 0.04 0.02  0.92 0.73 0.36 0.13 0.05 0.03 0  0.44 0.26 0.09 0.02"
    ),
    citation="a cat population; Busse, Wade & Carandini 2009, read off a figure by the Serre "
    "laboratory",
    series=[f"{test}% + {mask}%" for test, mask in _PLAID_CONTRASTS],
    phenomena=("plaid-shifts-contrast", "plaid-any-orientation", "orientation-tuning"),
)
V1_DATASETS = (
    SIZE,
    _SIZE_BY_CONTRAST,
    _DISC_AND_ANNULUS,
    _SURROUND_ORIENTATION,
    _CONTRAST_BY_SURROUND,
    _CENTER_BY_SURROUND,
    _PLAID,
)


def list_calibrated_names(datasets: Sequence[MeasuredDataset]) -> tuple[str, ...]:
    """Return ``Observer.set_on`` for an observer that was calibrated on `datasets`."""
    names = (name for dataset in datasets for name in (dataset.fingerprint, *dataset.phenomena))
    return tuple(dict.fromkeys(names))
