"""Find the sources that are too close to the target to mask, so that they are fitted with it."""

import cmath
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hostlight.fitting.batch import Description, Target, TargetBatch
from hostlight.fitting.detection import MAX_COMPANION_RATIO
from hostlight.fitting.layout import POINT_SHAPE, SceneLayout
from hostlight.fitting.parameters import COMPONENT_SIZE, FLUX, RADIUS, Parameter, Parameters, X, Y
from hostlight.fitting.residuals import FilteredResidual, Residuals
from hostlight.fitting.stamps import Stamp
from hostlight.imaging.segmentation import dilate_mask
from hostlight.psf.centroid import compute_radii

MAX_COMPANIONS = 3
_MIN_FLUX_RATIO = 0.03
"""An adjacent neighbour with a smaller fraction of the target's flux is only masked."""
_MIN_PEAK_FRACTION = 0.02
"""A residual peak with a smaller fraction of the host's flux is ignored."""
_MIN_SNR = 6.0
_MIN_CONTRAST = 0.4
"""The minimum ratio of a residual peak to the target's model there. Fainter ones are structure."""
_MAX_SYMMETRY = 0.4
"""The maximum ratio of the residual opposite the target to a peak. Arms and rings have more."""
_MIN_SEPARATION = 1.2
"""In FWHMs of the PSF. Closer peaks are PSF errors, or belong to the host."""
_CLUMP_RADIUS, _MAX_CLUMP_FRACTION = 2.5, 0.1
"""A source within this many half-light radii of a host, with under this fraction of its flux in
the reference observation, is a clump of it."""
_ASYMMETRY_RADIUS, _MIN_DIFFUSE_RADIUS = 1.5, 0.45
"""A fainter source within this many half-light radii of a host, whose own radius is over this
fraction of its distance, is an asymmetry of that host."""
_CLUMPY_HOST_RADIUS = 3.5
"""Once a host has clumps, faint residual peaks within this many half-light radii are ignored."""
_MAX_CLUMPS = 6
"""Limits the refits of a source whose companions are removed as clumps and then found again."""
_MAX_SHIFT = 3.0
_PRIORS = {"n": (math.log(1.3), 0.5), "q": (math.log(0.7), 0.4)}
_RING_POSITION_COUNT = 6
_PAIR_RADIUS = 3.0
"""In arcseconds: the distance within which a second point source is sought."""


def _build_companion(flux: float, x: float, y: float, radius: float) -> np.ndarray:
    return np.array([[flux, x, y, radius, 1.3, 0.8, 0]], float)


def _map_companion(target: Target, component: np.ndarray, origin: int) -> np.ndarray:
    """Return (observations, 7) initial values for a companion that observation `origin` shows."""
    components = target.registration.map_components(component, origin)[:, 0]
    fluxes = np.array([stamp.detection.flux for stamp in target.stamps])
    components[:, FLUX] *= fluxes / fluxes[origin]
    if not target.registration.has_orientation:
        components[np.arange(len(fluxes)) != origin, FLUX] = 0
    return components


def _get_label(stamp: Stamp, x: float, y: float) -> int:
    """Return the label of the segment at scene position (x, y), or 0."""
    return stamp.detection.get_label(stamp.centre[1] + x, stamp.centre[0] + y)


def add_adjacent_companions(target: Target, layout: SceneLayout) -> list[list[int]]:
    """Add the neighbours whose segments touch the target's. Return each stamp's fitted labels."""
    labels: list[list[int]] = [[] for _ in target.stamps]
    for origin, stamp in enumerate(target.stamps):
        detection = stamp.detection
        for label in detection.list_adjacent_labels():
            source = detection.sources[label - 1]
            x, y = source.peak_x - stamp.centre[1], source.peak_y - stamp.centre[0]
            is_subtracted = (
                stamp.neighbour_model is not None
                and source.flux > MAX_COMPANION_RATIO * detection.flux
            )
            if (
                target.companion_count == MAX_COMPANIONS
                or label in labels[origin]
                or is_subtracted
                or source.flux < _MIN_FLUX_RATIO * detection.flux
                or not detection.is_close(source)
            ):
                continue
            major, minor, _ = source.compute_ellipse()
            radius = math.sqrt(max(major * minor - (stamp.psf.fwhm / 2.4) ** 2, 0.5))
            components = _map_companion(target, _build_companion(source.flux, x, y, radius), origin)
            target.add_companion(layout, components)
            for own_labels, other, component in zip(labels, target.stamps, components, strict=True):
                if component[FLUX] > 0:
                    own_labels.append(_get_label(other, component[X], component[Y]))
    return labels


