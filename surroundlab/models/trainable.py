"""Divisive normalization as torch modules: with fitted weights, or trainable within a network."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import xarray as xr
from torch import nn
from torch.nn import functional

from surroundlab.base.arrays import convert_like, disable_autocast, use_full_precision
from surroundlab.base.errors import (
    InputError,
    check_count,
    check_range,
    check_window,
    require_extra,
)
from surroundlab.data.results import check_kind
from surroundlab.models.fitted_normalization import get_band_indices, get_settings_and_basis
from surroundlab.statistics.luminance import apply_encoding
from surroundlab.statistics.pooling import crop_window_centers

require_extra("cnn")
_MIN_RELATIVE_WEIGHT = 1e-10
"""A fraction of the pool's largest weight. At exactly 0, ``root_weight`` gets no gradient."""


class NormalizationModule(torch.nn.Module):
    """`normalize` for tensors: luminance ``[batch, 1, row, column]`` to ``C^2 / v``.

    The output is ``[batch, band, row, column]``. The module has no parameters and starts in
    evaluation mode, which is what plenoptic's ``Metamer`` asks of a model. It follows its input's
    device and precision.

    Parameters
    ----------
    fit
        A result of `fit_weights` with a basis. Its filters, weights, fitted ``sigma^2`` and
        luminance encoding are used as they are.
    """

    def __init__(self, fit: xr.Dataset) -> None:
        super().__init__()
        self.settings, basis = get_settings_and_basis(fit)
        self.stride = basis.stride
        kernel_parts = (
            [basis.kernels.real, basis.kernels.imag] if basis.is_complex else [basis.kernels]
        )
        self.part_count = len(kernel_parts)
        self.bands = get_band_indices(fit)
        # Arrays, not buffers: float64 buffers could not be moved to an MPS device.
        self.kernels = np.stack(kernel_parts, 1).reshape(-1, 1, *basis.kernels.shape[1:])
        self.weights, self.sigma2 = fit["weight"].values, fit["sigma2"].values
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the normalized energy, in the dtype of `images`."""
        if images.ndim != 4 or images.shape[1] != 1:
            raise InputError(f"images must be [batch, 1, row, column], not {list(images.shape)}")
        encoded = apply_encoding(images, self.settings.luminance, images.mean((2, 3), keepdim=True))
        kernels, weights, sigma2 = (
            convert_like(values, images) for values in (self.kernels, self.weights, self.sigma2)
        )
        with use_full_precision(images.device):
            coefficients = functional.conv2d(encoded, kernels, stride=self.stride)
            energy = coefficients.square().unflatten(1, (-1, self.part_count)).sum(2)
            variance = functional.conv2d(energy, weights, sigma2)
        return crop_window_centers(energy[:, self.bands], self.settings.window) / variance


@runtime_checkable
class ChannelPools(Protocol):
    """Normalization pools fitted to a layer's channels, as `normalize_layer` returns them."""

    @property
    def pool(self) -> Any:
        """The weights ``[unit, member, dy, dx]``."""

    @property
    def members(self) -> Any:
        """The channel index of each pool member, ``[unit, member]``."""

    @property
    def sigma2(self) -> Any:
        """The additive constant of each unit's denominator."""


