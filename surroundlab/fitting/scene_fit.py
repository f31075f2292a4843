"""Fitting the scene model's near pool and far rings to photographs."""

import math
from functools import cache, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy import fft, ndimage

from surroundlab.base.errors import InputError, check_choice, check_count
from surroundlab.base.files import compute_fingerprint, hash_file
from surroundlab.base.jit import compile_kernel
from surroundlab.base.parallel import limit_blas_threads, map_work
from surroundlab.data.results import as_result, check_kind
from surroundlab.fitting.photographs import (
    DECLARED,
    Image,
    Images,
    Photograph,
    gather_images,
    get_image_names,
    list_images,
    prepare_photograph,
    resolve_paths,
    scramble_photograph,
)
from surroundlab.fitting.weights.blocks import SIGMA2_FLOOR, SIGMA2_INDEX
from surroundlab.fitting.weights.likelihood import solve_newton_step
from surroundlab.statistics import scene_pools
from surroundlab.statistics.inference import compute_bootstrap_interval, draw_bootstrap_counts
from surroundlab.statistics.scene_pools import CHANNELS, ORIENTATIONS, PERIOD, POOLS

_GROUPS_FIELD = ("groups", np.float32, math.prod(scene_pools.GROUPS))
_ROW_DTYPE = np.dtype([("null", bool), ("pool", np.uint8), ("energy", np.float32), _GROUPS_FIELD])
"""One unit at one position, of a photograph or (``null``) of its phase-scrambled control."""
_FILTER_RADIUS = 2.0
"""In periods. Beyond it a unit's filter has under 1% of its energy."""
_STRIDE, _PADDING = 2, 32
_MAX_TILE_SIDE, _MAX_TILES = 768, 12
_CHANNEL_COUNT = len(CHANNELS)
_MAX_ITERATIONS, _MAX_HALVINGS = 200, 30
_RELATIVE_RIDGE, _REFIT_TOLERANCE = 1e-6, 1e-5
_MIN_ROWS, _MAX_POSITIONS = 1000, 100_000
_MIN_BOOTSTRAP_IMAGES, _MAX_IMAGES = 5, 100_000
_WEIGHT_DIMS = ("pool", "scale", "turn", "place")
_ASPECTS = ("turn", "place", "scale")


