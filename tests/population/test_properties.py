"""`derive_properties` against error propagation by hand, speclite's photometry and astropy."""

import numpy as np
import pytest
from astropy import units
from astropy.cosmology import FlatLambdaCDM, Planck18
from astropy.io import fits
from astropy.table import Table

import hostlight
from hostlight import InputError, cli
from hostlight.io.tables.catalogues import read_catalogue, write_catalogue

kcorrect = pytest.importorskip("kcorrect")
speclite_filters = pytest.importorskip("speclite.filters")

COSMOLOGY = FlatLambdaCDM(70, 0.3)
HSC_FILTERS = [f"hsc2017-{band}" for band in "grizy"]


def build_rows(magnitudes, error=0.05, bands="grizy", **columns):
    magnitudes = np.array(magnitudes, float)
    table = Table({"source_id": [7] * len(magnitudes), "band": list(bands)})
    for name, offset in (("", 0), ("_lo", -error), ("_hi", error)):
        table[f"host_mag{name}"] = magnitudes + offset
    for name, values in columns.items():
        table[name] = values
    return table


def compute_template_magnitudes(filters, z, mass):
    """Return the AB magnitudes of a mix of kcorrect's templates, through speclite."""
    with fits.open(f"{kcorrect.KCORRECT_DIR}/data/templates/kcorrect-default-v4.fits") as hdus:
        wavelength, fluxes = (np.squeeze(hdus["FLUX"].data[name]) for name in ("wave", "flux"))
        spectrum = mass * np.array([0.3, 0, 0.2, 0.5, 0]) / hdus["MREMAIN"].data @ fluxes
    modulus = COSMOLOGY.distmod(z).value if z else 0
    arguments = spectrum / (1 + z), np.float64(wavelength) * (1 + z)
    curves = map(speclite_filters.load_filter, filters)
    return np.array([curve.get_ab_magnitude(*arguments) for curve in curves]) + modulus


def test_independent_errors_add_in_quadrature_and_bands_sort_by_wavelength():
    table = build_rows([20, 22, 21], np.array([0.3, 0.4, 0.1]), bands="igr")
    (row,) = hostlight.derive_properties(table, colours=["g-i"])
    assert [row[f"host_mag_{band}"] for band in "gri"] == [22, 21, 20]
    assert row["host_colour_g_r"] == pytest.approx(1, abs=0.02)
    assert row["host_colour_g_i_hi"] == pytest.approx(2 + 0.5, abs=0.02)
    assert row["host_colour_r_i_lo2"] == pytest.approx(1 - 2 * np.hypot(0.3, 0.1), abs=0.03)


@pytest.mark.parametrize("name", [None, "hosts.fits", "hosts.fits.gz", "hosts.parquet"])
def test_joint_draws_keep_their_correlation(tmp_path, name, monkeypatch):
    monkeypatch.setattr("hostlight.population.result_table._BLOCK_BYTES", 1)
    rng = np.random.default_rng(0)
    draws = np.array([[22], [21]]) + rng.normal(0, 0.5, 1000) + rng.normal(0, 0.03, (2, 1000))
    table = build_rows([22, 21], 0.5, "gr", host_mag_draws=draws, note="é")
    if name:
        write_catalogue(table, tmp_path / name.removesuffix(".gz"))
        if name.endswith(".gz"):
            fits.open(tmp_path / "hosts.fits").writeto(tmp_path / name)
    (row,) = hostlight.derive_properties(tmp_path / name if name else table)
    expected = np.percentile(draws[0] - draws[1], [15.865, 84.135])
    assert [row["host_colour_g_r_lo"], row["host_colour_g_r_hi"]] == pytest.approx(
        expected, abs=1e-4
    )
    assert row["note"] == "é"


@pytest.mark.parametrize("z", [0.1, 0.73])
def test_mass_and_rest_magnitudes_of_template_galaxy_are_recovered(z):
    table = build_rows(compute_template_magnitudes(HSC_FILTERS, z, 10**10.5), 0.01, z=z)
    (row,) = hostlight.derive_properties(table, survey="HSC")
    assert row["log_stellar_mass"] == pytest.approx(10.5, abs=0.08)
    assert 0.2 < row["log_stellar_mass_hi"] - row["log_stellar_mass"] < 0.25
    g, r = compute_template_magnitudes(["sdss2010-g", "sdss2010-r"], 0, 10**10.5)
    assert row["host_abs_mag_g"] == pytest.approx(g, abs=0.05)
    assert row["host_rest_colour_g_r"] == pytest.approx(g - r, abs=0.06)


