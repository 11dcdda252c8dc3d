"""The errors of an inferred distribution that a larger sample does not reduce.

Hosts unlike the model's, and the network's own approximations, give every source's likelihood a
similar error. Its effect on an estimate is proportional to that estimate's *variance ratio*: its
statistical variance over that which exact measurements of the same sources would leave.
"""

from collections.abc import Sequence

import numpy as np

from hostlight.population.distributions import Axis
from hostlight.population.hierarchical import sum_other_axes

_MEAN_ERRORS, _WIDTH_ERROR = (0.03, 0.06, 0.06), 0.06
"""At a variance ratio of 1, the rms errors of the means of B/T, log R_e and log contrast, and of
any standard deviation, in units of the distribution's standard deviation."""
_NO_PSF_FACTOR = 2.5
"""Multiplies the means' errors without a PSF, whose shape differs from the prior's in all alike."""
_MAX_MEAN_ERROR, _MAX_WIDTH_ERROR = 0.7, 0.25
_MAX_DEVIATIONS = 2.5  # Keeps a tilt from inflating a distant tail.
_DEGENERATE_BT_RANGES = ((0.0, 0.3), (0.7, 1.0))
"""Within these, a change in the major component's profile mimics the minor component."""


def compute_tilt_factors(
    axis: Axis, fractions: np.ndarray, mean_shifts: np.ndarray, width_changes: np.ndarray
) -> np.ndarray:
    """Return factors for the (samples, bins) `fractions` that change their means and widths.

    Both changes are in units of a histogram's standard deviation, and hold to first order.
    """
    mean, variance = axis.compute_moments(fractions)
    deviations = (axis.centres - mean[:, None]) / np.sqrt(variance)[:, None]
    scores = deviations.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    squares = scores**2 - (fractions * scores**2).sum(1, keepdims=True)
    squares -= scores * (fractions * squares * scores).sum(1, keepdims=True)  # Keeps the mean.
    sensitivity = (fractions * squares * deviations**2).sum(1).clip(min=0.4) / 2
    return np.exp(mean_shifts[:, None] * scores + (width_changes / sensitivity)[:, None] * squares)


def _mix_degenerate_bins(
    axis: Axis, probabilities: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Redistribute a random part of each sample's probability within each degenerate range."""
    mixed = probabilities.copy()
    for low, high in _DEGENERATE_BT_RANGES:
        is_inside = (low < axis.centres) & (axis.centres < high)
        block = probabilities[:, is_inside]
        shares = rng.dirichlet(np.ones(block.shape[1]), len(block))[:, :, None, None]
        weights = rng.uniform(size=(len(block), 1, 1, 1))
        mixed[:, is_inside] += weights * (shares * block.sum(1, keepdims=True) - block)
    return mixed


def add_systematic_errors(
    axes: Sequence[Axis], probabilities: np.ndarray, no_psf: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Perturb each posterior draw of the (samples, B/T, R_e, contrast) `probabilities`.

    `no_psf` has one element for each source: whether it was measured without a PSF.
    """
    mean_scale = 1 + (_NO_PSF_FACTOR - 1) * no_psf.mean()
    perturbed = probabilities.astype(float)
    for index, (axis, mean_error) in enumerate(zip(axes, _MEAN_ERRORS, strict=True), start=1):
        fractions = sum_other_axes(probabilities, [0, index])
        mean, variance = axis.compute_moments(fractions)
        statistical_variances = np.array([mean.var(), 2 * np.sqrt(variance).var()])
        ratios = (len(no_psf) * statistical_variances / variance.mean()).clip(min=1)
        errors = np.minimum(
            ratios * (mean_scale * mean_error, _WIDTH_ERROR), (_MAX_MEAN_ERROR, _MAX_WIDTH_ERROR)
        )
        changes = rng.normal(0, errors, (len(mean), 2)).T
        factors = compute_tilt_factors(axis, fractions, *changes)
        perturbed *= np.expand_dims(factors, tuple({1, 2, 3} - {index}))
    perturbed /= perturbed.sum((1, 2, 3), keepdims=True)
    return _mix_degenerate_bins(axes[0], perturbed, rng)
