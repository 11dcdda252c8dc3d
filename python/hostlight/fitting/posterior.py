"""The reported values and their errors: the best fit, with a posterior estimate of its fluxes.

Least squares assigns to the point source whatever part of the host's core the profile lacks. The
extended model of `uncertainty` includes that part, so its fluxes have less bias.
"""

from typing import NamedTuple

import numpy as np

from hostlight.fitting.assessment import Assessment
from hostlight.fitting.batch import TargetBatch
from hostlight.fitting.controls import FIXED, HIGH, LOW
from hostlight.fitting.default_recipe import MODE_BOUND, DefaultRecipe
from hostlight.fitting.parameters import FLUX, X, Y
from hostlight.fitting.solver import Solution
from hostlight.fitting.spectra import apply_spectral_priors
from hostlight.fitting.totals import keep_positive
from hostlight.fitting.uncertainty import linearise_extended_model
from hostlight.psf.error_modes import MODE_NAMES

_MISMATCH_FRACTION = 0.05
"""The rms fraction of a point source's flux that is uncertain if a PSF mode ended at its bound."""
_MAX_NARROWING = 1.5
"""In prior widths: the largest usable decrease of the PSF's size, if a mode ended at its bound."""
_MAX_HOST_DECREASE, _MAX_HOST_INCREASE = 0.3, 0.5
"""The fractional changes of the host's flux beyond which the linearised model overshoots."""
_MIN_COUPLED_SNR = 3.0
"""An observation in which the source's total flux is less significant has no spectral prior."""


class Posterior(NamedTuple):
    values: np.ndarray
    """(n, observations, size): the scenes to report."""
    covariance: np.ndarray
    """(n, observations, k, observations, k): their mean square error at `Assessment.indices`."""
    has_wrong_psf_width: np.ndarray
    """(n, observations)"""

    @classmethod
    def from_solution(
        cls, solution: Solution, batch: TargetBatch, indices: np.ndarray
    ) -> "Posterior":
        """Return the best fit, with its plain covariance at a scene's `indices`."""
        values = batch.reshape_values(solution.values)
        covariance = solution.covariance.reshape(*values.shape, *values.shape[1:])
        return cls(values, covariance[:, :, indices][..., indices], np.zeros(batch.shape, bool))


def _find_constrained_sources(batch: TargetBatch) -> np.ndarray:
    """Return (n,) whether the user has fixed or bounded a flux or the host's shape, or
    the PSF's core is too uncertain to test the host's profile."""
    is_constrained = np.array(
        [
            target.has_restricted_core
            or all(stamp.psf.interpolation_error for stamp in target.stamps)
            for target in batch.targets
        ]
    )
    for name, settings in batch.settings.items():
        if batch.layout.get_field(name) not in (X, Y, None):
            is_constrained |= np.isfinite(settings[[FIXED, LOW, HIGH]]).any((0, 2))
    return is_constrained


def _compute_overshoot(
    offset: np.ndarray, best: np.ndarray, host_indices: np.ndarray
) -> np.ndarray:
    """Return the part of each source's flat `offset` from `best` that the linear model overshoots.

    The remainder changes the host's flux, summed at `host_indices`, by less than its limit.
    """
    change = offset[:, host_indices].sum(1) / best[:, host_indices].sum(1).clip(min=1)
    limit = np.where(change < 0, _MAX_HOST_DECREASE, _MAX_HOST_INCREASE)
    return offset * (1 - (1 + (change / limit) ** 4) ** -0.25)[:, None]


def _couple_observations(
    batch: TargetBatch,
    assessment: Assessment,
    flux_indices: np.ndarray,
    is_selected: np.ndarray,
    mode: np.ndarray,
    covariance: np.ndarray,
) -> None:
    """Update the flat posterior `mode` and its `covariance` in place with the spectral priors.

    `flux_indices` is (components, observations), and `is_selected` is (n, 1, 1).
    """
    observations = [stamp.observation for stamp in batch.stamps]
    wavelengths = np.reshape([item.wavelength for item in observations], batch.shape)
    units = np.reshape([10 ** (-0.4 * item.zero_point) for item in observations], batch.shape)
    units *= np.reshape([stamp.noise for stamp in batch.stamps], batch.shape)
    units = np.tile(units / units[:, :1], len(flux_indices))
    indices, host_count = flux_indices.ravel(), len(batch.layout.host_prefixes)
    cross_covariance = covariance[:, :, indices] * units[:, None]
    flux_covariance = cross_covariance[:, indices] * units[..., None]
    fluxes = (mode[:, indices] * units).reshape(-1, *flux_indices.shape)

    blocks = flux_covariance.reshape(-1, *flux_indices.shape, *flux_indices.shape)
    is_visible = fluxes.sum(1) > _MIN_COUPLED_SNR * np.sqrt(np.einsum("ncbdb->nb", blocks))
    is_coupled = np.repeat(is_visible[:, None] & is_selected, len(flux_indices), axis=1)
    is_coupled[:, host_count:] &= batch.reshape_values(assessment.has_agn).any(1, keepdims=True)
    weights, precision = apply_spectral_priors(
        fluxes, flux_covariance, wavelengths, is_coupled, host_count
    )
    mode += (cross_covariance @ weights[..., None])[..., 0]
    covariance -= cross_covariance @ precision @ cross_covariance.swapaxes(1, 2)


