"""Maximum likelihood: the weights that minimize ``E[log v + C^2 / v]``.

The loss and its gradient are exact, from two correlations over all unmasked windows. The Hessian
only determines the steps, so it is estimated from a sample of windows and refined by BFGS updates.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg

from surroundlab.base.jit import compile_kernel
from surroundlab.base.parallel import map_work, sum_work
from surroundlab.fitting.weights.blocks import (
    SIGMA2_FLOOR,
    SIGMA2_INDEX,
    Block,
    Estimate,
    Pool,
    count_windows,
    is_on_disk,
    sum_over_blocks,
)
from surroundlab.fitting.weights.least_squares import solve_nonnegative
from surroundlab.statistics.pooling import crop_window_centers

_MAX_ITERATIONS, _MAX_HALVINGS = 300, 30
_TOLERANCE = 1e-10
"""A fit has converged when the predicted reduction of the mean loss is below this."""
_MAX_BFGS_REDUCTION = 1e-3
"""After a larger loss reduction, the Fisher information is recomputed instead of updated."""
_SAMPLE_ROWS_PER_PARAMETER = 10
_MAX_SAMPLE_VALUES = 24_000_000
_BATCH_SIZE = 2100
_RELATIVE_RIDGE = 1e-5
_MAX_HESSIAN_ROWS, _MAX_HESSIAN_PRODUCTS = 400_000, 1e11
_MIN_FISHER_FRACTION = 0.1


def fit_likelihood(
    blocks: Sequence[Block],
    pool: Pool,
    *,
    start: np.ndarray | None = None,
    tolerance: float = _TOLERANCE,
) -> Estimate:
    """Fit `pool` by bound-constrained Newton steps with a backtracking line search."""
    window_count = count_windows(blocks)
    mean_energy = compute_mean_energy(blocks, pool)
    min_sigma2 = SIGMA2_FLOOR * mean_energy
    parameters = pool.initialize_parameters(mean_energy) if start is None else start.copy()
    parameters[SIGMA2_INDEX] = max(parameters[SIGMA2_INDEX], min_sigma2)
    sample_size = max(_SAMPLE_ROWS_PER_PARAMETER * pool.parameter_count, 4096)
    sample = _sample_design_rows(blocks, pool, sample_size)

    def evaluate_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = sum_loss_and_gradient(blocks, pool, point)
        return loss / window_count, gradient / window_count

    loss, gradient = evaluate_loss(parameters)
    hessian = _compute_fisher_information(sample, parameters)
    for iteration in range(_MAX_ITERATIONS):
        step = solve_newton_step(hessian, gradient, parameters, min_sigma2) - parameters
        if -gradient @ step / 2 < tolerance:
            return Estimate(parameters, mean_energy, iteration)
        for _ in range(_MAX_HALVINGS):
            new_loss, new_gradient = evaluate_loss(parameters + step)
            if new_loss <= loss + 1e-4 * gradient @ step:
                break
            step /= 2
        else:
            break
        parameters = parameters + step
        if loss - new_loss > _MAX_BFGS_REDUCTION:
            hessian = _compute_fisher_information(sample, parameters)
        else:
            _update_hessian(hessian, step, new_gradient - gradient)
        loss, gradient = new_loss, new_gradient
    return Estimate(parameters, mean_energy, iteration + 1, converged=False)


def solve_newton_step(
    hessian: np.ndarray, gradient: np.ndarray, parameters: np.ndarray, min_sigma2: float
) -> np.ndarray:
    """Return the minimizer of the quadratic model, with w >= 0 and sigma^2 >= `min_sigma2`."""
    lower_bounds = np.append(np.zeros(len(parameters) - 1), min_sigma2)
    slack = parameters - lower_bounds
    return lower_bounds + solve_nonnegative(hessian, hessian @ slack - gradient, slack)


def _update_hessian(hessian: np.ndarray, step: np.ndarray, gradient_change: np.ndarray) -> None:
    """Apply the BFGS update in place, with Powell's damping to keep `hessian` positive definite."""
    predicted_change = hessian @ step
    predicted_curvature, actual_curvature = step @ predicted_change, step @ gradient_change
    if actual_curvature < 0.2 * predicted_curvature:
        theta = 0.8 * predicted_curvature / (predicted_curvature - actual_curvature)
        gradient_change = theta * gradient_change + (1 - theta) * predicted_change
    vectors = np.stack([gradient_change, predicted_change], 1)
    hessian += (vectors / [step @ gradient_change, -predicted_curvature]) @ vectors.T


