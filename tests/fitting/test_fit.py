import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.ndimage import uniform_filter

import hostlight
from hostlight.cli import main
from hostlight.fitting import composite, uncertainty
from hostlight.fitting.default_recipe import DefaultRecipe
from hostlight.fitting.detection import stars
from hostlight.fitting.flags import Flag
from hostlight.psf import error_modes

UNITS = {"zero_point": 27, "pixel_scale": 0.2}
DISC, BULGE = (3e4, 7, 1, 0.5, 30), (2e4, 3, 4, 0.8, 30)
RECIPES = ["default", "tian2025", "stark2018"]


def compute_magnitude(flux):
    return 27 - 2.5 * np.log10(flux)


def fit_scene(scene, **options):
    image, psf = scene
    return hostlight.fit(image, psf=psf, **UNITS, **options)[0]


@pytest.mark.parametrize("unit", [1, 1e-28, 1e20])
def test_fit_recovers_sersic_profile_in_any_flux_unit(simulate_image, unit):
    image, psf = simulate_image([(1e5, 6, 2.5, 0.6, -50)])
    row = fit_scene((unit * (image + 40), psf))
    assert row["mag"] == row["host_mag"] == pytest.approx(compute_magnitude(1e5 * unit), abs=0.01)
    actual = [row[name] for name in ("re_pix", "re", "n", "q", "pa")]
    np.testing.assert_allclose(actual, [6, 1.2, 2.5, 0.6, -50], rtol=0.015)
    np.testing.assert_allclose([row["x"], row["y"], row["sky"] / unit], [37.3, 36.8, 40], atol=0.1)
    assert (row["status"], row["flags"], row["rejected"]) == ("ok", 0, False)
    assert row["host_mag_lo2"] < row["host_mag_lo"] < row["host_mag"] < row["host_mag_hi"]


@pytest.mark.parametrize(
    "options", [{}, {"agn": True}, {"agn": True, "start": "network"}, {"recipe": "tian2025"}]
)
def test_fit_decomposes_disc_and_bulge(simulate_image, options):
    scene = simulate_image([DISC, BULGE, *[1e4] * ("agn" in options)], side=95, noise=0.3)
    row = fit_scene(scene, model="bulge-disc", **options)
    assert row["bt"] == pytest.approx(0.4, abs=0.06)
    assert row["disc_re_pix"] == pytest.approx(7, rel=0.05)
    # The bulge is smaller than the PSF, so a point source leaves a standard error of 0.05 mag.
    tolerance = 0.1 if "agn" in options else 0.05
    assert row["host_mag"] == pytest.approx(compute_magnitude(5e4), abs=tolerance)
    assert row["re"] / 0.2 == pytest.approx(5.62, rel=0.06)  # From scipy's gammainc and brentq.
    assert row["agn_detected"] == ("agn" in options)
    assert not row["rejected"]


@pytest.mark.parametrize("recipe", ["default", "stark2018"])
def test_fit_separates_point_source_from_host(simulate_image, recipe):
    row = fit_scene(simulate_image([DISC, 2e4]), agn=True, recipe=recipe)
    assert row["agn_mag"] == pytest.approx(compute_magnitude(2e4), abs=0.03)
    assert row["agn_fraction"] == pytest.approx(0.4, abs=0.015)
    assert row["agn_detected"] and row["host_detected"]


@pytest.fixture
def exact_psf(monkeypatch):
    """Disable the PSF error terms, for images simulated with an exact PSF."""
    monkeypatch.setattr(error_modes, "PRIORS", dict.fromkeys(error_modes.PRIORS, (0, 1e-5)))
    monkeypatch.setattr(uncertainty, "_PSF_FLUX_ERROR", 1e-5)


