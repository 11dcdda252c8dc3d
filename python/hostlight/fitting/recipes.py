"""The GALFIT strategies of Tian et al. and Stark et al., and the choice of a recipe."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hostlight.errors import InputError
from hostlight.fitting.batch import Description, TargetBatch
from hostlight.fitting.controls import INITIAL
from hostlight.fitting.default_recipe import DefaultRecipe, describe_shape
from hostlight.fitting.detection import detect, stars
from hostlight.fitting.layout import SKY_NAMES
from hostlight.fitting.parameters import COMPONENT_SIZE, FLUX, Parameter, Parameters, X, Y
from hostlight.fitting.solver import Solution, solve_batch
from hostlight.fitting.stamps import HALF_WIDTHS, Stamp
from hostlight.inference.distances import kpc_per_arcsec
from hostlight.kernels.scene_arrays import draw_scene
from hostlight.kernels.sersic_table import MIN_INDEX

_FLUX = Parameter(1e-6, log=True, max_step=1, term_count=None)


class _PublishedRecipe(DefaultRecipe):
    """Base of the papers' recipes: a fixed box and PSF, a flat sky and independent centres."""

    min_flux_fraction = 0.0
    is_published = True
    full_errors = subtracts_neighbours = fits_companions = False

    def compute_required_half_widths(
        self, batch: TargetBatch, values: np.ndarray, has_host: np.ndarray
    ) -> np.ndarray:
        return np.zeros(batch.shape)

    def _compute_box_weight(self, stamp: Stamp, mask: np.ndarray) -> np.ndarray:
        weight = np.zeros_like(stamp.weight)
        box = stamp.get_window(round(self.compute_half_width(stamp)))
        weight[box] = (stamp.weight * ~mask)[box]
        return weight

    def describe_parameters(self, batch: TargetBatch) -> Description:
        """Free all values within the renderer's valid ranges, except the sky's slopes."""
        layout, limit = batch.layout, np.full(batch.shape[1], np.inf)
        limit[0] = batch.pixels[0].data.shape[1] // 2
        description = {f"{prefix}flux": _FLUX for prefix in layout.target_prefixes}
        for name in layout.indices:
            if layout.get_field(name) in (X, Y):
                description[name] = Parameter(-limit, limit, max_step=1.5)
        indices = {
            "": Parameter(MIN_INDEX, 4, log=True, max_step=0.7),
            "disc_": Parameter(0.8, 1.2),
            "bulge_": Parameter(3.5, 5.0),
        }
        for prefix in layout.host_prefixes:
            description |= describe_shape(prefix, (0.01, 1e4), 0.01, indices[prefix])
        return description | {n: Parameter(term_count=None, fixed=n != "sky") for n in SKY_NAMES}


def _describe_bounded_flux(flux: np.ndarray, magnitudes: float) -> Parameter:
    return replace(
        _FLUX, low=flux * 10 ** (-0.4 * magnitudes), high=flux * 10 ** (0.4 * magnitudes)
    )


class Tian2025(_PublishedRecipe):
    """Two rounds of disc + bulge (Tian et al. 2025, Appendix C).

    The paper does not state whether round two frees the indices. They keep their bounds here, to
    prevent the disc and the bulge from swapping.
    """

    models = ("bulge-disc",)

    def compute_half_width(self, stamp: Stamp) -> float:
        return max(5 * stamp.detection.radius, 5)

    def compute_weight(self, stamp: Stamp, fitted_labels: Sequence[int] = ()) -> np.ndarray:
        return self._compute_box_weight(stamp, stamp.detection.neighbour_mask)

    def _build_round_parameters(
        self, batch: TargetBatch, description: Description, values: np.ndarray
    ) -> Parameters:
        parameters = batch.build_parameters(description, values)
        disc, bulge = batch.layout.host_offsets
        for axis in (X, Y):
            parameters.add_inequality({disc + axis: 1, bulge + axis: -1}, -30, 30)
        return parameters

    def fit_batch(self, batch: TargetBatch, values: np.ndarray) -> Solution:
        description = self.describe_parameters(batch)
        initial_flux = np.reshape([stamp.detection.flux for stamp in batch.stamps], batch.shape)
        bounded = dict(description)
        for prefix in batch.layout.host_prefixes:
            radius = description[f"{prefix}radius"]
            bounded[f"{prefix}radius"] = replace(radius, low=0.5, high=90)
            bounded[f"{prefix}flux"] = _describe_bounded_flux(initial_flux, 7.5)
        parameters = self._build_round_parameters(batch, bounded, values)
        max_log_ratio = 3 * math.log(10)
        for disc, bulge in parameters.get_indices(batch.layout.host_offsets) + FLUX:
            parameters.add_inequality({disc: 1, bulge: -1}, -max_log_ratio, max_log_ratio)
        first_round = batch.reshape_values(solve_batch(parameters, batch.pixels).values)
        values = np.where(np.isnan(first_round), values, first_round)
        return solve_batch(self._build_round_parameters(batch, description, values), batch.pixels)


