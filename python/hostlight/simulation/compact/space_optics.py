"""Diffraction-limited PSFs of random telescopes that resemble Hubble, JWST, Euclid and Roman."""

import math
from functools import lru_cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from hostlight.equations.frames import compute_pixel_offsets, crop_centre
from hostlight.networks.compact import FRAME
from hostlight.simulation.compact import optics
from hostlight.simulation.compact.optics import STAMP_SIDE, Psfs
from hostlight.simulation.compact.prior import Space
from hostlight.simulation.compact.sampler import RandomSampler

_OVERSAMPLING, _PUPIL_SIDE, _WAVELENGTH_COUNT, _TILES_AT_ONCE = 3, 128, 7, 16
_TILE_SIDE = FRAME * _OVERSAMPLING
_SEGMENT_PITCH = 0.4  # In units of the pupil's radius.


def _project_coordinates(x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
    return x * angle.cos() + y * angle.sin()


def _compute_strut_transmission(
    x: Tensor, y: Tensor, angle: Tensor, half_width: Tensor | float, offset: Tensor | float
) -> Tensor:
    distance = (_project_coordinates(x, y, angle + math.pi / 2) - offset).abs()
    coverage = ((half_width - distance) * _PUPIL_SIDE / 2 + 0.5).clamp(0, 1)
    return 1 - coverage * (_project_coordinates(x, y, angle) > 0)


def _build_segmented_pupil(x: Tensor, y: Tensor) -> Tensor:
    """Return the transmission of two rings of hexagons with three struts."""
    angles = torch.arange(12, device=x.device) * (math.pi / 6)
    axes = [_project_coordinates(x, y, angles[index]) for index in (3, 5, 7)]
    pupil = torch.zeros_like(axes[0])
    for a, b in product(range(-2, 3), repeat=2):
        if 0 < max(abs(a), abs(b), abs(a - b)) <= 2:
            centres = a - b / 2, (a + b) / 2, b - a / 2
            offsets = [axis - _SEGMENT_PITCH * c for axis, c in zip(axes, centres, strict=True)]
            pupil += torch.stack(offsets).abs().amax(0) < _SEGMENT_PITCH / 2
    pupil = pupil.clamp(max=1)
    for index in (3, 8, 10):
        pupil *= _compute_strut_transmission(x, y, angles[index], 0.013, 0.0)
    return pupil


def _draw_pupils(space: Space, x: Tensor, y: Tensor, rng: RandomSampler) -> Tensor:
    """Return (n, p, p) transmissions: obscured circles with struts, and segmented mirrors."""
    radius = torch.hypot(x, y)
    circle = ((radius < 1) & (radius > rng.draw_uniform(0.2, 0.42))).float()
    strut_count = torch.where(rng.draw_bernoulli(0.6), 3, 6)
    strut_count = torch.where(rng.draw_bernoulli(0.55), 4, strut_count)
    half_width = rng.draw_uniform(0.008, 0.025)
    offset = rng.draw_bernoulli(0.3) * rng.draw_uniform(0, 0.3)
    for index in range(6):
        angle = 2 * math.pi * index / strut_count
        strut = _compute_strut_transmission(x, y, angle, half_width, offset)
        circle *= torch.where(index < strut_count, strut, 1)
    is_segmented = rng.draw_bernoulli(space.segmented_share)
    return torch.where(is_segmented, _build_segmented_pupil(x, y), circle)


def _draw_wavefronts(x: Tensor, y: Tensor, rms: Tensor, rng: RandomSampler) -> Tensor:
    """Return (n, p, p) phases in radians: low-order Zernike terms and polishing errors."""
    r2 = x**2 + y**2
    terms = [2.6 * (2 * r2 - 1), 2.4 * (x**2 - y**2), 4.9 * x * y, 2.8 * x * (3 * r2 - 2)]
    terms += [2.8 * y * (3 * r2 - 2), 2.8 * x * (x**2 - 3 * y**2), 2.2 * (6 * r2**2 - 6 * r2 + 1)]
    for cell_count in (8, 24):
        noise = rng.draw_normal(1.6, (1, cell_count, cell_count))
        terms.append(F.interpolate(noise, _PUPIL_SIDE, mode="bicubic")[:, 0])
    return torch.stack([rms / 3.3 * rng.draw_normal() * term for term in terms]).sum(0)


def compute_diffraction_patterns(field: Tensor, lambda_over_d: Tensor, bandwidth: Tensor) -> Tensor:
    """Return the oversampled broadband PSFs of (n, k, p, p) complex pupils, as (n, k, t, t).

    `lambda_over_d`, in pixels, and the fractional `bandwidth` are (n, 1, 1).
    """
    pupil_axis = (compute_pixel_offsets(_PUPIL_SIDE, field.device) + 0.5) / (_PUPIL_SIDE / 2)
    axis = compute_pixel_offsets(_TILE_SIDE, field.device) / _OVERSAMPLING
    intensity = torch.zeros(*field.shape[:2], _TILE_SIDE, _TILE_SIDE, device=field.device)
    for index in range(_WAVELENGTH_COUNT):
        scale = lambda_over_d * (1 + bandwidth * (index / (_WAVELENGTH_COUNT - 1) - 0.5))
        phase = math.pi * axis[:, None] * pupil_axis / scale
        transform = torch.complex(phase.cos(), phase.sin())[:, None]
        amplitude = transform @ field @ transform.mT
        intensity += (amplitude.real.square() + amplitude.imag.square()) / scale[:, None] ** 2
    return intensity


def _draw_detector_responses(space: Space, lambda_over_d: Tensor, rng: RandomSampler) -> Tensor:
    """Return the transfer function of jitter, charge diffusion, pixels, drizzle and scattering."""
    kx = torch.fft.rfftfreq(_TILE_SIDE, 1 / _OVERSAMPLING, device=rng.device)
    ky = torch.fft.fftfreq(_TILE_SIDE, 1 / _OVERSAMPLING, device=rng.device)[:, None]
    is_drizzled = rng.draw_bernoulli(space.drizzled_share)
    native_pixel = 1 + is_drizzled * 2 * rng.draw_uniform() ** 1.5
    sigma = rng.draw_uniform(0.12, 0.55) * native_pixel
    response = torch.exp(-2 * (math.pi * sigma) ** 2 * (kx**2 + ky**2))
    for side in (native_pixel, is_drizzled * native_pixel * rng.draw_uniform(), 1.0 * is_drizzled):
        response = response * torch.sinc(kx * side) * torch.sinc(ky * side)
    halo = torch.exp(-2 * math.pi * torch.hypot(kx, ky) * lambda_over_d * rng.draw_uniform(0.7, 4))
    return response * (1 + 0.2 * rng.draw_uniform() ** 2 * (halo - 1))


def _draw_tile_pairs(space: Space, rng: RandomSampler) -> Tensor:
    """Return (n, 2, t, t): each telescope's PSF, before and after its wavefront drifts."""
    x = (compute_pixel_offsets(_PUPIL_SIDE, rng.device) + 0.5) / (_PUPIL_SIDE / 2)
    x, y = torch.broadcast_tensors(x, x[:, None])
    pupil, rms = _draw_pupils(space, x, y, rng), space.wavefront_error * rng.draw_uniform() ** 1.5
    phase = _draw_wavefronts(x, y, rms, rng)
    phase = torch.stack([phase, phase + _draw_wavefronts(x, y, 0.08 + 0.3 * rms, rng)], 1)
    field = pupil[:, None] * torch.complex(phase.cos(), phase.sin())
    lambda_over_d = rng.draw_log_uniform(*space.lambda_over_d)
    tiles = compute_diffraction_patterns(field, lambda_over_d, rng.draw_uniform(0.08, 0.45))
    response = _draw_detector_responses(space, lambda_over_d, rng)
    tiles = torch.fft.irfft2(torch.fft.rfft2(tiles) * response[:, None])
    return tiles / tiles.sum((2, 3), keepdim=True)


@lru_cache(maxsize=1)
def _build_library(space: Space, device: torch.device) -> Tensor:
    generator, size = torch.Generator(device).manual_seed(0), space.library_size
    counts = [min(_TILES_AT_ONCE, size - start) for start in range(0, size, _TILES_AT_ONCE)]
    return torch.cat([_draw_tile_pairs(space, RandomSampler(n, generator)) for n in counts])


def _interpolate_tiles(tiles: Tensor, x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
    grid = torch.stack([_project_coordinates(x, y, angle), _project_coordinates(y, -x, angle)], -1)
    grid = (_OVERSAMPLING * grid + _TILE_SIDE // 2) * (2 / (_TILE_SIDE - 1)) - 1
    return F.grid_sample(tiles[:, None], grid, "bicubic", align_corners=True)[:, 0]


def _compute_coordinates(side: int, centre: Tensor) -> tuple[Tensor, Tensor]:
    axis = compute_pixel_offsets(side, centre.device)
    x, y = torch.broadcast_tensors(axis - centre[:, :1], axis[:, None] - centre[:, 1:])
    return x, y


def _distort_cores(
    x: Tensor, y: Tensor, error: Tensor, rng: RandomSampler
) -> tuple[Tensor, Tensor, Tensor]:
    """Return coordinates that dilate, shear and skew only the core, and their flux correction.

    The pixel phases of a few dithered exposures change a drizzled core in this way.
    """
    squared_radius = (x**2 + y**2) / rng.draw_uniform(3, 9) ** 2
    window = (-squared_radius).clamp(min=-30).exp()
    dilation = (error * rng.draw_normal()).clamp(-0.4, 0.4) * window
    anisotropy = error * rng.draw_uniform(0.2, 0.9)
    shear, skew = (anisotropy * rng.draw_normal(shape=(2, 1)) for _ in range(2))
    sheared_x, sheared_y = optics.apply_shear(x, y, shear.clamp(-0.3, 0.3))
    scale = (-dilation).exp()
    x = x.lerp(sheared_x, window) * scale + 2 * skew[:, :1] * (1 - window)
    y = y.lerp(sheared_y, window) * scale + 2 * skew[:, 1:] * (1 - window)
    jacobian = scale**2 * (1 + 2 * dilation * squared_radius)
    return x, y, 1 + (jacobian - 1) * rng.draw_uniform(0.4, 1.1)


def _scale_cores(psf: Tensor, rms: Tensor, rng: RandomSampler) -> Tensor:
    """Scale the core against all of the wings, as defocus and drizzle's outlier rejection do."""
    level = psf.clamp(min=0) / psf.amax((1, 2), keepdim=True)
    half_level = rng.draw_log_uniform(0.2, 4)
    weight = (1 + half_level) * level / (level + half_level)
    return psf * ((rms * rng.draw_normal()).clamp(-0.9, 0.9) * weight).exp()


def _perturb_core_pixels(psf: Tensor, rms: Tensor, rng: RandomSampler) -> Tensor:
    """Scale each pixel of the core by its own factor, whose log has this `rms` at the peak."""
    level = (psf.clamp(min=0) / psf.amax((1, 2), keepdim=True)) ** 0.25
    return psf * (rms.clamp(max=0.3) * level * rng.draw_normal(shape=(FRAME, FRAME))).exp()


def draw_space_psfs(space: Space, error: Tensor, rng: RandomSampler) -> Psfs:
    """Draw PSFs whose model's core has the (n, 1, 1) rms fractional `error` in width."""
    library = _build_library(space, rng.device)
    index = (rng.draw_uniform() * len(library)).long().flatten() % len(library)
    tiles, drifted_tiles = library[index].unbind(1)
    angle, size = rng.draw_uniform(0, 2 * math.pi), rng.draw_normal(0.05).exp()

    # A model from the optics or from stars: off centre, noisy, and on a stamp of any size.
    centre = rng.draw_normal(0.05, (2, 1))
    centre += rng.draw_bernoulli(0.5) * rng.draw_uniform(-0.5, 0.5, (2, 1))
    x, y = _compute_coordinates(STAMP_SIDE, centre)
    model = optics.add_stamp_noise(space, _interpolate_tiles(tiles, x / size, y / size, angle), rng)
    is_small = rng.draw_bernoulli(space.small_stamp_share)
    half_side = torch.where(is_small, rng.draw_uniform(8, STAMP_SIDE / 2), STAMP_SIDE)
    in_stamp = optics.draw_stamp_mask(half_side, 0.5, rng)
    model *= in_stamp

    centre = rng.draw_uniform(-0.5, 0.5, (2, 1))
    centre += rng.draw_bernoulli(0.5) * rng.draw_normal(0.7, (2, 1)).clamp(-2, 2)
    x, y = _compute_coordinates(FRAME, centre)
    radius = torch.hypot(x, y)
    amplitude = error * rng.draw_normal(0.45).exp()  # Real stars' errors have heavy tails.
    factor = optics.compute_shape_perturbation(x, y, 0.7 * amplitude * rng.draw_normal(1, (8, 1)))
    speckles = F.interpolate(rng.draw_normal(shape=(1, 48, 48)), FRAME, mode="bilinear")[:, 0]
    factor *= 1 + amplitude * rng.draw_uniform(0, 1.5) * speckles * (0.3 + radius / 6).clamp(max=2)
    halo = space.halo_error * rng.draw_uniform() ** 2 * rng.draw_normal()
    factor *= (halo * radius**2 / (radius**2 + rng.draw_uniform(5, 16) ** 2)).exp()
    x, y, jacobian = _distort_cores(x, y, amplitude, rng)
    size = size * (amplitude * rng.draw_normal(0.3)).exp()  # The source's colour scales the rings.
    angle = angle + rng.draw_bernoulli(0.25) * rng.draw_normal(0.3)
    tiles = tiles.lerp(drifted_tiles, rng.draw_uniform() * (25 * error).clamp(max=1))
    true = _interpolate_tiles(tiles, x / size, y / size, angle) * factor * jacobian
    if space.core_error:
        true = _scale_cores(true, amplitude * space.core_error * rng.draw_uniform().sqrt(), rng)
    if space.pixel_error:
        true = _perturb_core_pixels(true, amplitude * space.pixel_error * rng.draw_uniform(), rng)
    true /= (crop_centre(true, STAMP_SIDE) * in_stamp).sum((1, 2), keepdim=True)
    model /= model.sum((1, 2), keepdim=True)
    return Psfs(true, model, error, torch.full_like(error, space.withheld_share))
