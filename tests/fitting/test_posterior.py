"""The posterior fluxes: composite hosts, and the priors on the components' spectra."""

import numpy as np
import pytest
from scipy.optimize import minimize

import hostlight
from hostlight.fitting import spectra

UNITS = {"zero_point": 27, "pixel_scale": 0.168, "agn": True}
WAVELENGTHS = np.array([[0.48, 0.62, 0.77, 0.89, 0.98]])
POWER_LAWS = 100 * WAVELENGTHS[:, None] ** np.array([[2.8], [0.4]])


def update_fluxes(fluxes, errors):
    """Return the posterior fluxes and errors, given independent (1, 2, 5) measurements."""
    covariance, is_coupled = np.diag(errors.ravel() ** 2), np.ones(fluxes.shape, bool)
    weights, precision = spectra.apply_spectral_priors(
        fluxes, covariance[None], WAVELENGTHS, is_coupled, host_count=1
    )
    variances = (covariance - covariance @ precision[0] @ covariance).diagonal()
    return fluxes.ravel() + covariance @ weights[0], np.sqrt(variances)


def test_spectral_update_matches_direct_minimisation():
    errors = 0.15 * POWER_LAWS
    fluxes = POWER_LAWS + errors * np.random.default_rng(0).normal(size=errors.shape)

    def compute_objective(candidate):
        objective = np.square((candidate - fluxes.ravel()) / errors.ravel()).sum()
        priors = spectra._build_priors(WAVELENGTHS, 1, 1)
        for logarithms, (mean, kernel) in zip(np.log(candidate).reshape(2, 5), priors, strict=True):
            objective += (logarithms - mean[0]) @ np.linalg.solve(kernel[0], logarithms - mean[0])
        return objective

    expected = minimize(compute_objective, POWER_LAWS.ravel()).x
    np.testing.assert_allclose(update_fluxes(fluxes, errors)[0], expected, rtol=2e-3)


def test_spectral_prior_interpolates_unconstrained_band():
    fluxes, errors = POWER_LAWS.copy(), 0.01 * POWER_LAWS
    fluxes[0, 0, 2], errors[0, 0, 2] = 0, 3 * POWER_LAWS[0, 0, 2]
    updated, updated_errors = update_fluxes(fluxes, errors)
    assert updated[2] == pytest.approx(POWER_LAWS[0, 0, 2], rel=0.05)
    assert 0.04 < updated_errors[2] / updated[2] < 0.2


def test_spectral_prior_keeps_well_measured_outburst():
    fluxes = POWER_LAWS.copy()
    fluxes[0, 1, 3] *= 10
    np.testing.assert_allclose(update_fluxes(fluxes, 0.05 * fluxes)[0], fluxes.ravel(), rtol=0.02)


def test_bulge_is_not_counted_in_point_source(simulate_image):
    image, psf = simulate_image([(2e4, 8, 1, 0.7, 30), (2e4, 3, 4, 0.7, 30), 1e4])
    # A bound selects the least-squares fluxes.
    least_squares, posterior = (
        hostlight.fit(image, psf=psf, bound=bound, **UNITS)[0] for bound in ({"q": (0.1, 1)}, None)
    )
    assert abs(posterior["agn_flux"] - 1e4) < 0.5 * (least_squares["agn_flux"] - 1e4)
    assert posterior["agn_flux_lo"] < 1e4 < posterior["agn_flux_hi"]
    assert posterior["host_flux"] == pytest.approx(4e4, rel=0.06)
    assert posterior["mag"] == pytest.approx(posterior["host_mag"])


def test_faint_clump_is_counted_in_host(simulate_image):
    image, psf = simulate_image([(6e4, 8, 1, 0.8, 0)], side=95)
    image += simulate_image([4000], side=95, noise=0, offset=(0, 13))[0]
    (row,) = hostlight.fit(image, psf=psf, **UNITS | {"agn": False})
    assert row["companion_count"] == 0
    assert row["host_flux"] == pytest.approx(6.4e4, rel=0.04)


@pytest.mark.parametrize(
    ("disc", "bulge", "agn_flux"),
    [
        ((6200, 30, 1, 0.8, 0), (2900, 3.6, 1, 0.8, 0), 7700),
        ((17500, 27, 1, 0.8, 0), (9900, 3.2, 1, 0.8, 0), 13400),
    ],
)
def test_flux_correction_does_not_overshoot_for_large_host(simulate_image, disc, bulge, agn_flux):
    image, psf = simulate_image([disc, bulge, agn_flux], side=201)
    (row,) = hostlight.fit(image, psf=psf, **UNITS)
    assert row["host_flux"] == pytest.approx(disc[0] + bulge[0], rel=0.25)


def test_bulge_disc_intervals_allow_for_pseudobulge(simulate_image):
    host_flux, images = 20_000, []
    for seed, bulge_radius in enumerate(np.linspace(3, 8, 12)):
        disc, bulge = (0.7 * host_flux, 18, 1, 0.7, 30), (0.3 * host_flux, bulge_radius, 2, 0.8, 30)
        image, psf = simulate_image([disc, bulge, host_flux], side=151, seed=seed)
        images.append(image)
    table = hostlight.fit(
        images, psf=psf, model="bulge-disc", agn=True, zero_point=27, pixel_scale=0.03
    )
    expected = 27 - 2.5 * np.log10(host_flux)
    for name in ("host_mag", "agn_mag"):
        is_covered = (table[f"{name}_lo"] < expected) & (expected < table[f"{name}_hi"])
        assert is_covered.sum() >= 10
