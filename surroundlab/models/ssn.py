"""An image-computable stabilized supralinear network, on the scene model's filters.

Its columns tile the field more coarsely with distance: one at the center, and four in each of five
rings. A ring's column stands for two opposite sectors, as the scene model's pools do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import xarray as xr

from surroundlab.base.arrays import Array, convert_like, to_numpy
from surroundlab.base.errors import InputError, check_range
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parameters import FactoryMade, ModelFactory, Parameter
from surroundlab.base.population import (
    GRAY,
    Field,
    Stages,
    Units,
    check_images,
    describe_population,
    get_unit_indices,
)
from surroundlab.models import subunits
from surroundlab.models.energy import filter_in_batches
from surroundlab.models.scene import scene_units
from surroundlab.models.ssn_solver import SupralinearNetwork
from surroundlab.statistics import scene_pools
from surroundlab.statistics.scene_pools import FWHM, PERIOD

# The starts lie where E units alone are unstable, so that inhibition stabilizes the network.
PARAMETERS = {
    "input_width": Parameter((0.35, 1.4), (0.1, 4), value=1.103),
    "input_tuning": Parameter((0.5, 2), (0, 20), small=0.5, value=2.941),
    "j_ee": Parameter((12, 48), (0, 200), small=1, value=33.48),
    "j_ei": Parameter((12, 48), (0, 200), small=1, value=18.72),
    "j_ie": Parameter((16, 64), (0, 200), small=1, value=35.5),
    "j_ii": Parameter((11, 44), (0, 200), small=1, value=17.38),
    "near_width": Parameter((0.25, 1), (0.1, 4), value=0.3338),
    "near_tuning": Parameter((0.5, 2), (0, 20), small=0.5, value=3.043),
    "far_e": Parameter((0.5, 2), (0, 200), small=1, value=0.9265),
    "far_i": Parameter((4, 16), (0, 200), small=1, value=13.44),
    "far_width": Parameter((6, 24), (1, 24), value=21.95),
    "far_tuning": Parameter((1, 4), (0, 20), small=0.5, value=0.6657),
}
_SCENE_VALUES = 1.212, 1.593, 30, 15.71, 32.75, 14.78, 0.3125, 2.483, 0.6452, 7.902, 15.25
"""The calibrated defaults with the photographs' tuning, for all `PARAMETERS` but the last."""
TIME_CONSTANTS = 20.0, 10.0
"""Of E and I units in ms, as in Rubin, Van Hooser & Miller (2015)."""
_RADII = (0, 0.75, 1.5, 2.5, 4, 6.5, 9)
"""In periods: the center of each ring, then the radius at which the last one ends."""
_UNIT_ORIENTATIONS = np.flatnonzero(np.isin(subunits.ORIENTATIONS, scene_pools.ORIENTATIONS))


class ColumnBank:
    """The mean filter energy in each column. ``regions[column, y, x]`` are their memberships."""

    def __init__(self) -> None:
        self.field = subunits.get_subunit_bank().field
        self.offsets = (np.arange(0, subunits.FFT_SIDE, PERIOD / 2) - self.field.center[0]) / PERIOD
        grid = self.offsets - 1j * self.offsets[:, None]
        center, *rings, _ = (np.interp(np.abs(grid), _RADII, row) for row in np.eye(len(_RADII)))
        axes = np.deg2rad(scene_pools.ORIENTATIONS)[:, None, None]
        sectors = np.maximum(np.cos(2 * (np.angle(grid) - axes)), 0) ** 2
        self.regions = np.concatenate([[center], *(ring * sectors for ring in rings)])

    def energies(self, images: Array) -> np.ndarray:
        """Return ``[image, column and orientation]``."""
        return filter_in_batches(self._filter_batch, to_numpy(images))

    def _filter_batch(self, images: np.ndarray) -> np.ndarray:
        contrast = (images / GRAY - 1).astype(np.float32)
        maps = subunits.compute_energy_maps(contrast, (subunits.FFT_SIDE, subunits.FFT_SIDE))
        windows = (self.regions / self.regions.sum((1, 2), keepdims=True)).astype(np.float32)
        means = windows.reshape(len(windows), -1) @ maps.reshape(*maps.shape[:2], -1).mT
        return means.reshape(len(images), -1)

    def make_gaussian_weights(self, width: float) -> np.ndarray:
        """Return ``[target, source]``: a Gaussian's mass between columns. Each row sums to 1."""
        kernel = np.exp(-FWHM * ((self.offsets[:, None] - self.offsets) / width) ** 2)
        mass = np.tensordot(self.regions, kernel @ self.regions @ kernel, ((1, 2), (1, 2)))
        return mass / mass.sum(1, keepdims=True)


@cache
def get_column_bank() -> ColumnBank:
    """Return the one bank that all networks share, with its cache of energies."""
    return ColumnBank()