def compute_center_energy(block: Block, band: int) -> np.ndarray:
    """Return ``C^2`` at the centers of the unmasked windows of `block`."""
    return block.apply_mask(crop_window_centers(block.compute_energy([band])[0], block.window))


def compute_mean_energy(blocks: Sequence[Block], pool: Pool) -> float:
    """Return the mean of ``C^2`` over the centers of the unmasked windows."""
    total = sum_over_blocks(lambda block: compute_center_energy(block, pool.band).sum(), blocks)
    return total / count_windows(blocks)


def sum_loss(blocks: Sequence[Block], pool: Pool, parameters: np.ndarray) -> float:
    """Return the sum of ``log v + C^2 / v`` over the unmasked windows."""

    def sum_block(block: Block) -> float:
        observed, variance = pool.predict(block.compute_energy(pool.bands), parameters)
        return block.apply_mask(observed / variance + np.log(variance)).sum()

    return sum_over_blocks(sum_block, blocks)


def sum_loss_and_gradient(
    blocks: Sequence[Block], pool: Pool, parameters: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return `sum_loss` and its gradient with respect to `parameters`."""

    def sum_block(block: Block) -> np.ndarray:
        energy = block.compute_energy(pool.bands)
        observed, variance = pool.predict(energy, parameters)
        log_sum = np.log(block.apply_mask(variance)).sum()
        if block.mask is not None:
            variance[~block.read_mask()] = np.inf  # Then C^2 / v and the derivative are both 0.
        correlation = np.zeros(pool.mask.shape)
        ratio_sum, derivative_sum = _correlate_derivative(energy, observed, variance, correlation)
        return np.append(correlation[pool.mask], [derivative_sum, log_sum + ratio_sum])

    total = sum_over_blocks(sum_block, blocks)
    return total[-1], total[:-1]


@compile_kernel
def _correlate_derivative(
    energy: np.ndarray, observed: np.ndarray, variance: np.ndarray, out: np.ndarray
) -> tuple[float, float]:
    """Correlate ``d loss / d v`` with `energy` into `out`; return the sums of C^2/v and of it."""
    height, width = variance.shape
    window = out.shape[-1]
    # Four rows per pass amortize the final reduction of each vectorized sum below.
    derivative = np.zeros((4, width))
    ratio_sum = derivative_sum = 0.0
    for top in range(0, height, 4):
        for row in range(4):
            y = min(top + row, height - 1)
            row_weight = 1.0 if top + row < height else 0.0
            for x in range(width):
                precision = row_weight / variance[y, x]
                ratio = observed[y, x] * precision
                derivative[row, x] = (1 - ratio) * precision
                ratio_sum += ratio
                derivative_sum += derivative[row, x]
        d0, d1, d2, d3 = derivative[0], derivative[1], derivative[2], derivative[3]
        y1, y2, y3 = min(top + 1, height - 1), min(top + 2, height - 1), min(top + 3, height - 1)
        for band in range(len(energy)):
            for i in range(window):
                for j in range(window):
                    e0, e1 = energy[band, top + i, j:], energy[band, y1 + i, j:]
                    e2, e3 = energy[band, y2 + i, j:], energy[band, y3 + i, j:]
                    # Separate accumulators avoid a dependency chain between the additions.
                    t0 = t1 = t2 = t3 = 0.0
                    for x in range(width):
                        t0 += d0[x] * e0[x]
                        t1 += d1[x] * e1[x]
                        t2 += d2[x] * e2[x]
                        t3 += d3[x] * e3[x]
                    out[band, i, j] += t0 + t1 + t2 + t3
    return ratio_sum, derivative_sum


def _sample_design_rows(blocks: Sequence[Block], pool: Pool, row_count: int) -> np.ndarray:
    """Return about `row_count` rows of the design matrix, an equal fraction from each block."""
    max_row_count = _MAX_SAMPLE_VALUES / pool.parameter_count
    fraction = min(min(row_count, max_row_count) / count_windows(blocks), 1)

    def sample_block(index: int) -> np.ndarray:
        block, rng = blocks[index], np.random.default_rng(index)
        sample_size = int(np.ceil(fraction * block.window_count))
        indices = rng.choice(np.flatnonzero(block.read_mask()), sample_size, replace=False)
        return _extract_design_rows(block.compute_energy(pool.bands), pool, np.sort(indices))

    return np.concatenate(list(map_work(sample_block, range(len(blocks)), parallel=True)))


def _compute_fisher_information(sample: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Return the expected Hessian ``E[x x' / v^2]``, from a `sample` of design-matrix rows x."""
    total = sum_work(
        lambda rows: _sum_outer_products(rows, parameters, 1.0).astype(float), _split_rows(sample)
    )
    return _finalize_hessian(total / len(sample), parameters)


def compute_hessian(blocks: Sequence[Block], pool: Pool, parameters: np.ndarray) -> np.ndarray:
    """Return the observed Hessian ``E[(2 C^2 / v - 1) x x' / v^2]``, made positive definite.

    On photographs it is well below the Fisher information in some directions, and bootstrap steps
    with the latter are about 30% too short. Above 400,000 windows it is estimated from an
    importance sample that favors the rare windows with large ``C^2 / v``.
    """
    window_count, size = count_windows(blocks), pool.parameter_count
    fraction = min(_MAX_HESSIAN_ROWS, _MAX_HESSIAN_PRODUCTS / size**2) / window_count

    def sum_block(index: int) -> np.ndarray:
        energy = blocks[index].compute_energy(pool.bands)
        observed, variance = pool.predict(energy, parameters)
        ratio = (observed / variance).ravel()
        probability = np.minimum(fraction * (1 + ratio) / 2, 1) * blocks[index].read_mask().ravel()
        indices = np.flatnonzero(np.random.default_rng(index).random(len(ratio)) < probability)
        total = np.zeros((2, size, size))
        unweighted, by_ratio = total  # Views, so that both sums are returned as one array.
        for batch in _split_rows(indices):
            rows = _extract_design_rows(energy, pool, batch)
            unweighted += _sum_outer_products(rows, parameters, 1 / probability[batch])
            by_ratio += _sum_outer_products(rows, parameters, ratio[batch] / probability[batch])
        return total

    sums = sum_work(sum_block, range(len(blocks)), remote=is_on_disk(blocks))
    fisher, weighted = (_finalize_hessian(total / window_count, parameters) for total in sums)
    # Curvature can be negative along directions that the bounds block, so clip the eigenvalues.
    eigenvalues, eigenvectors = linalg.eigh(2 * weighted - fisher, fisher)
    directions = fisher @ eigenvectors
    return (directions * np.maximum(eigenvalues, _MIN_FISHER_FRACTION)) @ directions.T


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]


