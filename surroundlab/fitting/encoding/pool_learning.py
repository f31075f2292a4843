"""One normalization pool, learned from the responses of all units (after Burg et al. 2021).

With A a Gabor's amplitude under a unit's readout and P the energies around it, averaged by ring,
relative scale and relative orientation, the unit's features are ``A / sqrt(1 + sum_k w_k P_k)``.
"""

from functools import partial

import numpy as np
import xarray as xr
from scipy import ndimage, optimize, stats

from surroundlab.base.errors import check_count
from surroundlab.base.parallel import map_work
from surroundlab.fitting.encoding.readout import ReadoutProblem
from surroundlab.models.whole_image_maps import ORIENTATIONS, PERIOD_FACTORS, STRIDE
from surroundlab.statistics.scene_pools import PERIOD, POOLS, RELATIVE_ORIENTATIONS, SCALES

UNTUNED = np.outer([0.5, 0.5], [0.25, 0.5, 0.25])
"""The fraction of a ring's filters at each relative scale and orientation."""
CHANNELS = len(PERIOD_FACTORS), len(ORIENTATIONS)
_OPTIONS, _MAX_ROOT, _MAX_SITE_IMAGES = {"maxiter": 50, "ftol": 1e-7}, 30, 1_500_000


def _pool_inputs(problem: ReadoutProblem, site: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return A ``[image, channel]``, and energies ``[image, ring, relative scale and channel]``."""
    rows, columns = (np.arange(length) - site[axis] for axis, length in enumerate(problem.shape))
    distance = np.hypot(rows[:, None], columns) * STRIDE / PERIOD
    radii = np.multiply.outer(PERIOD_FACTORS, list(POOLS.values()))
    inner, outer = radii.transpose(2, 0, 1)[..., None, None]
    areas = np.pi * (outer**2 - inner**2) * (PERIOD / STRIDE) ** 2
    rings = ((inner <= distance) & (distance < outer)) / areas
    rings = ndimage.gaussian_filter(rings, site[2], 0, np.float32, "constant", axes=(2, 3))
    batches = (np.load(file, mmap_mode="r")[problem.variant] for file in problem.files)
    sums = np.concatenate([np.tensordot(rings, maps**2, 2) for maps in batches], 2)
    sums = sums.reshape(*sums.shape[:3], *CHANNELS)
    # The coarsest scale has no coarser one to pool.
    energies = [sums.diagonal(offset, 0, 3).transpose(1, 0, 3, 2) for offset in range(len(SCALES))]
    energies[1] = np.pad(energies[1], ((0, 0), (0, 0), (0, 1), (0, 0)))
    return problem.pool_sites(site[None])[0], np.stack(energies, 2).reshape(sums.shape[2], -1)


def _compute_loss(mixing: np.ndarray, mask: np.ndarray, block: tuple) -> tuple:
    """Return the ridge loss on `mask`, its gradient for `mixing`, and all residuals."""
    amplitudes, energies, responses, penalties = block
    features = amplitudes / np.sqrt(denominator := 1 + energies @ mixing)
    x, y = features - features[mask].mean(0), responses - responses[mask].mean(0)
    eigenvalues, vectors = np.linalg.eigh(x[mask].T @ x[mask])
    rotated = vectors.T @ (x[mask].T @ y[mask])
    weights = vectors @ (rotated / (eigenvalues[:, None] + penalties * eigenvalues.mean()))
    residuals, norm = y - x @ weights, penalties @ (weights**2).sum(0)
    # The weights are optimal, so the gradient can ignore their change.
    descent = (residuals @ weights.T - x * norm / len(weights)) * mask[:, None]
    loss = (residuals[mask] ** 2).sum(dtype=float) + norm * eigenvalues.mean()
    return loss, energies.T @ (descent * features / denominator), residuals


def _train_pool(blocks: list[tuple], mask: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Train an untuned pool, and from it a tuned one. Return its weights, and both residuals."""
    angles = abs((ORIENTATIONS[:, None] - ORIENTATIONS + 90) % 180 - 90)
    hats = np.array([1 - abs(angles - knot) / 45 for knot in RELATIVE_ORIENTATIONS]).clip(0)
    regions, scales = np.eye(len(POOLS) * len(SCALES)), np.eye(CHANNELS[0])
    basis = np.einsum("rq,ab,oij->roqaibj", regions, scales, hats / hats.sum(1, keepdims=True))
    basis = basis.reshape(len(POOLS) * UNTUNED.size, -1, np.prod(CHANNELS))

    def compute_objective(ties: np.ndarray, roots: np.ndarray) -> tuple:
        mixing = np.tensordot(ties @ roots**2, basis, 1).astype(np.float32)
        terms = [_compute_loss(mixing, mask, block) for block in blocks]
        losses, gradients, residuals[ties.shape[1]] = zip(*terms, strict=True)
        return sum(losses), 2 * roots * (np.tensordot(basis, sum(gradients), 2) @ ties)

    roots, residuals = np.full(len(POOLS), 0.5), dict[int, tuple]()
    for ties in (np.kron(np.eye(len(POOLS)), UNTUNED.ravel()).T, np.eye(len(basis))):
        objective, bounds = partial(compute_objective, ties), optimize.Bounds(0, _MAX_ROOT)
        solution = optimize.minimize(objective, roots, jac=True, bounds=bounds, options=_OPTIONS)
        weights = ties @ solution.x**2
        roots = np.sqrt(weights + 0.01 * weights.mean())  # At exactly 0, a root has no gradient.
    return weights.reshape(-1, *UNTUNED.shape), list(map(np.hstack, residuals.values()))


def learn_pool(problem: ReadoutProblem, fit: xr.Dataset) -> xr.Dataset:
    """Learn w in each fold from unnormalized maps, at the sites and penalties of `fit`."""
    sites, observed, penalties = fit["site"].values.copy(), problem.responses, fit["penalty"].values
    sites[:, :2] = np.rint(sites[:, :2] / sites[:, 2:].clip(1) * 2) * sites[:, 2:].clip(1) / 2
    sites, site_indices = np.unique(sites, axis=0, return_inverse=True)
    size = len(sites) * len(observed)
    check_count("for `learn_normalization`, images x field positions", size, 1, _MAX_SITE_IMAGES)
    scores = np.nan_to_num(stats.zscore(observed, nan_policy="omit")).astype(np.float32)

    def make_block(index: int) -> tuple:
        units = site_indices == index
        return *_pool_inputs(problem, sites[index]), scores[:, units], np.float32(penalties[units])

    blocks = list(map_work(make_block, range(len(sites)), label="Pooling", parallel=True))
    train, masks = partial(_train_pool, blocks), list(problem.is_training)
    pools = list(map_work(train, masks, label="Learning the pool", parallel=True))
    weights, residuals = map(np.array, zip(*pools, strict=True))
    held_out = residuals[problem.folds, :, np.arange(len(observed))]
    held_out = held_out[..., np.argsort(np.argsort(site_indices, kind="stable"))]
    coords = {"pool": list(POOLS), "scale": list(SCALES), "angle": list(RELATIVE_ORIENTATIONS)}
    r2 = 1 - np.mean(held_out**2, 0, where=np.isfinite(observed)[:, None])
    variables = {"pool_weight": (("refit", *coords), weights), "pool_r2": (("tuned", "unit"), r2)}
    return xr.Dataset(variables, coords)
