"""Yao's estimator: the non-negative weights that minimize ``E[(C^2 - v)^2]``.

The product of two window entries, summed over positions, depends mostly on the lag between them.
So each pair of bands needs one correlation per lag, minus the terms that fall in the margins.
Horizontal lags use the rows' Fourier transforms; vertical lags and the margins are running sums.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

import numpy as np
from scipy import fft, optimize
from scipy.linalg import lapack

from surroundlab.base.jit import compile_inner_kernel, compile_kernel
from surroundlab.base.parallel import map_work
from surroundlab.fitting.weights.blocks import (
    SIGMA2_FLOOR,
    SIGMA2_INDEX,
    Block,
    Estimate,
    Pool,
    sum_over_blocks,
)

_RIDGE = 1e-14
_TOLERANCE = 1e-13
_MAX_STALLS = 8


def fit_least_squares(blocks: Sequence[Block], pools: Sequence[Pool]) -> list[Estimate]:
    """Fit `pools` that have the same bands, and therefore the same moments."""
    moments = sum_moments(blocks, pools[0])

    def solve_pool(pool: Pool) -> Estimate:
        return solve_least_squares(moments, pool, pool.initialize_parameters(1.0, extent=2))

    return list(map_work(solve_pool, pools, parallel=True))


def solve_least_squares(moments: np.ndarray, pool: Pool, start: np.ndarray) -> Estimate:
    """Solve one pool's normal equations, whose right-hand side is the center's row of `moments`.

    The lower bound on sigma^2 is applied after solving, so that the weights equal Yao's.
    """
    column_mask = np.append(pool.mask.ravel(), True)
    target = moments[pool.target_index * pool.window**2 + pool.window**2 // 2]
    padded_start = np.zeros(len(column_mask))
    padded_start[column_mask] = start
    parameters = solve_nonnegative(moments, target, padded_start, column_mask)[column_mask]
    # Products with the constant column are sums: of the center's energy, and of ones.
    mean_energy = target[SIGMA2_INDEX] / moments[SIGMA2_INDEX, SIGMA2_INDEX]
    parameters[SIGMA2_INDEX] = max(parameters[SIGMA2_INDEX], SIGMA2_FLOOR * mean_energy)
    return Estimate(parameters, mean_energy)


def solve_nonnegative(
    gram: np.ndarray,
    target: np.ndarray,
    start: np.ndarray | None = None,
    allowed: np.ndarray | bool = True,
) -> np.ndarray:
    """Return the x >= 0 that minimizes ``x' gram x / 2 - target' x``, with 0 where not `allowed`.

    Block principal pivoting exchanges all infeasible variables in each iteration, so from a `start`
    with nearly the right zeros it takes a few small Cholesky solves. It can stall on a nearly
    singular matrix. The slower Lawson-Hanson method then finishes on a growing candidate set.
    """
    diagonal = np.diag(gram)
    allowed = allowed & (diagonal > 0)
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    target = target * scale
    tolerance = _TOLERANCE * np.abs(target * allowed).max()
    free = ((target if start is None else start) > 0) & allowed
    min_infeasible_count, stall_count, best_free = len(target) + 1, 0, free
    while True:
        solution, rows = np.zeros(len(target)), gram[free]
        block = rows[:, free] * scale[free] * scale[free, None]
        stalled, failed = stall_count >= _MAX_STALLS, False
        if free.any() and stalled:
            solution[free] = _solve_lawson_hanson(block, target[free])
        elif free.any():
            block.flat[:: len(block) + 1] += _RIDGE
            _, solution[free], failed = lapack.dposv(block.T, target[free], overwrite_a=True)
        if failed:
            stall_count = _MAX_STALLS
            continue
        gradient = ((solution * scale)[free] @ rows) * scale - target
        infeasible = np.where(free, solution < 0, gradient < -tolerance) & allowed
        infeasible_count = int(infeasible.sum())
        if infeasible_count == 0:
            return solution * scale
        if infeasible_count < min_infeasible_count and not stalled:
            min_infeasible_count, stall_count, best_free = infeasible_count, 0, free | infeasible
        else:
            stall_count += 1
        # Lawson-Hanson starts from the best free set that pivoting reached.
        just_stalled = stall_count == _MAX_STALLS and not stalled
        free = best_free if just_stalled else free ^ infeasible


def _solve_lawson_hanson(gram: np.ndarray, target: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > eigenvalues[-1] * _RIDGE
    roots, directions = np.sqrt(eigenvalues[is_nonzero]), eigenvectors[:, is_nonzero].T
    factor = roots[:, None] * directions
    return optimize.nnls(factor, directions @ target / roots, maxiter=30 * len(target))[0]


def sum_moments(blocks: Sequence[Block], pool: Pool) -> np.ndarray:
    """Return the window moments of ``pool.bands``, summed over `blocks`."""

    def compute_moments(block: Block) -> np.ndarray:
        energy = block.compute_energy(pool.bands)
        if block.mask is None:
            return compute_window_moments(energy, pool.window)
        return compute_masked_moments(energy, pool.window, block.read_mask())

    return sum_over_blocks(compute_moments, blocks)


def compute_window_moments(energy: np.ndarray, window: int) -> np.ndarray:
    """Return ``X.T @ X``, where each row of X is one flattened window of `energy`, and then a 1.

    `energy` is ``[band, row, column]``; the columns of X run over band, dy and dx.
    """
    band_count, rows, columns = energy.shape
    area, margin = window**2, window - 1
    fft_length = fft.next_fast_len(columns + margin, real=True)
    transformed = fft.rfft(energy, fft_length)
    spectra = np.stack([transformed.real, transformed.imag], 2)
    margins = np.stack([energy[..., :margin], energy[..., -margin:]], 1).swapaxes(2, 3).copy()
    moments = np.empty((band_count * area + 1, band_count * area + 1))
    cross_spectra = np.zeros((window, window, 2, spectra.shape[-1]))
    corrections = np.zeros((window, window, 2, margin, margin))
    for band_a, band_b in combinations_with_replacement(range(band_count), 2):
        symmetric = band_a == band_b
        _compute_cross_spectra(spectra[band_a], spectra[band_b], symmetric, cross_spectra)
        _multiply_margins(margins[band_a], margins[band_b], symmetric, corrections)
        lagged = fft.irfft(cross_spectra[:, :, 0] + 1j * cross_spectra[:, :, 1], fft_length)
        _assemble_moments(lagged, corrections, symmetric, moments, band_a * area, band_b * area)
    moments[-1, :-1] = moments[:-1, -1] = _sum_window_entries(energy, window).ravel()
    moments[-1, -1] = (rows - margin) * (columns - margin)
    return moments


def compute_masked_moments(energy: np.ndarray, window: int, mask: np.ndarray) -> np.ndarray:
    """Return `compute_window_moments` of the windows where `mask` ``[row, column]`` is True.

    The mask is tiled with rectangles. Nothing is subtracted, so masked values cost no precision.
    """
    margin, size = window - 1, len(energy) * window**2 + 1
    moments = np.zeros((size, size))
    for top, bottom, left, right in _iter_rectangles(mask):
        region = energy[:, top : bottom + margin, left : right + margin]
        moments += compute_window_moments(np.ascontiguousarray(region), window)
    return moments


def _iter_rectangles(mask: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """Yield ``(top, bottom, left, right)`` of rectangles that tile `mask`.

    Each is a run of True within a row, extended over the following rows with an identical run.
    """
    top_by_run: dict[tuple[int, int], int] = {}
    # The empty padding row terminates the runs that reach the bottom.
    for y, row in enumerate(np.pad(mask, ((0, 1), (1, 1)))):
        edges = np.flatnonzero(row[1:] != row[:-1]).tolist()
        runs = list(zip(edges[::2], edges[1::2], strict=True))
        for (left, right), top in top_by_run.items():
            if (left, right) not in runs:
                yield top, y, left, right
        top_by_run = {run: top_by_run.get(run, y) for run in runs}


@compile_kernel
def _compute_cross_spectra(a: np.ndarray, b: np.ndarray, symmetric: bool, out: np.ndarray) -> None:
    """Set ``out[i, k] = sum_y conj(a[y + i]) b[y + k]``, over the top rows y of all windows.

    Real and imaginary parts are on a separate axis, because complex loops do not vectorize.
    """
    window = len(out)
    height = len(a) - window + 1
    lags = range(0 if symmetric else 1 - window, window)
    for lag in lags:
        out[max(-lag, 0), max(lag, 0)] = 0
    # Rows are the outer loop, so that each is read from memory once for all lags.
    for y in range(height):
        for lag in lags:
            i, k = max(-lag, 0), max(lag, 0)
            _add_product(out[i, k], 1.0, a[y + i], b[y + k])
    for i in range(window - 1):
        for k in range(i if symmetric else 0, window - 1):
            total = out[i + 1, k + 1]
            for part in range(2):  # Assigning a whole array would take seconds to compile.
                for f in range(total.shape[1]):
                    total[part, f] = out[i, k, part, f]
            _add_product(total, 1.0, a[i + height], b[k + height])
            _add_product(total, -1.0, a[i], b[k])


@compile_inner_kernel
def _add_product(total: np.ndarray, sign: float, a: np.ndarray, b: np.ndarray) -> None:
    """Add ``sign conj(a) b`` to `total`."""
    for f in range(total.shape[1]):
        total[0, f] += sign * (a[0, f] * b[0, f] + a[1, f] * b[1, f])
    for f in range(total.shape[1]):
        total[1, f] += sign * (a[0, f] * b[1, f] - a[1, f] * b[0, f])


@compile_kernel
def _multiply_margins(a: np.ndarray, b: np.ndarray, symmetric: bool, out: np.ndarray) -> None:
    """Set ``out[i, k, side, c, d] = sum_y a[side, c, y + i] b[side, d, y + k]``."""
    window, margin = len(out), a.shape[1]
    height = a.shape[2] - window + 1
    for i in range(window):
        for k in range(i if symmetric else 0, window):
            for side in range(2):
                for c in range(margin):
                    upper = a[side, c, i:]
                    if i == 0 or k == 0:
                        for d in range(margin):
                            lower = b[side, d, k:]
                            total = 0.0
                            for y in range(height):
                                total += upper[y] * lower[y]
                            out[i, k, side, c, d] = total
                        continue
                    added, removed = upper[height - 1], a[side, c, i - 1]
                    for d in range(margin):
                        delta = added * b[side, d, k + height - 1] - removed * b[side, d, k - 1]
                        out[i, k, side, c, d] = out[i - 1, k - 1, side, c, d] + delta


@compile_kernel
def _assemble_moments(
    lagged: np.ndarray,
    corrections: np.ndarray,
    symmetric: bool,
    moments: np.ndarray,
    top: int,
    left: int,
) -> None:
    """Write one band pair's block and its transpose: full-row products minus margin products."""
    window = len(lagged)
    before, after = np.zeros((window, window)), np.zeros((window, window))
    for i in range(window):
        for k in range(i if symmetric else 0, window):
            for j in range(window - 1):
                for m in range(window - 1):
                    before[j + 1, m + 1] = before[j, m] + corrections[i, k, 0, j, m]
                    c, d = window - 2 - j, window - 2 - m
                    after[c, d] = after[c + 1, d + 1] + corrections[i, k, 1, c, d]
            for j in range(window):
                for m in range(window):
                    value = lagged[i, k, m - j] - before[j, m] - after[j, m]
                    row, column = top + i * window + j, left + k * window + m
                    moments[row, column] = value
                    moments[column, row] = value


@compile_kernel
def _sum_window_entries(energy: np.ndarray, window: int) -> np.ndarray:
    """Return the sum of each window entry over all positions, ``[band, dy, dx]``."""
    band_count, rows, columns = energy.shape
    height, width = rows - window + 1, columns - window + 1
    sums = np.zeros((band_count, window, window))
    for band in range(band_count):
        for y in range(rows):
            row = energy[band, y]
            total = 0.0
            for x in range(width):
                total += row[x]
            for j in range(window):
                if j > 0:
                    total += row[j + width - 1] - row[j - 1]
                for i in range(max(y - height + 1, 0), min(y + 1, window)):
                    sums[band, i, j] += total
    return sums
