"""Benchmarks of `fit_weights` and `assess_weights`."""

import numpy as np

from benchmarks.cases import (
    SHARED,
    Case,
    describe_max_difference,
    generate_mosaics,
    save_inputs,
    time_calls,
    time_without_answer,
)
from surroundlab import data, fitting, statistics

WINDOW = 13


def make_bands(count, shape, band_index=1, coarse=False):
    basis = statistics.make_basis(coarse=coarse)
    size = [basis.size + 4 * (side - 1) for side in shape]
    return [
        basis.decompose(image / 255)[band_index].copy() for image in generate_mosaics(count, size)
    ]


def make_single_bands(count):
    return make_bands(count, (512, 512))


def make_band_stacks(count):
    return make_bands(count, (256, 384), slice(None), coarse=True)


def solve_cholesky_nnls(gram, target):
    from scipy import linalg, optimize

    scale = np.sqrt(np.diag(gram))
    factor = linalg.cholesky(gram / scale / scale[:, None])
    right_side = linalg.solve_triangular(factor, target / scale, trans="T")
    return optimize.nnls(factor, right_side)[0] / scale


def fit_explicit_least_squares(arrays):
    """Fit all bands from one explicit ``X.T @ X``, in which each band's center is a column."""
    moments = 0
    for array in arrays:
        energy = array.reshape(-1, *array.shape[-2:]) ** 2
        windows = np.lib.stride_tricks.sliding_window_view(energy, (len(energy), WINDOW, WINDOW))[0]
        # Strips stay in cache, which is faster than one matrix for the whole image.
        for strip in np.array_split(windows, len(windows) // 8):
            x = strip.reshape(-1, len(energy) * WINDOW**2)
            sums = np.ones(len(x)) @ x
            moments += np.block([[x.T @ x, sums[:, None]], [sums, len(x)]])
    weights = []
    for band in range(len(energy)):
        center = band * WINDOW**2 + WINDOW**2 // 2
        neighbors = np.delete(np.arange(len(moments)), center)
        gram = moments[np.ix_(neighbors, neighbors)]
        weights.append(solve_cholesky_nnls(gram, moments[center, neighbors])[:-1].tolist())
    return weights


def make_least_squares_case(name, sizes, unit, make_arrays, neighbors):
    def time_ours(size):
        arrays = make_arrays(size)
        seconds, fit = time_calls(
            lambda: fitting.fit_weights(arrays, basis=None, method="ls", neighbors=neighbors)
        )
        weights = fit["weight"].values[fit["in_pool"].values]
        return seconds, weights.reshape(fit.sizes["band"], -1).tolist()

    def time_baseline(size):
        arrays = make_arrays(size)
        return time_calls(lambda: fit_explicit_least_squares(arrays))

    def make_command(size):
        options = ["--basis", "none", "--method", "ls", "--neighbors", neighbors]
        return ["fit-weights", save_inputs(make_arrays(size), ".npy"), *options]

    return Case(name, sizes, unit, time_ours, time_baseline, describe_max_difference, make_command)


def run_fisher_scoring(x, y):
    from tests.naive import compute_likelihood_loss

    parameters = np.append(np.full(x.shape[1] - 1, 1 / x.shape[1]), 0.01 * y.mean())
    lower_bounds = np.append(np.zeros(x.shape[1] - 1), 1e-6 * y.mean())
    loss = compute_likelihood_loss(x, y, parameters)
    while True:
        gram, target = 0, 0
        for rows in np.array_split(np.arange(len(x)), len(x) // 4000):
            batch = x[rows[0] : rows[-1] + 1]
            variance = batch @ parameters
            scaled = batch / variance[:, None]
            gram = gram + scaled.T @ scaled
            target = target + (y[rows] - lower_bounds[-1]) / variance @ scaled
        step = lower_bounds + solve_cholesky_nnls(gram, target) - parameters
        while (new_loss := compute_likelihood_loss(x, y, parameters + step)) > loss + 1e-12:
            step /= 2
        parameters, gain, loss = parameters + step, loss - new_loss, new_loss
        if gain < 1e-6:
            return parameters


def make_likelihood_case(name, sizes, solver):
    def time_ours(size):
        from tests import naive

        arrays = make_bands(size, (256, 384))
        seconds, fit = time_calls(lambda: fitting.fit_weights(arrays, basis=None))
        designs = (naive.make_design_matrix(array, WINDOW) for array in arrays)
        losses = [naive.compute_likelihood_loss(x, y, naive.as_parameters(fit)) for x, y in designs]
        return seconds, np.mean(losses)

    def time_baseline(size):
        from tests import naive

        # Building the design matrix is excluded from the time, in the baseline's favor.
        x, y = naive.stack_design_matrices(make_bands(size, (256, 384)), WINDOW)
        seconds, parameters = time_calls(lambda: (solver or naive.fit_likelihood_lbfgsb)(x, y))
        return seconds, naive.compute_likelihood_loss(x, y, parameters)

    def make_command(size):
        return ["fit-weights", save_inputs(make_bands(size, (256, 384)), ".npy"), "--basis", "none"]

    unit, compare = "bands of 256 x 384", lambda a, b: f"loss {a - b:+.1e}"
    return Case(name, sizes, unit, time_ours, time_baseline, compare, make_command)


def time_database(count):
    directory = save_inputs(generate_mosaics(count, (1024, 1536)))
    return time_without_answer(
        lambda: fitting.assess_weights(fitting.fit_weights(directory), directory)
    )


def make_photo_command(_):
    photos = SHARED / "data/photos"
    paths = [photos / "boat.png", photos / "goldhill.tif", data.sample_photographs()[2]]
    return ["fit-weights", *paths]


CASES = [
    make_least_squares_case(
        "least-squares", (12, 120), "bands of 512 x 512", make_single_bands, "space"
    ),
    make_least_squares_case("cross-band", (4, 40), "images of 6 bands", make_band_stacks, "all"),
    make_likelihood_case("likelihood", (4, 40), run_fisher_scoring),
    make_likelihood_case("likelihood-lbfgsb", (4,), None),
    Case("three-photographs", (3,), "images", command=make_photo_command, needs_shared=True),
    Case(
        "database",
        (20, 200),
        "images of 1024 x 1536",
        time_database,
        command=lambda size: ["fit-weights", save_inputs(generate_mosaics(size, (1024, 1536)))],
    ),
]