def fit_scene(
    images: Images,
    *,
    places: int = 10_000,
    luminance: str | None = None,
    resamples: int = 30,
    seed: int = 0,
) -> xr.Dataset:
    """Learn from photographs how a complex cell's energy is predicted by the energy around it.

    The filters are complex steerable ones, at 4 orientations and periods of 8 and 16 px. Around
    a unit of period 8, energy is averaged in groups by scale, relative orientation and direction.
    Each of four pools is fitted separately, without the others. Its weights minimize::

        E[log v + E^2 / v],    v = sigma^2 + sum_k w_k group_k,    w >= 0

    The near pool extends to one period, and excludes the unit's band. The rings start at 1, 2.25
    and 5 periods. All orientations share the weights. Clipped, flat and transparent regions are
    excluded. The control is the same fit to phase-scrambled copies, at the same positions.

    Parameters
    ----------
    images
        Up to 100,000 arrays, files, directories or glob patterns, of at least 160 x 160 px. Files
        are read one at a time, on a cluster if `running` names one.
    places
        The number of positions per pool, divided equally among images; at most 100,000.
    luminance
        ``srgb`` inverts the gamma curve, and ``linear`` keeps the values. By default a file is
        decoded as it declares. Floats, van Hateren's files and arrays of more than 8 bits are
        linear, and an image that declares nothing is sRGB.
    resamples
        The number of bootstrap refits over images, for experiments' intervals. Requires 5 images.
    seed
        Seeds the positions, the scrambled phases and the resamples.

    Returns
    -------
    xarray.Dataset
        A ``scene`` result. ``weight[pool, scale, turn, place]``, with ``in_pool``; and for each
        pool ``sigma2``, ``converged``, ``rows``, and ``gain``: the log-likelihood minus that of a
        constant variance, in bits. The control's variables start with ``null_``. The refits are
        ``resampled_weight`` and ``null_resampled_weight``. ``left_out[image]`` is each image's
        fraction of unusable pixels.

    See Also
    --------
    surroundlab.models.scene_units : Converts the result to a population.

    Examples
    --------
    >>> from surroundlab import data
    >>> fit = fit_scene(data.sample_photographs()[2:4], places=1000)
    >>> inner = fit["weight"].sel(pool="inner").sum(["scale", "place"])
    >>> inner.idxmax().item()
    0.0
    """
    check_count("places", places, _MIN_ROWS, _MAX_POSITIONS)
    check_count("resamples", resamples, 0, 1000)
    check_count("seed", seed, 0)
    if luminance is not None:
        check_choice("luminance", luminance, ("srgb", "linear"))
    sources = _deduplicate_images(images, luminance)
    names = get_image_names(sources)
    with limit_blas_threads():
        samples = _sample_images(sources, names, math.ceil(places / len(sources)), luminance, seed)
        rows = np.concatenate([sample["rows"] for sample in samples])
        image_of_row = np.repeat(range(len(samples)), [len(sample["rows"]) for sample in samples])
        draws = draw_bootstrap_counts(len(sources), resamples, np.random.default_rng(seed))
        if len(sources) < _MIN_BOOTSTRAP_IMAGES:
            draws = draws[:0]

        def run_task(task: tuple[bool, str]) -> xr.Dataset:
            is_null, pool = task
            mask = (rows["null"] == is_null) & (rows["pool"] == list(POOLS).index(pool))
            return _bootstrap_pool(pool, rows[mask], image_of_row[mask], draws)

        tasks = list(product((False, True), POOLS))
        fits = list(map_work(run_task, tasks, label="Fitting pools", parallel=True))
    result, null = xr.concat(fits[: len(POOLS)], "pool"), xr.concat(fits[len(POOLS) :], "pool")
    result = result.assign({f"null_{name}": null[name] for name in null if name != "rows"})
    result = result.assign(
        in_pool=(_WEIGHT_DIMS, [scene_pools.get_pool_groups(pool) for pool in POOLS]),
        left_out=("image", [sample["left_out"] for sample in samples]),
    ).assign_coords(
        pool=list(POOLS),
        inner_radius=("pool", [inner for inner, _ in POOLS.values()], {"units": "periods"}),
        outer_radius=("pool", [outer for _, outer in POOLS.values()], {"units": "periods"}),
        scale=list(scene_pools.SCALES),
        turn=("turn", list(scene_pools.RELATIVE_ORIENTATIONS), {"units": "degree"}),
        place=list(scene_pools.DIRECTIONS),
        image=names,
    )
    result = result.transpose("resample", ..., missing_dims="ignore")
    settings = {"places": places, "luminance": luminance, "resamples": resamples, "seed": seed}
    return as_result(result.assign_attrs(groups=len(sources)), "scene", settings)


def _deduplicate_images(images: Images, luminance: str | None) -> list[Image]:
    """Return the distinct images. Linear ones are divided by their means, so any scale is valid."""
    sources = gather_images(images)
    check_count("the number of images", len(sources), 1, _MAX_IMAGES)
    return list_images(sources, "log" if luminance == "linear" else luminance or DECLARED)


def _get_support_radius(pool: str) -> float:
    """Return the radius in pixels around a unit that must be usable for `pool`."""
    return PERIOD * (POOLS[pool][1] + _FILTER_RADIUS)