@pytest.mark.parametrize(("full_errors", "max_coverage"), [(False, 0.78), (True, 0.95)])
def test_intervals_have_nominal_coverage(
    simulate_image, monkeypatch, exact_psf, full_errors, max_coverage
):
    # The sky is flat and the profile exact, so the model error terms increase the coverage.
    monkeypatch.setattr(DefaultRecipe, "full_errors", full_errors)
    monkeypatch.setattr(composite, "_PRIOR_ODDS", 1e-9)
    noiseless, psf = simulate_image([(8000, 5, 1.5, 0.6, 10)], noise=0)
    images = noiseless + np.random.default_rng(1).normal(size=(200, *noiseless.shape))
    table = hostlight.fit(images, psf=psf, sigma=np.ones(noiseless.shape), **UNITS)
    for name, expected in (("re", 1.0), ("q", 0.6), ("host_flux", 8000)):
        assert 0.58 < compute_coverage(table, name, expected) < max_coverage


@pytest.mark.parametrize(
    ("recipe", "distribution"), [("default", stats.t(4)), ("stark2018", stats.norm)]
)
def test_interval_widths_match_error_distribution(simulate_image, recipe, distribution):
    row = fit_scene(simulate_image([DISC, 2e4]), agn=True, recipe=recipe)
    widths = np.log([row[f"re_hi{level}"] / row[f"re_lo{level}"] for level in ("", "2", "3")])
    quantiles = distribution.ppf(stats.norm.cdf([1, 2, 3]))
    np.testing.assert_allclose(widths / widths[0], quantiles / quantiles[0], rtol=1e-3)


def compute_coverage(table, name, expected):
    return np.mean((table[f"{name}_lo"] < expected) & (expected < table[f"{name}_hi"]))


def test_intervals_include_correlated_noise(simulate_image, exact_psf):
    noiseless, psf = simulate_image([(8000, 5, 1.5, 0.6, 10)], noise=0)
    noise = 2 * uniform_filter(np.random.default_rng(1).normal(size=(150, 75, 75)), (1, 2, 2))
    table = hostlight.fit(noiseless + noise, psf=psf, sigma=np.ones(noiseless.shape), **UNITS)
    assert 0.55 < compute_coverage(table, "q", 0.6) < 0.8


def test_intervals_include_psf_error_without_agn(simulate_image):
    # A 2% PSF size error biases this compact galaxy's radius by 3%; the noise error is 0.1%.
    row = fit_scene(simulate_image([(2e6, 1.8, 1, 0.9, 0)], true_psf=lambda psf: psf.dilate(1.02)))
    assert row["re_lo2"] < 1.8 * 0.2 < row["re_hi2"] < 1.15 * 1.8 * 0.2


def test_intervals_include_bulge_index_error(simulate_image):
    row = fit_scene(
        simulate_image([DISC, (4e4, 3, 3.2, 0.8, 30), 1e4], noise=0.3), model="bulge-disc", agn=True
    )
    assert row["agn_flux_lo2"] < 1e4 < row["agn_flux_hi2"]
    assert row["bt_lo2"] < 4 / 7 < row["bt_hi2"]


def test_fit_matches_galfit_magnitudes_of_jwst_quasar(data):
    image, sigma, psf = (
        data / "jwst-quasar" / f"{name}.fits"
        for name in ("J2236_F356W_data_cutout", "J2236_F356W_noise", "PSF_F356W_top1")
    )
    for model in ("sersic", "bulge-disc"):
        (row,) = hostlight.fit(image, sigma=sigma, psf=psf, psf_error=0.015, model=model, agn=True)
        # GALFIT's fit with n = 1, which takes the star for the exact PSF.
        np.testing.assert_allclose([row["host_mag"], row["agn_mag"]], [23.04, 21.94], atol=0.05)


