"""Each object's posterior under a population's distribution in place of the model's prior."""

import numpy as np
import torch
from astropy.table import Table

from hostlight.evaluation.columns import get_float_column
from hostlight.inference.distances import kpc_per_arcsec
from hostlight.inference.flags import Flag
from hostlight.inference.summary import (
    SHAPE_QUANTITIES,
    SUFFIXES,
    add_derived_quantities,
    detect_components,
    summarise_draws,
)
from hostlight.population.result_table import get_cosmology, read_redshifts

MIN_EFFECTIVE_DRAWS = 20
"""An object with fewer keeps the posterior of `measure`."""


def count_effective_draws(weights: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size of each row of `weights`."""
    weights = weights.astype(float)
    return weights.sum(1) ** 2 / np.maximum(np.square(weights).sum(1), 1e-300)


def resample_indices(weights: np.ndarray) -> np.ndarray:
    """Return equally weighted indices into each row of `weights`, by systematic resampling."""
    row_count, sample_count = weights.shape
    cumulative = weights.cumsum(1, dtype=float)
    ends = np.floor(cumulative / cumulative[:, -1:] * sample_count + 0.5).astype(int)
    repeats = np.diff(ends, axis=1, prepend=0).ravel()
    return np.tile(np.arange(sample_count), row_count).repeat(repeats).reshape(weights.shape)


def summarise_rows(table: Table, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `measure`'s posterior columns for the rows of `table`, from new `draws`."""
    zero_points = np.asarray(get_float_column(table, "zero_point"), np.float32)[:, None]
    labels = {name: torch.from_numpy(draws[name]) for name in SHAPE_QUANTITIES}
    for component in ("host", "agn"):
        fluxes = 10 ** (0.4 * (zero_points - draws[f"{component}_mag"]))
        labels[f"{component}_flux"] = torch.from_numpy(fluxes)
    magnitudes = {name: torch.from_numpy(draws[name]) for name in ("host_mag", "agn_mag")}
    summaries = summarise_draws(add_derived_quantities(labels) | magnitudes)

    flags = torch.from_numpy(np.asarray(table["flags"], np.int64))
    is_joint = bool(table.meta.get("joint_model"))
    has_groups = "band_count" in table.colnames
    band_count = torch.tensor(np.asarray(table["band_count"], np.int64) if has_groups else 1)
    no_psf = flags & Flag.no_psf > 0
    detections = detect_components(summaries["agn_fraction"], no_psf, is_joint, band_count)
    agn_detected, host_detected = (values & (flags & Flag.no_source == 0) for values in detections)
    for name in SHAPE_QUANTITIES:
        summaries[name] = summaries[name].masked_fill(~host_detected[:, None], torch.nan)
    if "re_kpc" in table.colnames:
        scales = torch.from_numpy(get_kpc_scales(table)).float()
        summaries["re_kpc"] = summaries["re"] * scales[:, None]
    columns = {
        name + suffix: summary[:, index].numpy()
        for name, summary in summaries.items()
        for index, suffix in enumerate(SUFFIXES)
    }
    return columns | {"agn_detected": agn_detected.numpy(), "host_detected": host_detected.numpy()}


def get_kpc_scales(table: Table) -> np.ndarray:
    """Return each row's kpc per arcsecond, in the cosmology that `table` was measured with."""
    scales = kpc_per_arcsec(read_redshifts(table), *get_cosmology(table))
    if "z" in table.colnames and "hubble" in table.meta and "cosmology" not in table.meta:
        return scales
    # The metadata do not define the cosmology, as with an astropy one, but `re_kpc` implies it.
    measured_scales = get_float_column(table, "re_kpc") / get_float_column(table, "re")
    return np.where(np.isfinite(measured_scales), measured_scales, scales)
