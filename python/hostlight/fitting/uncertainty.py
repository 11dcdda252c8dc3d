"""The posterior that includes the model error of the default recipe.

The fit's covariance is valid only for a correct model and white noise. The best fit is therefore
embedded in an extended model, whose posterior is linearised about it. A term that the data exclude
adds nothing.
"""

import math
from dataclasses import replace

import numpy as np

from hostlight.fitting import composite
from hostlight.fitting.batch import TargetBatch
from hostlight.fitting.controls import FIXED
from hostlight.fitting.default_recipe import DefaultRecipe
from hostlight.fitting.layout import POINT_SHAPE
from hostlight.fitting.parameters import COMPONENT_SIZE, FLUX, INDEX, Parameter, Parameters
from hostlight.fitting.solver import linearise_posterior
from hostlight.fitting.stamps import build_window_optics
from hostlight.psf.error_modes import MODE_NAMES

_PRIOR_SCALE = 2.0
"""The population's scatter, in units of the widths of the regularising priors."""
_LOG_INDEX_SIGMAS = {"disc_": 0.25, "bulge_": 0.35}
"""The scatter of ln(n), about n = 1 for discs and n = 4 for bulges, which include pseudobulges."""
_INACTIVE_SCALE = 0.5
"""Scales the composite model's priors without a point source, when the core constrains the fit."""
_SIZE_GRADIENT_SIGMA = 0.2
"""The scatter of d ln(R_e) / d ln(wavelength)."""
_NUCLEUS_FRACTION_SIGMA = 0.005
"""The prior width of the fraction of a galaxy's flux in a nuclear star cluster."""
_PSF_FLUX_ERROR = 0.01
"""The error of the fraction of a star's flux that its PSF model contains."""
_PSF_FLUX_GAIN = 0.6
"""The further error in that fraction, per unit of error in the PSF's width beyond a survey's."""
_SIZE_MODE_BOUND = 4.0
"""In prior widths. It exceeds the fit's own bound, so that the errors include a wrong PSF."""
_PATCH_RADIUS, _PATCH_HEIGHT = 12.0, 0.05
"""Sky structure from undetected neighbours: a Gaussian, in pixels and noise units."""
_NEIGHBOUR_ERROR = 0.1
"""The fractional error of the subtracted neighbour model."""
_INDEPENDENT = Parameter(term_count=None)


def _build_extra_components(recipe: DefaultRecipe, values: np.ndarray) -> np.ndarray:
    """Return the (n, observations, 7 c) values, all at zero flux, that the extended model adds."""
    _, x, y, radius, index, q, angle = np.moveaxis(values[..., :COMPONENT_SIZE], -1, 0)
    shapes: list[tuple] = [(_PATCH_RADIUS, 0.5, 1, 0)]
    if not recipe.agn:
        shapes.append(POINT_SHAPE)
    if recipe.model == "sersic":
        shapes += [(*shape, q, angle) for shape in composite.build_component_shapes(radius, index)]
    return np.stack(np.broadcast_arrays(*(v for shape in shapes for v in (0, x, y, *shape))), -1)


def _free_indices(batch: TargetBatch, parameters: Parameters, values: np.ndarray) -> None:
    """Let the disc's and the bulge's Sérsic indices differ from those that the fit held."""
    for prefix in batch.layout.host_prefixes:
        index = batch.layout.offsets[prefix] + INDEX
        is_free = parameters.find_free_rows(index)[:, None]
        parameters.add_parameter(index, Parameter(log=True, max_step=0.7, fixed=is_free))
        width = np.where(is_free[:, 0], np.inf, _LOG_INDEX_SIGMAS[prefix])
        parameters.add_prior({index: 1}, np.log(values[:, 0, index]), width)


def _free_size_gradient(
    batch: TargetBatch, parameters: Parameters, log_wavelengths: np.ndarray
) -> None:
    """Let the host's size change with wavelength, unless the fit did."""
    name = f"{batch.layout.host_prefixes[0]}radius"
    if batch.shape[1] > 1 and name not in batch.term_counts:
        indices, gradient = (
            batch.layout.indices[name],
            Parameter(log=True, prior_width=_SIZE_GRADIENT_SIGMA),
        )
        parameters.add_parameter(indices, gradient, log_wavelengths[..., None])
        parameters.remove_bounds(parameters.get_indices(indices)[1:])


