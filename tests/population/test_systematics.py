"""The systematic errors that are added to an inferred distribution."""

import numpy as np
import pytest
from scipy import stats

from hostlight.population.distributions import Axis, BinDistribution
from hostlight.population.systematics import add_systematic_errors, compute_tilt_factors

AXIS = Axis("x", "x", np.linspace(0, 1, 41))


@pytest.mark.parametrize("shape", [(12, 12), (1, 1), (3, 8)])
@pytest.mark.parametrize(("mean_shift", "width_change"), [(0.05, 0), (0, 0.03), (0, -0.03)])
def test_tilt_changes_mean_and_width(shape, mean_shift, width_change):
    distribution = stats.beta(*shape)
    fractions = np.diff(distribution.cdf(AXIS.edges))[None]
    changes = np.array([[mean_shift], [width_change]])
    tilted = fractions * compute_tilt_factors(AXIS, fractions, *changes)
    mean, variance = AXIS.compute_moments(tilted / tilted.sum())
    assert (mean[0] - distribution.mean()) / distribution.std() == pytest.approx(
        mean_shift, abs=0.01
    )
    if not mean_shift:
        assert variance[0] ** 0.5 / distribution.std() - 1 == pytest.approx(width_change, abs=0.01)


def perturb_normal_samples(source_count, variance_ratio, no_psf=False):
    """Return the perturbed marginals of histograms of width 0.1 whose means scatter."""
    rng = np.random.default_rng(0)
    means = rng.normal(0.5, 0.1 * np.sqrt(variance_ratio / source_count), (400, 1))
    fractions = np.diff(stats.norm.cdf(AXIS.edges, means, 0.1))
    bt_axis = Axis("bt", "B/T", np.array([0, 0.1, 0.3, 0.7, 0.9, 1]))
    flat_axis = Axis("y", "y", np.arange(3.0))
    probabilities = np.einsum("i,sj,k->sijk", [0.0, 0.4, 0.2, 0.0, 0.4], fractions, [0.5, 0.5])
    axes, flags = [bt_axis, AXIS, flat_axis], np.full(source_count, no_psf)
    perturbed = add_systematic_errors(axes, probabilities, flags, rng)
    return BinDistribution(source_count, perturbed, []).fractions


@pytest.mark.parametrize("variance_ratio", [1, 3])
def test_error_of_large_sample_is_proportional_to_variance_ratio(variance_ratio):
    means = perturb_normal_samples(10**6, variance_ratio)[1] @ AXIS.centres
    assert means.std() == pytest.approx(0.06 * 0.1 * variance_ratio, rel=0.2)


def test_error_is_larger_without_psf():
    errors = [
        (perturb_normal_samples(10**6, 1, no_psf)[1] @ AXIS.centres).std()
        for no_psf in (False, True)
    ]
    assert errors[1] / errors[0] == pytest.approx(2.5, rel=0.1)


def test_nearly_pure_discs_and_bulges_are_mixed_with_pure_ones():
    fractions = perturb_normal_samples(10**6, 1)[0]
    for start in (0, 3):
        assert np.quantile(fractions[:, start], 0.84) > 0.15
        assert np.median(fractions[:, start : start + 2].sum(1)) == pytest.approx(0.4, abs=0.02)
