"""The default fit configuration: its masks, windows, initial values, parameters and priors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from hostlight.fitting import companions, isophotes
from hostlight.fitting.batch import Description, Target, TargetBatch
from hostlight.fitting.controls import FIXED, INITIAL, LOW
from hostlight.fitting.layout import MODELS, POINT_SHAPE, SKY_NAMES, SceneLayout
from hostlight.fitting.parameters import (
    COMPONENT_SIZE,
    FLUX,
    INDEX,
    RADIUS,
    Parameter,
    Parameters,
    X,
    Y,
)
from hostlight.fitting.solver import Solution, solve_batch
from hostlight.fitting.stamps import Stamp
from hostlight.fitting.totals import AGN_FRACTION, AXIS_RATIO, LOG_RADIUS, evaluate_totals
from hostlight.kernels.stamp import mask_segments
from hostlight.psf.centroid import compute_radii
from hostlight.psf.error_modes import compute_mimicked_fraction

# Weak priors, as (mean, standard deviation): most galaxies are within one standard deviation.
_LOG_INDEX_PRIOR = (math.log(1.6), 0.5)
_LOG_SIZE_RATIO_PRIOR = (math.log(0.6), 0.4)
_LOG_AXIS_RATIO_PRIOR = (math.log(0.6), 0.5)
_MIN_DISTINCT_SIZE = 1.0
"""The half-light radius, in FWHMs, above which a host is distinct from a poorly known PSF."""
_MAX_REFIT_COST = 16.0
"""The increase in chi-square above which the data require a host that is smaller than that."""
_PROFILE_ERROR = 0.02
"""The fractional error of a pixel without a point source. A nucleus would otherwise set n."""
_DEGENERATE_TOLERANCE = 0.7
"""The solver's tolerance for a bulge and a point source, whose degeneracy slows convergence."""
_MAX_SKY_EXCESS, _WINDOW_GROWTH = 0.3, 3.0
"""A window grows by this factor if its sky exceeds the stamp's by this many times the noise."""
_INNER_MASK_MARGIN, _MAX_MASK_MARGIN = 2, 20
"""In pixels: the margin of a neighbour's mask near the target, and the largest elsewhere."""
MODE_BOUND = 2.5
"""In prior widths. In a deep image spiral arms would dominate a PSF mode's prior."""


def _compute_mask_margin(area: float) -> int:
    """Return the margin in pixels that covers the wings of a segment, which would bias the sky."""
    return min(3 + round(math.sqrt(area / math.pi)), _MAX_MASK_MARGIN)