def _extract_design_rows(energy: np.ndarray, pool: Pool, flat_indices: np.ndarray) -> np.ndarray:
    all_windows = sliding_window_view(energy, pool.mask.shape)[0]
    windows = all_windows[np.unravel_index(flat_indices, all_windows.shape[:2])]
    # One extra column is copied with the pool's, and then overwritten with the constant.
    columns = np.append(np.flatnonzero(pool.mask), 0)
    rows = windows.reshape(len(flat_indices), -1).take(columns, axis=1)
    rows[:, SIGMA2_INDEX] = 1
    return rows


def _sum_outer_products(
    rows: np.ndarray, parameters: np.ndarray, weights: np.ndarray | float
) -> np.ndarray:
    """Return ``sum weights x x' / v^2`` in float32, with the constant column times sigma^2.

    That factor, which `_finalize_hessian` removes, makes the sums independent of the data's scale.
    """
    factor = np.sqrt(weights) / (rows @ parameters)
    scaled = np.multiply(rows, factor[:, None], out=np.empty(rows.shape, np.float32))
    scaled[:, SIGMA2_INDEX] = factor * parameters[SIGMA2_INDEX]
    return scaled.T @ scaled


def _finalize_hessian(products: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Add a ridge against float32 rounding, and remove the factor sigma^2, in place."""
    diagonal = np.diag(products)
    products[np.diag_indices_from(products)] += _RELATIVE_RIDGE * np.where(diagonal, diagonal, 1)
    products[SIGMA2_INDEX] /= parameters[SIGMA2_INDEX]
    products[:, SIGMA2_INDEX] /= parameters[SIGMA2_INDEX]
    return products