@pytest.mark.parametrize("model", ["sersic", "bulge-disc"])
@pytest.mark.parametrize("psf_error", ["wider", "narrower", "wings"])
def test_fit_detects_no_host_in_psf_error(simulate_image, model, psf_error):
    galsim = pytest.importorskip("galsim")
    transforms = {
        "wider": lambda psf: psf.dilate(1.03).shear(e1=0.01),
        "narrower": lambda psf: psf.dilate(0.97),
        "wings": lambda psf: psf + galsim.Moffat(1.5, scale_radius=12, flux=0.03, trunc=150),
    }
    row = fit_scene(
        simulate_image([3e5], side=95, true_psf=transforms[psf_error]), model=model, agn=True
    )
    assert not row["host_detected"]
    assert np.isnan([row["re"], row["q"], row["bt"]]).all()
    assert row["agn_mag"] == pytest.approx(compute_magnitude(3e5), abs=0.04)
    assert row["agn_flux_lo3"] < 3e5 < row["agn_flux_hi3"]


def test_fit_flags_psf_mismatch(simulate_image):
    row = fit_scene(simulate_image([3e5], true_psf=lambda psf: psf.dilate(1.12)), agn=True)
    assert row["flags"] & Flag.psf_mismatch
    assert not row["host_detected"]


