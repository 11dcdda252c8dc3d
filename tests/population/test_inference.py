"""`infer_population` on measurements whose posteriors are known exactly."""

import numpy as np
import pytest
from astropy.table import Table
from scipy import stats

import hostlight
from hostlight import InputError, cli
from hostlight.io.tables.catalogues import read_catalogue, write_catalogue
from hostlight.population.reweighting import resample_indices

SAMPLE_COUNT, BT_NOISE = 400, 0.2
BT_GRID = np.linspace(0.001, 0.999, 500)
BT_PRIOR = (0.4 + 1.2 * BT_GRID) / np.mean(0.4 + 1.2 * BT_GRID)  # It favours bulges.


def simulate_measurements(source_count, disc_fraction, seed=0, size_slope=0.0):
    """Simulate noisy measurements: B/T under `BT_PRIOR`, other quantities under flat priors.

    `size_slope` is the change of the mean log10 R_e per unit of B/T.
    """
    rng = np.random.default_rng(seed)
    is_disc = np.arange(source_count) < disc_fraction * source_count
    bt = np.where(is_disc, 0, 0.7) + rng.uniform(0, 0.3, source_count)
    observed = rng.normal(bt, BT_NOISE)
    cdf = (stats.norm.pdf(BT_GRID, observed[:, None], BT_NOISE) * BT_PRIOR).cumsum(1)
    indices = np.array([row.searchsorted(rng.uniform(0, row[-1], SAMPLE_COUNT)) for row in cdf])

    def draw_posterior(mean, scatter, noise):
        values = rng.normal(mean, np.hypot(scatter, noise), (source_count, 1))
        return rng.normal(values, noise, (source_count, SAMPLE_COUNT))

    draws = {
        "bt": BT_GRID[indices],
        "prior": BT_PRIOR[indices],
        "q": draw_posterior(0.6, 0.08, 0.02),
    }
    draws |= {
        "re": 10 ** draw_posterior(-0.2 + size_slope * bt[:, None], 0.15, 0.15),
        "host_mag": draw_posterior(21, 0.5, 0.1),
    }
    draws["agn_mag"] = draw_posterior(21, 0.5, 0.1)
    table = Table({"object_id": np.arange(source_count), "true_bt": bt, "is_disc": is_disc})
    for name, values in draws.items():
        table[f"{name}_draws"] = np.float32(values)
        for suffix, level in (("", 50), ("_lo", 16), ("_hi", 84)) if name != "prior" else ():
            table[name + suffix] = np.float32(np.percentile(values, level, 1))
    table["zero_point"], table["flags"], table["host_detected"] = 27.0, 0, True
    return table


@pytest.fixture(scope="module")
def measurements():
    return simulate_measurements(400, 0.8)


@pytest.fixture(scope="module")
def population_result(measurements):
    return hostlight.infer_population(measurements)


def test_disc_fraction_is_recovered_despite_the_prior(population_result):
    (row,) = population_result.summary
    assert row["disc_fraction"] == pytest.approx(0.8, abs=0.04)
    binomial_error = np.sqrt(0.8 * 0.2 / 400)
    assert 0.9 < (row["disc_fraction_hi"] - row["disc_fraction_lo"]) / 2 / binomial_error < 2.5
    assert row["disc_fraction_of_medians"] < 0.76


def test_measurement_noise_is_deconvolved_from_the_width(population_result, measurements):
    (row,) = population_result.summary
    assert np.log10(measurements["re"]).std() > 0.2
    assert row["log_re_std"] == pytest.approx(0.15, abs=0.025)
    assert row["log_re_mean"] == pytest.approx(-0.2, abs=0.025)


def test_independent_quantities_are_uncorrelated(population_result):
    (row,) = population_result.summary
    for pair in ("bt_log_re", "log_re_log_contrast"):
        assert row[f"{pair}_correlation"] == pytest.approx(0, abs=0.2)


