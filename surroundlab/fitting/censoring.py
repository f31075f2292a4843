"""Means over subjects, and their differences, where some values are known only by a bound.

A sample is an array ``[subject, (lower, upper)]``. The bounds of an uncensored value are equal.
"""

import numpy as np
from scipy import special

from surroundlab.statistics.inference import Effect, estimate_mean_effect

_MIN_UNCENSORED_COUNT = 3
_MAX_NEWTON_STEPS = 200


def estimate_censored_effect(*samples: np.ndarray, seed: int = 0) -> Effect:
    """Estimate the mean of one sample, or that of the first minus that of the second.

    With censoring, each mean is that of a normal distribution, by maximum likelihood (Tobit), and
    the test is Welch's. If too few values are uncensored for that, the effect is only bounded.
    """
    # Sorting keeps the subjects' names and order from changing a resample.
    samples = tuple(sample[np.lexsort(sample.T)] for sample in samples)
    if all((sample[:, 0] == sample[:, 1]).all() for sample in samples):
        return _estimate_exact_effect([sample[:, 0] for sample in samples], seed)
    if not all(map(len, samples)):
        return Effect(np.nan, np.nan, np.nan, np.nan)
    means, variances, dofs = np.transpose([_fit_censored_normal(sample) for sample in samples])
    if np.isnan(variances).any():
        return _bound_effect(samples, seed)
    value, sem = means[0] - means[1:].sum(), np.sqrt(variances.sum())
    dof = variances.sum() ** 2 / (variances**2 / dofs).sum()
    margin = special.stdtrit(dof, 0.975) * sem
    return Effect(value, value - margin, value + margin, 2 * special.stdtr(dof, -abs(value) / sem))


def _estimate_exact_effect(samples: list[np.ndarray], seed: int) -> Effect:
    return estimate_mean_effect(samples[0], samples[1] if len(samples) > 1 else None, seed)


def _fit_censored_normal(sample: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, its variance and its degrees of freedom: without censoring, the t-test's."""
    lower, upper = sample.T
    exact = lower[lower == upper]
    count = len(exact)
    if count < min(_MIN_UNCENSORED_COUNT, max(len(sample), 2)) or not np.ptp(exact):
        return np.nan, np.nan, np.nan
    is_above, is_below = (
        np.isposinf(upper) & (lower > -np.inf),
        np.isneginf(lower) & (upper < np.inf),
    )
    limits = np.r_[lower[is_above], upper[is_below]]
    center, scale = exact.mean(), np.r_[exact, limits].std()
    # In the parameters (mean / sd, 1 / sd) the log likelihood is concave (Olsen, 1978). Each row of
    # these matrices maps them to a z score.
    exact_rows = np.c_[np.ones(count), (center - exact) / scale]
    signs = np.repeat([1, -1], [is_above.sum(), is_below.sum()])
    limit_rows = signs[:, None] * np.c_[np.ones(len(limits)), (center - limits) / scale]

    point = np.array([0.0, 1.0])
    for _ in range(_MAX_NEWTON_STEPS):
        z = limit_rows @ point
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        gradient = exact_rows @ point @ exact_rows - hazard @ limit_rows - [0, count / point[1]]
        hessian = exact_rows.T @ exact_rows + (limit_rows.T * hazard * (z + hazard)) @ limit_rows
        hessian[1, 1] += count / point[1] ** 2
        step = np.linalg.solve(hessian, gradient)
        if (decrement := np.sqrt(abs(gradient @ step))) < 1e-10:
            break
        point -= step / (1 + decrement)  # This damping keeps 1 / sd positive.
    jacobian = scale * np.array([1 / point[1], -point[0] / point[1] ** 2])
    variance = jacobian @ np.linalg.solve(hessian, jacobian)
    return center + scale * point[0] / point[1], variance * count / (count - 1), count - 1


def _bound_effect(samples: tuple[np.ndarray, ...], seed: int) -> Effect:
    """Return no value, and the interval and p value that hold wherever the censored values lie."""
    limits, p = [-np.inf, np.inf], 1.0
    for side, sign in enumerate((1, -1)):
        extremes = [samples[0][:, side], *(sample[:, 1 - side] for sample in samples[1:])]
        if all(np.isfinite(values).all() for values in extremes):
            effect = _estimate_exact_effect(extremes, seed)
            limits[side] = (effect.low, effect.high)[side]
            if all(len(values) > 1 for values in extremes) and np.isnan(limits[side]):
                limits[side] = effect.value  # All subjects have the same bound.
            if sign * effect.value > 0:
                p = effect.p
    return Effect(np.nan, limits[0], limits[1], p if np.isfinite(limits).any() else np.nan)
