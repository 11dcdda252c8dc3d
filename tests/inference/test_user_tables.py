"""Users' tables, units and directories, and the files that a run must not overwrite."""

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.nddata import CCDData, StdDevUncertainty
from astropy.table import Table
from astropy.wcs import WCS

import hostlight
from hostlight.cli import main
from hostlight.errors import InputError
from hostlight.io.sources import read_sources

HEADER = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150, "CRVAL2": 2})
HEADER.update(CRPIX1=48, CRPIX2=48, CD1_1=-0.168 / 3600, CD2_2=0.168 / 3600, MAGZERO=27.0)


@pytest.fixture
def image_paths(scenes, tmp_path):
    """Three cutouts of increasing host flux."""
    paths = [str(tmp_path / f"g{index}.fits") for index in range(3)]
    for index, path in enumerate(paths):
        fits.writeto(path, scenes.render_image(index, host=21 - index), HEADER)
    return paths


def test_sorting_result_does_not_mutate_input_table(image_paths, measure_scenes):
    input_table = Table({"object_id": [1, 2, 3], "image": image_paths, "z": [0.1, 0.2, 0.3]})
    original, result = input_table.copy(), measure_scenes(input_table)
    result.sort("host_mag")
    assert list(result["object_id"]) == [3, 2, 1]
    assert all(input_table == original)


@pytest.mark.parametrize("position_format", ["SkyCoord", "saved", "raMean"])
def test_read_sources_accepts_position_formats(image_paths, tmp_path, position_format):
    expected_coords = WCS(HEADER).pixel_to_world([30, 60], [40, 50])
    table = Table({"image": image_paths[:1] * 2})
    if position_format == "SkyCoord":
        table["coord"] = expected_coords.galactic
    elif position_format == "saved":
        table["coord"] = expected_coords
        table.write(table := tmp_path / "in.ecsv")
    else:
        table["raStack"], table["decStack"] = 0.0, 0.0
        table["raMean"], table["decMean"] = expected_coords.ra.deg, expected_coords.dec.deg
    actual_coords = SkyCoord(
        [(source.ra, source.dec) for source in read_sources(table)], unit="deg"
    )
    assert actual_coords.separation(expected_coords).arcsec.max() < 1e-3


@pytest.mark.parametrize("names", [("optRA", "optDec"), ("posx", "posy")])
def test_measure_fails_rows_with_unrecognised_position_columns(image_paths, measure_scenes, names):
    table = Table({"image": image_paths[:1] * 2, names[0]: [1.0, 2.0], names[1]: [3.0, 4.0]})
    assert all(f"differ in {names[0]}" in status for status in measure_scenes(table)["status"])


def test_measure_rejects_position_without_wcs(scenes, measure_scenes):
    with pytest.raises(InputError, match="no WCS"):
        measure_scenes(scenes.render_image(), ra=150.0, dec=2.0)


def test_measure_ignores_z_band_magnitude_as_redshift(image_paths, measure_scenes):
    table = Table({"image": image_paths[:1], "z": [19.1]})
    assert "re_kpc" not in measure_scenes(table).colnames
    table["Redshift"] = 0.345
    for row in (measure_scenes(table)[0], measure_scenes(image_paths[0], z=0.345)[0]):
        assert row["re_kpc"] / row["re"] == pytest.approx(4.895, rel=2e-3)  # FlatLambdaCDM(70, 0.3)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Z_SPEC": 0.3}, 0.3),
        ({"z": 19.1, "photoz_best": 0.3}, 0.3),
        ({"z_phot": 0.4, "redshift": 0.3}, 0.3),
        ({"z": 99}, None),
        ({"z_spec": 0.3, "z_phot": 0.4}, None),
    ],
)
def test_read_sources_selects_redshift_column(columns, expected, caplog):
    (source,) = read_sources(Table(rows=[{"image": "a.fits"} | columns]))
    assert source.z == expected
    assert ("z_spec and z_phot could both be z" in caplog.text) == ("z_spec" in columns)


def test_read_sources_converts_noise_to_image_unit(scenes):
    image, sigma = scenes.render_image() * u.nJy, np.full((95, 95), 6e-5) * u.uJy
    cases = [
        ([image], {"sigma": sigma}),
        (image, {"sigma": [sigma]}),
        ([image.to(u.Jy), image], {"sigma": sigma}),
        (CCDData(image, uncertainty=StdDevUncertainty(sigma)), {}),
    ]
    for inputs, options in cases:
        source = read_sources(inputs, **options)[-1]
        assert source.sigma.mean() == pytest.approx(0.06)


def test_read_sources_converts_flux_density_zero_point(scenes):
    source = read_sources(scenes.render_image(), zero_point=1 * u.nJy)[0]
    assert source.zero_point == pytest.approx(31.4)


