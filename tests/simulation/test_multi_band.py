"""The simulator's multi-band sources and space PSFs."""

import math

import msgspec
import numpy as np
import pytest
import torch
from scipy import special, stats

from hostlight.equations.frames import compute_pixel_offsets, crop_centre
from hostlight.simulation.batch import count_bands, find_source_starts
from hostlight.simulation.compact import Prior, Simulator, spectra
from hostlight.simulation.compact.hosts import compute_host_labels, draw_components
from hostlight.simulation.compact.instruments import (
    Samplers,
    draw_band_counts,
    draw_instruments,
    draw_stated_errors,
)
from hostlight.simulation.compact.population import compute_prior_density, draw_labels
from hostlight.simulation.compact.prior import Bands, Hosts, Population, Sky, Space
from hostlight.simulation.compact.sampler import RandomSampler
from hostlight.simulation.compact.sky import Neighbours, draw_noise, render_neighbours
from hostlight.simulation.compact.space_optics import compute_diffraction_patterns, draw_space_psfs
from hostlight.simulation.rendering import render

SPACE = Space(library_size=4)


def create_generator():
    return torch.Generator().manual_seed(0)


def create_samplers(bands, source_count):
    generator = create_generator()
    instruments = draw_instruments(bands, draw_band_counts(bands, source_count, 0), generator)
    return instruments, Samplers(len(instruments.first_image), generator, instruments)