def test_correlation_is_deconvolved_and_improves_hosts():
    table = simulate_measurements(600, 0.5, size_slope=-0.5)
    result = hostlight.infer_population(table)
    (row,) = result.summary
    trend = 0.5 * table["true_bt"].std()
    expected = -trend / np.hypot(trend, 0.15)
    assert np.corrcoef(table["bt"], np.log10(table["re"]))[0, 1] > expected + 0.15
    assert row["bt_log_re_correlation"] == pytest.approx(expected, abs=0.08)
    assert row["disc_fraction"] == pytest.approx(0.5, abs=0.04)

    shuffled = table.copy()
    order = np.random.default_rng(0).permutation(len(table))
    for name in ("re", "re_lo", "re_hi", "re_draws"):
        shuffled[name] = table[name][order]
    error, uncorrelated_error = (
        np.std(hosts["bt"] - table["true_bt"])
        for hosts in (result.hosts, hostlight.infer_population(shuffled).hosts)
    )
    assert error < uncorrelated_error


def test_reweighted_hosts_are_more_accurate(population_result, measurements):
    errors = [
        abs(table["bt"] - table["true_bt"]).mean()
        for table in (measurements, population_result.hosts)
    ]
    assert errors[1] < 0.75 * errors[0]
    assert population_result.hosts["reweighted"].mean() > 0.97
    assert "bt_draws" not in population_result.hosts.colnames


def test_bands_of_a_source_count_once_and_share_their_weights(measurements):
    table = measurements[np.tile(np.arange(290, 350), 2)]
    table["source_index"], table["band_count"] = table["object_id"], 2
    table["is_reference"] = np.arange(120) >= 60
    table["host_mag_draws"][:60] += table["bt_draws"][:60]
    population_result = hostlight.infer_population(table, draws=True)
    assert population_result.summary["source_count"][0] == 60
    colours = (
        population_result.hosts["host_mag_draws"][:60]
        - population_result.hosts["host_mag_draws"][60:]
    )
    np.testing.assert_allclose(colours, population_result.hosts["bt_draws"][60:], atol=1e-5)
    with pytest.raises(InputError, match="is_reference"):
        hostlight.infer_population(table[:60])


def test_resample_indices_repeats_draws_in_proportion_to_weight():
    indices = resample_indices(np.array([[0, 3, 1, 0], [2, 2, 2, 2.0]]))
    assert indices.tolist() == [[1, 1, 1, 2], [0, 1, 2, 3]]


def test_command_infers_each_bin_and_writes_its_files(tmp_path, measurements, capsys):
    write_catalogue(measurements[250:], tmp_path / "in.fits")
    options = ["--bin-by", "True_BT", "--bins", "0,0.5,1", "--draws", "-o", str(tmp_path / "out")]
    with pytest.raises(SystemExit) as raised:
        cli.main(["infer-population", str(tmp_path / "in.fits"), *options])
    assert raised.value.code == 0 and "as selected" in capsys.readouterr().err
    summary = read_catalogue(tmp_path / "out/summary.ecsv")
    assert summary["source_count"].tolist() == [150, 70, 80]
    assert summary["disc_fraction"].tolist() == pytest.approx([70 / 150, 1, 0], abs=0.1)
    hosts = read_catalogue(tmp_path / "out/hosts.fits")
    np.testing.assert_allclose(np.median(hosts["bt_draws"], 1), hosts["bt"], atol=0.02)
    histograms = read_catalogue(tmp_path / "out/distributions.ecsv")
    assert histograms["fraction_of_medians"].sum() == pytest.approx(3 * 3)
    assert (tmp_path / "out/distributions.png").read_bytes().startswith(b"\x89PNG")
    rerun = hostlight.infer_population(measurements[:50], tmp_path / "out")
    assert len(rerun.hosts) == len(read_catalogue(tmp_path / "out/hosts.fits")) == 50


