"""Slow reference implementations of the fast paths. Some are also benchmark baselines."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, optimize, signal, special

from surroundlab.statistics import scene_pools


def make_design_matrix(bands, window, target=0):
    """Return X, each window's energies without the center and then a 1; and y, the center's."""
    energy = np.reshape(bands, (-1, *np.shape(bands)[-2:])) ** 2
    rows = sliding_window_view(energy, (len(energy), window, window))
    rows = rows.reshape(-1, len(energy) * window**2)
    center = target * window**2 + window**2 // 2
    return np.column_stack([np.delete(rows, center, 1), np.ones(len(rows))]), rows[:, center]


def stack_design_matrices(arrays, window, target=0):
    designs = [make_design_matrix(bands, window, target) for bands in arrays]
    return map(np.concatenate, zip(*designs, strict=True))


def as_parameters(fit, band=0):
    band_fit = fit.isel(band=band)
    return np.append(band_fit["weight"].values[band_fit["in_pool"].values], band_fit["sigma2"])


def compute_likelihood_loss(x, y, parameters):
    variance = x @ parameters
    return np.mean(np.log(variance) + y / variance)


def fit_likelihood_lbfgsb(x, y, **options):
    scale = np.append(np.ones(x.shape[1] - 1), y.mean())

    def compute_objective(point):
        variance = x @ (point * scale)
        derivative = (1 - y / variance) / variance
        return np.mean(np.log(variance) + y / variance), scale * (derivative @ x) / len(y)

    bounds = [(0, None)] * (x.shape[1] - 1) + [(1e-6, None)]
    start = np.full(x.shape[1], 1 / x.shape[1])
    result = optimize.minimize(compute_objective, start, jac=True, bounds=bounds, options=options)
    return scale * result.x


def evaluate_scale_mixture(x, covariance):
    """Return log p and u, directly from the formulas."""
    n = len(covariance)
    length = np.sqrt(((x @ np.linalg.inv(covariance)) * x).sum(1))
    lower, upper = special.kve(n / 2 - 1, length), special.kve(n / 2, length)
    constant = n / 2 * np.log(2 * np.pi) + np.linalg.slogdet(covariance)[1] / 2
    log_density = (1 - n / 2) * np.log(length) + np.log(lower) - length - constant
    return log_density, upper / (length * lower)


def train_mixture(outputs, iterations):
    """Run plain EM on `outputs` ``[patch, 24]``. Return the prior, C and the log-likelihoods."""
    prior, covariance, log_likelihoods = 0.5, outputs.T @ outputs / len(outputs) / 2, []
    groups = np.arange(24), np.arange(8), np.arange(8, 24)
    for _ in range(iterations):
        blocks = [covariance[np.ix_(indices, indices)] for indices in groups]
        group_outputs = [outputs[:, indices] for indices in groups]
        group_terms = map(evaluate_scale_mixture, group_outputs, blocks, strict=True)
        (joint, center, surround), u = zip(*group_terms, strict=True)
        total = np.logaddexp(np.log(prior) + joint, np.log(1 - prior) + center + surround)
        log_likelihoods.append(total.mean())
        posterior = np.exp(np.log(prior) + joint - total)
        moments, total_weight, responsibilities = 0, 0, (posterior, 1 - posterior, 1 - posterior)
        for indices, responsibility, weight in zip(groups, responsibilities, u, strict=True):
            # All 24 values of g, as far as this group's outputs predict them.
            precision = np.linalg.inv(covariance[np.ix_(indices, indices)])
            regression = covariance[:, indices] @ precision
            predicted = outputs[:, indices] @ regression.T
            moments += (predicted * (responsibility * weight)[:, None]).T @ predicted
            moments += responsibility.sum() * (covariance - regression @ covariance[indices])
            total_weight += responsibility.sum()
        prior, covariance = posterior.mean(), moments / total_weight
    return prior, covariance, log_likelihoods


def inhibit(image, settings):
    """Apply the inhibition operator with one `fftconvolve` for each kernel."""

    def apply_kernel(maps, kernel):
        return signal.fftconvolve(np.pad(maps, len(kernel) // 2, "symmetric"), kernel, "valid")

    kernels = [settings.make_kernel(angle) for angle in settings.angles]
    if settings.cell == "simple":
        kernels = [kernel.imag for kernel in kernels]
    energies = np.array([np.abs(apply_kernel(image, kernel)) for kernel in kernels])
    energy, winner = energies.max(0), energies.argmax(0)
    ring = settings.make_surround_kernel(0)
    if settings.variant == "ring":
        return np.maximum(energy - settings.strength * apply_kernel(energy, ring), 0)
    if settings.variant == "oriented-ring":
        responses = [band - settings.strength * apply_kernel(band, ring) for band in energies]
        return np.maximum(np.max(responses, 0), 0)
    inhibition = np.zeros_like(energy)
    for index, angle in enumerate(settings.angles):
        difference = np.abs(settings.angles[winner] - angle)
        weighted = energy * np.exp(
            -(np.minimum(difference, 180 - difference) ** 2) / (2 * settings.similarity**2)
        )
        flank = settings.make_surround_kernel(angle)
        min_pool = np.minimum(
            apply_kernel(weighted, flank), apply_kernel(weighted, flank[::-1, ::-1])
        )
        inhibition[winner == index] = min_pool[winner == index]
    return np.maximum(energy - settings.strength * inhibition, 0)


def fit_rog_r2(diameters, means, rng, starts=8):
    """Return the best R² of `scipy.optimize.least_squares` from several starts, with ws > wc."""

    def compute_residuals(p):
        kc, ks, wc, excess, baseline = p
        center, surround = special.erf(diameters / wc), special.erf(diameters / (wc + excess))
        return baseline + kc * center**2 / (1 + ks * surround**2) - means

    peak = diameters[means.argmax()]
    initial_guess = np.array([2 * means.max(), 2, peak / 2, 2 * peak, abs(means.min()) / 2 + 1e-3])
    bounds = [0, 0, 1e-3, 0, 0], np.inf
    guesses = (initial_guess * np.exp(rng.normal(0, 0.7, 5)) for _ in range(starts))
    fits = (optimize.least_squares(compute_residuals, guess, bounds=bounds) for guess in guesses)
    return 1 - 2 * min(fit.cost for fit in fits) / ((means - means.mean()) ** 2).sum()


def make_wrapped_coordinates(size, side):
    """Return the distances up and right of a field's center, on a periodic frame."""
    offsets = (np.arange(side) - size // 2 + side // 2) % side - side // 2
    return -offsets[:, None], offsets[None, :]


def make_standard_bank(size, far_width, side):
    """Build Sawada & Petrov's 84 Gabors for a vertical unit of period 8, from spatial envelopes.

    Return a function from an image to the unscaled ``E^2``, N and F.
    """
    up, right = make_wrapped_coordinates(size, side)
    down, across_frame = fft.fftfreq(side)[:, None], fft.fftfreq(side)
    near, far = (2 ** (-4 * (up**2 + right**2) / (8 * width) ** 2) for width in (2, far_width))
    channels = []
    for octaves in np.arange(-1.5, 2, 0.5):
        for degrees in range(0, 180, 15):
            period, angle = 8 / 2**octaves, np.deg2rad(degrees)
            sigma_across, sigma_along = np.array([0.92, 1.26]) * period / np.sqrt(8 * np.log(2))
            across = down * np.cos(angle) + across_frame * np.sin(angle) + 1 / period
            along = across_frame * np.cos(angle) - down * np.sin(angle)
            gain = np.exp(
                -2 * np.pi**2 * ((sigma_across * across) ** 2 + (sigma_along * along) ** 2)
            )
            weight = 2 ** -(octaves**2) * np.exp(1.22 * np.cos(2 * (angle - np.pi / 2)))
            channels.append((gain, weight, (octaves, degrees) == (0, 90)))

    def compute_terms(image):
        total, spectrum = 0, fft.fft2(2 * image - 1, (side, side))
        for gain, weight, is_unit_channel in channels:
            energy = np.abs(fft.ifft2(spectrum * gain)) ** 2
            total = total + weight * energy
            if is_unit_channel:
                drive = energy[size // 2, size // 2]
        return np.array([drive, (total * near).sum(), (total * far).sum()])

    return compute_terms


def draw_full_grating(size, degrees, phase):
    offsets, angle = np.arange(size) - size // 2, np.deg2rad(degrees)
    across = -offsets[:, None] * np.cos(angle) - offsets * np.sin(angle)
    return 0.5 + 0.5 * np.cos(2 * np.pi * across / 8 + phase)


def make_standard_model(size, far_gain, far_width, side):
    """Return a function from images to the vertical standard unit's responses ``[image, 1]``."""
    compute_terms = make_standard_bank(size, far_width, side)
    gratings = [draw_full_grating(size, 90, phase) for phase in (0, np.pi / 2)]
    scale = np.mean([compute_terms(grating) for grating in gratings], 0)

    def respond(images):
        drive, near, far = (np.array([compute_terms(image) for image in images]) / scale).T
        return (40 * (0.02 + np.sqrt(drive)) ** 2 / (0.1**2 + near + far_gain * far))[:, None]

    return respond


def make_single_filter_model(weights, far_gain, far_width, size=129, side=144):
    """Return a function from images to four one-filter units' responses, with pixelwise pools."""
    up, right = make_wrapped_coordinates(size, side)
    gains = [channel.gain((side, side)).astype(float) for channel in scene_pools.CHANNELS]
    pools = np.zeros((4, 4, len(gains), side, side))
    for index, pool in enumerate(scene_pools.POOLS):
        sectors = scene_pools.make_sectors(pool, up, right)
        for unit, scale, band, axis in np.ndindex(4, 2, 4, 4):
            angle, direction = (
                min((other - unit) % 4, (unit - other) % 4) for other in (band, axis)
            )
            member_count = (2 if angle == 1 else 1) * (2 if direction == 1 else 1)
            weight = weights[index, scale, angle, direction] / member_count
            pools[unit, index, 4 * scale + band] += weight * sectors[axis] / sectors[axis].sum()

    def compute_terms(image, maps):
        spectrum = fft.fft2(2 * image - 1, (side, side))
        energy = np.array([np.abs(fft.ifft2(spectrum * gain)) ** 2 for gain in gains])
        return energy[:4, size // 2, size // 2], np.tensordot(maps, energy, 3)

    mass = -np.diff(2 ** (-4 * (np.array([1, 2.25, 5, 7.75]) / far_width) ** 2))
    strengths, drives, unit_pools = np.append(1, far_gain * mass / mass.sum()), np.zeros(4), []
    for unit in range(4):
        gratings = [draw_full_grating(size, 45 * unit, phase) for phase in (0, np.pi / 2)]
        terms = [compute_terms(grating, pools[unit]) for grating in gratings]
        drives[unit] = np.mean([drive[unit] for drive, _ in terms])
        pool_scales = np.mean([pool for _, pool in terms], 0)
        unit_pools.append(np.tensordot(strengths / pool_scales, pools[unit], 1))
    unit_pools = np.array(unit_pools)

    def respond(images):
        terms = [compute_terms(image, unit_pools) for image in images]
        return np.array([drive / drives / (0.1**2 + pool) for drive, pool in terms])

    return respond


def make_scene_model(weights, size=129, side=144, **values):
    """Return the equations of `scene_units`, with spatial kernels and pixelwise far pools."""
    up, right = make_wrapped_coordinates(size, side)
    angles = np.arange(0, 180, 15)
    offsets = (np.arange(side) + side // 2) % side - side // 2
    kernels = []
    for angle in np.deg2rad(angles):
        across = (-offsets[:, None] * np.cos(angle) - offsets * np.sin(angle)) / 8
        along = (offsets * np.cos(angle) - offsets[:, None] * np.sin(angle)) / 8
        envelope = 2 ** (-4 * ((across / 0.92) ** 2 + (along / 1.26) ** 2))
        carrier = np.exp(2j * np.pi * across)
        mean = np.average(carrier, weights=envelope)
        kernels.append(2 * envelope / envelope.sum() * (carrier - mean))
    gains = fft.fft2(kernels)
    grid = [(row, column) for row in range(-5, 6) for column in range(-5, 6)]
    near_points = np.array([point for point in grid if np.hypot(*point) <= 5])
    subunits = near_points[np.hypot(*near_points.T) <= 3.2]

    def make_window(points, width):
        window = 2 ** (-4 * (np.hypot(*points.T) / 2 / width) ** 2)
        return window / window.sum()

    def compute_energy(image):
        return np.abs(fft.ifft2(fft.fft2(2 * image - 1, (side, side)) * gains)) ** 2

    differences = np.deg2rad(angles[:, None] - angles)
    preferred = np.array(
        [
            np.mean([compute_energy(draw_full_grating(size, a, p)) for p in (0, np.pi / 2)], 0)
            for a in angles
        ]
    )[:, :, size // 2, size // 2]
    near_mix, readout = (
        np.exp(values[name] * np.cos(2 * differences)) for name in ("near_tuning", "output_tuning")
    )
    near_mix, readout = (mix / (mix * preferred).sum(1)[:, None] for mix in (near_mix, readout))
    mass = -np.diff(2 ** (-4 * (np.array([1, 2.25, 5, 7.75]) / values["far_width"]) ** 2))
    far_pools = np.zeros((12, 12, side, side))
    for ring, name in enumerate(("inner", "middle", "outer")):
        for target, angle in enumerate(angles):
            sectors = scene_pools.make_sectors(name, up, right, angle + np.array([0, 45, 90, 135]))
            sectors /= sectors.sum((1, 2), keepdims=True)
            pool = np.zeros((12, side, side))
            for band, axis in np.ndindex(4, 4):
                indices = [min(step, 4 - step) for step in (band, axis)]
                weight = weights[1 + ring, 0, *indices] / 2 ** indices.count(1)
                tuning = abs(np.cos(differences[target] + band * np.pi / 4)) ** 9
                pool += weight * tuning[:, None, None] * sectors[axis]
            far_pools[target] += (
                mass[ring] / mass.sum() * pool / (pool.sum((1, 2)) @ preferred[target])
            )

    def respond_to_image(image):
        energy = compute_energy(image)
        far = np.tensordot(far_pools, energy, 3)
        near_energy = energy[:, *(size // 2 + 4 * near_points).T]
        total = 0
        for point, weight in zip(
            subunits, make_window(subunits, values["subunit_width"]), strict=True
        ):
            near = near_mix @ near_energy @ make_window(near_points - point, values["near_width"])
            drive = energy[:, *(size // 2 + 4 * point)] ** (1 + values["excess_exponent"] / 2)
            total += weight * drive / (values["c50"] ** 2 + near + values["far_gain"] * far)
        return readout[::3] @ total

    return lambda images: np.array(list(map(respond_to_image, images)))