def test_fit_detects_no_host_in_truncated_psf_wings(data):
    paths = sorted((data / "hsc-wide-fields").glob("*-i_psf.fits"))
    psfs, images = [fits.getdata(path) for path in paths], []
    radius = np.hypot(*(np.indices((95, 95)) - 47))
    for seed, psf in enumerate(psfs):
        star = np.pad(psf / psf.sum(), [((95 - size) // 2,) * 2 for size in psf.shape])
        wings = star[abs(radius - 12) < 1].mean() * (12 / radius.clip(min=1)) ** 3
        star = np.where(radius > 13, np.maximum(star, wings), star)
        images.append(2e5 * star + np.random.default_rng(seed).normal(size=star.shape))
    table = hostlight.fit(images, psf=psfs, agn=True, **UNITS)
    assert not table["host_detected"].any()
    np.testing.assert_allclose(table["agn_flux"], 2e5, rtol=0.04)


def test_fit_flags_overestimated_noise_map(simulate_image):
    correct_row, inflated_row = (
        fit_scene(simulate_image([DISC]), sigma=sigma) for sigma in (1, 10)
    )
    assert (correct_row["flags"], inflated_row["flags"] & Flag.noise_too_large) == (
        0,
        Flag.noise_too_large,
    )
    assert inflated_row["sky_rms"] == correct_row["sky_rms"] == pytest.approx(1, abs=0.15)


def test_fit_detects_no_agn_in_inactive_galaxy(simulate_image):
    row = fit_scene(simulate_image([DISC]), agn=True)
    assert row["host_detected"] and not row["agn_detected"]


def test_fit_excludes_neighbour_and_masked_pixels(simulate_image):
    image, psf = simulate_image([(2e4, 4, 1, 0.7, 0)])
    image += simulate_image([3e4], noise=0, offset=(19, 13))[0]
    image[30:33, 40:] = 1e4
    row = fit_scene((image, psf), mask=image == 1e4)
    np.testing.assert_allclose([row["host_flux"], row["re_pix"]], [2e4, 4], rtol=0.03)


def test_fit_enlarges_window_for_large_galaxy(simulate_image):
    row = fit_scene(simulate_image([(2e6, 25, 4, 0.7, 40)], side=321))
    assert row["region"] > 300
    np.testing.assert_allclose([row["host_flux"], row["re_pix"], row["n"]], [2e6, 25, 4], rtol=0.03)


def test_fit_does_not_assign_faint_disc_to_sky(simulate_image):
    """The nucleus sets a first window that lies wholly on the disc, as in Hubble's images."""
    disc, bulge = (1.6e4, 35, 1, 0.8, 30), (6e3, 4, 1, 0.8, 30)
    row = fit_scene(simulate_image([disc, bulge, 6e4], side=251), agn=True, model="bulge-disc")
    assert abs(row["sky"]) < 0.1
    assert row["host_mag"] == pytest.approx(compute_magnitude(2.2e4), abs=0.15)


def test_tian2025_rejection_limits_match_table_a1(simulate_image):
    image, psf = simulate_image([DISC])
    image += simulate_image([BULGE], noise=0, offset=(4.5, 0))[0]  # 0.84 arcseconds apart.
    sigma = np.full(image.shape, 1.8**-0.5)  # For a reduced chi-square of 1.8.
    rows = Table({"image": [image] * 3, "z": [0.1, 0.4, 1.0]})
    table = hostlight.fit(rows, psf=psf, sigma=sigma, recipe="tian2025", **UNITS)
    rejection_flags = Flag.high_chi2 | Flag.centres_apart
    assert (table["flags"] & rejection_flags).tolist() == [0, Flag.high_chi2, rejection_flags]
    assert table["rejected"].tolist() == [False, True, True]


def test_star_mask_excludes_target_and_galaxy(simulate_image):
    image = simulate_image([5000])[0] + simulate_image([2000], noise=0, offset=(20, 10))[0]
    mask = stars(
        image + simulate_image([(2000, 8, 1, 0.8, 0)], noise=0, offset=(-20, -15))[0], 3.6, 37, 37
    )
    assert [mask[47, 57], mask[37, 37], mask[22, 17]] == [True, False, False]


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_rejects_invalid_images(simulate_image, recipe):
    image, psf = simulate_image([DISC, BULGE], side=61)
    noise = simulate_image([], side=61)[0]
    hot_pixel, truncated = noise.copy(), image.copy()
    hot_pixel[30, 30], truncated[8:, :] = 1e30, np.nan
    invalid_images = [
        0 * image,
        np.nan * image,
        -image,
        noise,
        hot_pixel,
        truncated,
        image[:3, :3],
        image[30:31],
    ]
    table = hostlight.fit([*invalid_images, image], psf=psf, recipe=recipe, agn=True, **UNITS)
    assert table["rejected"][:-1].all()
    assert table["status"][-1] == "ok"
    assert "PSF" in hostlight.fit(image, recipe=recipe, **UNITS)["status"][0]


@given(seed=st.integers(0, 10**6), recipe=st.sampled_from(RECIPES), agn=st.booleans())
def test_fit_returns_row_for_random_image(simulate_image, seed, recipe, agn):
    rng = np.random.default_rng(seed)
    shape = rng.integers(5, 45, 2)
    image = rng.standard_t(rng.uniform(0.4, 3), shape) * 10 ** rng.uniform(-8, 8)
    image[rng.random(shape) < rng.random() ** 2] = np.nan
    sigma = np.nanmedian(abs(image)) * rng.lognormal(0, 3 * rng.random(), shape)
    row = fit_scene((image, simulate_image([], side=5)[1]), sigma=sigma, recipe=recipe, agn=agn)
    assert np.isfinite(row["chi2_reduced"]) or (row["status"] != "ok" and row["rejected"])


@pytest.mark.parametrize(
    "options", [{"model": "king"}, {"recipe": "tian2025", "model": "sersic"}, {"start": "guess"}]
)
def test_fit_rejects_invalid_options(options):
    with pytest.raises(hostlight.InputError, match=list(options.values())[-1]):
        hostlight.fit(np.ones((9, 9)), **options)


def test_fit_command_writes_catalogue_and_images(simulate_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, psf = simulate_image([DISC, 2e4])
    fits.writeto("quasar.fits", image + 5)
    fits.writeto("psf.fits", psf)
    command = "fit quasar.fits -o out.fits --psf psf.fits --agn --images blocks --hosts hosts"
    with pytest.raises(SystemExit) as exit_info:
        main(f"{command} --zero-point 27 --pixel-scale 0.2".split())
    assert exit_info.value.code == 0
    (row,) = Table.read("out.fits")
    with fits.open(row["fit_image"]) as planes:
        np.testing.assert_allclose(
            planes["MODEL"].data + planes["RESIDUAL"].data, image + 5, atol=1e-3
        )
        assert planes["RESIDUAL"].data.std() == pytest.approx(1, abs=0.05)
    host = simulate_image([DISC])[0] + 5
    assert abs(fits.getdata(row["host_image"]) - host).max() < 0.02 * image.max()
