"""Samples from the prior over the labels, and its density."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hostlight.simulation.compact.prior import Population
from hostlight.simulation.compact.sampler import RandomSampler, evaluate_pdf

_CONTRAST_STEPS = 600
_PIVOT_PIXEL_SCALE, _MAX_PIXEL_RATIO = 0.168, 6.0


def compute_host_trends(
    population: Population, host_flux: Tensor, pixel_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the brightness, from 0 for faint hosts to 1 for bright, and the median log10 `re`."""
    low, high = population.log_host_flux_span
    brightness = ((host_flux.log10() - low) / (high - low)).clamp(0, 1)
    low, high = population.log_re
    median_log_re = low + (high - low) * brightness
    if pixel_scale is not None:
        pixel_ratio = (_PIVOT_PIXEL_SCALE / pixel_scale).clamp(1, _MAX_PIXEL_RATIO)
        median_log_re = median_log_re + population.size_exponent * pixel_ratio.log10()
    return brightness, median_log_re


def draw_labels(
    population: Population, rng: RandomSampler, pixel_scale: Tensor | None = None
) -> dict[str, Tensor]:
    """Draw `bt`, `re`, `q`, `host_flux` and `agn_flux`."""
    contrast = 10 ** rng.draw_histogram(population.log_contrast)
    host_flux = 10 ** rng.draw_histogram(population.log_flux) / (1 + contrast)
    brightness, median_log_re = compute_host_trends(population, host_flux, pixel_scale)
    bt_bright, bt_faint = map(rng.draw_histogram, (population.bt_bright, population.bt_faint))
    bt = torch.where(rng.draw_bernoulli(brightness), bt_bright, bt_faint)
    is_spheroid = rng.draw_bernoulli(bt)
    q_spheroid, q_disc = map(rng.draw_histogram, (population.q_spheroid, population.q_disc))
    q = torch.where(is_spheroid, q_spheroid, q_disc)
    re = 10 ** (median_log_re + rng.draw_histogram(population.log_re_scatter))
    return {"bt": bt, "re": re, "q": q, "host_flux": host_flux, "agn_flux": host_flux * contrast}


def redraw_agn(population: Population, labels: Mapping[str, Tensor], rng: RandomSampler) -> Tensor:
    """Draw a new AGN flux for each host, from the prior conditioned on `host_flux`."""
    low, *_, high = population.log_contrast.edges
    steps = torch.arange(_CONTRAST_STEPS, device=rng.device) + rng.draw_uniform()
    log_contrast = low + (high - low) / _CONTRAST_STEPS * steps
    agn_flux = labels["host_flux"] * 10**log_contrast
    log_flux = (labels["host_flux"] + agn_flux).log10()
    weight = evaluate_pdf(population.log_contrast, log_contrast)
    weight *= evaluate_pdf(population.log_flux, log_flux)
    low, *_, high = population.log_flux.edges
    cumulative = (weight * (low <= log_flux) * (log_flux <= high)).cumsum(-1)
    index = (cumulative < rng.draw_uniform() * cumulative[..., -1:]).sum(-1, keepdim=True)
    # For a host at the boundary of the prior, every grid point may have zero weight.
    return torch.where(cumulative[..., -1:] > 0, agn_flux.gather(-1, index), labels["agn_flux"])


def compute_prior_density(
    population: Population, labels: Mapping[str, Tensor], pixel_scale: Tensor | None = None
) -> Tensor:
    """Return the density over `bt`, `q`, log10 `re`, log10 `host_flux` and log10 `agn_flux`.

    The map from the logs of the two fluxes to those of their sum and ratio has unit Jacobian. A
    posterior extends slightly beyond the prior's support, where the boundary density is returned.
    """
    bt, q, host_flux, agn_flux = (labels[name] for name in ("bt", "q", "host_flux", "agn_flux"))
    brightness, median_log_re = compute_host_trends(population, host_flux, pixel_scale)
    faint_density = evaluate_pdf(population.bt_faint, bt)
    return (
        evaluate_pdf(population.log_flux, (host_flux + agn_flux).log10())
        * evaluate_pdf(population.log_contrast, (agn_flux / host_flux).log10())
        * evaluate_pdf(population.log_re_scatter, labels["re"].log10() - median_log_re)
        * faint_density.lerp(evaluate_pdf(population.bt_bright, bt), brightness)
        * evaluate_pdf(population.q_disc, q).lerp(evaluate_pdf(population.q_spheroid, q), bt)
    )
