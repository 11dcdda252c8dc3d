"""`hostlight.infer_population`: a sample's distributions, and its hosts' posteriors under them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.table import Column, Table
from scipy import sparse

from hostlight.errors import InputError
from hostlight.evaluation.catalogues import Catalogue
from hostlight.evaluation.columns import get_float_column, get_text_column
from hostlight.evaluation.sources import read_source_indices, read_wavelengths
from hostlight.execution.outputs import prepare_outputs
from hostlight.inference.flags import Flag
from hostlight.io.fitsfile import FitsFile
from hostlight.io.limits import validate_integer
from hostlight.io.sources.grouping import SOURCE_ID, find_first_rows
from hostlight.io.tables.catalogues import write_catalogue
from hostlight.population import distributions, reweighting
from hostlight.population.bins import assign_bins
from hostlight.population.distributions import Axis, BinDistribution
from hostlight.population.hierarchical import HistogramGrid, sample_population, sum_other_axes
from hostlight.population.result_table import ResultTable, open_result_table
from hostlight.population.systematics import add_systematic_errors
from hostlight.progress import track_progress

MIN_SOURCES = 50
"""With fewer, a histogram's posterior is mostly its prior."""
MIN_SAMPLES = 200

_QUANTITIES = ("bt", "re", "q", "host_mag", "agn_mag")
_REQUIRED_COLUMNS = ("flags", "zero_point", "host_mag", "agn_mag", "re_lo", "re_hi")
_BT_EDGES = np.array([0, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 1])
_CONTRAST_EDGES = np.array([-3, -2, -1.5, *np.arange(-1.2, 1.3, 0.3).round(1), 1.6, 2, 3])
_Q_EDGES = np.array([0, 0.15, 0.3, 0.5, 0.7, 0.85, 1])
_RADIUS_BIN_COUNT, _RADIUS_MARGIN = 14, 0.15  # The margin is in dex.
_RANGE_SOURCE_COUNT = 1000
_MAGNITUDE_BINS, _MAGNITUDE_MARGIN = 8, 0.25
# The axes are B/T, R_e, contrast, axis ratio and total magnitude. B/T is independent of the two
# that decide whether a host is detected. Otherwise only the undetected hosts would constrain their
# own B/T, and errors in the network's posteriors would exceed that constraint.
_CORRELATED_AXES = ((0, 1), (0, 3), (1, 2), (1, 4), (2, 4))
_UNBOUNDED_AXES = (1, 2, 4)
# The uniform fraction of each histogram when it serves as a prior, which allows for outliers.
_OUTLIER_FRACTION = 0.25
_CHUNK_DRAWS = 2**21
_PRIOR_DESCRIPTION = "inferred from the sample"
_FILE_NAMES = ("hosts.fits", "summary.ecsv", "distributions.ecsv", "distributions.png")
_log = logging.getLogger(__name__)


class PopulationResult(NamedTuple):
    """The tables that `infer_population` writes."""

    hosts: Table
    """The input's rows, with their posteriors under the inferred distribution."""
    summary: Table
    """For each bin of the sample, the disc fraction and each quantity's mean and width."""
    distributions: Table
    """The histograms of B/T, log10 R_e and log10 contrast, with their intervals."""


