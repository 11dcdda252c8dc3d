"""The change of a scene from its reference band to the other bands.

Each function takes values that are equal for all images of a source, and leaves those of the
reference image unchanged, so the prior over the labels holds exactly there.
"""

import math

import torch
from torch import Tensor

from hostlight.simulation.compact.instruments import Instruments, Samplers
from hostlight.simulation.compact.prior import Bands
from hostlight.simulation.compact.sampler import RandomSampler
from hostlight.simulation.compact.sky import Neighbours

_V_BAND = 0.55  # Micrometres.
_MAX_LOG_RATIO = 1.2  # Power laws are not extrapolated beyond this log ratio of wavelengths.


def _compute_stellar_log_sed(log_rest: Tensor, redness: Tensor) -> Tensor:
    """Return ln f_nu of a stellar population: power laws joined at the 0.4 µm break and above."""
    above_break = log_rest - math.log(0.4)
    ultraviolet = (0.3 + 5.0 * redness) * above_break.clamp(-0.7, 0)
    optical = (0.4 + 1.3 * redness) * above_break.clamp(0, 0.7)
    near_infrared = (0.1 + 0.5 * redness) * (above_break - 0.7).clamp(0, 0.7)
    step = (0.45 + 0.3 * redness) * torch.sigmoid((above_break + 0.03) / 0.05)
    return ultraviolet + optical + near_infrared + step - 1.3 * (above_break - 1.4).clamp(min=0)


def _draw_composite_log_seds(log_rest: Tensor, shared: RandomSampler) -> Tensor:
    """Return the (n, 2, 1) ln f_nu of discs and bulges, each of a young and an old population.

    The young stars dominate the ultraviolet, so a spectrum flattens there even if it is red.
    """
    disc_share = shared.draw_uniform(0.03, 0.85)  # The young stars' fraction of the V-band light.
    bulge_share = disc_share * shared.draw_uniform() ** 2.5
    bulge_share = torch.where(shared.draw_bernoulli(0.1), shared.draw_uniform(), bulge_share)
    young_share = torch.cat([disc_share, bulge_share], 1)
    log_v_band = torch.full_like(log_rest, math.log(_V_BAND))
    young, old = (
        _compute_stellar_log_sed(log_rest, redness) - _compute_stellar_log_sed(log_v_band, redness)
        for redness in (shared.draw_uniform(-0.15, 0.15), shared.draw_uniform(0.6, 1.1))
    )
    return old.exp().lerp(young.exp(), young_share).log()


def _get_log_ratio(instruments: Instruments) -> Tensor:
    log_ratio = instruments.subtract_reference(instruments.log_wavelength)
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _draw_rest_log_wavelengths(instruments: Instruments, shared: RandomSampler) -> Tensor:
    redshift = (0.6 * shared.draw_normal(0.85).exp()).clamp(max=6)
    redshift = redshift * (1 + instruments.is_space[instruments.reference_image])
    return instruments.log_wavelength - redshift.log1p()


def _rotate_positions(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


def project_components(
    bands: Bands, instruments: Instruments, components: Tensor, samplers: Samplers
) -> Tensor:
    """Give the (n, 2, 7) discs and bulges their own spectra, and each image's pixels and noise."""
    rng, shared = samplers.image, samplers.source
    subtract_reference, log_ratio = instruments.subtract_reference, _get_log_ratio(instruments)
    log_rest = _draw_rest_log_wavelengths(instruments, shared)
    log_sed = _draw_composite_log_seds(log_rest, shared) + rng.draw_normal(0.025, (2, 1))
    log_sed += shared.draw_normal(0.25) * log_ratio
    # Emission lines, and errors in the zero points.
    log_sed += rng.draw_normal() * (0.02 + 0.14 * shared.draw_uniform() ** 4)
    log_sed += shared.draw_uniform(0, 3, (2, 1)) * (log_rest - math.log(4)).clamp(0, 1.2)  # Dust.
    if bands.host_optical_depth:  # It is inversely proportional to wavelength, down to 0.2 µm.
        optical_depth = shared.draw_uniform(0, bands.host_optical_depth)
        log_sed -= optical_depth * _V_BAND / log_rest.exp().clamp(min=0.2)

    flux, x, y, radius, index, q, degrees = components.split(1, 2)
    flux = flux * (subtract_reference(log_sed) - instruments.log_rms).exp()
    zoom = instruments.pixel_scale[instruments.reference_image] / instruments.pixel_scale
    log_size = (bands.size_slope + shared.draw_normal(0.13, (2, 1))) * log_ratio
    radius = radius * zoom * (log_size + subtract_reference(rng.draw_normal(0.015, (2, 1)))).exp()
    index = index * ((0.1 + shared.draw_normal(0.13, (2, 1))) * log_ratio).exp()
    q = (q + subtract_reference(rng.draw_normal(0.008))).clamp(0.1, 0.998)
    x, y = _rotate_positions(x * zoom, y * zoom, instruments.rotation)
    return torch.cat([flux, x, y, radius, index, q, degrees + instruments.rotation.rad2deg()], 2)


def draw_structure_factors(instruments: Instruments, samplers: Samplers) -> Tensor:
    """Return the factor on the contrast of arms and clumps, which is higher in bluer bands."""
    return (-samplers.source.draw_uniform() * _get_log_ratio(instruments)).exp().clamp(max=1.4)


def draw_agn_factors(bands: Bands, instruments: Instruments, samplers: Samplers) -> Tensor:
    """Return the AGN's flux over that in the reference image, each in its image's sky rms."""
    rng, shared = samplers.image, samplers.source
    slope = bands.agn_slope + shared.draw_normal(bands.agn_slope_scatter)
    slope += shared.draw_bernoulli(bands.reddened_share) * shared.draw_uniform(0, 3.5)
    hot_dust = _draw_rest_log_wavelengths(instruments, shared).clamp(0, 2)
    low, high = bands.agn_scatter
    scatter = low + (high - low) * shared.draw_uniform() ** 2 + 0.8 * rng.draw_bernoulli(0.02)
    log_sed = slope * _get_log_ratio(instruments) + shared.draw_uniform(0, 1.4) * hot_dust
    # An image from another telescope is from another epoch.
    log_sed += scatter * rng.draw_normal() + instruments.is_space * shared.draw_normal(0.3)
    return (instruments.subtract_reference(log_sed) - instruments.log_rms).exp()


def project_neighbours(
    instruments: Instruments, neighbours: Neighbours, samplers: Samplers
) -> Neighbours:
    """Give each neighbour a colour. Their lengths are in the source's largest pixels."""
    rng, shared = samplers.image, samplers.source
    flux, x, y, radius, length, angle = neighbours
    shape = tuple(flux.shape[1:])
    log_sed = (1.4 + shared.draw_normal(1.1, shape)) * _get_log_ratio(instruments)
    log_sed = log_sed.clamp(-2.5, 2.5) + instruments.subtract_reference(rng.draw_normal(0.1, shape))
    zoom, rotation = instruments.largest_pixel_scale / instruments.pixel_scale, instruments.rotation
    x, y = _rotate_positions(x * zoom, y * zoom, rotation)
    flux = flux * (log_sed - instruments.log_rms).exp()
    return Neighbours(flux, x, y, radius * zoom, length * zoom, angle + rotation)
