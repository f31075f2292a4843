"""Matching plenoptic's Portilla-Simoncelli statistics with a batched L-BFGS.

Three things speed up convergence. The search starts from noise with the source's spectrum. Steps
are preconditioned by a power of that spectrum. And the statistics are whitened by their covariance
under small image perturbations, which matters most for the lags of an autocorrelation.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import plenoptic
import torch
from scipy import fft
from torch.nn import functional

from surroundlab.stimuli.scrambling import phase_scramble

_HISTORY_LENGTH = 150
_SUFFICIENT_DECREASE = 1e-4
_EPSILON = 1e-30

type Objective = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From points ``[problem, variable]`` to the values to minimize, and values to report."""
_SPECTRUM_POWER = 0.33
_PROBE_COUNT, _PROBE_SIZE, _CPU_PROBE_BATCH_SIZE = 64, 0.003, 1
_CLIP_SOFTNESS = 0.08
_RIDGE, _MIN_VARIANCE, _MAX_VARIANCE = 0.003, 0.005, 30


def minimize_batch(
    objective: Objective, start: torch.Tensor, first_step: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each L-BFGS trial point and the objective's report there, indefinitely.

    torch's L-BFGS would treat a batch as one problem, so that each result depended on the others.
    Here a problem whose step is rejected keeps its point and retries with a shorter step.
    """

    def evaluate_objective(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        with torch.enable_grad():
            values, report = objective(points.requires_grad_())
            (gradient,) = torch.autograd.grad(values.sum(), points)
        return values.detach()[:, None], gradient.nan_to_num(0, 0, 0), report.detach()

    def compute_dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vecdot(a, b)[:, None]

    point = start
    value, gradient, _ = evaluate_objective(start.clone())
    scale = first_step / compute_dot(gradient, gradient).sqrt().clamp(_EPSILON)
    step_length = torch.ones_like(value)
    # Past steps, each with its change of gradient and its inverse curvature (0 if it is unusable).
    history: deque[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = deque(maxlen=_HISTORY_LENGTH)
    while True:
        # The two-loop recursion: minus the gradient, times an estimate of the inverse Hessian.
        direction = -gradient
        alphas = []
        for step, change, inverse in reversed(history):
            alphas.append(inverse * compute_dot(step, direction))
            direction.addcmul_(change, -alphas[-1])
        direction *= scale
        for (step, change, inverse), alpha in zip(history, reversed(alphas), strict=True):
            direction.addcmul_(step, alpha - inverse * compute_dot(change, direction))
        step = step_length * direction
        new_value, new_gradient, report = evaluate_objective(point + step)
        yield point + step, report
        accepted = new_value <= value + _SUFFICIENT_DECREASE * compute_dot(gradient, step)
        change = new_gradient - gradient
        curvature = compute_dot(step, change)
        usable = accepted & (curvature > _EPSILON)
        history.append((step, change, torch.where(usable, 1 / curvature, 0)))
        scale = torch.where(usable, curvature / compute_dot(change, change), scale)
        step_length = torch.where(accepted, (2 * step_length).clamp(max=1), step_length / 3)
        point = torch.where(accepted, point + step, point)
        value = torch.where(accepted, new_value, value)
        gradient = torch.where(accepted, new_gradient, gradient)


class TextureMatcher:
    """A synthesizer of images with the statistics of one source image."""

    def __init__(self, source: np.ndarray, device: str) -> None:
        self.device = device
        self.model = plenoptic.models.PortillaSimoncelli(source.shape).to(device)
        if not self.model(self._to_tensor(source)[None, None]).isfinite().all():
            # An exactly periodic pattern leaves some bands empty, and their correlations 0/0.
            dither = np.random.default_rng(0).uniform(-0.5, 0.5, source.shape) / 255
            source = np.clip(source + dither, 0, 1)
        self.source, self.image = source, self._to_tensor(source)[None, None]
        self.loss = plenoptic.loss.portilla_simoncelli_loss_factory(self.model, self.image)
        self.target = self.model(self.image)
        statistic_count = self.target.shape[-1]
        indices = self.model.convert_to_dict(
            torch.arange(statistic_count, dtype=torch.float32, device=device)[None, None]
        )
        self.families = {name: family[0, 0].cpu().numpy() for name, family in indices.items()}
        # The loss is a weighted norm, so its square's gradient at all ones holds the weights.
        ones = torch.ones_like(self.target, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.loss(ones, torch.zeros_like(ones)) ** 2, ones)
        self.weights = (gradient[0, 0] / 2).sqrt()
        self.preconditioner = self._to_tensor(_compute_radial_amplitude(source) ** _SPECTRUM_POWER)
        self.preconditioner /= self.preconditioner.square().mean().sqrt()

    def _to_tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _filter_steps(self, steps: torch.Tensor) -> torch.Tensor:
        spectra = torch.fft.rfft2(steps.view(-1, 1, *self.source.shape))
        return torch.fft.irfft2(spectra * self.preconditioner, self.source.shape)

    def compute_residuals(self, images: torch.Tensor) -> torch.Tensor:
        """Return ``[image, statistic]``, weighted so that each row's norm is plenoptic's loss."""
        return (self.model(images) - self.target)[:, 0] * self.weights

    def compute_whitening(self) -> np.ndarray:
        """Return the matrix that roughly equalizes sensitivity across the statistics."""
        rng = np.random.default_rng(0)
        noise = self._to_tensor(rng.standard_normal((_PROBE_COUNT, self.source.size)))
        amplitude = _PROBE_SIZE * self.source.std()
        batches = noise.split(_CPU_PROBE_BATCH_SIZE if self.device == "cpu" else _PROBE_COUNT)
        images = (self.image + amplitude * self._filter_steps(batch) for batch in batches)
        residuals = torch.cat([self.compute_residuals(batch) for batch in images])
        changes = residuals.nan_to_num(0, 0, 0).cpu().double().numpy()
        median_variance = np.median((changes**2).mean(0)) or 1.0
        statistic_count = changes.shape[1]
        matrix = np.zeros((statistic_count, statistic_count), np.float32)
        for name, family_indices in self.families.items():
            if name.startswith("auto"):  # All lags of one autocorrelation form a block.
                lags = family_indices.shape[0] * family_indices.shape[1]
                blocks = family_indices.reshape(lags, -1).T
            else:  # Every other statistic is a block of size 1.
                blocks = family_indices.reshape(-1, 1)
            for block in blocks:
                indices = block[~np.isnan(block)].astype(int)
                eigenvalues, eigenvectors = np.linalg.eigh(
                    changes[:, indices].T @ changes[:, indices] / (_PROBE_COUNT * median_variance)
                )
                eigenvalues = np.minimum(
                    eigenvalues + _RIDGE * eigenvalues.max(initial=0) + _MIN_VARIANCE, _MAX_VARIANCE
                )
                inverse_root = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
                matrix[np.ix_(indices, indices)] = inverse_root
        return matrix

    def synthesize(
        self,
        rngs: Sequence[np.random.Generator],
        whitening: np.ndarray,
        steps: int,
        tolerance: float,
    ) -> np.ndarray:
        """Return one image for each generator: the first within `tolerance`, or else the best."""
        scrambled = np.array([phase_scramble(self.source, rng) for rng in rngs])
        starts, matrix = self._to_tensor(scrambled)[:, None], self._to_tensor(whitening)

        def render_images(points: torch.Tensor) -> torch.Tensor:
            # A hard clip would leave saturated pixels without a gradient.
            unclipped = starts + self._filter_steps(points)
            above_black = functional.softplus(unclipped, 1 / _CLIP_SOFTNESS)
            above_white = functional.softplus(unclipped - 1, 1 / _CLIP_SOFTNESS)
            return above_black - above_white

        def compute_objective(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            residuals = self.compute_residuals(render_images(points))
            return (residuals @ matrix).square().sum(1), residuals.norm(dim=1)

        best_points = torch.zeros(len(rngs), self.source.size, device=self.device)
        best_losses = torch.full((len(rngs),), torch.inf, device=self.device)
        first_step = 0.02 * self.source.std() * np.sqrt(self.source.size)
        trials = minimize_batch(compute_objective, best_points, first_step)
        for points, losses in islice(trials, steps):
            is_better = (losses < best_losses) & (best_losses > tolerance)
            best_points = torch.where(is_better[:, None], points, best_points)
            best_losses = torch.where(is_better, losses, best_losses)
            if (best_losses <= tolerance).all():
                break
        return render_images(best_points)[:, 0].clamp(0, 1).cpu().numpy()

    def compute_family_losses(self, image: np.ndarray) -> dict[str, float]:
        """Return the loss of each family of statistics. Their squares sum to the squared loss."""
        residuals = self.compute_residuals(self._to_tensor(image)[None, None])[0].cpu().numpy()
        return {
            name: float(np.linalg.norm(residuals[indices[~np.isnan(indices)].astype(int)]))
            for name, indices in self.families.items()
        }


def _compute_radial_amplitude(image: np.ndarray) -> np.ndarray:
    """Return the radially averaged amplitude spectrum, floored so that no frequency has gain 0."""
    frequency = np.hypot(fft.fftfreq(image.shape[0])[:, None], fft.rfftfreq(image.shape[1]))
    ring = np.rint(frequency * min(image.shape)).astype(int)
    power = np.abs(fft.rfft2(image - image.mean())) ** 2
    amplitude = np.sqrt(
        np.bincount(ring.ravel(), power.ravel()) / np.bincount(ring.ravel()).clip(1)
    )
    amplitude[0] = amplitude[1]
    return np.maximum(amplitude, 1e-3 * amplitude.max())[ring]
