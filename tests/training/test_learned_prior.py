"""The prior that an estimator's draws follow, and its storage in the card."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import hostlight
from hostlight.networks.model import load_model, read_card
from hostlight.simulation.compact import Prior
from hostlight.simulation.compact.prior import Histogram
from hostlight.training import learned_prior


def test_histogram_pair_recovers_mixed_distributions():
    rng, edges = np.random.default_rng(0), np.linspace(0, 1, 6)
    fraction = rng.uniform(size=200_000)
    is_second = rng.uniform(size=len(fraction)) < fraction
    values = rng.beta(np.where(is_second, 3, 1), np.where(is_second, 1, 2))
    histograms = learned_prior.fit_histogram_pair(values, edges, fraction)
    for histogram, shape in zip(histograms, [(1, 2), (3, 1)], strict=True):
        expected = np.diff(stats.beta(*shape).cdf(edges))
        np.testing.assert_allclose(histogram["weights"], expected, atol=0.012)


def test_histogram_pair_is_equal_for_constant_fraction():
    values, edges = np.array([0.1, 0.2, 0.3, 0.9]), np.array([0, 0.5, 1])
    for histogram in learned_prior.fit_histogram_pair(values, edges, np.ones(4)):
        np.testing.assert_allclose(histogram["weights"], [0.75, 0.25])


def test_learned_prior_of_constant_estimator_is_its_posterior(compact_model):
    model = load_model(compact_model)
    for parameter in model.estimator.out.parameters():
        parameter.data.zero_()  # Each standardised label is then a unit normal.
    fields = learned_prior.measure_learned_population(model, Prior(), (), 256, torch.device("cpu"))
    posterior = stats.norm(model.card.label_mean[0], model.card.label_std[0])
    for name in ("bt_faint", "bt_bright"):
        expected = np.diff(posterior.cdf(special.logit(fields[name]["edges"])))
        np.testing.assert_allclose(fields[name]["weights"], expected, atol=0.015)

    index = model.card.labels.index("contrast")
    posterior = stats.norm(model.card.label_mean[index], model.card.label_std[index])
    expected = np.diff(posterior.cdf(np.log(10) * np.array(fields["log_contrast"]["edges"])))
    np.testing.assert_allclose(fields["log_contrast"]["weights"], expected, atol=0.005)


def test_smoothed_histogram_keeps_range_and_resolves_shape():
    values = np.random.default_rng(0).normal(size=100_000)
    histogram = learned_prior.fit_histogram(values, Histogram((-2, 0, 1), (1, 1)), bin_width=0.25)
    np.testing.assert_allclose(histogram["edges"], np.linspace(-2, 1, 13))
    expected = np.diff(stats.norm.cdf(histogram["edges"]))
    np.testing.assert_allclose(histogram["weights"], expected, atol=0.003)


@pytest.mark.parametrize(
    ("labels", "is_stored"),
    [
        (["bt", "re", "q", "total_flux", "contrast"], True),
        (["re", "total_flux", "contrast"], False),
    ],
)
def test_training_stores_learned_prior(
    tmp_path, monkeypatch, compact_overrides, compact_model, labels, is_stored
):
    assert "learned_population" not in read_card(compact_model).recipe  # Too few images.
    monkeypatch.setattr(learned_prior, "MIN_IMAGE_COUNT", 1)
    overrides = compact_overrides | {"model.labels": labels}
    path = hostlight.train("compact", tmp_path, overrides=overrides, device="cpu")
    assert ("learned_population" in read_card(path).recipe) == is_stored

    image = np.random.default_rng(0).normal(size=(64, 64))
    image[30:35, 30:35] += 50
    options = {"zero_point": 27, "pixel_scale": 0.168, "samples": 20, "draws": True}
    results = hostlight.measure(image, model=path, **options)
    assert results["status"][0] == "ok" and np.isfinite(results["host_mag_draws"]).all()
    assert (np.asarray(results["prior_draws"]) > 0).all() == is_stored
