"""Contour detection with surround inhibition, scored against ground-truth contours."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xarray as xr

from surroundlab.base.errors import InputError
from surroundlab.data.images import find_images, read_image, read_named_luminance
from surroundlab.data.results import as_result
from surroundlab.models.inhibition import (
    Inhibition,
    apply_hysteresis,
    contour_score,
    inhibit,
    thin_edges,
)

DEFAULT_STRONG, DEFAULT_WEAK = 0.013, 0.05
_DEFAULT_SETTINGS = Inhibition()
_MIN_SIDE, _MAX_SIDE = 8, 8192
_TRUTH_SUFFIXES = ("_gt_binary", "_gt", "_truth")


def detect_contours(
    image: np.ndarray | str | Path,
    settings: Inhibition = _DEFAULT_SETTINGS,
    *,
    truth: np.ndarray | str | Path | None = None,
    strong: float = DEFAULT_STRONG,
    weak: float = DEFAULT_WEAK,
) -> xr.Dataset:
    """Inhibit, thin and threshold an image; see `Inhibition` and `apply_hysteresis`.

    The response ``[E - alpha H]+`` of `inhibit` is kept where it peaks across its orientation.
    Contours then start at the strongest of those pixels and follow the weaker ones.

    Parameters
    ----------
    image
        A file, or an array ``[row, column]`` or ``[row, column, rgb]``, with sides of 8 to 8192 px.
    settings
        The inhibition operator's filters, variant and strength.
    truth
        Ground-truth contours, of the image's size: a boolean array, or an image in which the
        contours are the less frequent of dark and light.
    strong
        The fraction of all pixels that may start a contour, which sets the upper threshold.
    weak
        The lower threshold for continuing a contour, as a fraction of the upper threshold.

    Returns
    -------
    xarray.Dataset
        ``energy`` and ``response`` in the image's units, and boolean ``contours``, on
        ``[row, column]``. With `truth` it adds that map, and `contour_score`'s ``performance``,
        ``correct``, ``false_positives`` and ``false_negatives``.

    References
    ----------
    Yao (2009). Modeling the Nature of Centre-Surround Interactions in Early Visual Cortex,
    eq. 6-12.

    Grigorescu, Petkov & Westenberg (2003), for the whole ring and the score.

    Examples
    --------
    >>> square = np.pad(np.ones((40, 40)), 30)
    >>> bool(detect_contours(square)["contours"][50, 28:32].any())
    True
    """
    name, pixels = read_named_luminance(image)
    rows, columns = pixels.shape
    if min(rows, columns) < _MIN_SIDE or max(rows, columns) > _MAX_SIDE:
        raise InputError(
            f"{name}: has {rows} x {columns} pixels; sides must be from {_MIN_SIDE} to {_MAX_SIDE}"
        )
    if pixels.min() == pixels.max():
        raise InputError(f"{name}: is constant, so it has no contours")
    inhibited = inhibit(pixels, settings)
    contours = apply_hysteresis(thin_edges(inhibited, settings), strong, weak)
    maps = {"energy": inhibited.energy, "response": inhibited.response, "contours": contours}
    scores = {}
    if truth is not None:
        maps["truth"] = _load_truth(truth, pixels.shape)
        scores = contour_score(contours, maps["truth"])
    variables = {key: (("row", "column"), array) for key, array in maps.items()}
    result = xr.Dataset({**variables, **scores})
    options = {**asdict(settings), "alpha": settings.strength, "strong": strong, "weak": weak}
    return as_result(result, "contours", options)


def compute_remaining_energy_fraction(results: Iterable[xr.Dataset]) -> float:
    """Return the mean of ``sum(response) / sum(energy)`` over `results` of `detect_contours`."""
    fractions = [float(result["response"].sum() / result["energy"].sum()) for result in results]
    return float(np.mean(fractions))


def _load_truth(truth: np.ndarray | str | Path, shape: tuple[int, ...]) -> np.ndarray:
    """Return the contour mask: the less frequent of dark and light, so either polarity works."""
    if isinstance(truth, str | Path):
        name, pixels = str(truth), read_image(truth)
    else:
        name, pixels = "truth", np.asarray(truth)
    if pixels.shape != shape:
        raise InputError(
            f"{name}: is {' x '.join(map(str, pixels.shape))}, but its image is "
            f"{shape[0]} x {shape[1]}"
        )
    if pixels.dtype == bool:
        return pixels
    is_dark = pixels < (float(pixels.min()) + float(pixels.max())) / 2
    return is_dark if is_dark.mean() <= 0.5 else ~is_dark


def match_ground_truth(images: Sequence[Path], directory: Path | None) -> dict[Path, Path | None]:
    """Map each image to ``NAME_gt_binary``, ``NAME_gt``, ``NAME_truth`` or ``NAME`` in `directory`.

    A file in `images` that is the ground truth of another one is excluded from the keys.
    """
    stems = {path.stem.lower() for path in images}
    truth_stems = {stem + suffix for stem in stems for suffix in _TRUTH_SUFFIXES}
    photographs = [path for path in images if path.stem.lower() not in truth_stems]
    if directory is None:
        return dict.fromkeys(photographs)
    photograph_paths = {path.resolve() for path in photographs}
    paths_by_stem: dict[str, list[Path]] = {}
    for path in find_images([directory]):
        if path.resolve() not in photograph_paths:
            paths_by_stem.setdefault(path.stem.lower(), []).append(path)
    pairs: dict[Path, Path | None] = {}
    for path in photographs:
        names = [path.stem.lower() + suffix for suffix in (*_TRUTH_SUFFIXES, "")]
        matches = next((paths_by_stem[name] for name in names if name in paths_by_stem), [])
        if len(matches) != 1:
            cause = f"{len(matches)} files" if matches else f"no file such as {path.stem}_gt_binary"
            raise InputError(f"{path}: {directory} has {cause} for its ground truth")
        pairs[path] = matches[0]
    return pairs