def linearise_extended_model(
    recipe: DefaultRecipe,
    batch: TargetBatch,
    values: np.ndarray,
    noise_scales: np.ndarray,
    indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mode's offset from the (n, observations, size) `values`, and the
    posterior's covariance. Both are for the scenes' values at `indices`, flattened by source."""
    original = batch.layout
    pixels = [
        replace(item, weight=item.weight / scale[:, None, None].astype(np.float32))
        for item, scale in zip(batch.pixels, noise_scales.T, strict=True)
    ]
    mode_count = max(len(stamp.psf.mode_priors) for stamp in batch.stamps)
    if not recipe.fits_psf:  # The fit assumed an exact PSF: add the error modes.
        values = np.pad(values, [(0, 0), (0, 0), (0, mode_count)])
        for index, item in enumerate(pixels):
            stamps = [target.stamps[index] for target in batch.targets]
            item.optics = build_window_optics(stamps, item.data.shape[1] // 2, mode_count)
    extras, start = _build_extra_components(recipe, values), original.sky_index
    extra_count = extras.shape[-1] // COMPONENT_SIZE
    layout = replace(original, extra_count=extra_count, mode_count=mode_count)
    batch = replace(batch, layout=layout, pixels=pixels)
    extended = np.concatenate([values[..., :start], extras, values[..., start:]], axis=-1)

    description = recipe.describe_parameters(batch)
    limit = _SIZE_MODE_BOUND * batch.mode_priors[1, MODE_NAMES.index("size")]
    description["psf_size"] = replace(description["psf_size"], low=-limit, high=limit)
    parameters = batch.build_parameters(description, extended)
    recipe.add_priors(batch, parameters, _PRIOR_SCALE)
    levels = [0 if s.neighbour_model is None else s.neighbour_model[s.centre] for s in batch.stamps]
    height = np.hypot(_PATCH_HEIGHT, _NEIGHBOUR_ERROR * np.reshape(levels, batch.shape))
    widths = {start: height * math.pi * _PATCH_RADIUS**2 / math.log(2)}
    widths[layout.indices["psf_amplitude"][0]] = np.hypot(
        _PSF_FLUX_ERROR, _PSF_FLUX_GAIN * batch.excess_errors
    )
    if not recipe.agn:
        (flux,) = layout.get_host_values(values, FLUX)
        widths[start + COMPONENT_SIZE] = _NUCLEUS_FRACTION_SIGMA * flux.sum(-1).clip(min=1)
    for index, width in widths.items():
        parameters.add_parameter(index, replace(_INDEPENDENT, prior_width=width))
    log_wavelengths = np.log(parameters.wavelengths)
    log_wavelengths -= log_wavelengths.mean(1, keepdims=True)
    _free_size_gradient(batch, parameters, log_wavelengths)

    kept = parameters.get_indices(np.where(indices < start, indices, indices + extras.shape[-1]))
    if recipe.model == "sersic":
        model = composite.CompositeModel(
            values, log_wavelengths, 1 if recipe.agn else _INACTIVE_SCALE
        )
        model.add_parameters(parameters, layout)
        kept = np.append(kept, parameters.get_indices(composite.get_flux_indices(layout)))
        offset, covariance = model.average_models(*linearise_posterior(parameters, pixels, kept))
    else:
        _free_indices(batch, parameters, extended)
        offset, covariance = linearise_posterior(parameters, pixels, kept.ravel())
    if not batch.settings:
        return offset, covariance
    is_free = np.ones(values.shape)
    for name, settings in batch.settings.items():
        is_free[..., original.indices[name]] = np.isnan(settings[FIXED, ..., None])
    mask = is_free[..., indices].reshape(len(values), -1)
    return offset * mask, covariance * mask[:, None] * mask[..., None]