def test_single_space_band_gives_mass_with_wider_interval():
    magnitudes = compute_template_magnitudes(["twomass-J"], 1.5, 1e11)
    (row,) = hostlight.derive_properties(build_rows(magnitudes, bands=["F125W"], z=1.5))
    assert row["log_stellar_mass_lo"] < 11 < row["log_stellar_mass_hi"]
    assert row["log_stellar_mass_hi"] - row["log_stellar_mass"] > 0.3


def test_undetected_host_gets_only_an_upper_limit():
    limits = compute_template_magnitudes(HSC_FILTERS, 0.5, 1e10)
    table = build_rows(limits + 3, 1.5, z=0.5, host_detected=False, host_mag_lo2=limits)
    (row,) = hostlight.derive_properties(table, survey="hsc")
    assert not row["host_detected"] and np.isnan(row["log_stellar_mass"])
    assert 10 < row["log_stellar_mass_hi2"] < 10.7


def test_agn_luminosity_matches_power_law_and_astropy_cosmology():
    z, curves = 0.6, speclite_filters.load_filters(*HSC_FILTERS)
    pivot = 5100 * (1 + z) * units.AA
    magnitudes = 20 - 2.5 * np.log10((curves.effective_wavelengths / pivot).value ** 0.8)
    table = build_rows([22] * 5, z=z, agn_mag=magnitudes, agn_mag_lo=magnitudes - 0.01)
    table["agn_mag_hi"] = magnitudes + 0.01
    (row,) = hostlight.derive_properties(table, survey="hsc", hubble=Planck18)
    flux = (20 * units.ABmag).to("erg / (s cm2 Hz)") * pivot.to("Hz", units.spectral())
    expected = (4 * np.pi * Planck18.luminosity_distance(z) ** 2 * flux).to_value("erg / s")
    assert row["log_agn_l5100"] == pytest.approx(np.log10(expected), abs=0.015)


def test_ebv_corrects_magnitudes_and_colours(tmp_path):
    np.savetxt(tmp_path / "v.txt", [[5400, 0], [5450, 1], [5550, 1], [5600, 0]])
    table = build_rows([21, 20], bands="BV", ebv=0.1, filter=["bessell_B", "v.txt"])
    table.write(tmp_path / "hosts.csv")
    (row,) = hostlight.derive_properties(tmp_path / "hosts.csv")
    assert row["host_mag_V"] == pytest.approx(20 - 0.31, abs=0.01)
    assert row["host_colour_B_V"] == pytest.approx(0.9, abs=0.015)


def test_failed_band_and_failed_source_keep_the_others():
    table = build_rows([22, np.nan, 20, np.nan], bands="grig", z=0.4)
    table["source_id"], table["status"] = [1, 1, 1, 2], ["ok", "no file", "ok", "no file"]
    first, second = hostlight.derive_properties(table, survey="hsc")
    assert first["host_colour_g_i"] == pytest.approx(2, abs=0.01) and first["log_stellar_mass"] > 9
    assert second["status"] == "no file" and np.isnan(second["log_stellar_mass"])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"z": 0.5}, {}, "--survey"),
        ({"z": [0.5, 0.7]}, {"survey": "hsc"}, "z from 0.5 to 0.7"),
        ({"ebv": -1.0}, {"survey": "hsc"}, "ebv is -1"),
        ({"filter": "unknown"}, {}, "filter is 'unknown'"),
        ({"band": ["g", "xyz"]}, {}, "wavelength column"),
        ({}, {"group_by": "name"}, "--group-by"),
        ({"host_mag_lo": 0.1, "host_mag_hi": 0.1}, {}, "row 1: host_mag_hi is 0.1.*not errors"),
        ({"ra": [10, 10.01], "dec": 0}, {}, "differ by 36.0 arcsec"),
        ({"host_mag": -22, "host_mag_lo": -22.1, "host_mag_hi": -21.9}, {}, "apparent AB"),
        ({"host_mag": ["22", "faint"]}, {}, "'host_mag' must hold numbers.*row 2.*'faint'"),
        ({}, {"colours": ["g-k"]}, "--colour"),
    ],
)
def test_invalid_input_is_rejected(columns, options, message):
    table = build_rows([22, 21], bands="gr", **columns)
    with pytest.raises(InputError, match=message):
        hostlight.derive_properties(table, **options)


def test_command_writes_one_row_per_source_and_protects_its_input(tmp_path):
    (tmp_path / "in.csv").write_text(
        "Name;Band;Host_Mag;host_mag_lo;host_mag_hi\na;g;22;21,9;22,1\na;R;21;20,9;21,1\n"
    )
    for output, code in (("in.csv", 2), ("out.fits", 0)):
        arguments = [str(tmp_path / "in.csv"), "-o", str(tmp_path / output), "--group-by", "name"]
        with pytest.raises(SystemExit) as raised:
            cli.main(["derive-properties", *arguments])
        assert raised.value.code == code
    (row,) = read_catalogue(tmp_path / "out.fits")
    assert (row["Name"], row["host_colour_g_R"]) == ("a", pytest.approx(1, abs=0.01))