def _sample_images(
    sources: list[Image], names: list[str], position_count: int, luminance: str | None, seed: int
) -> list[np.ndarray]:
    """Return a record for each image, of its ``rows`` and its unusable fraction ``left_out``."""
    min_side = 2 * math.ceil(_get_support_radius("outer")) + 4

    def sample_image(task: tuple[int, Image, str]) -> np.ndarray:
        index, image, name = task
        photograph = prepare_photograph(image, luminance or DECLARED, name, min_side)
        if photograph.values.min() < 0:
            raise InputError(f"{name}: has negative values, but luminance must be >= 0")
        rows = sample_rows(photograph, position_count, np.random.default_rng([seed, index]))
        record_dtype = np.dtype([("rows", rows.dtype, rows.shape), ("left_out", float)])
        return np.array((rows, 1 - photograph.usable.mean()), record_dtype)

    def make_key(task: tuple[int, Image, str]) -> str | None:
        index, image, _ = task
        if not isinstance(image, Path):
            return None
        options = position_count, luminance or DECLARED, seed
        return compute_fingerprint("scene", hash_file(image), image.suffix, index, *options)

    tasks = list(zip(range(len(sources)), resolve_paths(sources), names, strict=True))
    label, remote = "Sampling photographs", all(isinstance(image, Path) for image in sources)
    records = map_work(sample_image, tasks, label=label, key=make_key, parallel=True, remote=remote)
    return list(records)