class _Sample:
    """The sources in the inference, each represented by its reference row."""

    def __init__(self, results: ResultTable, physical_sizes: bool) -> None:
        self.results, table = results, results.table
        self.reference_rows = _find_reference_rows(results)
        scales = reweighting.get_kpc_scales(table) if physical_sizes else np.ones(len(table))
        self._log_scales = np.asarray(np.log10(scales), np.float32)
        rows = np.unique(self.reference_rows[self.reference_rows >= 0])
        has_source = np.asarray(table["flags"])[rows] & Flag.no_source == 0
        self.rows = rows[has_source & np.isfinite(scales[rows])]
        _check_source_count(
            f"{results.origin}", len(self.rows), " with a redshift" * physical_sizes
        )

        bounds = [get_float_column(table, f"re{suffix}") * scales for suffix in ("_lo", "_hi")]
        radii = np.log10(np.concatenate([bound[self.rows] for bound in bounds]))
        if not np.isfinite(radii).any():
            raise InputError(
                f"{results.origin}: no host is detected, so the sizes are unconstrained."
            )
        # Undetected hosts have no bounds in the table, so the draws of a subsample stand for them.
        subsample = self.rows[:: len(self.rows) // _RANGE_SOURCE_COUNT + 1]
        draws = np.log10(results.read_draws("re", subsample)) + self._log_scales[subsample, None]
        radii = np.append(radii, np.nanpercentile(draws, [0.5, 99.5]))
        low, high = np.nanmin(radii) - _RADIUS_MARGIN, np.nanmax(radii) + _RADIUS_MARGIN
        name, unit = ("log_re_kpc", "kpc") if physical_sizes else ("log_re", "arcsec")
        self.axes = (
            Axis("bt", "B/T", _BT_EDGES),
            Axis(name, f"log10 R_e / {unit}", np.linspace(low, high, _RADIUS_BIN_COUNT + 1)),
            Axis("log_contrast", "log10 AGN / host flux", _CONTRAST_EDGES),
        )
        # Axis ratio and total magnitude are not reported, but they correlate with those that are.
        magnitudes = (get_float_column(table, f"{name}_mag")[self.rows] for name in ("host", "agn"))
        low, high = np.nanpercentile(_add_magnitudes(*magnitudes), [1, 99])
        edges = np.linspace(low - _MAGNITUDE_MARGIN, high + _MAGNITUDE_MARGIN, _MAGNITUDE_BINS + 1)
        self.grid = HistogramGrid(
            [*(axis.edges for axis in self.axes), _Q_EDGES, edges],
            _CORRELATED_AXES,
            _UNBOUNDED_AXES,
        )

    def select_one_band(self, mask: np.ndarray) -> np.ndarray:
        """Reduce a `mask` of `rows` to the middle band of each source that was not grouped."""
        table = self.results.table
        indices = np.flatnonzero(mask & ~(get_float_column(table, "band_count")[self.rows] > 1))
        if not (len(indices) and (column := self.results.find_column(SOURCE_ID))):
            return mask
        rows = self.rows[indices]
        _, sources, counts = np.unique(
            find_first_rows(table[column][rows]), return_inverse=True, return_counts=True
        )
        order = np.lexsort((read_wavelengths(table)[rows], sources))
        bands = get_text_column(table, "band")[rows]
        middle_bands = bands[order[counts.cumsum() - counts + (counts - 1) // 2]]
        reduced_mask = mask.copy()
        reduced_mask[indices] = bands == middle_bands[sources]
        return reduced_mask

    def split_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        chunk_size = max(_CHUNK_DRAWS // self.results.sample_counts["prior"], 1)
        return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))

    def read_coordinates(self, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the draws of `rows` along each axis of the grid, and their prior density."""
        bt, radius, q, host_mag, agn_mag, prior = (
            self.results.read_draws(name, rows) for name in (*_QUANTITIES, "prior")
        )
        if np.isnan(bt).any():
            raise InputError(
                f"{self.results.origin}: has no shape draws for undetected hosts, which the "
                "inference needs. Run this version of `hostlight measure` with --draws."
            )
        contrast = _clip_to_edges(0.4 * (host_mag - agn_mag), _CONTRAST_EDGES)
        total_mag = _clip_to_edges(_add_magnitudes(host_mag, agn_mag), self.grid.edges[-1])
        return [bt, np.log10(radius) + self._log_scales[rows, None], contrast, q, total_mag], prior


def _add_magnitudes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second) - 2.5 * np.log10(1 + 10 ** (-0.4 * abs(first - second)))


def _clip_to_edges(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Clip `values` to the centres of the outer bins of `edges`, which makes those bins open."""
    return values.clip(float(edges[:2].mean()), float(edges[-2:].mean()))


def _check_source_count(name: str, count: int, condition: str = "") -> None:
    if count < MIN_SOURCES:
        raise InputError(
            f"{name}: has {count} measured sources{condition}, too few to infer a distribution "
            f"from. At least {MIN_SOURCES} are required."
        )


def _find_reference_rows(results: ResultTable) -> np.ndarray:
    """Return, for each row, its source's reference row; -1 if the row has no result."""
    table = results.table
    references = np.where(
        np.isfinite(get_float_column(table, "host_mag")), np.arange(len(table)), -1
    )
    joint_rows = np.flatnonzero((get_float_column(table, "band_count") > 1) & (references >= 0))
    if not len(joint_rows):
        return references
    if (source_indices := read_source_indices(table)) is None:
        raise InputError(f"{results.origin}: has band_count but no source_index. Keep that column.")
    sources = np.unique(source_indices[joint_rows], return_inverse=True)[1]
    is_reference = get_float_column(table, "is_reference")[joint_rows] == 1
    if (is_invalid := np.bincount(sources, is_reference)[sources] != 1).any():
        raise InputError(
            f"{results.origin}, row {joint_rows[is_invalid][0] + 1}: its source does not have "
            "exactly one row with is_reference. Select complete sources, with all their bands."
        )
    reference_by_source = joint_rows[is_reference][sources[is_reference].argsort()]
    references[joint_rows] = reference_by_source[sources]
    return references


def _check_draws(results: ResultTable) -> None:
    counts, table = results.sample_counts, results.table
    if not {*_QUANTITIES, "prior"} <= counts.keys():
        raise InputError(
            f"{results.origin}: has no posterior draws. Run `hostlight measure` with --draws, "
            "and write a .fits or .parquet file."
        )
    if missing_names := [name for name in _REQUIRED_COLUMNS if name not in table.colnames]:
        raise InputError(
            f"{results.origin}: lacks the columns {', '.join(missing_names)}, which "
            "`hostlight measure` writes. Keep them."
        )
    if counts["prior"] < MIN_SAMPLES:
        raise InputError(
            f"{results.origin}: has {counts['prior']} draws for each object. Measure with "
            f"--samples {MIN_SAMPLES} or more."
        )


def _check_hosts_file(path: Path) -> None:
    """Refuse to overwrite `measure`'s output, whose usual name is also hosts.fits."""
    if not (path.is_file() and path.stat().st_size):
        return
    if FitsFile(path).hdus[-1].header.get_text("PRIOR") != _PRIOR_DESCRIPTION:
        raise InputError(
            f"{path}: is a table that infer-population did not write, and an output would "
            "overwrite it. Choose another directory for the output, or delete it first."
        )


def infer_population(
    hosts: Catalogue,
    output: Path | str | None = None,
    *,
    bin_by: str | None = None,
    bins: int | Sequence[float] | None = None,
    kpc: bool = False,
    draws: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> PopulationResult:
    """Infer a sample's distributions of B/T, R_e and contrast, with the model's prior divided out.

    It includes undetected hosts. The result has no correction for the sample's selection.

    Args:
        hosts: The result of `measure` with `draws`.
        output: A directory for the tables and the figure.
        bin_by: A column in whose bins the distributions are inferred too.
        bins: The number of equally populated bins, or their edges. By default there are three,
            or one for each value of a column of categories.
        kpc: Infer the distribution of R_e in kpc, not arcseconds. Sources need `z`.
        draws: Keep the draws, resampled, in the table of hosts.
        seed: Seeds the Monte Carlo sampler.
        progress: Show a progress bar.
    """
    rng = np.random.default_rng(validate_integer("seed", seed, 0, 2**63 - 1))
    if bins is not None and bin_by is None:
        raise InputError("--bins needs --bin-by, the column to divide the sample by.")
    results = open_result_table(hosts)
    _check_draws(results)
    sample = _Sample(results, kpc)
    masks = {"all": np.ones(len(sample.rows), bool)}
    if bin_by is not None:
        column = results.find_column(bin_by, "--bin-by") or bin_by
        masks |= assign_bins(results.table[[column]][sample.rows], column, bins)
    counted_masks = {label: sample.select_one_band(mask) for label, mask in masks.items()}
    for label, mask in counted_masks.items():
        _check_source_count(f"The bin {label}", mask.sum())
    paths = [] if output is None else [Path(output).expanduser() / name for name in _FILE_NAMES]
    for path in paths[:-1]:
        prepare_outputs(lambda: filter(None, [results.path]), path, paths[-1:], "infer-population")
    if paths:
        _check_hosts_file(paths[0])

    with track_progress(None, show=progress) as report_fraction:
        likelihoods, medians = _build_likelihoods(sample)
        bin_distributions, priors = {}, []
        for index, (label, mask) in enumerate(counted_masks.items()):
            report_fraction((index + 1) / (len(masks) + 2))
            members = likelihoods[mask & (likelihoods.sum(1) > 0)]
            total, reported = np.zeros(sample.grid.shape), []
            for probabilities in sample_population(sample.grid, members, rng):
                total += probabilities
                reported.append(sum_other_axes(probabilities, range(len(sample.axes))))
            priors.append(_add_outliers(total / len(reported)).ravel())
            no_psf = np.asarray(results.table["flags"])[sample.rows[mask]] & Flag.no_psf > 0
            perturbed = add_systematic_errors(sample.axes, np.array(reported), no_psf, rng)
            bin_distributions[label] = BinDistribution(
                int(mask.sum()), perturbed, list(medians[:, mask])
            )
        result = PopulationResult(
            _build_host_table(sample, masks, np.array(priors, np.float32), draws),
            distributions.build_summary_table(sample.axes, bin_distributions),
            distributions.build_distribution_table(sample.axes, bin_distributions),
        )
    for table, path in zip(result, paths, strict=False):
        write_catalogue(table, path)
    if paths:
        distributions.draw_distributions(sample.axes, bin_distributions, paths[-1])
    return result


def _add_outliers(probabilities: np.ndarray) -> np.ndarray:
    """Spread `_OUTLIER_FRACTION` of the cells' `probabilities` uniformly along each axis."""
    for axis in range(probabilities.ndim):
        uniform = probabilities.mean(axis, keepdims=True)
        probabilities = probabilities + _OUTLIER_FRACTION * (uniform - probabilities)
    return probabilities


def _build_likelihoods(sample: _Sample) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the sources' likelihoods of the grid's cells, and their (axes, sources) medians."""
    blocks, medians = [], []
    for rows in sample.split_rows(sample.rows):
        coordinates, prior = sample.read_coordinates(rows)
        if not (prior > 0).any():
            raise InputError(
                f"{sample.results.origin}: its model does not state its prior's density. "
                "Measure with a model of the compact family."
            )
        blocks.append(sample.grid.build_likelihoods(*sample.grid.locate_draws(coordinates, prior)))
        reported = coordinates[: len(sample.axes)]
        medians.append([np.sort(values)[:, values.shape[1] // 2] for values in reported])
    return sparse.vstack(blocks, "csr"), np.hstack(medians)


def _build_host_table(
    sample: _Sample,
    masks: dict[str, np.ndarray],
    priors: np.ndarray,
    keep_draws: bool,
) -> Table:
    """Return the input's rows with each source reweighted to its own bin's row of `priors`."""
    results, table = sample.results, sample.results.table.copy()
    bin_indices = np.full(len(table), -1)
    for index, mask in enumerate(masks.values()):
        bin_indices[sample.rows[mask]] = index
    for name in (*_QUANTITIES, "prior") if keep_draws else ():
        table[f"{name}_draws"] = results.read_draws(name, np.arange(len(table)))
    effective_counts = np.full(len(table), np.nan, np.float32)
    is_member = (sample.reference_rows >= 0) & (bin_indices[sample.reference_rows] >= 0)
    for rows in sample.split_rows(np.flatnonzero(is_member)):
        references, inverse = np.unique(sample.reference_rows[rows], return_inverse=True)
        coordinates, prior = sample.read_coordinates(references)
        cells, weights = sample.grid.locate_draws(coordinates, prior)
        weights *= priors[bin_indices[references, None], cells]
        effective_counts[rows] = reweighting.count_effective_draws(weights)[inverse]
        is_reliable = effective_counts[rows] >= reweighting.MIN_EFFECTIVE_DRAWS
        rows, inverse = rows[is_reliable], inverse[is_reliable]
        indices = reweighting.resample_indices(weights[inverse])
        draws = {
            name: np.take_along_axis(results.read_draws(name, rows), indices, 1)
            for name in _QUANTITIES
        }
        columns = reweighting.summarise_rows(table[rows], draws)
        if keep_draws:
            draws["prior"] = np.take_along_axis((weights * prior)[inverse], indices, 1)
            columns |= {f"{name}_draws": values for name, values in draws.items()}
        for name in columns.keys() & table.colnames:
            table[name][rows] = columns[name]

    description = "The effective number of draws under the population's distribution"
    table["effective_draws"] = Column(effective_counts, description=description)
    table["reweighted"] = effective_counts >= reweighting.MIN_EFFECTIVE_DRAWS
    if count := np.count_nonzero(is_member & ~table["reweighted"]):
        _log.warning(
            f"{count:,} rows have under {reweighting.MIN_EFFECTIVE_DRAWS} effective draws and keep "
            "their original posterior; see the column reweighted. Increase --samples."
        )
    table.meta["prior"] = _PRIOR_DESCRIPTION
    return table