def derive_mass(table, **options):
    (mass,) = hostlight.derive_properties(table, survey="hsc", **options)["log_stellar_mass"]
    return mass


@pytest.mark.parametrize(
    "columns",
    [
        {"z": ["?", "0,5", "0.5"]},
        {"z": [-99, 0.5, 0.5]},
        {"status": "confirmed"},
        {"status": "OK"},
        {"filter": ["HSC-G", "r", "i"]},
        {"host_detected": ["T", "yes", "True"]},
    ],
)
def test_equivalent_input_columns_give_equal_mass_and_redshift(columns):
    expected = derive_mass(build_rows([22, 21, 20.5], bands="gri", z=0.5))
    table = build_rows([22, 21, 20.5], bands="gri", **{"z": 0.5} | columns)
    (row,) = hostlight.derive_properties(table, survey="hsc")
    assert (row["log_stellar_mass"], row["z"]) == (expected, 0.5)


def test_detection_and_status_columns_match_in_any_letter_case():
    columns = {"Host Detected": [True, False, True], "STATUS": ["ok", "ok", "no file"]}
    (row,) = hostlight.derive_properties(build_rows([22, 21, 20], bands="gri", **columns))
    assert not row["host_detected_r"] and "host_mag_i" not in row.colnames


def test_group_by_accepts_alias_of_object_id():
    table = build_rows([22, 21], bands="gr", objID=[1, 2])
    assert len(hostlight.derive_properties(table, group_by="objID")) == 2


def test_table_without_metadata_is_grouped_by_source_index():
    table = build_rows([22, 21], bands="gr", object_id=[1, 2], source_index=0)
    table.rename_column("source_id", "name")
    (row,) = hostlight.derive_properties(table)
    assert (row["name"], row["host_colour_g_r"]) == (7, pytest.approx(1, abs=0.01))


def test_objects_with_one_default_id_in_one_mosaic_are_rejected():
    table = build_rows([22, 21], bands="ii", object_id="mosaic", image="mosaic.fits")
    table.remove_column("source_id")
    with pytest.raises(InputError, match=r"row 2.*object_id, image and band.*--group-by"):
        hostlight.derive_properties(table)


def test_row_without_magnitude_fails_only_its_source():
    table = build_rows([22, 21, 99], bands=["g", "r", ""], z=0.5, source_id=[1, 1, 2])
    statuses = hostlight.derive_properties(table, survey="hsc")["status"]
    assert statuses[0] == "ok" and "magnitude" in statuses[1]


def test_missing_interval_is_logged(caplog):
    hostlight.derive_properties(build_rows([22, 21], np.array([0.1, np.nan]), "gr"))
    assert "1 rows have host_mag but no host_mag_lo" in caplog.text


def test_input_column_with_name_of_output_is_renamed():
    table = build_rows([22, 21], bands="gr", z=0.5, log_stellar_mass=3.0)
    (row,) = hostlight.derive_properties(table, survey="hsc")
    assert row["input_log_stellar_mass"] == 3 and row["log_stellar_mass"] > 9


def test_wavelength_unit_is_converted_before_sorting():
    table = build_rows([21, 22], bands=["g", "NB387"], wavelength=[np.nan, 3870] * units.AA)
    (row,) = hostlight.derive_properties(table)
    assert row["host_colour_NB387_g"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("survey", "band", "expected"),
    [("euclid", "I_E", 0.71), ("euclid", "H_E", 1.77), ("decam", "u", 0.38)],
)
def test_survey_band_has_published_wavelength(survey, band, expected):
    table = hostlight.derive_properties(build_rows([22], bands=[band]), survey=survey)
    assert table.meta["bands"][band] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("band", "expected"),
    [("NIR_Y", 1.08), ("Y_E", 1.08), ("VIS", 0.71), ("SDSS-i", 0.748), ("DES_z", 0.915)],
)
def test_instrument_in_band_name_overrides_survey(band, expected):
    table = hostlight.derive_properties(build_rows([22, 21], bands=["g", band]), survey="hsc")
    assert list(table.meta["bands"].values()) == pytest.approx([0.476, expected], rel=0.01)


