"""Seeded regression tests of the accuracy of the shipped weights.

The GalSim test requires no external data. The others run the yardstick scripts, and their limits
are the targets of docs/accuracy.md, widened by about twice the sampling error.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from astropy.table import Table

import hostlight
from hostlight.inference.summary import detect_components


@pytest.fixture(scope="module")
def galsim_sample(scenes):
    """The images of 120 discs and spheroids with AGN, and their true parameters."""
    rng, object_count = np.random.default_rng(0), 120
    truth = Table({"host": rng.uniform(19, 22, object_count)})
    truth["agn"] = truth["host"] + rng.uniform(-1, 2, object_count)
    truth["re"] = rng.uniform(0.4, 1.5, object_count)
    truth["q"] = rng.uniform(0.4, 0.95, object_count)
    truth["n"] = rng.choice([1.0, 4.0], object_count, p=[0.7, 0.3])
    offsets = rng.uniform(-0.5, 0.5, (object_count, 2))
    images = [
        scenes.render_image(seed, offset=tuple(offsets[seed]), **dict(row))
        for seed, row in enumerate(truth)
    ]
    truth.rename_columns(["host", "agn"], ["host_mag", "agn_mag"])
    return images, truth


@pytest.mark.parametrize(
    ("options", "min_detection_rate", "max_errors"),
    [
        ({}, 0.98, {"host_mag": 0.045, "agn_mag": 0.05, "re": 0.047, "q": 0.017}),
        ({"psf": None}, 0.88, {"host_mag": 0.14, "agn_mag": 0.21, "re": 0.18, "q": 0.058}),
    ],
    ids=["with_psf", "without_psf"],
)
def test_measure_error_and_coverage_on_galsim_scenes(
    galsim_sample, measure_scenes, options, min_detection_rate, max_errors
):
    """`max_errors` are about 1.25 times the 68th percentile errors of the shipped weights."""
    images, truth = galsim_sample
    table = measure_scenes(images, **options)
    assert table["host_detected"].mean() > min_detection_rate
    table, truth = table[table["host_detected"]], truth[table["host_detected"]]
    for name, max_error in max_errors.items():
        assert np.quantile(abs(np.asarray(table[name]) - truth[name]), 0.68) < max_error, name
        is_covered = (table[f"{name}_lo2"] < truth[name]) & (truth[name] < table[f"{name}_hi2"])
        assert is_covered.mean() > 0.9, name
        assert np.median(table[f"{name}_hi"] - table[f"{name}_lo"]) < 5 * max_error, name
    assert np.median(table["bt"][truth["n"] == 1]) < (0.2 if options else 0.15)
    assert np.median(table["bt"][truth["n"] == 4]) > 0.7


@pytest.fixture
def compute_scores(data, tmp_path):
    yardstick = data.parent / "yardstick"
    if not yardstick.is_dir():
        pytest.skip("the parent of HOSTLIGHT_TEST_DATA has no yardstick directory")

    def run_script(name, *arguments):
        command = [sys.executable, yardstick / name, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    def generate_scores(case_set, case_count, *options):
        """Yield the scores with PSFs, and then without."""
        run_script("make_cases.py", case_set, tmp_path, "-n", case_count, "--seed", 11, *options)
        for catalogue in ("catalog.csv", "catalog_nopsf.csv"):
            hostlight.measure(tmp_path / catalogue, output := tmp_path / "hosts.fits")
            stdout = run_script("score.py", output, tmp_path / "truth.csv", "--json")
            yield json.loads(stdout)["all"]

    return generate_scores


def test_measure_error_and_coverage_on_simulated_hosts(compute_scores):
    with_psf, without_psf = compute_scores("sim", 250)
    limits = {"host_mag.err68": 0.155, "re.err68": 0.18, "bt.err68": 0.2, "delta": 0.195}
    assert {name: with_psf[name] for name, limit in limits.items() if with_psf[name] > limit} == {}
    assert with_psf["host_detected"] > 0.93 and with_psf["agn_detected"] > 0.7
    for scores in (with_psf, without_psf):
        for name in ("host_mag", "re", "bt", "agn_mag"):
            assert 0.58 < scores[f"{name}.cover68"] < 0.87
            assert scores[f"{name}.cover95"] > 0.89


def test_measure_recovers_agn_injected_into_real_galaxies(compute_scores):
    scores = next(compute_scores("real", 229))
    assert scores["agn_mag.err68"] < 0.29 and abs(scores["agn_mag.bias"]) < 0.07
    assert scores["agn_mag.cover68"] > 0.55


def test_measure_false_host_rate_on_point_sources(compute_scores):
    for scores in compute_scores("points", 100, "--wings"):
        assert scores["host_detected"] < 0.08


def test_measure_false_agn_rate_on_inactive_galaxies(compute_scores):
    assert next(compute_scores("inactive", 229))["agn_detected"] <= 0.05


def test_intervals_widen_with_psf_error(scenes, measure_scenes):
    image = scenes.render_image(host=20.5, agn=19.0, re=0.6)
    table = measure_scenes([image, image], psf_error=[0.015, 0.12])
    narrow, wide = table["host_mag_hi"] - table["host_mag_lo"]
    assert wide > 1.3 * narrow


def test_joint_draws_constrain_host_colour(scenes, measure_scenes):
    magnitudes = [(21.5, 20.3), (20.8, 20.2), (20.4, 20.1)]
    images = [
        scenes.render_image(seed, host=host, agn=agn, re=0.5)
        for seed, (host, agn) in enumerate(magnitudes)
    ]
    options = {"wavelength": [0.48, 0.62, 0.77], "draws": True}
    joint, separate = (
        np.subtract(*measure_scenes(images, group_by=keys, **options)["host_mag_draws"][::2])
        for keys in ([1, 1, 1], None)
    )
    assert abs(np.median(joint) - 1.1) < 2 * joint.std() < 1.6 * separate.std()


@pytest.mark.parametrize(
    ("no_psf", "is_joint", "threshold"),
    [(False, False, 0.02), (True, False, 0.04), (False, True, 0.015), (True, True, 0.04)],
)
def test_host_detection_threshold(no_psf, is_joint, threshold):
    agn_fraction = 1 - threshold * torch.tensor([[0.95], [1.05]]).expand(-1, 8)
    assert detect_components(agn_fraction, no_psf, is_joint, torch.tensor(1))[1].tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("no_psf", "band_count", "threshold"),
    [(False, 1, 0.03), (False, 5, 0.03), (True, 1, 0.04), (True, 2, 0.1)],
)
def test_agn_detection_threshold_matches_manual(no_psf, band_count, threshold):
    agn_fraction = torch.tensor([[threshold - 0.001], [threshold + 0.001]]).expand(-1, 8)
    has_agn, _ = detect_components(agn_fraction, no_psf, True, torch.tensor(band_count))
    assert has_agn.tolist() == [False, True]


def test_one_band_model_keeps_its_agn_threshold():
    agn_fraction = torch.tensor([[0.019], [0.021]]).expand(-1, 8)
    has_agn, _ = detect_components(agn_fraction, False, False, torch.tensor(1))
    assert has_agn.tolist() == [False, True]


@pytest.mark.parametrize(
    ("hi", "hi2", "is_joint", "expected"),
    [
        (0.89, 0.98, True, True),
        (0.91, 0.98, True, False),
        (0.5, 0.99, True, False),
        (0.89, 0.98, False, False),
    ],
)
def test_host_without_psf_is_detected_above_psf_wings(hi, hi2, is_joint, expected):
    agn_fraction = torch.tensor([[0.4, 0.3, hi, 0.2, hi2, 0.1, 1.0, 0.4]])
    assert detect_components(agn_fraction, True, is_joint, torch.tensor(1))[1].item() == expected


def test_star_in_wide_seeing_has_no_host_without_psf():
    squared_radius = ((np.indices((95, 95)) - 47) ** 2).sum(0) * 0.168**2
    rng, images = np.random.default_rng(0), []
    for fwhm in (1.0, 1.3, 1.6):
        star = (1 + 4 * (2 ** (1 / 3) - 1) * squared_radius / fwhm**2) ** -3
        images.append(rng.normal(1000 * star / star.sum(), 0.06))
    table = hostlight.measure(images, zero_point=27, pixel_scale=0.168)
    assert set(table["status"]) == {"ok"} and not table["host_detected"].any()
