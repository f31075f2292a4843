"""Benchmarks of flexible normalization: EM steps, and the units' responses."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from benchmarks.cases import Case, describe_max_difference, generate_mosaics, time_calls

STEP_COUNT, SIZES = 10, (25_000, 250_000)


def sample_outputs(count):
    from surroundlab.fitting.mixture_fit import sample_patches
    from surroundlab.models.flexible import make_unit_filters

    images, filters = list(generate_mosaics(1, (1024, 1536))), make_unit_filters(6, 9)
    options = {"luminance": "linear", "scrambled": False, "seed": 0}
    return sample_patches(images, filters, count, **options).outputs


def time_em(count):
    from surroundlab.base.parallel import limit_blas_threads
    from surroundlab.fitting import mixture_em

    def run_steps():
        parameters = mixture_em.initialize_parameters(patches)
        for _ in range(STEP_COUNT):
            log_likelihood, _, parameters = mixture_em.run_em_step(patches, parameters)
            yield log_likelihood

    outputs = sample_outputs(count)
    patches = mixture_em.Patches(outputs, np.ones(len(outputs)), symmetric=False)
    with limit_blas_threads():
        return time_calls(lambda: list(run_steps()))


def time_reference_em(count):
    from tests import naive

    outputs = sample_outputs(count)
    return time_calls(lambda: naive.train_mixture(outputs, STEP_COUNT)[2])


def make_command(count):
    return ["fit-mixture", "--patches", count]


def make_units_and_images(count):
    from surroundlab import data, fitting, models

    units = models.flexible_units(fitting.fit_mixture(data.sample_photographs(), resamples=0))
    windows = sliding_window_view(next(generate_mosaics(1, (512, 512))) / 255, units.field.shape)
    rows, columns = np.random.default_rng(0).integers(len(windows), size=(2, count))
    return units, windows[rows, columns]


def time_responses(count):
    units, images = make_units_and_images(count)
    return time_calls(lambda: units.respond(images).tolist())


def make_filter_bank(filters, size):
    """Return the distinct kernels' spectra, and each pair's kernel index, row, column and sign.

    The ring's diagonal positions lie between pixels, so they need separate kernels.
    """
    kernels, pair_indices = [], []
    for pair in (filters[:, ::2] + 1j * filters[:, 1::2]).reshape(-1, *filters.shape[2:]):
        rows, columns = np.nonzero(pair)
        kernel = np.zeros((size, size), complex)
        kernel[rows - rows.min(), columns - columns.min()] = pair[rows, columns]
        # A center pair past 180 degrees is another one with its odd filter negated.
        for index, other in enumerate([*kernels, kernel]):
            if np.allclose(other.real, kernel.real):
                pair_indices.append((index, rows.min(), columns.min(), np.allclose(other, kernel)))
                break
        if index == len(kernels):
            kernels.append(kernel)
    return fft.ifft2(kernels, norm="forward"), np.transpose(pair_indices)


def time_fft_responses(count):
    from surroundlab.models.flexible import mix_estimates

    units, images = make_units_and_images(count)
    margin = (units.field.shape[0] - units.filters.shape[-1]) // 2
    size = fft.next_fast_len(units.filters.shape[-1])
    spectra, (kernel, row, column, same_sign) = make_filter_bank(units.filters, size)

    def respond_to_batch(batch):
        spectrum = fft.fft2(batch[:, margin:-margin, margin:-margin], (size, size), workers=-1)
        maps = fft.ifft2(spectrum[:, None] * spectra, overwrite_x=True, workers=-1)
        pairs = maps[:, kernel, row, column].T
        outputs = np.stack([pairs.real, np.where(same_sign[:, None], pairs.imag, -pairs.imag)], 1)
        outputs = outputs.reshape(*units.filters.shape[:2], len(batch))
        return mix_estimates(units.groups, units.log_odds[:, None], outputs)[0]

    batches = np.array_split(images, -(-count // 32))
    return time_calls(
        lambda: np.concatenate([respond_to_batch(batch) for batch in batches]).tolist()
    )


CASES = [
    Case(
        "mixture",
        SIZES,
        "patches",
        time_em,
        time_reference_em,
        describe_max_difference,
        make_command,
    ),
    Case(
        "flexible", (4096,), "images", time_responses, time_fft_responses, describe_max_difference
    ),
]