def test_labels_of_reference_band_follow_prior():
    instruments, rng = create_samplers(Bands(), 500)
    expected = draw_labels(Population(), rng.source)
    components = draw_components(Hosts(), expected, rng.source)
    actual = compute_host_labels(spectra.project_components(Bands(), instruments, components, rng))
    agn_factors = spectra.draw_agn_factors(Bands(), instruments, rng)
    actual["agn_flux"] = expected["agn_flux"] * agn_factors

    wavelength, first_image = instruments.log_wavelength.flatten(), instruments.first_image
    sources = [torch.nonzero(first_image == first)[:, 0] for first in first_image.unique()]
    middle = torch.stack(
        [rows[wavelength[rows].argsort()][(len(rows) - 1) // 2] for rows in sources]
    )
    assert middle.equal(instruments.reference_image.unique())
    for name, values in expected.items():
        torch.testing.assert_close(actual[name][middle], values[middle], rtol=2e-3, atol=0)
        assert not torch.allclose(actual[name], values, rtol=2e-3)


def test_agn_are_bluer_than_discs_and_discs_bluer_than_bulges():
    bands = Bands(configurations=((5, 0, 1),), survey_share=1)
    instruments, rng = create_samplers(bands, 300)
    components = draw_components(Hosts(), draw_labels(Population(), rng.source), rng.source)
    disc, bulge = spectra.project_components(bands, instruments, components, rng)[..., 0].T
    agn = spectra.draw_agn_factors(bands, instruments, rng).flatten()
    densities = torch.stack([agn, disc, bulge]) * instruments.log_rms.flatten().exp()
    g_minus_i = (2.5 * (densities[:, 2::5] / densities[:, ::5]).log10()).median(1).values
    assert 0.1 < g_minus_i[0] < 0.6 < g_minus_i[1] < g_minus_i[2] < 2.2


def test_host_colours_span_those_of_real_quasar_hosts(data):
    table = pytest.importorskip("astropy.table").Table.read(
        data / "hsc-quasar-hosts" / "five_band_catalog.csv"
    )
    real = np.stack([np.ma.filled(table[f"host_mag_{band}"], np.nan) for band in "grizy"], 1)
    bands = Bands(configurations=((5, 0, 1),), survey_share=1, host_optical_depth=0.8)
    instruments, rng = create_samplers(bands, 1000)
    components = draw_components(Hosts(), draw_labels(Population(), rng.source), rng.source)
    flux = spectra.project_components(bands, instruments, components, rng)[..., 0].sum(1)
    simulated = -2.5 * (flux * instruments.log_rms.flatten().exp()).log10().view(-1, 5).numpy()
    real_low, real_high = np.nanpercentile(np.diff(real), [16, 84], axis=0)
    low, high = np.percentile(np.diff(simulated), [5, 95], axis=0)
    assert (low < real_low).all() and (real_high < high).all()
    assert (high - low < 4 * (real_high - real_low)).all()


def test_agn_scatter_is_rms_about_power_law():
    bands = Bands(configurations=((5, 0, 1),), survey_share=1, agn_scatter=(0.1, 0.1))
    instruments, rng = create_samplers(bands, 2000)
    log_flux = spectra.draw_agn_factors(bands, instruments, rng).log() + instruments.log_rms
    log_wavelength = np.log(bands.survey_wavelengths)
    squared_residuals = np.polyfit(log_wavelength, log_flux.view(-1, 5).T, 1, full=True)[1]
    # A tenth of the sources have an outlier, which raises the median a little.
    assert np.sqrt(np.median(squared_residuals) / stats.chi2(3).median()) == pytest.approx(
        0.105, abs=0.008
    )


def test_rotation_turns_host_and_neighbours_together():
    instruments, rng = create_samplers(Bands(configurations=((1, 0, 1),)), 1)
    instruments = instruments._replace(rotation=torch.full((1, 1, 1), 0.5))
    along_x = torch.tensor([[[1.0, 0, 0, 4, 1, 0.2, -90]] * 2])
    psf = torch.outer(*[torch.exp(-0.5 * compute_pixel_offsets(9) ** 2)] * 2)[None]
    host = render(spectra.project_components(Bands(), instruments, along_x, rng), psf, 41)
    neighbours = Neighbours(*torch.tensor([1.0, 10, 0, 1, 0, 0]).view(6, 1, 1, 1))
    axis = compute_pixel_offsets(41)
    neighbour = render_neighbours(spectra.project_neighbours(instruments, neighbours, rng), axis)
    position = torch.complex(*torch.broadcast_tensors(axis, axis[:, None]))
    for image in (host, neighbour):
        quadrupole = (image * position**2 * (position.abs() < 18)).sum()
        assert float(quadrupole.angle()) / 2 == pytest.approx(0.5, abs=0.01)


def test_prior_density_follows_size_scaling():
    population, pixel_scale = Population(size_exponent=0.5), torch.tensor(0.042)
    coarse = draw_labels(population, RandomSampler(100, create_generator()))
    fine = draw_labels(population, RandomSampler(100, create_generator()), pixel_scale)
    torch.testing.assert_close(fine["re"], 2 * coarse["re"])
    torch.testing.assert_close(
        compute_prior_density(population, fine, pixel_scale),
        compute_prior_density(population, coarse),
    )


def test_stated_errors_are_wrong_for_whole_sources():
    bands = Bands(configurations=((2, 0, 1),), stated_error_scatter=0, unstated_error_share=0.3)
    _, rng = create_samplers(bands, 2000)
    is_wrong = draw_stated_errors(bands, torch.full((4000, 1, 1), 0.08), rng).view(-1, 2) != 0.08
    assert is_wrong[:, 0].equal(is_wrong[:, 1])
    assert stats.binomtest(int(is_wrong[:, 0].sum()), 2000, 0.3).pvalue > 0.01


def test_circular_pupil_gives_airy_pattern():
    axis = (compute_pixel_offsets(128) + 0.5) / 64
    pupil = (axis.hypot(axis[:, None]) < 1).to(torch.complex64)[None, None]
    lambda_over_d = torch.full((1, 1, 1), 3.0)
    profile = compute_diffraction_patterns(pupil, lambda_over_d, 0 * lambda_over_d)[0, 0, 144, 144:]
    phase = math.pi * np.arange(1, 40) / 3 / 3.0
    expected = (2 * special.j1(phase) / phase) ** 2
    np.testing.assert_allclose(profile[1:40] / profile[0], expected, atol=1e-3)


def test_space_psf_error_is_rms_error_of_width():
    space = msgspec.structs.replace(SPACE, lambda_over_d=(3, 3), small_stamp_share=0, noisy_share=0)
    scatters = []
    for error in (0.01, 0.1):
        rng = RandomSampler(200, create_generator())
        psfs = draw_space_psfs(space, torch.full((200, 1, 1), error), rng)
        true = crop_centre(psfs.true, 48)
        torch.testing.assert_close(true.sum((1, 2)), torch.ones(200))
        widths = [psf.square().sum((1, 2)) ** -0.5 for psf in (true, psfs.model)]
        scatters.append(float((widths[0] / widths[1]).log().std()))
    assert scatters[0] < 0.03 and 0.06 < scatters[1] < 0.15


def test_space_core_error_moves_flux_between_core_and_all_wings():
    radius = torch.hypot(*torch.meshgrid([compute_pixel_offsets(96)] * 2, indexing="ij"))
    rings = [(radius >= low) & (radius < high) for low, high in ((0, 4), (8, 12), (16, 22))]
    ring_fluxes = []
    for core_error in (0.0, 3.5):
        space = msgspec.structs.replace(SPACE, lambda_over_d=(3, 3), core_error=core_error)
        rng = RandomSampler(100, create_generator())
        true = draw_space_psfs(space, torch.full((100, 1, 1), 0.05), rng).true
        ring_fluxes.append(torch.stack([true[:, ring].sum(1) for ring in rings]))
    core, inner_wings, outer_wings = (ring_fluxes[1] / ring_fluxes[0]).log()
    torch.testing.assert_close(inner_wings, outer_wings, atol=0.015, rtol=0)
    assert np.corrcoef(core, outer_wings)[0, 1] < -0.8
    assert 0.03 < float((core - outer_wings).std()) < 3.5 * 0.05


def test_space_pixel_error_is_uncorrelated_and_confined_to_core():
    psfs = []
    for pixel_error in (0.0, 3.0):
        space = msgspec.structs.replace(SPACE, lambda_over_d=(3, 3), pixel_error=pixel_error)
        rng = RandomSampler(200, create_generator())
        psfs.append(draw_space_psfs(space, torch.full((200, 1, 1), 0.04), rng).true)
    log_ratio = (psfs[1] / psfs[0]).log()
    core, wings = crop_centre(log_ratio, 3), log_ratio[:, 20:23, 20:23]
    core_step, wing_step = (float(part.diff().std()) / math.sqrt(2) for part in (core, wings))
    # The rms of a uniform factor is 1 / sqrt(3).
    assert core_step == pytest.approx(3.0 * 0.04 / math.sqrt(3), rel=0.25)
    assert wing_step < 0.15 * core_step


def test_smoothed_noise_has_unit_rms_and_gaussian_correlation():
    sky = Sky(noise_smoothing=(0.9, 0.9), gradient=0)
    noise = draw_noise(sky, torch.zeros(20, 96, 96), RandomSampler(20, create_generator()))
    assert float(noise.std()) == pytest.approx(1, abs=0.02)
    correlation = float((noise[..., 1:] * noise[..., :-1]).mean())
    assert correlation == pytest.approx(math.exp(-1 / (4 * 0.9**2)), abs=0.03)


@pytest.mark.parametrize("views", [1, 3])
def test_sources_have_requested_bands_and_labelled_agn_flux(device, views):
    bands = Bands(configurations=((2, 1, 1), (0, 8, 1)))
    sky = Sky(small_cutout_share=0, bad_line_share=0, masked_patch_share=0, bad_pixel_share=0)
    sky = msgspec.structs.replace(sky, saturated_share=0, steep_gradient_share=0.5)
    space = msgspec.structs.replace(SPACE, small_stamp_share=0)
    simulator = Simulator(Prior(sky=sky, bands=bands, space=space), device=device, views=views)
    batch = simulator.draw_sources(6, 0).to("cpu")
    band_counts = count_bands(batch.labels)
    assert len(band_counts) == 6 * views == len(batch.labels["source_id"].unique())
    assert set(band_counts) == {3, 8}
    assert (batch.labels["flux_scale"][find_source_starts(batch.labels)] > 0).all()
    agn_flux = crop_centre(batch.image - batch.host, 48).sum((1, 2))
    assert (agn_flux / batch.labels["agn_flux"]).median() == pytest.approx(1, abs=0.01)
    assert simulator(20, 0).image.nan_to_num(0).equal(simulator(20, 0).image.nan_to_num(0))
    assert len(simulator(20, 0).image) == 20


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"bands": {"configurations": [[5, 4, 1]]}}, "1 to 8 images"),
        ({"bands": {"configurations": []}}, "1 to 8 images"),
        ({"space": {}}, r"needs `\[prior.bands\]`"),
    ],
)
def test_invalid_prior_is_rejected(tables, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(tables, Prior)
