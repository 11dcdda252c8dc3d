"""The prior that a trained estimator follows, for `Card.recipe["learned_population"]`.

A mixture of Gaussians smooths the steps of the simulator's prior. The mean of the posteriors of
simulated images is the prior that the draws follow, and so the one to divide out of them.
"""

import copy
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from hostlight.formats import Record
from hostlight.inference.pipeline import Frames, Pipeline
from hostlight.networks.model import Model
from hostlight.simulation.compact import Prior, Simulator
from hostlight.simulation.compact.population import compute_host_trends
from hostlight.simulation.compact.prior import Histogram
from hostlight.simulation.settings import derive_seed

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 1024, 40_960
"""With fewer images, the histograms' noise exceeds the error of the simulator's own."""
_BATCH_SIZE, _SAMPLE_COUNT, _VIEW_COUNT = 256, 100, 4
_BT_EDGES = np.r_[0, 1 / (1 + np.exp(np.arange(6, -6.1, -0.5))), 1].round(5)
_Q_EDGES = np.array([0, 0.15, 0.2, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 1])
_BIN_WIDTHS = {"log_contrast": 0.1, "log_re_scatter": 0.05}  # In dex.
_MIN_BIN_MASS = 1e-4
_SMOOTHNESS = 1e-3
"""The penalty, per draw, on a pair's difference. It matters if the mixing fraction is constant."""


def _select_single_images(prior: Prior) -> Prior:
    """Return `prior` with one image of each source, from the ground if it has any such images."""
    if prior.bands is None:
        return prior
    has_ground = any(ground for ground, *_ in prior.bands.configurations)
    configurations = ((int(has_ground), int(not has_ground), 1.0),)
    bands = msgspec.structs.replace(prior.bands, configurations=configurations)
    return msgspec.structs.replace(prior, bands=bands)


def _sample_posteriors(
    pipeline: Pipeline, simulator: Simulator, image_count: int
) -> dict[str, np.ndarray]:
    """Return the flat draws of `bt`, `q`, `log_contrast`, `log_re_scatter` and `brightness`."""
    batches = []
    ones = torch.ones(_BATCH_SIZE)
    for start in range(0, image_count, _BATCH_SIZE):
        batch = simulator(_BATCH_SIZE, derive_seed(pipeline.seed, "learned prior", start))
        pixel_scale = batch.labels.get("pixel_scale", ones).to(ones)
        calibration = 0 * ones, pixel_scale, ones
        frames = Frames(batch.image, batch.psf, *calibration, None, batch.labels.get("psf_error"))
        result = pipeline(frames, draws=True)
        draws = {name: torch.from_numpy(values) for name, values in result.draws.items()}
        brightness, median_log_re = compute_host_trends(
            simulator.prior.population, draws["host_flux"], pixel_scale[:, None]
        )
        coordinates = {
            "bt": draws["bt"],
            "q": draws["q"],
            "log_contrast": 0.4 * (draws["host_mag"] - draws["agn_mag"]),
            "log_re_scatter": (draws["re"] / pixel_scale[:, None]).log10() - median_log_re,
            "brightness": brightness,
        }
        is_usable = result.values["usable"]
        batches.append({name: values.numpy()[is_usable] for name, values in coordinates.items()})
    return {name: np.concatenate([batch[name] for batch in batches]).ravel() for name in batches[0]}


def fit_histogram(values: np.ndarray, original: Histogram, bin_width: float) -> Record:
    """Return the histogram of `values` over the range of `original`, in bins near `bin_width`."""
    low, *_, high = original.edges
    edges = np.linspace(low, high, max(round((high - low) / bin_width), 1) + 1)
    masses = (np.histogram(values, edges)[0] / len(values)).clip(min=_MIN_BIN_MASS)
    return {"edges": edges.round(5).tolist(), "weights": masses.round(5).tolist()}


def fit_histogram_pair(
    values: np.ndarray, edges: np.ndarray, mixing_fraction: np.ndarray
) -> list[Record]:
    """Return the histograms at `mixing_fraction` 0 and 1, between which the density is linear."""
    basis = np.stack([1 - mixing_fraction, mixing_fraction]).astype(float)
    projections = np.stack([np.histogram(values, edges, weights=row)[0] for row in basis])
    penalty = _SMOOTHNESS * len(values) * np.array([[1, -1], [-1, 1]])
    masses = np.linalg.solve(basis @ basis.T + penalty, projections).clip(min=_MIN_BIN_MASS)
    return [{"edges": edges.tolist(), "weights": weights.round(5).tolist()} for weights in masses]


def measure_learned_population(
    model: Model, prior: Prior, psfs: Sequence[np.ndarray], image_count: int, device: torch.device
) -> Record:
    """Return the fields of `Population` that `model`'s draws follow."""
    pipeline = Pipeline(copy.deepcopy(model), _SAMPLE_COUNT, model.card.seed, device)
    simulator = Simulator(_select_single_images(prior), psfs, device, _VIEW_COUNT)
    draws = _sample_posteriors(pipeline, simulator, image_count)
    histograms = fit_histogram_pair(draws["bt"], _BT_EDGES, draws["brightness"])
    histograms += fit_histogram_pair(draws["q"], _Q_EDGES, draws["bt"])
    fields = dict(zip(("bt_faint", "bt_bright", "q_disc", "q_spheroid"), histograms, strict=True))
    for name, bin_width in _BIN_WIDTHS.items():
        fields[name] = fit_histogram(draws[name], getattr(prior.population, name), bin_width)
    return fields