@pytest.mark.parametrize(
    ("select_input", "options", "message"),
    [
        (lambda table: table[:30], {}, "30 measured sources, too few"),
        (lambda table: table["object_id", "bt"], {}, "--draws"),
        (lambda table: table[280:350], {"bin_by": "is_disc"}, "too few"),
        (lambda table: table, {"bin_by": "mass"}, "--bin-by"),
        (lambda table: table, {"bin_by": "bt", "bins": [1, 0]}, "increasing"),
        (lambda table: table, {"bin_by": "bt", "bins": ["a", "b"]}, "increasing"),
        (lambda table: table, {"kpc": True}, "with a redshift"),
    ],
)
def test_invalid_input_is_rejected(measurements, select_input, options, message):
    with pytest.raises(InputError, match=message):
        hostlight.infer_population(select_input(measurements), **options)


def test_output_of_measure_is_not_overwritten(tmp_path, measurements):
    write_catalogue(measurements[:60], path := tmp_path / "hosts.fits")
    content = path.read_bytes()
    with pytest.raises(InputError, match=r"hosts\.fits: .*infer-population"):
        hostlight.infer_population(measurements[:50], tmp_path)
    assert path.read_bytes() == content


def test_separately_measured_bands_of_a_source_count_once(measurements):
    table = measurements[np.tile(np.arange(290, 350), 2)]
    table["source_id"], table["band"] = table["object_id"], np.repeat(["g", "i"], 60)
    population_result = hostlight.infer_population(table, bin_by="band")
    assert population_result.summary["source_count"].tolist() == [60, 60, 60]
    assert np.isfinite(population_result.hosts["effective_draws"]).all()


@pytest.mark.parametrize("placeholder", [-99, 99, "?"])
def test_redshift_placeholder_is_in_no_bin(measurements, placeholder):
    table = measurements[:60]
    table["redshift"] = [placeholder] * 5 + np.linspace(0.2, 1, 55).round(3).tolist()
    summary = hostlight.infer_population(table, bin_by="redshift", bins=1).summary
    assert summary["bin", "source_count"][1].as_void().tolist() == ("z 0.2 to 1", 55)
    assert hostlight.infer_population(table, kpc=True).summary["source_count"][0] == 55


def test_truncated_header_raises_input_error(tmp_path, measurements):
    write_catalogue(measurements[:1], path := tmp_path / "hosts.fits")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"hosts\.fits: (has no table|the file is truncated)"):
        hostlight.infer_population(path)


@pytest.mark.parametrize(
    ("labels", "count"), [(list(map(str, range(60))), 60), ([""] * 60, 0)], ids=["unique", "empty"]
)
def test_category_count_error_names_the_option(measurements, labels, count):
    table = measurements[:60].copy()
    table["name"] = labels
    with pytest.raises(InputError, match=f"--bin-by name: .* {count} distinct values"):
        hostlight.infer_population(table, bin_by="name")


@pytest.mark.parametrize("name", ["agn_mag", "zero_point"])
def test_missing_column_is_named(measurements, name):
    table = measurements[:60]
    table.remove_column(name)
    with pytest.raises(InputError, match=f"lacks the columns {name},"):
        hostlight.infer_population(table)


def test_physical_sizes_use_the_current_redshift(measurements):
    table = measurements[:60].copy()
    table["re_kpc"], table["z_spec"] = table["re"] * 1.844, 1.0  # It was measured with z = 0.1.
    table.meta = {"hubble": 70.0, "omega_matter": 0.3}
    result = hostlight.infer_population(table, kpc=True)
    scale = 8.008  # FlatLambdaCDM(70, 0.3) at z = 1.
    expected = np.log10(table["re"] * scale).mean()
    assert result.summary["log_re_kpc_mean"][0] == pytest.approx(expected, abs=0.04)
    np.testing.assert_allclose(result.hosts["re_kpc"] / result.hosts["re"], scale, rtol=1e-3)


def test_size_distribution_spans_undetected_hosts(measurements):
    table = measurements[:200].copy()
    table["re_lo"][0], table["re_hi"][0] = 0.6, 0.65
    for name in ("re", "re_lo", "re_hi"):
        table[name][1:] = np.nan
    (row,) = hostlight.infer_population(table).summary
    assert row["log_re_std"] == pytest.approx(0.15, abs=0.025)
