"""Brighter neighbours must not be detected as the target or bias its flux."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import hostlight
from hostlight.fitting.flags import Flag
from hostlight.fitting.isophotes import fit_isophotes

UNITS = {"zero_point": 27, "pixel_scale": 0.2}
TARGET = [(3000, 4, 1, 0.7, 20), 2000]


def simulate_pair(simulate_image, neighbour, distance):
    image, psf = simulate_image(TARGET, side=95, offset=(0, 0))
    offset = (0.8 * distance, 0.6 * distance)
    return image + simulate_image([neighbour], side=95, noise=0, offset=offset)[0], psf


@pytest.mark.parametrize(
    ("neighbour", "distance"),
    [
        (5e5, 20),
        (5e6, 30),
        ((5e5, 8, 1, 0.8, 0), 30),
        ((5e4, 8, 4, 0.6, 70), 30),
        ((5e5, 8, 4, 0.8, 0), 40),
    ],
)
def test_fit_recovers_target_near_bright_neighbour(simulate_image, neighbour, distance):
    image, psf = simulate_pair(simulate_image, neighbour, distance)
    (row,) = hostlight.fit(image, psf=psf, agn=True, **UNITS)
    np.testing.assert_allclose([row["x"], row["y"]], 47, atol=0.3)
    np.testing.assert_allclose([row["host_flux"], row["agn_flux"]], [3000, 2000], rtol=0.15)
    assert row["host_flux_lo2"] < 3000 < row["host_flux_hi2"]
    assert row["flags"] & Flag.bright_neighbour


def test_model_image_includes_neighbour_model(simulate_image, tmp_path):
    image, psf = simulate_pair(simulate_image, (5e5, 8, 4, 0.8, 0), 40)
    (row,) = hostlight.fit(image, psf=psf, agn=True, images=tmp_path, **UNITS)
    assert abs(fits.getdata(row["fit_image"], "RESIDUAL")[37:58, 37:58].mean()) < 0.2


def test_fit_recovers_off_centre_galaxy(simulate_image):
    image, psf = simulate_image([(3e5, 10, 1, 0.7, 30)], side=95, offset=(11, -7))
    image += simulate_image([600], side=95, noise=0, offset=(0, 0))[0]  # A clump in its disc.
    (row,) = hostlight.fit(image, psf=psf, **UNITS)
    assert row["host_flux"] == pytest.approx(3e5, rel=0.02)
    assert row["flags"] & (Flag.off_centre | Flag.bright_neighbour) == Flag.off_centre


def test_fit_ignores_distant_star(simulate_image):
    isolated, psf = simulate_image(TARGET, side=95, offset=(0, 0))
    table = hostlight.fit(
        [isolated, simulate_pair(simulate_image, 2e4, 50)[0]], psf=psf, agn=True, **UNITS
    )
    assert table["host_flux"][1] == pytest.approx(table["host_flux"][0], rel=0.01)
    assert not table["flags"].any()


def test_fit_rejects_coordinates_blended_with_other_source(simulate_image):
    image, psf = simulate_pair(simulate_image, (5e6, 8, 4, 0.8, 0), 20)
    header = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150, "CRVAL2": 2})
    header.update(CRPIX1=48, CRPIX2=48, CD1_1=-0.2 / 3600, CD2_2=0.2 / 3600)
    (row,) = hostlight.fit(fits.PrimaryHDU(image, header), ra=150, dec=2, psf=psf, zero_point=27)
    assert "another source, 20 pixels away" in row["status"]
    assert row["rejected"] and np.isnan(row["host_mag"])


def test_fit_isophotes_recovers_truncated_ellipse():
    y, x = np.indices((60, 80), np.float32).reshape(2, -1)
    angle = np.radians(30)
    major = (x - 70.4) * np.cos(angle) + (y - 20.3) * np.sin(angle)
    minor = (y - 20.3) * np.cos(angle) - (x - 70.4) * np.sin(angle)
    intensity = 300 * np.exp(-np.hypot(major, minor / 0.5) / 5)
    profile = fit_isophotes(np.array([70, 20, 0, 0]), x, y, intensity + 7)
    for _ in range(6):
        profile = profile.refine_ellipse(x, y, intensity + 7)
    ellipticity = (1 - 0.5**2) / (1 + 0.5**2)
    expected = [70.4, 20.3, -ellipticity * np.cos(2 * angle), -ellipticity * np.sin(2 * angle)]
    np.testing.assert_allclose(profile.ellipse, expected, atol=0.03)
    np.testing.assert_allclose(
        profile(x, y)[intensity < 150], intensity[intensity < 150], rtol=0.05, atol=0.1
    )


@pytest.mark.parametrize("clump_flux", [3000, 8000])
def test_fit_does_not_subtract_clumpy_host_as_neighbour(simulate_image, clump_flux):
    image, psf = simulate_image([(1e5, 20, 1, 0.7, 30), 1000], side=161, offset=(0, 0))
    image += simulate_image([clump_flux], side=161, noise=0, offset=(9, 0))[0]
    (row,) = hostlight.fit(image, psf=psf, agn=True, **UNITS)
    assert row["host_flux"] == pytest.approx(1e5, rel=0.1)


@pytest.mark.parametrize(
    ("distance", "ratio", "is_accepted"), [(18, 3, True), (12, 3, True), (12, 6, False)]
)
def test_fit_recovers_or_rejects_close_pair(simulate_image, distance, ratio, is_accepted):
    image, psf = simulate_image([(2e4, 6, 2, 1, 0), 3000], side=121, offset=(0, 0))
    image += simulate_image([(2e4 * ratio, 6, 2, 1, 0)], side=121, noise=0, offset=(distance, 0))[0]
    (row,) = hostlight.fit(image, psf=psf, agn=True, **UNITS)
    assert row["rejected"] != is_accepted
    assert not is_accepted or row["host_flux"] == pytest.approx(2e4, rel=0.15)


def read_source_rows(directory, catalogue_name, source_id):
    rows = Table.read(directory / catalogue_name)
    rows = rows[rows["source_id"] == source_id]
    for name in {"image", "psf", "sigma"} & set(rows.colnames):
        rows[name] = [str(directory / path) for path in rows[name]]
    return rows


def test_fit_does_not_divide_asymmetric_host_into_companions(data):
    rows = read_source_rows(data / "hst-agn", "catalog.csv", "LID360")
    results = hostlight.fit(rows, agn=True, group_by="source_id")
    (row,) = results[results["band"] == "F140W"]
    assert row["companion_count"] == 1
    assert row["host_mag"] == pytest.approx(21.46, abs=0.35)  # Ding et al. (2020).


def test_fit_matches_galfit_beside_close_companions(data):
    rows = read_source_rows(data / "hsc-cosmos-agn", "catalog_grizy.csv", 54)
    (row,) = hostlight.fit(rows[rows["band"] == "i"], agn=True)
    # GALFIT 3.0.5, Sérsic + point source with both companions masked by hand: 22.60 and 20.22.
    assert row["companion_count"] == 2 and not row["rejected"]
    assert row["host_mag"] == pytest.approx(22.60, abs=0.25)
    assert row["agn_mag"] == pytest.approx(20.22, abs=0.03)


def test_fit_tolerates_astrometric_offsets_in_hst_images(data):
    directory = data / "hsc-cosmos-agn"
    rows = Table.read(directory / "catalog.csv")[:8]
    object_ids = [Path(image).name.split("-")[0] for image in rows["image"]]
    targets = rows["ra", "dec"]
    targets["image"] = [str(directory / "hst" / f"{n}-hst_cut_cosmos.fits") for n in object_ids]
    targets["psf"] = [str(directory / "hst-psfs" / f"{n}-psf-HST-COSMOS.fits") for n in object_ids]
    assert set(hostlight.fit(targets, agn=True, zero_point=25.94)["status"]) == {"ok"}
