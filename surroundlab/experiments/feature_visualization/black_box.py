"""Gradient-free optimization of a surround, applicable to a recorded neuron."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import xarray as xr

from surroundlab.base.arrays import to_device, to_numpy
from surroundlab.base.errors import InputError, check_choice, check_count, require_extra
from surroundlab.base.population import Field, Population
from surroundlab.data.images import check_pixel_range
from surroundlab.data.results import as_result
from surroundlab.experiments.feature_visualization.objectives import GOALS
from surroundlab.stimuli.apertures import (
    check_surround,
    make_region_masks,
    rotate_coordinates,
    to_bounded_pixels,
)
from surroundlab.stimuli.gratings import NYQUIST_PERIOD

_ORIENTATIONS = np.arange(0.0, 180, 30)
_INITIAL_STEP_SIZE = 0.4


class SurroundSearch:
    """CMA-ES over surrounds, with an ask-and-tell interface that a recording rig can drive.

    A surround is a sum of gratings: 4 periods, 6 orientations and 2 phases, for each color. Unlike
    pixels, these few amplitudes can be estimated from a few thousand noisy trials. Contrast is
    limited as in `visualize`.

    Parameters
    ----------
    field
        The images' shape, center and color. The gratings' periods lie around its ``period``, or
        without one range from 4 px to its diameter.
    center
        An image of the field's shape in 0..1, with a last axis of RGB if the field has color.
    diameter
        The diameter in pixels of the disc within which every image equals `center`.
    goal
        ``suppressive`` or ``facilitative``: whether to minimize or to maximize the response.
    batch
        The number of images in each `ask`, from 4 to 1000.
    seed
        The same seed and the same responses give the same sequence of images.

    References
    ----------
    Pan, DeForge & Schwartz. Generalizing biological surround suppression based on center surround
    similarity via deep neural network models. The Discussion suggests CMA-ES.

    Examples
    --------
    >>> search = SurroundSearch(Field.square(32), np.full((32, 32), 0.9), diameter=10)
    >>> images = search.ask()
    >>> search.tell(images.std(axis=(1, 2)))  # One response for each image, in order.
    >>> search.best().shape
    (32, 32)
    """

    def __init__(
        self,
        field: Field,
        center: np.ndarray,
        diameter: float,
        *,
        goal: str = "suppressive",
        batch: int = 20,
        seed: int = 0,
    ) -> None:
        require_extra("cnn", "cma")
        import cma

        check_choice("goal", goal, GOALS)
        check_count("batch", batch, 4, 1000)
        self.field = field
        self.sign = GOALS[goal]
        self.presentations = 0
        self._center = np.atleast_3d(center)
        shape = (*field.shape, 3 if field.color else 1)
        if self._center.shape != shape:
            raise InputError(f"center must have the field's shape {shape}; got {np.shape(center)}")
        check_pixel_range("center", self._center)
        check_surround(field, diameter)
        _, self._free_mask = make_region_masks(field, diameter)
        self._gratings = _make_gratings(field)
        self._candidates: list[np.ndarray] | None = None
        rng = np.random.default_rng(seed)
        # With seed NaN, cma does not reseed NumPy's global generator.
        options = {
            "popsize": batch,
            "seed": np.nan,
            "randn": lambda *shape: rng.standard_normal(shape),
            "verbose": -9,
        }
        self._strategy = cma.CMAEvolutionStrategy(
            np.zeros(len(self._gratings) * self._center.shape[2]), _INITIAL_STEP_SIZE, options
        )
        self._means = [self._strategy.mean.copy()]

    def ask(self) -> np.ndarray:
        """Return the next batch of images. Repeated calls return the same batch until `tell`."""
        if self._candidates is None:
            self._candidates = self._strategy.ask()
        return self._render_images(np.array(self._candidates))

    def tell(self, responses: Sequence[float] | np.ndarray) -> None:
        """Report the response to each image of the last `ask`."""
        responses = np.asarray(responses, float)
        if self._candidates is None:
            raise InputError("ask() must be called before each tell()")
        batch_size = len(self._candidates)
        if responses.shape != (batch_size,) or not np.isfinite(responses).all():
            raise InputError(f"tell() needs {batch_size} finite responses, one for each image")
        self._strategy.tell(self._candidates, (-self.sign * responses).tolist())  # cma minimizes.
        self._means.append(self._strategy.mean.copy())
        self.presentations += batch_size
        self._candidates = None

    def best(self) -> np.ndarray:
        """Return the image of the distribution's mean, averaged over the last half of the batches.

        With noisy responses the best single trial is unreliable, and the mean itself fluctuates.
        """
        recent_means = self._means[len(self._means) // 2 :]
        return self._render_images(np.mean(recent_means, 0)[None])[0]

    def _render_images(self, candidates: np.ndarray) -> np.ndarray:
        amplitudes = candidates.reshape(len(candidates), len(self._gratings), -1)
        patterns = np.moveaxis(np.tensordot(amplitudes, self._gratings, (1, 0)), 1, -1)
        images = np.where(
            self._free_mask, to_bounded_pixels(patterns, self._free_mask), self._center
        )
        return images if self.field.color else images[..., 0]


def _make_gratings(field: Field) -> np.ndarray:
    """Return the basis images ``[grating, row, column]`` of a surround."""
    if field.period is None:
        periods = np.geomspace(4, max(field.diameter, 8), 4)
    else:
        periods = np.maximum(field.period * np.array([0.5, 0.7, 1, 1.4]), NYQUIST_PERIOD)
    gratings = []
    for period, orientation in product(periods, _ORIENTATIONS):
        _, across = rotate_coordinates(*field.coordinates(), orientation)
        phase = 2 * np.pi * across / period
        gratings += [np.cos(phase), np.sin(phase)]
    return np.array(gratings)


def search_surround(
    population: Population,
    unit: int,
    center: np.ndarray,
    diameter: float,
    *,
    goal: str = "suppressive",
    presentations: int = 2000,
    spikes: float | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Drive a `SurroundSearch` with one unit of any population.

    It needs no gradient, and with `spikes` it simulates a recording of this length.

    Parameters
    ----------
    population
        The population that responds to the images.
    unit
        The index of the unit. Its response to the center on gray must be positive.
    center, diameter, goal
        See `SurroundSearch`.
    presentations
        The maximum number of images to present, in whole batches of 20.
    spikes
        If set, responses are Poisson counts, scaled so that the center on gray gives this mean.
        With None they are noise-free.
    seed
        Seeds the search and the counts.

    Returns
    -------
    xarray.Dataset
        The final ``picture[row, column]`` in 0..1, with a last axis ``channel`` in a color field.
        ``response[presentations]`` is the noise-free response to `SurroundSearch.best` after each
        batch, divided by that to the center on gray.

    Examples
    --------
    >>> from surroundlab import FunctionPopulation
    >>> brightness = FunctionPopulation(lambda batch: batch.mean((1, 2))[:, None], Field.square(16))
    >>> result = search_surround(brightness, 0, np.full((16, 16), 0.9), 6, presentations=100)
    >>> result["presentations"].values.tolist(), bool(result["response"][-1] < 1)
    ([0, 20, 40, 60, 80, 100], True)
    """
    search = SurroundSearch(population.field, center, diameter, goal=goal, seed=seed)
    rng = np.random.default_rng(seed)

    def compute_responses(images: np.ndarray) -> np.ndarray:
        stimuli = to_device(images, population.field.device)
        return to_numpy(population.respond(stimuli, [unit]))[:, 0]

    center_response = compute_responses(search.best()[None])[0]
    if not center_response > 0:
        raise InputError(f"this center does not drive unit {unit}")
    history = {0: 1.0}
    images = search.ask()
    while search.presentations + len(images) <= presentations:
        rates = compute_responses(images) / center_response
        search.tell(rates if spikes is None else rng.poisson(spikes * np.maximum(rates, 0)))
        history[search.presentations] = compute_responses(search.best()[None])[0] / center_response
        images = search.ask()
    dims = ("row", "column", "channel") if population.field.color else ("row", "column")
    result = xr.Dataset(
        {
            "picture": (dims, search.best()),
            "response": ("presentations", list(history.values())),
        },
        coords={"presentations": list(history)},
    )
    settings = {"unit": unit, "diameter": diameter, "goal": goal, "spikes": spikes, "seed": seed}
    return as_result(result, "search", settings)