def sample_rows(photograph: Photograph, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `_ROW_DTYPE` records for each orientation at up to `count` random positions per pool.

    To bound the run time, a large photograph is split into tiles, of which at most 12 are used.
    """
    tiles = _split_into_tiles(photograph)
    tiles = [tiles[index] for index in rng.permutation(len(tiles))[: min(count, _MAX_TILES)]]
    rows = [np.empty(0, _ROW_DTYPE)]
    mean_luminance = photograph.values.mean(where=photograph.usable) if tiles else np.nan
    for tile in tiles:
        clearance = ndimage.distance_transform_edt(np.pad(tile.usable[::_STRIDE, ::_STRIDE], 1))
        positions = {}
        for pool in POOLS:
            valid = np.argwhere(clearance[1:-1, 1:-1] * _STRIDE > _get_support_radius(pool))
            sample_size = min(math.ceil(count / len(tiles)), len(valid))
            positions[pool] = valid[np.sort(rng.choice(len(valid), sample_size, replace=False))]
        if not len(positions["near"]):
            continue
        for is_null, image in ((False, tile), (True, scramble_photograph(tile, rng))):
            energy = compute_band_energies(image.values / mean_luminance - 1)
            rows += [_make_rows(energy, is_null, pool, positions[pool]) for pool in POOLS]
    return np.concatenate(rows)


def _split_into_tiles(photograph: Photograph) -> list[Photograph]:
    """Return equal tiles of at most `_MAX_TILE_SIDE`, omitting those with no usable pixel."""
    spans = []
    for length in photograph.values.shape:
        side = length // math.ceil(length / _MAX_TILE_SIDE)
        spans.append([slice(start, start + side) for start in range(0, length - side + 1, side)])
    tiles = [Photograph(photograph.values[box], photograph.usable[box]) for box in product(*spans)]
    return [tile for tile in tiles if tile.usable.any()]


def compute_band_energies(contrast: np.ndarray) -> np.ndarray:
    """Return the squared outputs ``[row, column, channel]`` of `CHANNELS`, at a stride of 2."""
    output_shape = [math.ceil(length / _STRIDE) for length in contrast.shape]
    rows, columns = (fft.next_fast_len(length + _PADDING // _STRIDE) for length in output_shape)
    shape = rows * _STRIDE, columns * _STRIDE
    extra = np.subtract(shape, contrast.shape)
    # Reflection padding avoids the discontinuity between opposite borders.
    padded = np.pad(contrast.astype(np.float32), [(e // 2, e - e // 2) for e in extra], "reflect")
    spectrum = fft.fft2(np.roll(padded, -(extra // 2), (0, 1)))
    energy = np.empty((*output_shape, len(CHANNELS)), np.float32)
    for index, gain in enumerate(_compute_gains(shape)):
        # Aliasing the spectrum is equivalent to subsampling the output.
        aliased = (spectrum * gain).reshape(_STRIDE, rows, _STRIDE, columns).sum((0, 2))
        output = fft.ifft2(aliased)[: output_shape[0], : output_shape[1]] / _STRIDE**2
        energy[..., index] = output.real**2 + output.imag**2
    return energy


@lru_cache(maxsize=2)
def _compute_gains(shape: tuple[int, int]) -> list[np.ndarray]:
    return [channel.gain(shape) for channel in CHANNELS]


def _make_rows(energy: np.ndarray, is_null: bool, pool: str, positions: np.ndarray) -> np.ndarray:
    means = np.zeros((len(positions), len(ORIENTATIONS), len(CHANNELS)), np.float32)
    _average_sectors(energy, positions, *_get_sector_points(pool), means)
    rows = np.empty((len(ORIENTATIONS), len(positions)), _ROW_DTYPE)
    rows["null"], rows["pool"] = is_null, list(POOLS).index(pool)
    for unit, members in enumerate(scene_pools.make_grouping_matrix()):
        rows[unit]["energy"] = energy[*positions.T, scene_pools.get_unit_channel(unit)]
        groups = np.tensordot(means, members, ((2, 1), (0, 1)))
        rows[unit]["groups"] = groups.reshape(rows[unit]["groups"].shape)
    return rows.ravel()


@cache
def _get_sector_points(pool: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid points ``(axis, down, right)`` of the sectors of `pool`, with weights."""
    radius = math.ceil(PERIOD * (POOLS[pool][1] + scene_pools.SOFT_EDGE) / _STRIDE)
    offsets = _STRIDE * np.arange(-radius, radius + 1.0)
    weights = scene_pools.make_sectors(pool, -offsets[:, None], offsets)
    weights /= weights.sum((1, 2), keepdims=True)
    is_nonzero = weights > 1e-9
    return np.argwhere(is_nonzero) - [0, radius, radius], weights[is_nonzero].astype(np.float32)


@compile_kernel
def _average_sectors(
    energy: np.ndarray, origin: np.ndarray, points: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Add to ``out[i, axis, channel]`` the mean energy in each sector around ``origin[i]``."""
    for i in range(len(origin)):
        for point in range(len(points)):
            axis, weight = points[point, 0], weights[point]
            row, column = origin[i, 0] + points[point, 1], origin[i, 1] + points[point, 2]
            for channel in range(_CHANNEL_COUNT):
                out[i, axis, channel] += weight * energy[row, column, channel]


def _bootstrap_pool(
    pool: str, rows: np.ndarray, image_of_row: np.ndarray, draws: np.ndarray
) -> xr.Dataset:
    """Fit `pool` to `rows`, and refit it with the image counts ``draws[resample, image]``."""
    if len(rows) < _MIN_ROWS:
        raise InputError(
            f"the images have too few positions with usable pixels out to a radius of "
            f"{_get_support_radius(pool):g} px, which the {pool} pool needs; "
            "add photographs, or larger ones"
        )
    in_pool = scene_pools.get_pool_groups(pool)
    energy = rows["energy"].astype(float)
    design = np.column_stack([rows["groups"][:, in_pool.ravel()], np.ones(len(rows))])
    uniform_weights = np.full(len(rows), 1 / len(rows))
    parameters, converged = fit_pool(energy, design, uniform_weights)

    def to_weights(pool_parameters: np.ndarray) -> np.ndarray:
        weights = np.zeros(in_pool.shape)
        weights[in_pool] = pool_parameters[:SIGMA2_INDEX]
        return weights

    def refit_weights(image_counts: np.ndarray) -> np.ndarray:
        row_counts = image_counts[image_of_row]
        indices = np.flatnonzero(row_counts)
        if not indices.size:  # No image of this resample has a valid position for the pool.
            return to_weights(parameters)
        problem = energy[indices], design[indices], row_counts[indices] / row_counts.sum()
        return to_weights(fit_pool(*problem, parameters, _REFIT_TOLERANCE)[0])

    gain = np.log(energy.mean()) + 1 - _compute_loss(energy, design @ parameters, uniform_weights)
    result = xr.Dataset(
        {
            "weight": (_WEIGHT_DIMS[1:], to_weights(parameters)),
            "sigma2": parameters[SIGMA2_INDEX],
            "converged": converged,
            "gain": ((), gain / np.log(2), {"units": "bits"}),
            "rows": len(rows),
        }
    )
    if len(draws):
        refits = list(map(refit_weights, draws))
        result["resampled_weight"] = ("resample", *_WEIGHT_DIMS[1:]), refits
    return result


def fit_pool(
    energy: np.ndarray,
    design: np.ndarray,
    row_weights: np.ndarray,
    start: np.ndarray | None = None,
    tolerance: float = 1e-7,
) -> tuple[np.ndarray, bool]:
    """Fit ``v = design @ parameters``; return (weights, then sigma^2) and whether it converged.

    The last column of `design` is 1. Each step is bound-constrained Fisher scoring with
    backtracking. The fit has converged when the predicted loss reduction is below `tolerance`.
    """
    mean_energy = float(row_weights @ energy)
    if start is None:
        start = np.append(np.full(design.shape[1] - 1, 1 / design.shape[1]), 0.01 * mean_energy)
    min_sigma2 = min(SIGMA2_FLOOR * mean_energy, start[SIGMA2_INDEX])
    parameters, variance = start, design @ start
    loss, sqrt_weights = _compute_loss(energy, variance, row_weights), np.sqrt(row_weights)
    for _ in range(_MAX_ITERATIONS):
        scaled = design * (sqrt_weights / variance)[:, None]
        gradient = (sqrt_weights * (1 - energy / variance)) @ scaled
        hessian = scaled.T @ scaled
        hessian[np.diag_indices_from(hessian)] *= 1 + _RELATIVE_RIDGE
        step = solve_newton_step(hessian, gradient, parameters, min_sigma2) - parameters
        if -gradient @ step / 2 < tolerance:
            return parameters, True
        for _ in range(_MAX_HALVINGS):
            variance = design @ (parameters + step)
            new_loss = _compute_loss(energy, variance, row_weights)
            if new_loss <= loss + 1e-4 * gradient @ step:
                break
            step /= 2
        else:
            break
        parameters, loss = parameters + step, new_loss
    return parameters, False


def _compute_loss(energy: np.ndarray, variance: np.ndarray, row_weights: np.ndarray) -> float:
    """Return the weighted mean of ``log v + E^2 / v``. `row_weights` must sum to 1."""
    return float(row_weights @ (np.log(variance) + energy / variance))


def scene_shares(fit: xr.Dataset) -> pd.DataFrame:
    """Return the fraction of each pool's weight at each orientation, direction and scale.

    Parameters
    ----------
    fit
        A result of `fit_scene`.

    Returns
    -------
    pandas.DataFrame
        A row for each ``pool``, ``aspect`` (turn, place or scale) and ``level``, with the fraction
        ``share``, the phase-scrambled control's ``null``, and their difference ``excess``. Each has
        a 95% bootstrap interval over images, as ``_low`` and ``_high``, if `fit` has refits.
    """
    check_kind(fit, "scene", "fit")

    def compute_fractions(prefix: str, aspect: str) -> dict[str, xr.DataArray]:
        summed_dims = [name for name in _ASPECTS if name != aspect]
        fraction, null_fraction = (
            fit[name].sum(summed_dims) / fit[name].sum(_ASPECTS)
            for name in (f"{prefix}weight", f"null_{prefix}weight")
        )
        return {"share": fraction, "null": null_fraction, "excess": fraction - null_fraction}

    tables = []
    for aspect in _ASPECTS:
        table = xr.Dataset(compute_fractions("", aspect)).reset_coords(drop=True)
        draws = compute_fractions("resampled_", aspect) if "resample" in fit.dims else {}
        for name in list(map(str, table)):
            bounds = np.full((2, *table[name].shape), np.nan)
            if draws:
                image_count = int(fit.attrs["groups"])
                bounds = compute_bootstrap_interval(draws[name].values, image_count, signed=True)
            low, high = bounds if name == "excess" else np.clip(bounds, 0, 1)
            table[f"{name}_low"] = table[name].copy(data=low)
            table[f"{name}_high"] = table[name].copy(data=high)
        rows = table.to_dataframe(["pool", aspect]).reset_index().rename(columns={aspect: "level"})
        rows.insert(1, "aspect", aspect)
        tables.append(rows)
    return pd.concat(tables, ignore_index=True)