@pytest.mark.parametrize(
    ("first_unit", "second_unit", "unit", "values"),
    [
        (u.mJy, u.Jy, u.mJy, [1, 1000]),
        (u.ABmag, u.mag("nJy"), u.ABmag, [1, 32.4]),
        (u.nJy, u.ct, None, [1, 1]),
    ],
)
def test_read_sources_unifies_units_across_catalogues(
    image_paths, tmp_path, first_unit, second_unit, unit, values
):
    paths = [tmp_path / "a.ecsv", tmp_path / "b.ecsv"]
    for path, input_unit in zip(paths, (first_unit, second_unit), strict=True):
        Table({"image": image_paths[:1], "radio": [1.0]}, units={"radio": input_unit}).write(path)
    column = read_sources(paths).table["radio"]
    assert (column.unit, list(column)) == (unit, pytest.approx(values))


def test_read_sources_accepts_mixed_position_formats(image_paths, tmp_path):
    paths = [tmp_path / "a.ecsv", tmp_path / "b.ecsv"]
    for path, ra, unit in zip(paths, (150.0, "10:00:00"), ("deg", "hourangle"), strict=True):
        Table({"image": image_paths[:1], "ra": [ra], "dec": [2.0]}, units={"ra": unit}).write(path)
    assert [source.ra for source in read_sources(paths)] == [150, 150]


def test_read_sources_accepts_path_columns(image_paths):
    pandas = pytest.importorskip("pandas")
    for column in (
        pandas.Series(image_paths),
        np.array(image_paths),
        Table({"a": image_paths})["a"],
    ):
        sources = read_sources(column, mask=column)
        assert [(str(source.image), str(source.mask)) for source in sources] == list(
            zip(image_paths, image_paths, strict=True)
        )


def test_measure_stacks_star_list_for_single_object(scenes, measure_scenes):
    stars = [scenes.render_psf(fwhm) for fwhm in (0.64, 0.65, 0.66)]
    list_row, cube_row = (
        measure_scenes(scenes.render_image(), psf=psf)[0] for psf in (stars, np.array(stars))
    )
    assert list_row["host_mag"] == cube_row["host_mag"]


def test_read_sources_keeps_aliased_ids_as_text(image_paths, tmp_path):
    (tmp_path / "in.csv").write_text("objID,image\n1.10,g0.fits\n1.1,g1.fits\n3e2,g2.fits\n")
    assert list(read_sources(tmp_path / "in.csv").table["object_id"]) == ["1.10", "1.1", "3e2"]


def test_read_sources_uses_psf_directory_or_warns(image_paths, scenes, tmp_path, caplog):
    (tmp_path / "psfs").mkdir()
    fits.writeto(path := tmp_path / "psfs" / "psf.fits", scenes.render_psf())
    assert [source.psf for source in read_sources(tmp_path)] == [path] * 3
    path.rename(path.with_name("other_psf.fits"))
    assert read_sources(tmp_path)[0].psf is None
    assert "not used" in caplog.text


def test_measure_refuses_to_overwrite_directory_catalogue(image_paths, tmp_path, measure_scenes):
    (tmp_path / "catalog.csv").write_text("object_id,z\ng0,0.5\n")
    with pytest.raises(InputError, match="is an input"):
        measure_scenes(tmp_path, tmp_path / "catalog.csv")


def test_commands_refuse_to_overwrite_images_of_other_command(
    image_paths, scenes, tmp_path, measure_scenes
):
    catalogue = hostlight.simulate("compact", tmp_path / "sim", count=2)
    with pytest.raises(InputError, match="hostlight simulate"):
        measure_scenes(catalogue, hosts=tmp_path / "sim" / "hosts")
    measure_scenes(image_paths, hosts=tmp_path / "hosts")
    with pytest.raises(InputError, match="hostlight measure"):
        hostlight.fit(image_paths, psf=scenes.render_psf(), hosts=tmp_path / "hosts")


def test_read_sources_lists_simulated_cutouts(image_paths, tmp_path):
    hostlight.simulate("compact", tmp_path / "sim", count=1)
    (tmp_path / "sim" / "cutouts" / "1.fits").rename(tmp_path / "1.fits")
    assert len(read_sources(tmp_path)) == 4


def test_measure_without_results_keeps_existing_output(image_paths, tmp_path, capsys):
    catalogue, output = tmp_path / "in.csv", tmp_path / "out.csv"
    for name, exit_code, is_unchanged in (
        ("missing", 2, False),
        ("g0", 0, False),
        ("missing", 2, True),
    ):
        original = output.read_bytes() if output.exists() else b""
        catalogue.write_text(f"image\n{name}.fits\n")
        with pytest.raises(SystemExit) as exit_info:
            main(["measure", str(catalogue), "-o", str(output)])
        assert exit_info.value.code == exit_code
        assert (output.read_bytes() == original) == is_unchanged
        assert ("Wrote" not in capsys.readouterr().err) == is_unchanged
    assert not (tmp_path / "out.csv.partial").exists()