class DivisiveNormalization(nn.Module):
    """Divide feature maps by a learned, non-negative pool across space and channels.

    For maps ``[batch, channel, row, column]``, at each position p::

        y[c, p] = x[c, p] / sqrt(sigma2[c] + sum_k sum_d weight[c, k, d] x[k, p + d]^2)

    where k runs over channels and d over the window. Beyond the maps' edges x is 0. The parameters
    are ``root_weight`` and ``log_sigma2``, so no optimizer can make `weight` negative or `sigma2`
    vanish. It costs as much as a convolution of that size, and `probe` evaluates it on the cone.

    Parameters
    ----------
    channels
        The number of channels in the feature maps.
    window
        The odd side length of the pool. With 1, it spans channels only.
    sigma2
        The initial ``sigma2`` of every channel. Each pool is initially the mean of ``x^2`` over
        all channels and the window.

    Examples
    --------
    >>> layer = DivisiveNormalization(channels=4, window=3)
    >>> round(layer(torch.full((1, 4, 3, 3), 2.0))[0, 0, 1, 1].item(), 4)  # 2 / sqrt(1 + 4)
    0.8944
    """

    def __init__(self, channels: int, window: int = 5, *, sigma2: float = 1.0) -> None:
        super().__init__()
        check_count("channels", channels, 1)
        check_window(window, 1)
        check_range("sigma2", sigma2, 1e-30, 1e30)
        self.channels, self.window, self.initial_sigma2 = channels, window, float(sigma2)
        self.root_weight = nn.Parameter(torch.empty(channels, channels, window, window))
        self.log_sigma2 = nn.Parameter(torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Restore the uniform pool and the initial `sigma2`."""
        nn.init.constant_(self.root_weight, (self.channels * self.window**2) ** -0.5)
        nn.init.constant_(self.log_sigma2, math.log(self.initial_sigma2))

    @property
    def weight(self) -> torch.Tensor:
        """``[channel, pooled channel, dy, dx]``, with dy down and dx to the right."""
        return self.root_weight.square()

    @property
    def sigma2(self) -> torch.Tensor:
        """``[channel]``, in the units of ``x^2``."""
        return self.log_sigma2.exp()

    @classmethod
    def from_fit(cls, fit: xr.Dataset | ChannelPools) -> DivisiveNormalization:
        """Return a layer initialized with fitted weights. Weights fitted as 0 can still grow.

        Parameters
        ----------
        fit
            A result of `fit_weights`, whose bands are the channels: the square of the output is
            then its ``C^2 / v``. Or a result of `normalize_layer`: after that layer's ReLU, the
            output is then those units' response.

        Returns
        -------
        DivisiveNormalization
            With the fit's channels and window.
        """
        if isinstance(fit, ChannelPools):
            channel_count, _, window, _ = fit.pool.shape
            weight, sigma2 = torch.zeros(channel_count, channel_count, window, window), fit.sigma2
            for unit, (members, pool) in enumerate(zip(fit.members, fit.pool, strict=True)):
                weight[unit].index_add_(0, torch.tensor(members), torch.tensor(pool).to(weight))
        else:
            check_kind(fit, "weights", "fit")
            if fit.sizes["band"] != fit.sizes["neighbor_band"]:
                raise InputError(
                    "this fit pools coarser bands that it does not normalize, so its input and "
                    "output channels differ; fit it with neighbors='space' or 'orientation'"
                )
            weight, sigma2 = torch.tensor(fit["weight"].values), fit["sigma2"].values
        layer = cls(len(weight), weight.shape[-1])
        max_weight = weight.amax((1, 2, 3), keepdim=True)
        min_weight = _MIN_RELATIVE_WEIGHT * torch.where(max_weight > 0, max_weight, 1)
        with torch.no_grad():
            layer.root_weight.copy_(weight.maximum(min_weight).sqrt())
            layer.log_sigma2.copy_(torch.tensor(sigma2).log())
        return layer

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Return the normalized maps, in the shape of `maps`."""
        if maps.ndim not in (3, 4) or maps.shape[-3] != self.channels:
            raise InputError(
                f"maps must be [batch, {self.channels}, row, column], not {list(maps.shape)}"
            )
        # Compute in float32 or more, as torch's norm layers do: 256^2 overflows in float16.
        dtype = torch.promote_types(maps.dtype, torch.float32)
        promoted_maps = maps.to(dtype)
        weight = self.root_weight.to(dtype).square()
        sigma2 = self.log_sigma2.to(dtype).exp()
        with disable_autocast(maps.device):
            pool = functional.conv2d(
                promoted_maps * promoted_maps, weight, sigma2, padding=self.window // 2
            )
        return (promoted_maps * pool.rsqrt()).to(maps.dtype)

    def extra_repr(self) -> str:
        """Return the arguments that ``print(network)`` shows."""
        return f"channels={self.channels}, window={self.window}"