def _add_variance(weight: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Add `variance`, which is overwritten, to that of the 1 / sigma `weight`, in place."""
    variance *= weight
    variance *= weight
    variance += 1
    weight /= np.sqrt(variance, out=variance)
    return weight


def describe_shape(
    prefix: str, radii: tuple[ArrayLike, ArrayLike], min_axis_ratio: float, index: Parameter
) -> Description:
    """Describe the shape of one component, which all observations share."""
    return {
        f"{prefix}radius": Parameter(*radii, log=True, max_step=0.7),
        f"{prefix}q": Parameter(min_axis_ratio, 1, log=True, max_step=0.7),
        f"{prefix}pa": Parameter(max_step=30),
        f"{prefix}n": index,
    }


@dataclass(frozen=True)
class DefaultRecipe:
    """A shared centre, a window that adapts to the galaxy's size, and fitted PSF error modes."""

    model: str
    agn: bool
    offset_agn: bool = False
    second_agn: bool = False
    models: ClassVar[tuple[str, ...]] = tuple(MODELS)
    is_published: ClassVar[bool] = False
    """Whether the rejection tests of Tian et al. apply, and the sky is flat."""
    min_flux_fraction: ClassVar[float] = 0.05
    """The shape of a component with a smaller fraction of the host's flux sets no flag."""
    full_errors: ClassVar[bool] = True
    """Whether errors include model error, or come from the fit's covariance alone."""
    subtracts_neighbours: ClassVar[bool] = True
    """Whether a model of brighter neighbours is subtracted, as well as masked."""
    fits_companions: ClassVar[bool] = True

    @cached_property
    def layout(self) -> SceneLayout:
        """The layout of a scene without companions or PSF error modes."""
        own_centres = ("agn_",) * self.offset_agn + ("agn2_",) * self.second_agn
        own_centres += ("bulge_", "agn_") * self.is_published
        return SceneLayout(self.model, self.agn + self.second_agn, own_centres)

    @property
    def fits_psf(self) -> bool:
        """Whether the amplitudes of the PSF error modes are free parameters."""
        return self.agn and not self.is_published

    def compute_half_width(self, stamp: Stamp) -> float:
        """Return the half-width of the initial window, in pixels."""
        search_radius = companions.get_pair_radius(stamp) if self.second_agn else 0
        return max(4 * stamp.detection.radius, 20, search_radius + 2 * stamp.psf.fwhm)

    def compute_required_half_widths(
        self, batch: TargetBatch, values: np.ndarray, has_host: np.ndarray
    ) -> np.ndarray:
        """Return the (n, observations) half-widths that the fitted `values` require.

        A sky above the stamp's own has absorbed the host's outer light. The fitted profile is then
        too small to request a larger window, so the window is enlarged regardless.
        """
        required = self._compute_profile_extent(values[:, 0]) * has_host
        is_sky_raised = values[..., batch.layout.sky_index] > _MAX_SKY_EXCESS
        if (settings := batch.settings.get("sky")) is not None:
            is_sky_raised &= np.isnan(settings[[FIXED, LOW]]).all(0)
        half_widths = np.array([pixels.data.shape[1] // 2 for pixels in batch.pixels])
        enlarged = (_WINDOW_GROWTH * half_widths * is_sky_raised / batch.scales).max(1)
        return np.maximum(required, enlarged)[:, None] * batch.scales

    def _compute_profile_extent(self, values: np.ndarray) -> np.ndarray:
        """Return the half-width that the host of each scene in (..., size) `values` requires."""
        flux, radius, index = self.layout.get_host_values(values, FLUX, RADIUS, INDEX)
        total = flux.sum(-1, keepdims=True)
        extent = (radius * (2 + index) * ((flux >= 0.2 * total) & (total > 0))).max(-1)
        if not self.agn:  # The sky error dominates, and a larger window reduces it.
            return 3 * extent
        # Fixed indices determine the wings, so they need not lie in the window.
        return extent if self.model == "sersic" else 0.8 * extent

    def compute_weight(self, stamp: Stamp, fitted_labels: Sequence[int] = ()) -> np.ndarray:
        """Return 1 / sigma, with zeros at masked pixels. `fitted_labels` are not masked."""
        detection, psf, image = stamp.detection, stamp.psf, stamp.image
        margins = [0, *(_compute_mask_margin(source.area) for source in detection.sources)]
        for label in (detection.label, *fitted_labels):
            margins[label] = 0
        weight = stamp.weight.copy()
        if any(margins):
            inner_circle = detection.x, detection.y, 2 * max(detection.radius, psf.fwhm)
            mask_segments(weight, detection.segments, margins, _INNER_MASK_MARGIN, inner_circle)
        if stamp.neighbour_model is not None:
            _add_variance(weight, np.square(isophotes.RELATIVE_ERROR * stamp.neighbour_model))
        if not self.fits_psf:
            return _add_variance(weight, np.square(_PROFILE_ERROR * image))
        if core_error := psf.interpolation_error:
            radius = compute_radii(weight.shape, detection.y, detection.x)
            # Only the flux above the surrounding annulus can belong to a point source.
            inner, annulus = radius < 1.5 * psf.fwhm, abs(radius - 1.5 * psf.fwhm - 0.5) < 0.5
            core_flux = 1.2 * (image[inner].sum() - inner.sum() * np.median(image[annulus]))
            weight /= np.hypot(1, weight * core_error * core_flux / (1 + (radius / 1.5) ** 3))
        variance = (np.float32(psf.pixel_error) * image) ** 2
        footprint = stamp.get_window(len(psf.pixels) // (2 * psf.oversampling))
        variance[footprint] += (detection.flux * psf.wing_noise) ** 2
        return _add_variance(weight, variance)

    def build_initial_components(self, stamp: Stamp, posterior: Mapping[str, float]) -> np.ndarray:
        """Return the target's (c, 7) values. `posterior` has the network's medians, or is empty."""
        detection = stamp.detection
        x, y = detection.x - stamp.centre[1], detection.y - stamp.centre[0]
        flux = posterior.get("host_flux", detection.flux * (0.6 if self.agn else 1))
        q = min(max(posterior.get("q", detection.q), 0.2), 0.9)
        radius = posterior.get("re", detection.radius * (1.1 if self.agn else 0.8) / math.sqrt(q))
        if self.model == "sersic":
            scene = [flux, x, y, radius, 1 + 3 * posterior.get("bt", 0.3), q, detection.pa]
        else:
            bt = min(max(posterior.get("bt", 0.4), 0.05), 0.95)
            scene = [flux * (1 - bt), x, y, radius * (1 + 0.4 * bt), 1, q, detection.pa]
            scene += [flux * bt, x, y, radius * (0.6 + 0.4 * bt), 4, (q + 0.9) / 2, detection.pa]
        point_fluxes = [posterior.get("agn_flux", 0.4 * detection.flux), 0.1 * detection.flux]
        for point_flux in point_fluxes[: self.layout.point_count]:
            scene += [point_flux, x, y, *POINT_SHAPE]
        return np.reshape(scene, (-1, COMPONENT_SIZE))

    def initialise_target(self, target: Target, posteriors: list[Mapping[str, float]]) -> None:
        """Set the initial values and the weights of `target`, with its adjacent companions."""
        stamps = target.stamps
        own = list(map(self.build_initial_components, stamps, posteriors))
        components = target.registration.map_components(own[0])
        components[..., FLUX] = [values[:, FLUX] for values in own]
        mode_count = max(len(stamp.psf.mode_priors) for stamp in stamps) * self.fits_psf
        remainder = np.zeros((len(stamps), len(SKY_NAMES) + 1 + mode_count))
        remainder[:, len(SKY_NAMES)] = 1
        for row, stamp in zip(remainder, stamps, strict=True) if mode_count else ():
            row[len(SKY_NAMES) + 1 :][: len(stamp.psf.mode_priors)] = stamp.psf.mode_priors[:, 0]
        target.values = np.hstack([components.reshape(len(stamps), -1), remainder])
        if self.second_agn:
            labels = list(map(companions.list_pair_labels, stamps))
        elif self.fits_companions:
            labels = companions.add_adjacent_companions(target, self.layout)
        else:
            labels = [[] for _ in stamps]
        target.weights = list(map(self.compute_weight, stamps, labels))

    def describe_parameters(self, batch: TargetBatch) -> Description:
        layout, scales = batch.layout, batch.scales
        references = [target.stamps[0] for target in batch.targets]
        max_shift = np.full(batch.shape, np.inf)
        max_shift[:, 0] = [max(5, stamp.detection.radius) for stamp in references]
        description: Description = {}
        for prefix in ("", *layout.own_centres):
            limit = max_shift + (prefix == "agn2_") * (batch.pixels[0].data.shape[1] // 2)
            description |= {prefix + axis: Parameter(-limit, limit, max_step=1.5) for axis in "xy"}
        for prefix in layout.target_prefixes:
            description[f"{prefix}flux"] = Parameter(0, term_count=None)
        min_radius = (0.5 if self.agn else 0.05) * scales / scales.max(1, keepdims=True)
        max_radius = 2 * scales * [[max(stamp.half_width, 10)] for stamp in references]
        index = Parameter(*(0.5, 6) if self.agn else (0.3, 8), log=True, max_step=0.7)
        index = replace(index, fixed=self.model != "sersic")
        for prefix in layout.host_prefixes:
            description |= describe_shape(prefix, (min_radius, max_radius), 0.1, index)
        description |= dict.fromkeys(SKY_NAMES, Parameter(term_count=None))
        means, widths = batch.mode_priors
        for name, mean, width in zip(layout.mode_names, means, widths, strict=True):
            bounds = mean - MODE_BOUND * width, mean + MODE_BOUND * width
            description[name] = Parameter(*bounds, term_count=None, fixed=width == 0)
        return description | companions.describe_companions(batch)

    def add_priors(self, batch: TargetBatch, parameters: Parameters, scale: float = 1.0) -> None:
        """Add the priors. `scale` multiplies the widths of those on the host's shape."""
        layout, (means, widths) = batch.layout, batch.mode_priors
        indices = {name: values[0] for name, values in layout.indices.items()}
        for name, mean, width in zip(layout.mode_names, means, widths, strict=True):
            parameters.add_scene_priors({indices[name]: 1}, mean, np.where(width > 0, width, 1))
        companions.add_companion_priors(batch, parameters)
        if not self.agn:
            return
        # Regularise the host's core, which is degenerate with a point source.
        priors = [({f"{prefix}q": 1}, _LOG_AXIS_RATIO_PRIOR) for prefix in layout.host_prefixes]
        if self.model == "sersic":
            priors.append(({"n": 1}, _LOG_INDEX_PRIOR))
        else:
            priors.append(({"bulge_radius": 1, "disc_radius": -1}, _LOG_SIZE_RATIO_PRIOR))
        for weights, (mean, width) in priors:
            scene_weights = {indices[name]: weight for name, weight in weights.items()}
            parameters.add_shared_prior(scene_weights, mean, scale * width)

    def _solve(self, batch: TargetBatch, description: Description, values: np.ndarray) -> Solution:
        parameters = batch.build_parameters(description, values)
        self.add_priors(batch, parameters)
        if self.fits_psf and self.model == "bulge-disc":
            return solve_batch(parameters, batch.pixels, _DEGENERATE_TOLERANCE)
        return solve_batch(parameters, batch.pixels)

    def fit_batch(self, batch: TargetBatch, values: np.ndarray) -> Solution:
        if self.second_agn:
            values = self._locate_second_agn(batch, values)
        solution = self._solve(batch, self.describe_parameters(batch), values)
        for target in batch.targets:
            target.has_restricted_core = False
        if not self.agn:
            return solution
        # A host much smaller than the PSF is degenerate with the point source: refit it larger.
        # A host of radius s FWHMs widens the PSF by 2 s^2, as can three times the PSF's error.
        compact_size = np.sqrt(0.25**2 + 1.5 * batch.excess_errors.min(1)).clip(max=0.5)
        is_compact = self._is_host_compact(batch, solution, compact_size[:, None, None])
        self._refit_host(batch, solution, is_compact, 0.5, allow_cusp=True)
        # A poor fit at the minimum radius means that the cusp is absorbing PSF error.
        is_compact &= self._is_host_compact(batch, solution, 0.501)
        is_compact &= solution.chi2 > solution.dof + 3 * np.sqrt(2 * solution.dof.clip(min=0))
        self._refit_host(batch, solution, is_compact, 0.5, allow_cusp=False)
        if batch.excess_errors.any():
            is_mimicked = self._is_host_mimicked(batch, solution)
            # Only a library's modes describe a PSF's errors well enough to trust chi-square.
            has_modes = [
                target.stamps[0].psf.variation_modes is not None for target in batch.targets
            ]
            max_cost = np.where(has_modes, _MAX_REFIT_COST, np.inf)[is_mimicked]
            self._refit_host(batch, solution, is_mimicked, _MIN_DISTINCT_SIZE, False, max_cost)
        return solution

    def _refit_host(
        self,
        batch: TargetBatch,
        solution: Solution,
        is_selected: np.ndarray,
        min_size: float,
        allow_cusp: bool,
        max_cost: float | np.ndarray = np.inf,
    ) -> None:
        """Replace the selected rows of `solution` by fits with radii over `min_size` FWHMs.

        A row stays if its objective would increase by over `max_cost` reduced chi-squares.
        """
        if not len(rows := np.flatnonzero(is_selected)):
            return
        layout, subset, values = (
            batch.layout,
            batch[rows],
            batch.reshape_values(solution.values)[rows],
        )
        flux, radius = layout.get_host_values(values, FLUX, RADIUS)
        values[..., layout.offsets["agn_"]] += 0.8 * flux.sum(-1)
        flux *= 0.2
        np.maximum(radius, 2 * min_size * subset.fwhm[..., None], out=radius)
        description = self.describe_parameters(subset)
        for name in (f"{prefix}radius" for prefix in layout.host_prefixes):
            low = np.clip(min_size * subset.fwhm, description[name].low, description[name].high)
            description[name] = replace(description[name], low=low)
        if not allow_cusp:
            name, high = ("n", 1) if self.model == "sersic" else ("bulge_flux", 0)
            description[name] = replace(description[name], high=high)
        refitted = self._solve(subset, description, values)
        reduced_chi2 = (solution.chi2 / solution.dof.clip(min=1)).clip(min=1)[rows]
        is_accepted = refitted.objective - solution.objective[rows] < max_cost * reduced_chi2
        solution[rows[is_accepted]] = refitted[is_accepted]
        for row in rows[is_accepted].tolist():
            batch.targets[row].has_restricted_core = not allow_cusp

    def _is_host_mimicked(self, batch: TargetBatch, solution: Solution) -> np.ndarray:
        """Return whether the host is small, and PSF errors could mimic it in every observation."""
        totals = evaluate_totals(batch.reshape_values(solution.values), batch.layout)
        fwhm = np.reshape([stamp.psf.fwhm for stamp in batch.stamps], batch.shape)
        size = np.exp(totals[..., LOG_RADIUS]) / fwhm
        limit = compute_mimicked_fraction(batch.excess_errors, size, totals[..., AXIS_RATIO])
        fraction = 1 - totals[..., AGN_FRACTION]
        return ((fraction < limit) & (size < _MIN_DISTINCT_SIZE)).all(1) & (fraction > 1e-6).any(1)

    def _is_host_compact(
        self, batch: TargetBatch, solution: Solution, size: float | np.ndarray
    ) -> np.ndarray:
        """Return whether components under `size` times the FWHM have over half the host's flux."""
        values = batch.reshape_values(solution.values)
        flux, radii = batch.layout.get_host_values(values, FLUX, RADIUS)
        compact_flux = flux * (radii < size * batch.fwhm[..., None])
        return compact_flux.sum((1, 2)) > 0.5 * flux.sum((1, 2))

    def _locate_second_agn(self, batch: TargetBatch, values: np.ndarray) -> np.ndarray:
        """Return the best fit from several initial positions of the second point source.

        One that the user or an earlier round has positioned stays where it is.
        """
        layout, values = batch.layout, batch.assign_settings(values, FIXED)
        first, second = (layout.offsets[prefix] for prefix in layout.point_prefixes)
        axes = np.array([X, Y])
        is_new = (values[:, 0, first + axes] == values[:, 0, second + axes]).all(1)
        if not len(rows := np.flatnonzero(is_new)):
            return values
        subset, initial, single = batch[rows], values[rows], values[rows]
        description = self.describe_parameters(subset)
        # A circular host cannot absorb the second source.
        circular = {name: item for name, item in description.items() if "agn2" not in name}
        single[..., second + FLUX] = 0
        for name in (f"{prefix}q" for prefix in layout.host_prefixes):
            single[..., layout.indices[name]] = 1
            circular[name] = replace(circular[name], fixed=True)
        fitted = subset.reshape_values(self._solve(subset, circular, single).values)
        best_objective = np.full(len(rows), np.inf)
        for components in companions.propose_second_agn(subset, fitted):
            initial[..., second : second + COMPONENT_SIZE] = components
            solution = self._solve(subset, description, subset.assign_settings(initial, INITIAL))
            is_better = solution.objective < best_objective
            values[rows[is_better]] = subset.reshape_values(solution.values)[is_better]
            best_objective[is_better] = solution.objective[is_better]
        return values