@dataclass(frozen=True, eq=False)
class RecurrentUnits(FactoryMade):
    """The central E units of `network`, whose rows are the E and then the I units' columns.

    `input_weights` are the matrices over columns and over orientations that pool the energies.
    """

    name: str
    network: SupralinearNetwork
    input_weights: tuple[np.ndarray, np.ndarray]
    labels: Sequence[str] = tuple(f"{angle:g}deg" for angle in scene_pools.ORIENTATIONS)

    __repr__ = describe_population

    @property
    def field(self) -> Field:
        """See `Population.field`."""
        return get_column_bank().field

    @cached_property
    def fingerprint(self) -> str:
        """See `Population.fingerprint`."""
        matrices = [matrix for pair in self.network.weights for matrix in pair]
        return compute_fingerprint("ssn", *matrices, *self.input_weights)

    @property
    def stages(self) -> Stages:
        """See `Stages`."""
        return Stages(get_column_bank(), self._solve_units, ignores_half_turns=True)

    def respond(self, images: Array, units: Units = None) -> Array:
        """See `Population.respond`. These are steady states, without a gradient."""
        energies = get_column_bank().energies(check_images(self.field, images))
        return convert_like(self._solve_units(energies, get_unit_indices(self, units)), images)

    def respond_over_time(self, frames: Array, time_step: float) -> np.ndarray:
        """See `Dynamic.respond_over_time`. There is no feedforward latency."""
        check_range("`time_step`", time_step, 1e-3, 1000)
        frames = to_numpy(frames)
        if frames.ndim != 4 or not frames.size:
            raise InputError(f"frames must be [trial, time, row, column], not {list(frames.shape)}")
        is_new = np.ones(frames.shape[:2], bool)
        if frames.strides[1]:
            is_new[:, 1:] = (frames[:, 1:] != frames[:, :-1]).any((2, 3))
        else:  # A static image that is broadcast over time.
            is_new[:, 1:] = False
        energies = get_column_bank().energies(check_images(self.field, frames[is_new]))
        inputs = self.compute_inputs(energies)
        self.network.solve_steady_states(inputs)  # A short trial would not show an instability.
        inputs = inputs[is_new.cumsum().reshape(is_new.shape) - 1]
        return self.network.integrate_rates(inputs, time_step)[:, :, 0, _UNIT_ORIENTATIONS]

    def compute_inputs(self, energies: np.ndarray) -> np.ndarray:
        """Return the feedforward inputs ``h[image, row, orientation]`` of `network`."""
        spatial, tuning = (weights.astype(np.float32) for weights in self.input_weights)
        maps = energies.astype(np.float32).reshape(len(energies), len(spatial), len(tuning))
        return np.tile(np.sqrt(spatial @ maps @ tuning.T), (2, 1))

    def _solve_units(self, energies: np.ndarray, units: np.ndarray) -> np.ndarray:
        rates = self.network.solve_steady_states(self.compute_inputs(energies))
        return rates[:, 0, _UNIT_ORIENTATIONS[units]].astype(float)


def ssn_units(
    fit: xr.Dataset | None = None, *, name: str = "ssn", **values: float
) -> RecurrentUnits:
    """Build a stabilized supralinear network of E and I units at 21 positions and 12 orientations.

    With E the energies of `scene_units`, and K the weights of a Gaussian over position times
    ``exp(tuning cos 2 dt)`` over orientation, each with its own width and tuning::

        h = sqrt(K_input E)
        20 ms dr_E/dt = -r_E + [h + K_near (j_ee r_E - j_ei r_I) + far_e K_far r_E]+^2
        10 ms dr_I/dt = -r_I + [h + K_near (j_ie r_E - j_ii r_I) + far_i K_far r_E]+^2

    The recurrent K sum to 1, and h is the contrast of a full-field preferred grating. Widths are
    full widths at half maximum, in periods. The defaults come from
    ``surroundlab calibrate ssn --quick``.

    Parameters
    ----------
    fit
        A result of `fit_scene`. Its far pool's orientation tuning then replaces ``far_tuning``.
    name
        The population's name in tables and figures.
    **values
        Any of ``j_ee``, ``j_ei``, ``j_ie``, ``j_ii``, ``far_e`` and ``far_i``; and
        ``input_width``, ``input_tuning``, ``near_width``, ``near_tuning``, ``far_width`` and
        ``far_tuning``.

    Returns
    -------
    RecurrentUnits
        The central E units that prefer 0, 45, 90 and 135 degrees. ``respond`` gives their steady
        states, and ``respond_over_time`` their time courses. Instability raises `InputError`.

    Examples
    --------
    >>> ssn_units(far_width=8)
    <ssn: 4 units, 129 px field>
    """
    parameters, far_tuning = dict(PARAMETERS), None
    if fit is not None:
        far_tuning = scene_units(fit).far[0].sum((2, 3))
        pairs = zip(PARAMETERS, _SCENE_VALUES, strict=False)
        parameters = {key: replace(PARAMETERS[key], value=float(value)) for key, value in pairs}
    factory = ModelFactory(partial(_build_units, name, far_tuning), parameters)
    return factory.create_population(**values)


def _build_units(name: str, far_tuning: np.ndarray | None, /, **values: float) -> RecurrentUnits:
    bank = get_column_bank()
    inputs, near, far = (
        bank.make_gaussian_weights(values[f"{k}_width"]) for k in ("input", "near", "far")
    )
    input_tuning, near_tuning = (
        subunits.make_orientation_weights(values[f"{k}_tuning"]) for k in ("input", "near")
    )
    if far_tuning is None:
        far_tuning = subunits.make_orientation_weights(values["far_tuning"])
    near_strengths = np.array(
        [[values["j_ee"], -values["j_ei"]], [values["j_ie"], -values["j_ii"]]]
    )
    far_strengths = np.array([[values["far_e"], 0], [values["far_i"], 0]])
    weights = [
        (np.kron(near_strengths, near), near_tuning / near_tuning.sum(1, keepdims=True)),
        (np.kron(far_strengths, far), far_tuning / far_tuning.sum(1, keepdims=True)),
    ]
    text = ", ".join(f"{key}={value:.4g}" for key, value in values.items())
    time_constants = np.repeat(TIME_CONSTANTS, len(near))
    network = SupralinearNetwork(weights, time_constants, name=f"{name} with {text}")
    return RecurrentUnits(name, network, (inputs, input_tuning))
