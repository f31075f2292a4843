"""A whole pyramid's fitted normalization, as a signed and invertible torch module."""

import numpy as np
import torch
import xarray as xr
from scipy.sparse import linalg
from torch.nn import functional

from surroundlab.base.arrays import convert_like, to_numpy, use_full_precision
from surroundlab.base.errors import InputError
from surroundlab.data.results import check_kind, settings_of
from surroundlab.statistics.pyramids import append_parents, decompose_pyramid, reconstruct_pyramid


class PyramidNormalization(torch.nn.Module):
    """Images ``[batch, gray or rgb, row, column]`` to ``C / sqrt(v)`` for every coefficient C.

    The output is ``[batch, color, coefficient]``: each level from the finest, then the low-pass
    band, which is not normalized. It has one value for each pixel of the padded image. The module
    has no parameters, follows its input's device and precision, and is a model for plenoptic.

    Parameters
    ----------
    fit
        A result of `fit_pyramid`.
    """

    def __init__(self, fit: xr.Dataset) -> None:
        super().__init__()
        check_kind(fit, "pyramid", "fit")
        self.wavelet, self.colors = settings_of(fit)["wavelet"], fit.sizes["band"] // 3
        self.weights, self.sigma2 = fit["weight"].values, fit["sigma2"].values
        self.eval()

    def _pool_energy(self, level: int, energy: torch.Tensor) -> torch.Tensor:
        """Return ``sum w P^2``, for `energy` that is continued periodically like the wavelets."""
        weights = convert_like(self.weights[level, :, : energy.shape[1]], energy)
        radius = weights.shape[-1] // 2
        rows, columns = (np.arange(-radius, n + radius) % n for n in energy.shape[2:])
        with use_full_precision(energy.device):
            return functional.conv2d(energy[:, :, rows][..., columns], weights)

    def _compute_variance(self, level: int, energy: torch.Tensor) -> torch.Tensor:
        return convert_like(self.sigma2[level, :, None, None], energy) + self._pool_energy(
            level, energy
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the normalized coefficients, in the dtype of `images`."""
        if images.ndim != 4 or images.shape[1] != self.colors:
            shape = list(images.shape)
            raise InputError(f"images must be [batch, {self.colors}, row, column], not {shape}")
        bands, low = decompose_pyramid(images, self.wavelet, len(self.weights))
        outputs = [
            band * self._compute_variance(level, append_parents(band, parents) ** 2).rsqrt()
            for level, (band, parents) in enumerate(zip(bands, [*bands[1:], None], strict=True))
        ]
        return torch.cat([part.reshape(*images.shape[:2], -1) for part in (*outputs, low)], 2)

    def invert(self, outputs: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
        """Return the images of `shape` that give `outputs`, without a gradient.

        With ``R = outputs^2``, each level's variance solves ``v = b + W (R v)``, in which
        b holds ``sigma^2`` and the coarser level's energy.
        """
        level_count = len(self.weights)
        sides = -(-np.array(shape) // 2**level_count) * 2**level_count
        if outputs.shape[1:] != (self.colors, sides.prod()):
            raise InputError(f"`outputs` of the shape {list(outputs.shape)} do not fit {shape} px")
        sizes = [3 * int(sides.prod()) // 4 ** (level + 1) for level in range(level_count)]
        *levels, low = outputs.detach().cpu().double().split([*sizes, sizes[-1] // 3], 2)
        bands: list[torch.Tensor] = []
        for level in reversed(range(level_count)):
            signed = levels[level].reshape(len(outputs), -1, *sides // 2 ** (level + 1))
            known = append_parents(0 * signed, bands[0] if bands else None) ** 2
            variance = self._solve_variance(level, signed**2, self._compute_variance(level, known))
            bands.insert(0, signed * variance.sqrt())
        low = low.reshape(*low.shape[:2], *sides // 2**level_count)
        images = reconstruct_pyramid(list(map(to_numpy, bands)), to_numpy(low), self.wavelet)
        return outputs.new_tensor(images[:, :, : shape[0], : shape[1]])

    def _solve_variance(
        self, level: int, ratios: torch.Tensor, known: torch.Tensor
    ) -> torch.Tensor:
        def apply_system(vector: np.ndarray) -> np.ndarray:
            variance = torch.tensor(vector).view_as(ratios).double()
            return (variance - self._pool_energy(level, ratios * variance)).numpy().ravel()

        system = linalg.LinearOperator((ratios.numel(),) * 2, apply_system, dtype=float)
        variance, status = linalg.bicgstab(
            system, known.numpy().ravel(), rtol=1e-12, maxiter=20_000
        )
        if status or variance.min() <= 0:
            raise InputError("no image gives these `outputs`, or they were rounded too much")
        return torch.tensor(variance).view_as(ratios)