class Stark2018(_PublishedRecipe):
    """A point source alone, then with a Sérsic host (Stark et al. 2018, 2.4)."""

    models = ("sersic",)

    def compute_half_width(self, stamp: Stamp) -> float:
        """Return 30 kpc in pixels, or the image's half-width if there is no redshift."""
        scale = kpc_per_arcsec(np.array(stamp.spec.z, float)) * stamp.observation.pixel_scale
        half_width = np.nan_to_num(30 / scale, nan=stamp.full_half_width)
        return float(np.clip(half_width, 5, HALF_WIDTHS[-1]))

    def compute_weight(self, stamp: Stamp, fitted_labels: Sequence[int] = ()) -> np.ndarray:
        star_mask = stars(stamp.image, stamp.psf.fwhm, stamp.detection.x, stamp.detection.y)
        return self._compute_box_weight(stamp, star_mask)

    def fit_batch(self, batch: TargetBatch, values: np.ndarray) -> Solution:
        values, estimates = values.copy(), np.zeros((*batch.shape, 2, COMPONENT_SIZE))
        for index, pixels in enumerate(batch.pixels):
            half_width = pixels.data.shape[1] // 2
            parameters = Parameters(values[:, index, COMPONENT_SIZE:])
            parameters.add_parameter(FLUX, _FLUX)
            for axis in (X, Y):
                parameters.add_parameter(axis, Parameter(-half_width, half_width, max_step=1.5))
            point_values = np.nan_to_num(solve_batch(parameters, pixels).values)
            residual = (pixels.data - draw_scene(point_values, pixels.optics)) * (pixels.weight > 0)
            estimates[:, index, 0] = list(map(_estimate_host, residual))
            estimates[:, index, 1] = point_values[:, :COMPONENT_SIZE]
        for scenes, target, own in zip(values, batch.targets, estimates, strict=True):
            components = target.registration.map_components(own[0])
            components[..., FLUX] = own[..., FLUX]
            scenes[:, : 2 * COMPONENT_SIZE] = components.reshape(len(scenes), -1)
        values = batch.assign_settings(values, INITIAL)
        description = self.describe_parameters(batch)
        description["flux"] = _describe_bounded_flux(values[..., FLUX], 1)
        return solve_batch(batch.build_parameters(description, values), batch.pixels)


def _estimate_host(residual: np.ndarray) -> list[float]:
    """Estimate a host from a point-source `residual`: a possibly fragmented annulus."""
    centre = len(residual) // 2
    filled = residual.copy()
    core = np.s_[centre - 4 : centre + 5, centre - 4 : centre + 5]
    filled[core] = residual[core].max()
    detection = detect(filled, centre, centre)
    flux = max(float(residual.clip(min=0)[detection.target_mask].sum()), 1.0)
    q = min(max(detection.q, 0.2), 0.9)
    return [flux, 0, 0, detection.radius / math.sqrt(q), 2, q, detection.pa]


RECIPES = {"default": DefaultRecipe, "tian2025": Tian2025, "stark2018": Stark2018}


def choose_recipe(
    name: str, model: str | None, agn: bool, offset_agn: bool = False, second_agn: bool = False
) -> DefaultRecipe:
    if name not in RECIPES:
        raise InputError(f"recipe is {name!r}. Expected one of {', '.join(RECIPES)}.")
    recipe_class, models = RECIPES[name], RECIPES[name].models
    if model not in (None, *models):
        raise InputError(f"model is {model!r}. The {name} recipe fits {' or '.join(models)}.")
    if second_agn and recipe_class.is_published:
        raise InputError(f"The {name} recipe has no second point source. Use the default recipe.")
    agn = agn or offset_agn or second_agn or recipe_class is Stark2018
    return recipe_class(model or models[0], agn, offset_agn, second_agn)