def _compute_mismatch_errors(
    batch: TargetBatch, assessment: Assessment, fluxes: np.ndarray
) -> np.ndarray:
    """Return the (n, observations, components) flux that a PSF's unmodelled error may move to the
    host, given the (n, components, observations) `fluxes`."""
    host_count, fluxes = len(batch.layout.host_prefixes), fluxes.swapaxes(1, 2)
    errors = -_MISMATCH_FRACTION * fluxes * batch.reshape_values(assessment.has_psf_mismatch)
    errors[..., :host_count] = -errors[..., host_count:].sum(-1, keepdims=True) / host_count
    return errors


def _detect_wrong_psf_width(
    recipe: DefaultRecipe, batch: TargetBatch, assessment: Assessment, mode: np.ndarray
) -> np.ndarray:
    """Return (n, observations) whether the error in the PSF's width makes the fit unusable.

    A PSF that is too wide hides a host. One that is too narrow adds a host, so it does no harm if
    none is detected. Its size is tested at the best fit and at the posterior `mode`.
    """
    index = MODE_NAMES.index("size")
    best_size, size = (
        batch.reshape_values(values)[..., recipe.layout.mode_index + index]
        / batch.mode_priors[1, index]
        for values in (assessment.solution.values, mode)
    )
    is_too_wide = assessment.has_psf_mismatch.reshape(batch.shape) & (best_size < -_MAX_NARROWING)
    is_too_narrow = np.maximum(size, best_size) > 0.999 * MODE_BOUND
    return is_too_wide | (is_too_narrow & assessment.has_host.reshape(batch.shape))


def estimate_posterior(
    recipe: DefaultRecipe,
    batch: TargetBatch,
    assessment: Assessment,
    noise_scales: np.ndarray,
    values: np.ndarray,
) -> Posterior:
    """Return the posterior about the (n, observations, size) best fit `values`."""
    shape = len(values), *[batch.shape[1], len(assessment.indices)] * 2
    offset, covariance = linearise_extended_model(
        recipe, batch, values, noise_scales, assessment.indices
    )
    best = values[..., assessment.indices].reshape(len(values), -1)
    mode, reported = best + offset, best.copy()
    has_wrong_psf_width = np.zeros(batch.shape, bool)
    if recipe.fits_psf:
        has_wrong_psf_width = _detect_wrong_psf_width(recipe, batch, assessment, mode)
        offsets = np.array([batch.layout.offsets[p] for p in batch.layout.target_prefixes]) + FLUX
        flux_indices = offsets[:, None] + len(assessment.indices) * np.arange(batch.shape[1])
        # Without a detected host, the profile about which the model is linearised is arbitrary.
        is_corrected = batch.reshape_values(assessment.has_host).any(1, keepdims=True)
        is_corrected &= ~_find_constrained_sources(batch)[:, None, None]
        host_indices = flux_indices[: len(batch.layout.host_prefixes)].ravel()
        overshoot = _compute_overshoot(offset, best, host_indices) * is_corrected[:, 0]
        mode -= overshoot
        covariance += overshoot[:, None] * overshoot[..., None]
        if batch.shape[1] > 1:
            _couple_observations(batch, assessment, flux_indices, is_corrected, mode, covariance)
        fluxes = keep_positive(mode[:, flux_indices], best[:, flux_indices])
        reported[:, flux_indices] = np.where(is_corrected, fluxes, best[:, flux_indices])
        errors = _compute_mismatch_errors(batch, assessment, reported[:, flux_indices])
        rows = flux_indices.T[..., None]
        covariance[:, rows, rows.swapaxes(1, 2)] += errors[..., None] * errors[:, :, None]
    covariance += (mode - reported)[:, None] * (mode - reported)[..., None]
    values = values.copy()
    values[..., assessment.indices] = batch.reshape_values(reported)
    return Posterior(values, covariance.reshape(shape), has_wrong_psf_width)
