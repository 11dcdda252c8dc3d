"""Summaries of posterior draws, and their conversion to catalogue units."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hostlight.equations import magnitude
from hostlight.kernels import summarise
from hostlight.results.quantities import DETECTION_FRACTION, QUANTITIES, SHAPE_QUANTITIES, SUFFIXES

QUANTILES = tuple((1 + math.erf(sigmas / math.sqrt(2))) / 2 for sigmas in (0, -1, 1, -2, 2, -3, 3))
_NO_PSF_DETECTION_FRACTION = 0.04
"""The threshold without a PSF, when an atypical PSF could mimic either component."""
_JOINT_FRACTIONS = (0.03, 0.015)
"""A multi-band model's thresholds for the AGN and the host. The host's is lower because that
model's posterior includes the PSF's errors and has a mode for a bare point source."""
_MIMICKED_FRACTION = 0.1
"""The flux fraction up to which, without a PSF, a PSF's wings mimic a host, or a bulge mimics an
AGN in every band of a group."""


def add_derived_quantities(labels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add magnitudes, at zero point 0, and the AGN's fraction to draws of the labels."""
    draws = {f"{name}_mag": magnitude(labels[f"{name}_flux"], 0) for name in ("host", "agn")}
    draws["agn_fraction"] = labels["agn_flux"] / (labels["agn_flux"] + labels["host_flux"])
    return {**labels, **draws}


def summarise_draws(draws: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return (n, 8) for every quantity, in the order of `SUFFIXES`.

    Quantities missing from `draws` are NaN. If `agn_flux` is a point estimate, of shape (n, 1),
    the AGN's quantities have no intervals.
    """
    nan_summary = draws["host_flux"].new_full((len(draws["host_flux"]), len(SUFFIXES)), math.nan)
    summaries = {
        name: summarise(draws[name], QUANTILES) if name in draws else nan_summary
        for name in QUANTITIES
    }
    if draws["agn_flux"].shape[1] == 1:
        for name in ("agn_mag", "agn_flux", "agn_fraction"):
            median = summaries[name][:, :1]
            summaries[name] = torch.cat([median, nan_summary[:, 2:], median], 1)
    return summaries


def detect_components(
    agn_fraction: Tensor, no_psf: Tensor | bool, is_joint: bool, band_count: Tensor
) -> tuple[Tensor, Tensor]:
    """Return whether the AGN, and the host, are detected, from the summary of `agn_fraction`."""
    bounds = torch.where(agn_fraction.isnan(), agn_fraction[:, :1], agn_fraction)
    low2, high, high2 = (bounds[:, SUFFIXES.index(suffix)] for suffix in ("_lo2", "_hi", "_hi2"))
    no_psf = torch.as_tensor(no_psf, device=bounds.device)
    agn_threshold, host_threshold = (
        torch.where(no_psf, _NO_PSF_DETECTION_FRACTION, fraction)
        for fraction in (_JOINT_FRACTIONS if is_joint else (DETECTION_FRACTION,) * 2)
    )
    has_agn = low2 > torch.where(no_psf & (band_count > 1), _MIMICKED_FRACTION, agn_threshold)
    has_host = high2 < 1 - host_threshold
    if is_joint:
        has_host |= (high2 < 1 - _JOINT_FRACTIONS[1]) & (high < 1 - _MIMICKED_FRACTION)
    return has_agn, has_host


def mask_undetected_shapes(quantities: Mapping[str, Tensor], has_host: Tensor) -> dict[str, Tensor]:
    """Return (n, k) `quantities` with the host's shape set to NaN unless (n,) `has_host`."""
    mask = ~has_host[:, None]
    shapes = {name: quantities[name].masked_fill(mask, math.nan) for name in SHAPE_QUANTITIES}
    return {**quantities, **shapes}


def convert_units(
    quantities: Mapping[str, Tensor],
    flux_unit: Tensor,
    zero_point: Tensor,
    pixel_scale: Tensor,
) -> dict[str, Tensor]:
    """Convert (n, k) `quantities` to catalogue units."""
    converted = {}
    for name, values in quantities.items():
        if name.endswith("_flux"):
            values = values * flux_unit[:, None]
        elif name.endswith("_mag"):
            values = values + magnitude(flux_unit, zero_point)[:, None]
        converted[name] = values * pixel_scale[:, None] if name == "re" else values
    return converted
