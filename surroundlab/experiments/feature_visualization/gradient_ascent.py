"""Optimizing batches of images by gradient ascent (Pan et al., "Feature visualization")."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from surroundlab.base.arrays import convert_like, to_device, to_numpy, use_full_precision
from surroundlab.base.errors import InputError
from surroundlab.base.parallel import map_work
from surroundlab.base.population import GRAY, Field, Population
from surroundlab.experiments.feature_visualization.objectives import OptimizerOptions, Search
from surroundlab.experiments.responses import make_response_key, supports_threads
from surroundlab.stimuli.apertures import make_region_masks, to_bounded_pixels

_INITIAL_STD = 0.1
_CHROMA_GAIN = 0.4
_NATURAL_COLORS = np.array([[0.26, 0.09, 0.02], [0.27, 0.00, -0.05], [0.27, -0.09, 0.03]])
"""``[rgb, component]``: a square root of ImageNet's color covariance, from the lucid package."""
_LEARNING_RATE_BUDGET = 6.0
"""The learning rate times the maximum step count. Much more fills an image with colored noise."""
_MAX_SURROUND_STEPS = 150
"""A deep unit's response never fully converges: further steps increase it by adding noise."""
_MAX_CENTER_STEPS = 200
"""Jitter perturbs a center more than a surround, so it needs more steps to average out."""
_CHECK_INTERVAL, _MIN_RELATIVE_GAIN, _DECAY_STEPS = 20, 0.02, 40
_BETA1, _BETA2 = 0.9, 0.999
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 256
_CPU_BATCH_PIXELS = 80_000


def optimize_images(
    population: Population, searches: Sequence[Search], method: OptimizerOptions, label: str
) -> np.ndarray:
    """Return float32 images ``[search, row, column, channel]``. Each batch is checkpointed."""
    field = population.field
    # Each image is evaluated at the positions of all its batch's units, so batch by position.
    batch_indices = []
    for group in field.group_by_position(np.array([search.unit for search in searches])):
        batch_count = _count_batches(field, len(group))
        batch_indices += [group[start::batch_count] for start in range(batch_count)]

    def make_key(batch: Sequence[Search]) -> str | None:
        attributes = [value for search in batch for value in vars(search).values()]
        return make_response_key(population, *vars(method).values(), *attributes)

    results = map_work(
        lambda batch: _optimize_batch(population, batch, method),
        [[searches[index] for index in indices] for indices in batch_indices],
        label=f"{population.name}, {label}",
        key=make_key,
        parallel=supports_threads(population),
        remote=population.fingerprint is not None,  # A worker may run several threads.
    )
    images = np.empty((len(searches), *field.shape, 3 if field.color else 1), np.float32)
    for indices, batch_images in zip(batch_indices, results, strict=True):
        images[indices] = batch_images
    return images