def describe_companions(batch: TargetBatch) -> Description:
    """Describe each companion as a Sérsic profile that stays near its initial position."""
    layout, description = batch.layout, {}
    for prefix in layout.companion_prefixes:
        offset = layout.offsets[prefix]
        values = np.array([target.values for target in batch.targets])
        is_absent = np.zeros(batch.shape, bool)
        max_shift = np.full(batch.shape, np.inf)
        if batch.targets[0].registration.has_orientation:
            max_shift[:, 0] = _MAX_SHIFT / batch.scales.min(1)
        else:
            is_absent, max_shift[:] = values[..., offset + FLUX] == 0, _MAX_SHIFT
        for axis, name in ((X, "x"), (Y, "y")):
            bounds = values[..., offset + axis] - max_shift, values[..., offset + axis] + max_shift
            description[prefix + name] = Parameter(*bounds, max_step=1.5, fixed=is_absent)
        separation = np.hypot(*(values[:, :1, offset + a] - values[:, :1, a] for a in (X, Y)))
        radii = 0.1 * batch.scales, (0.5 * separation).clip(min=1) * batch.scales
        description |= {
            f"{prefix}flux": Parameter(0, term_count=None, fixed=is_absent),
            f"{prefix}radius": Parameter(*radii, log=True, max_step=0.7),
            f"{prefix}n": Parameter(0.5, 4, log=True, max_step=0.7),
            f"{prefix}q": Parameter(0.3, 1, log=True, max_step=0.7),
            f"{prefix}pa": Parameter(max_step=30, fixed=is_absent),
        }
    return description


def add_companion_priors(batch: TargetBatch, parameters: Parameters) -> None:
    for prefix in batch.layout.companion_prefixes:
        for name, prior in _PRIORS.items():
            parameters.add_prior({batch.layout.indices[prefix + name][0]: 1}, *prior)