@pytest.mark.parametrize(
    "columns",
    [
        {"band": ["g", "r", "HSC-G", "HSC-R"]},
        {"filter": ["", "", "hsc2017-g", "HSC-R"]},
        {"filter": ["hsc2017-g", "hsc2017-r", "HSC2017-G", "HSC2017-R"]},
    ],
)
def test_spellings_of_one_filter_share_output_columns(columns):
    table = build_rows([22, 21, 22, 20], bands="grgr", source_id=[1, 1, 2, 2], **columns)
    properties = hostlight.derive_properties(table, survey="hsc")
    assert properties["host_colour_g_r"].tolist() == pytest.approx([1, 2], abs=0.01)


def test_unnamed_bands_are_matched_by_wavelength():
    wavelengths, source_ids = [0.48, 0.62, 0.77, 0.77, 0.62], [1, 1, 1, 2, 2]
    table = build_rows(
        [22, 21, 20, 18, 20], bands=[""] * 5, wavelength=wavelengths, source_id=source_ids
    )
    properties = hostlight.derive_properties(table)
    assert properties["host_colour_620nm_770nm"].tolist() == pytest.approx([1, 2], abs=0.01)


def test_redshift_conflict_in_failed_source_keeps_the_others():
    table = build_rows([22, np.nan, np.nan], bands="ggg", z=[0.4, 0.5, 0.9], source_id=[1, 2, 2])
    table["status"] = ["ok", "positions differ", "positions differ"]
    first, second = hostlight.derive_properties(table, survey="hsc")
    assert first["log_stellar_mass"] > 9
    assert second["status"] == "positions differ" and np.isnan(second["z"])


@pytest.mark.parametrize(("options", "hubble"), [([], 50), (["--hubble", "70"], 70)])
def test_default_cosmology_is_that_of_the_input(tmp_path, options, hubble):
    table = build_rows([21], bands="i", z=0.5, re=1.0)
    table.meta = {"hubble": 50.0, "omega_matter": 0.25}
    input_path, output_path = tmp_path / "hosts.fits", tmp_path / "sources.fits"
    write_catalogue(table, input_path)
    with pytest.raises(SystemExit):
        cli.main(
            ["derive-properties", str(input_path), "-o", str(output_path), "--survey=hsc", *options]
        )
    expected = FlatLambdaCDM(hubble, 0.25).kpc_proper_per_arcmin(0.5).to_value("kpc / arcsec")
    assert read_catalogue(output_path)["re_kpc"][0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["z_spec", "zspec", "ZSPEC", "spec-z", "zsp", "z_phot", "photoz"])
def test_redshift_alias_gives_equal_mass(name):
    expected = derive_mass(build_rows([22, 21, 20.5], bands="gri", z=0.5))
    table = build_rows([22, 21, 20.5], bands="gri", z=19.5, **{name: 0.5})  # z is a magnitude.
    (row,) = hostlight.derive_properties(table, survey="hsc")
    assert (row["log_stellar_mass"], row["z"]) == (expected, 0.5)


@pytest.mark.parametrize(
    "name",
    [
        "EBV",
        "E(B-V)",
        "E(B\N{MINUS SIGN}V)",
        "E\uff08B-V\uff09",
        "e_bv",
        "E_B-V_",
        "EB_V",
        "ebv_gal",
    ],
)
def test_ebv_alias_corrects_magnitudes(name, caplog):
    table = build_rows([20], bands="V", z=0.1, **{name: 0.1})
    (row,) = hostlight.derive_properties(table, survey="johnson")
    assert row["host_mag_V"] == pytest.approx(20 - 0.31, abs=0.01)
    assert not caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"z_spec": 0.5, "z_phot": 0.6}, "z_spec and z_phot could both be z"),
        ({"zz": 0.5}, "no source has a redshift"),
        ({"E(B-V)": 0.1, "e_bv": 0.2}, "E(B-V) and e_bv could both be ebv"),
        ({"EBV_SFD": 0.1}, "not corrected for extinction, despite EBV_SFD"),
        ({"A_V": 0.3}, "not corrected for extinction, despite A_V"),
        ({"B-V": 0.7, "e_B-V": 0.1}, "not corrected for extinction, despite e_B-V"),
    ],
)
def test_ambiguous_column_is_unused_and_logged(columns, message, caplog):
    (row,) = hostlight.derive_properties(build_rows([20], bands="i", **columns), survey="hsc")
    assert message in caplog.text
    assert row["host_mag_i"] == 20 and "log_stellar_mass" not in row.colnames


def test_positive_redshift_sentinel_is_unknown():
    table = build_rows([21, 21], bands="ii", z=[0.5, 99], re=1.0, source_id=[1, 2])
    properties = hostlight.derive_properties(table, survey="hsc")
    assert np.isnan(properties["re_kpc"]).tolist() == [False, True]
