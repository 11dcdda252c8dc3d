"""`simulate`, `train`, `finetune` and `evaluate` on sources with several images."""

import numpy as np
import pytest
import torch

import hostlight
from hostlight.networks.bands import build_band_layout, encode_metadata
from hostlight.networks.model import load_model, read_card
from hostlight.simulation.batch import count_bands
from hostlight.simulation.compact import Prior, Simulator
from hostlight.simulation.compact.prior import Bands
from hostlight.simulation.dataset import Dataset
from hostlight.simulation.nuclei import RandomAgnDataset
from hostlight.training.data_provider import DataProvider
from hostlight.training.examples import build_examples
from hostlight.training.input_data import InputData
from hostlight.training.objective import build_image_layout, compute_supervised_losses
from hostlight.training.recipe import Stage, load_recipe

Table = pytest.importorskip("astropy.table").Table

THREE_BANDS = {"prior.bands.configurations": [[3, 0, 1]], "prior.space": None}
THREE_BANDS |= {"prior.optics.withheld_share": 0, "prior.population.log_flux": {"edges": [4, 5]}}
SHORT_RUN = {"data.validation": 8, "data.calibration": 24, "stages.*.epochs": 1}
SHORT_RUN |= {"stages.*.batch_size": 8, "stages.*.images": 16, "stages.*.keep": "last"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory, compact_overrides):
    overrides = compact_overrides | {"model.estimator.band_layers": 1}
    overrides |= {"model.estimator.band_width": 16, "prior.space.library_size": 2}
    overrides |= {"data.split": [0, 0, 8, 1, 1], "data.test_samples": 20}
    directory = tmp_path_factory.mktemp("multi-band")
    return hostlight.train("multi-band", directory, overrides=overrides, device="cpu")


@pytest.fixture(scope="module")
def catalogue_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    return hostlight.simulate("multi-band", directory, count=10, overrides=THREE_BANDS)


def test_recipe_trains_from_random_weights_and_tests_complete_sources(model_path):
    card = read_card(model_path)
    assert card.is_joint and "started_from" not in card.recipe
    paths = (model_path.parent / "test" / name for name in ("results.csv", "truth.csv"))
    scores = hostlight.evaluate(*paths)["metrics"]["results"]["all"]
    assert scores["n"] == 8 and scores["host_mag.missing"] == 0


def test_simulated_files_match_truth_in_each_band(catalogue_path, model_path):
    fits = pytest.importorskip("astropy.io.fits")
    truth = Table.read(catalogue_path.parent / "truth.csv")
    results = hostlight.measure(catalogue_path, model=model_path, group_by="source_id", samples=20)
    assert list(truth["source_id"]) == list(np.arange(1, 11).repeat(3))
    assert set(results["status"]) == {"ok"} and np.ptp(results["zero_point"]) > 0.5
    fluxes = [
        np.nansum(fits.getdata(image) - fits.getdata(catalogue_path.parent / host))
        for image, host in zip(results["image"], truth["host_image"], strict=True)
    ]
    residuals = results["zero_point"] - 2.5 * np.log10(fluxes) - truth["agn_mag"]
    assert np.percentile(abs(residuals), 68) < 0.05


def test_loss_equals_nll_of_sources_in_any_row_order(model_path):
    model = load_model(model_path)
    stage = Stage(trains="estimator", joint_weight=1, joint_scale_factor=1)
    batch = Simulator(Prior(bands=Bands(configurations=((1, 0, 1), (4, 0, 1))))).draw_sources(6, 0)
    examples = build_examples(model, stage, batch, 0.168, augment=False)
    layout = build_band_layout(torch.from_numpy(count_bands(batch.labels)))
    *features, labels = examples.estimator
    outputs = model.estimator(*features, encode_metadata(*examples.bands[1:], layout), *layout)
    expected = model.estimator.compute_nll(outputs, labels, layout)[1].sum() / len(labels)

    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    examples = build_examples(model, stage, batch.select_rows(order), 0.168, augment=False)
    actual = compute_supervised_losses(model, stage, examples)[0]["nll"]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_non_finite_image_is_removed_from_its_source(model_path):
    batch = Simulator(Prior(bands=Bands(configurations=((3, 0, 1),)))).draw_sources(2, 0)
    batch.image[4] = torch.nan
    examples = build_examples(load_model(model_path), Stage(), batch, 0.168, augment=False)
    band_counts = build_image_layout(examples.bands[0]).count_bands()
    assert band_counts.flatten().tolist() == [3, 3, 3, 2, 1, 2]


def test_dataset_split_does_not_divide_sources(tmp_path):
    path = hostlight.simulate("multi-band", tmp_path, count=6, dataset=True, overrides=THREE_BANDS)
    sources = {frozenset(row) for row in Dataset(path).labels["re"].reshape(6, 3).tolist()}
    changes = {"data.split": [0, 0, 2, 1, 0], "data.simulated_share": 0.5}
    changes |= {"prior.bands.configurations": [[2, 0, 1]]}
    recipe = load_recipe("multi-band", THREE_BANDS | changes)
    provider = DataProvider(recipe, 96, InputData(dataset=path), torch.device("cpu"))

    def list_sources(subset):
        labels = provider.build_stream("both", subset).draw_batch(0, 72).labels  # Three epochs.
        ids = labels["source_id"]
        groups = [labels["re"][ids == source_id].tolist() for source_id in ids.unique()]
        assert sorted(map(len, groups)) == [2] * 18 + [3] * 12
        return {frozenset(group) for group in groups if len(group) == 3}

    training, validation = list_sources("training"), list_sources("validation")
    assert (len(training), len(validation)) == (4, 2) and training | validation == sources


def test_finetune_groups_real_galaxies(tmp_path, catalogue_path, model_path):
    table, truth = Table.read(catalogue_path), Table.read(catalogue_path.parent / "truth.csv")
    table.update({name: truth[name] for name in ("bt", "re", "q", "host_mag")})
    table["image"] = [str(catalogue_path.parent / name) for name in truth["host_image"]]
    table["psf"] = [str(catalogue_path.parent / name) for name in table["psf"]]
    table["re"], table["bt"][0] = 0.05, np.nan
    table = table[np.argsort(np.arange(30) % 3, kind="stable")]
    overrides = SHORT_RUN | {"prior.space.library_size": 2}
    path = hostlight.finetune(
        table, tmp_path, model=model_path, group_by="source_id", overrides=overrides
    )
    assert read_card(path).is_joint
    dataset = Dataset(*tmp_path.glob("galaxies-*"))
    assert count_bands(dataset.labels).tolist() == [2] + [3] * 9
    np.testing.assert_allclose(dataset.labels["wavelength"], truth["wavelength"][1:], rtol=1e-6)

    # The prior's contrasts span six decades; those of one source's bands are far closer.
    labels = RandomAgnDataset(dataset, Prior(bands=Bands())).get_batch(np.arange(2, 29)).labels
    log_contrast = (labels["agn_flux"] / labels["host_flux"]).log10().view(9, 3)
    assert log_contrast.std(1).median() < 0.5 * log_contrast.mean(1).std()