@dataclass
class Peak:
    """A PSF-sized residual in one image."""

    snr: float
    flux: float
    x: float
    y: float
    observation: int

    @classmethod
    def from_pixel(cls, residual: FilteredResidual, pixel: tuple) -> "Peak":
        row, column = np.subtract(pixel, len(residual.snr) // 2)
        flux = max(float(residual.height[pixel]) * residual.area, 1)
        return cls(float(residual.snr[pixel]), flux, column, row, residual.observation)


def _is_within_host(
    source: Sequence[float],
    scene: np.ndarray,
    layout: SceneLayout,
    max_radius: float,
    max_fraction: float = _MAX_CLUMP_FRACTION,
) -> bool:
    """Return whether the (flux, x, y) `source` is within `max_radius` half-light radii of a host
    component of `scene`, with under `max_fraction` of its flux."""
    flux, x, y = source
    for offset in layout.host_offsets:
        host_flux, x0, y0, radius, _, q, angle = scene[offset : offset + COMPONENT_SIZE].tolist()
        position = complex(x - x0, y - y0) / cmath.rect(1, math.radians(angle))
        distance = math.hypot(position.real / q, position.imag)
        if distance < max_radius * radius and flux < max_fraction * host_flux:
            return True
    return False


def list_clumps(target: Target, scenes: np.ndarray, layout: SceneLayout) -> list[int]:
    """Return the indices of the companions in the fitted `scenes` that are parts of the host.

    The test follows their fit, because the host's profile stretches over an unfitted companion.
    """
    if target.clump_count >= _MAX_CLUMPS:
        return []
    indices = []
    for index, prefix in enumerate(layout.companion_prefixes):
        offset = layout.offsets[prefix]
        # Without the images' orientation, a companion has flux in only one of them.
        scene = scenes[0 if target.registration.has_orientation else scenes[:, offset].argmax()]
        *source, radius = scene[offset : offset + RADIUS + 1].tolist()
        is_diffuse = radius > _MIN_DIFFUSE_RADIUS * math.dist(source[X:], scene[X : Y + 1])
        if _is_within_host(source, scene, layout, _CLUMP_RADIUS) or (
            is_diffuse and _is_within_host(source, scene, layout, _ASYMMETRY_RADIUS, 1)
        ):
            indices.append(index)
    return indices


def find_companion_peaks(residuals: Residuals, residual: FilteredResidual) -> Iterator[Peak]:
    """Yield the peaks of `residual` that are distinct sources, and bright enough to matter."""
    batch, snr, height = residuals.batch, residual.snr, residual.height
    image = residual.row, residual.observation
    threshold = _MIN_SNR * min(residuals.noise_scales[image], 1.5)
    if snr.max() < threshold:
        return
    layout, scene = batch.layout, residuals.values[image]
    fwhm = batch.targets[residual.row].stamps[residual.observation].psf.fwhm
    is_masked = batch.pixels[residual.observation].weight[residual.row] == 0
    inner = snr[1:-1, 1:-1]
    # A peak at the edge of a mask is the wing of a masked source.
    is_peak = (inner > threshold) & ~dilate_mask(is_masked, 2)[1:-1, 1:-1]
    for neighbours in (snr[2:, 1:-1], snr[:-2, 1:-1], snr[1:-1, 2:], snr[1:-1, :-2]):
        is_peak &= inner >= neighbours
    centres = [scene[offset + X : offset + Y + 1] for offset in layout.offsets.values()]
    min_flux = _MIN_PEAK_FRACTION * layout.get_host_values(scene, FLUX)[0].sum()
    clump_radius = _CLUMPY_HOST_RADIUS * (batch.targets[residual.row].clump_count > 0)
    for pixel in map(tuple, np.argwhere(is_peak) + 1):
        peak = Peak.from_pixel(residual, pixel)
        mirrored = np.rint(2 * scene[[Y, X]] - (peak.y, peak.x) + len(snr) // 2).astype(int)
        if (
            peak.flux > min_flux
            and not _is_within_host((peak.flux, peak.x, peak.y), scene, layout, clump_radius)
            and min(math.dist(c, (peak.x, peak.y)) for c in centres) > _MIN_SEPARATION * fwhm
            and height[pixel] > _MIN_CONTRAST * residual.source[pixel]
            and height[tuple(mirrored.clip(0, len(snr) - 1))] < _MAX_SYMMETRY * height[pixel]
        ):
            yield peak


def build_peak_companion(target: Target, peaks: Sequence[Peak]) -> np.ndarray:
    """Return the (observations, 7) initial values of a companion at the strongest of `peaks`."""
    peak = max(peaks, key=lambda peak: peak.snr)
    radius = target.stamps[peak.observation].psf.fwhm / 2
    component = _build_companion(2 * peak.flux, peak.x, peak.y, radius)
    return _map_companion(target, component, peak.observation)


def get_pair_radius(stamp: Stamp) -> float:
    """Return the distance in pixels within which a second point source is sought."""
    return min(_PAIR_RADIUS / stamp.observation.pixel_scale, 50)


def list_pair_labels(stamp: Stamp) -> list[int]:
    """Return the labels of the segments that may hold a second point source."""
    centre, radius = stamp.centre[::-1], get_pair_radius(stamp)
    sources = enumerate(stamp.detection.sources, start=1)
    return [label for label, source in sources if math.dist(source.peak_position, centre) <= radius]


def propose_second_agn(batch: TargetBatch, values: np.ndarray) -> np.ndarray:
    """Return (k, n, observations, 7) point sources: at the highest residual of the fit `values`,
    and on a circle of one FWHM about the centre, where that fit has absorbed a second source."""
    peaks = defaultdict(list)
    for residual in Residuals(batch, values).filter_images():
        scene, side = values[residual.row, residual.observation], len(residual.snr)
        stamp = batch.targets[residual.row].stamps[residual.observation]
        distance = compute_radii((side, side), side // 2 + scene[Y], side // 2 + scene[X])
        is_allowed = (distance > stamp.psf.fwhm / 2) & (distance <= get_pair_radius(stamp))
        pixel = divmod(np.where(is_allowed, residual.snr, -np.inf).argmax(), side)
        peaks[residual.row].append(Peak.from_pixel(residual, pixel))
    components = np.ones((1 + _RING_POSITION_COUNT, *batch.shape, COMPONENT_SIZE))
    for row, row_peaks in peaks.items():
        target = batch.targets[row]
        components[0, row] = build_peak_companion(target, row_peaks)
        stamp = target.stamps[0]
        for index in range(1, len(components)):
            angle = 2 * math.pi * index / _RING_POSITION_COUNT
            x, y = target.values[0, [X, Y]] + stamp.psf.fwhm * np.array(
                [math.cos(angle), math.sin(angle)]
            )
            peak = Peak(0, stamp.detection.flux / 20, x, y, 0)
            components[index, row] = build_peak_companion(target, [peak])
    components[..., RADIUS:] = POINT_SHAPE
    return components
