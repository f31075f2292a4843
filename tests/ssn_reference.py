"""Published stabilized supralinear networks, and a plain integrator to check the solver against."""

import numpy as np
from scipy import special

from surroundlab.models.ssn_solver import SupralinearNetwork


def make_line_network(widths, contrast):
    """Return the Ahmadian laboratory's line of 51 E and 51 I units, and its inputs for bars."""
    x = np.linspace(-4, 4, 51)
    mean = np.array([[0.09575, 0.06383], [0.11968, 0.04787]])
    spread = np.array([[0.76597, 0.51065], [0.95746, 0.38298]])
    strengths, sigmas = (mean + spread / 2) * [1, -1], np.array([[2 / 3, 0.2], [4 / 3, 0.2]])
    blocks = [
        [j * np.exp(-((x[:, None] - x) ** 2) / (2 * s**2)) for j, s in zip(*row, strict=True)]
        for row in zip(strengths, sigmas, strict=True)
    ]
    weights = [(np.block(blocks), np.ones((1, 1)))]
    half = np.array(widths)[:, None] / 2
    inputs = contrast * special.expit((x + half) / 0.25) * special.expit((half - x) / 0.25)
    network = SupralinearNetwork(weights, np.repeat([16, 2], 51), 0.01, 2.2)
    return network, np.tile(inputs, 2)[..., None]


def make_ring_network(contrast):
    """Return Rubin's ring, and its inputs for one grating and for an orthogonal plaid."""
    angles = np.arange(180)
    distances = np.abs((angles[:, None] - angles + 90) % 180 - 90)
    weights = [(np.array([[0.044, -0.023], [0.042, -0.018]]), np.exp(-(distances**2) / 2 / 32**2))]
    first, second = contrast * np.exp(-(distances[[0, 90]] ** 2) / 2 / 30**2)
    inputs = np.array([[first] * 2, [first + second] * 2])
    return SupralinearNetwork(weights, np.array([20, 10]), 0.04, 2), inputs


def make_dense_system(network):
    """Return the weights ``[target, source]`` and each unit's time constant."""
    weights = sum(np.kron(rows, columns) for rows, columns in network.weights)
    return weights, np.repeat(network.time_constants, len(network.weights[0][1]))


@np.errstate(all="ignore")
def integrate_dense(network, inputs, time_step, tolerance=1e-5, max_time=10_000):
    """Return steady states by batched Euler integration from rest, or NaN after `max_time` ms."""
    weights, time_constants = make_dense_system(network)
    drive = inputs.reshape(len(inputs), -1)
    weights, fractions = (
        weights.astype(drive.dtype),
        (time_step / time_constants).astype(drive.dtype),
    )
    rates = np.zeros_like(drive)
    for _ in range(int(max_time / time_step)):
        residuals = network.gain * np.maximum(rates @ weights.T + drive, 0) ** network.exponent
        residuals -= rates
        excess = np.vecdot(residuals, residuals) - tolerance**2 * np.vecdot(rates, rates)
        if not np.isfinite(excess).all():
            break
        if (excess <= 0).all():
            return rates.reshape(inputs.shape)
        rates += fractions * residuals
    return np.full(inputs.shape, np.nan)