def _count_batches(field: Field, search_count: int) -> int:
    if not field.on_cpu:
        return math.ceil(search_count / _GPU_BATCH_SIZE)
    batch_size = int(np.clip(_CPU_BATCH_PIXELS // math.prod(field.shape), 2, _CPU_BATCH_SIZE))
    batch_count = math.ceil(search_count / batch_size)
    # An even number of batches balances the load on two cores.
    return min(batch_count + batch_count % 2, search_count)


def _optimize_batch(
    population: Population, batch: Sequence[Search], method: OptimizerOptions
) -> np.ndarray:
    """Run Adam on a 1/f Fourier parameterization, with the whole image jittered at each step."""
    renderer = FourierRenderer(population.field, batch, method)
    schedule = Schedule(method.steps, batch)
    # One generator per search makes its random numbers independent of the batch.
    generators = [_make_generator(search, method.seed) for search in batch]
    adam = _Adam(renderer.initialize_coefficients(generators))
    shifts = np.array(
        [
            rng.integers(-search.jitter, search.jitter + 1, size=(schedule.max_steps, 2))
            for search, rng in zip(batch, generators, strict=True)
        ]
    )
    # All the batch's units respond to every image; `unit_columns` selects each search's unit.
    units, unit_columns = np.unique([search.unit for search in batch], return_inverse=True)
    signs = np.array([search.sign for search in batch])

    def compute_scores(images: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
        responses = population.respond(images if population.field.color else images[..., 0], units)
        if not getattr(responses, "requires_grad", False):
            raise InputError(
                f"{population.name} gives no gradient; use SurroundSearch, which needs none"
            )
        unit_responses = responses[np.arange(len(indices)), unit_columns[indices]]
        return convert_like(signs[indices], unit_responses) * unit_responses

    with torch.enable_grad(), use_full_precision(renderer.device):
        step = 0
        while (active := schedule.get_active_indices(step)).size:
            coefficients = adam.parameters[active].requires_grad_()
            images = renderer.render_images(coefficients, active)
            if schedule.should_record_scores(step):
                schedule.record_scores(step, to_numpy(compute_scores(images, active)))
            total = compute_scores(_shift_images(images, shifts[active, step]), active).sum()
            (gradient,) = torch.autograd.grad(total, coefficients)
            adam.apply_gradient(active, gradient, schedule.get_learning_rates(step))
            step += 1
        return to_numpy(renderer.render_images(adam.parameters, np.arange(len(batch))))


def _make_generator(search: Search, seed: int) -> np.random.Generator:
    """Return a generator that differs between units, between goals, and center from surround."""
    goal_code = search.sign + 1  # A seed cannot be negative.
    return np.random.default_rng([seed, search.unit, goal_code, search.center is None])


def _shift_images(images: torch.Tensor, shifts: np.ndarray) -> torch.Tensor:
    """Pad `images` with gray and crop each at its offset in `shifts` ``[image, down or right]``."""
    image_count, rows, columns, _ = images.shape
    margin = int(np.abs(shifts).max())
    padded = functional.pad(images, (0, 0, margin, margin, margin, margin), value=GRAY)
    down, right = (margin + shifts).T
    return padded[
        np.arange(image_count)[:, None, None],
        (down[:, None] + np.arange(rows))[..., None],
        (right[:, None] + np.arange(columns))[:, None],
    ]


class FourierRenderer:
    """The images of a batch of searches, as a function of their Fourier coefficients."""

    def __init__(self, field: Field, searches: Sequence[Search], method: OptimizerOptions) -> None:
        self.shape, self.method = field.shape, method
        self.device = field.device or "cpu"
        self.channel_count = 3 if field.color else 1
        masks, pixels = zip(*(_make_layout(field, search) for search in searches), strict=True)
        self.free_masks = torch.tensor(np.array(masks), device=self.device)
        self.fixed_pixels = torch.tensor(np.array(pixels), device=self.device)
        self.amplitudes = to_device(_compute_amplitudes(field.shape), self.device, exact=True)
        # This normalization keeps the luminance variance that it has without `natural_colors`.
        color_matrix = _NATURAL_COLORS / np.linalg.norm(_NATURAL_COLORS[:, 0])
        self.color_matrix = to_device(color_matrix.T, self.device, exact=True)

    def initialize_coefficients(self, generators: Sequence[np.random.Generator]) -> torch.Tensor:
        """Return low-amplitude noise ``[search, channel, row, column, real or imaginary]``."""
        shape = (self.channel_count, *self.amplitudes.shape, 2)
        noise = np.array([rng.normal(0, _INITIAL_STD, shape) for rng in generators])
        return to_device(noise, self.device, exact=True)

    def render_images(self, coefficients: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
        """Return images ``[search, row, column, channel]`` for the searches at `indices`."""
        spectrum = torch.view_as_complex(coefficients) * self.amplitudes
        pattern = torch.fft.irfft2(spectrum, self.shape, norm="forward").permute(0, 2, 3, 1)
        if self.method.natural_colors and self.channel_count == 3:
            pattern = pattern @ self.color_matrix
        else:
            # As in photographs, chroma varies less than luminance, but equally in all channels.
            pattern = torch.lerp(pattern.mean(3, keepdim=True), pattern, _CHROMA_GAIN)
        mask = self.free_masks[indices]
        pixels = (
            to_bounded_pixels(pattern, mask) if self.method.limit_contrast else pattern.sigmoid()
        )
        return torch.where(mask, pixels.float(), self.fixed_pixels[indices])


def _make_layout(field: Field, search: Search) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the optimized pixels, and the values of the fixed pixels."""
    inside, outside = make_region_masks(field, search.diameter, search.mask_diameter)
    blank = np.full((*field.shape, 3 if field.color else 1), GRAY, np.float32)
    if search.center is None:
        return inside, blank
    return outside, np.where(inside, search.center, blank).astype(np.float32)


def _compute_amplitudes(shape: tuple[int, int]) -> np.ndarray:
    """Return 1/f amplitudes, scaled so that unit-variance coefficients give about unit variance."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    amplitudes = 1 / np.maximum(frequency, 1 / max(shape))
    return amplitudes / np.sqrt(4 * (amplitudes**2).sum())


class Schedule:
    """Per-search learning rates: constant, then decaying linearly to 0 to average out the jitter.

    With a number of `steps`, the decay spans their second half. With None, it starts once 20 steps
    change a search's response by under 2% of its total change.
    """

    def __init__(self, steps: int | None, searches: Sequence[Search]) -> None:
        self.is_adaptive = steps is None
        self.decay_steps = _DECAY_STEPS if steps is None else steps / 2
        self.max_steps = steps or _MAX_CENTER_STEPS
        is_center = [search.center is None for search in searches]
        self.end_steps = np.where(is_center, self.max_steps, steps or _MAX_SURROUND_STEPS)
        self.base_rates = _LEARNING_RATE_BUDGET / self.end_steps
        self.initial_scores, self.last_scores = np.zeros((2, len(searches)))

    def get_active_indices(self, step: int) -> np.ndarray:
        """Return the indices of the searches that have not ended at `step`."""
        return np.flatnonzero(step < self.end_steps)

    def get_learning_rates(self, step: int) -> np.ndarray:
        """Return the learning rates of the active searches."""
        active = self.get_active_indices(step)
        decay = np.minimum((self.end_steps[active] - step) / self.decay_steps, 1)
        return self.base_rates[active] * decay

    def should_record_scores(self, step: int) -> bool:
        """Return whether to call `record_scores` before `step`."""
        return self.is_adaptive and step % _CHECK_INTERVAL == 0

    def record_scores(self, step: int, scores: np.ndarray) -> None:
        """Check convergence from the active searches' ``sign * response``, without jitter."""
        active = self.get_active_indices(step)
        if step == 0:
            self.initial_scores[active] = scores
        else:
            gain, change = scores - self.last_scores[active], scores - self.initial_scores[active]
            converged = active[np.abs(gain) <= _MIN_RELATIVE_GAIN * np.abs(change)]
            self.end_steps[converged] = np.minimum(self.end_steps[converged], step + _DECAY_STEPS)
        self.last_scores[active] = scores


class _Adam:
    """Adam for maximization. Unlike torch's, each search has its own learning rate and end step."""

    def __init__(self, parameters: torch.Tensor) -> None:
        self.parameters, self.step_count = parameters, 0
        self.mean, self.mean_square = torch.zeros_like(parameters), torch.zeros_like(parameters)

    def apply_gradient(self, active: np.ndarray, gradient: torch.Tensor, rates: np.ndarray) -> None:
        self.step_count += 1
        mean = self.mean[active].lerp(gradient, 1 - _BETA1)
        mean_square = self.mean_square[active].lerp(gradient * gradient, 1 - _BETA2)
        self.mean[active], self.mean_square[active] = mean, mean_square
        rms = (mean_square / (1 - _BETA2**self.step_count)).sqrt() + 1e-12
        unbiased_rates = convert_like(rates / (1 - _BETA1**self.step_count), mean)
        self.parameters[active] += unbiased_rates.view(-1, 1, 1, 1, 1) * mean / rms
