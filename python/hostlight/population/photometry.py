"""The rows of a result table arranged by source and band, and draws of their magnitudes."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from scipy.stats import norm, qmc

from hostlight.errors import InputError
from hostlight.evaluation.columns import get_float_column, get_text_column, parse_input_column
from hostlight.evaluation.sources import get_nominal_wavelength
from hostlight.inference.summary import QUANTILES
from hostlight.io.images.surveys import normalise_band
from hostlight.io.limits import check_limit
from hostlight.kernels import summarise
from hostlight.population.filters import (
    FilterCurve,
    find_survey_curve,
    is_band_name,
    load_named_curve,
)
from hostlight.population.result_table import ResultTable

MAX_BANDS = 32
_SAMPLE_COUNT = 1024
_MAX_WAVELENGTH = 30.0  # Micrometres. A larger value is in another unit.
_MAX_FAINT_ERROR = 3.0  # Magnitudes; it replaces the open end of an interval.


@dataclass(frozen=True)
class Band:
    label: str
    """The suffix of its output columns."""
    wavelength: float
    """In micrometres."""
    curve: FilterCurve | None


@dataclass(frozen=True)
class BandGrid:
    """The table's bands in order of wavelength, and each source's row in each."""

    bands: list[Band]
    rows: np.ndarray
    """(sources, bands) row indices; -1 where a source has no usable row."""

    def gather_values(self, column: np.ndarray, sources: slice = slice(None)) -> np.ndarray:
        """Arrange a float column as (sources, bands), with NaN for a missing row."""
        return np.where(self.rows[sources] >= 0, column[self.rows[sources]], np.nan)

    def list_adjacent_pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of band indices that are adjacent in any source."""
        patterns = map(np.flatnonzero, np.unique(self.rows >= 0, axis=0))
        return sorted({pair for indices in patterns for pair in pairwise(indices.tolist())})


def build_band_grid(
    results: ResultTable,
    source_indices: np.ndarray,
    is_usable: np.ndarray,
    survey: str | None,
    requires_curves: bool,
) -> BandGrid:
    """Arrange the `usable` rows. A source's second image in one filter is a band of its own."""
    table = results.table
    band_names = get_text_column(table, "band").tolist()
    filter_names = get_text_column(table, results.find_column("filter") or "filter").tolist()
    wavelengths = parse_input_column(table, "wavelength")
    directory = results.path.parent if results.path else Path()

    @cache
    def find_curve(name: str, filter_name: str) -> FilterCurve | None:
        if filter_name and not is_band_name(filter_name):
            return load_named_curve(filter_name, directory)
        if not (requires_curves or survey):
            return None
        if curve := find_survey_curve(filter_name or name, survey):
            return curve
        cause = f"survey {survey} has no band" if survey else "no filter curve is known for band"
        raise InputError(
            f"{results.origin}: {cause} {filter_name or name!r}. Name the survey with --survey, "
            "or the curve in a filter column."
        )

    counts: Counter[tuple[int, str, str]] = Counter()
    rows_by_key: dict[tuple[str, str, int], list[int]] = {}
    name_by_lowercase: dict[str, str] = {}
    names_by_curve: dict[tuple[str, FilterCurve], tuple[str, str]] = {}
    for row, source in zip(
        np.flatnonzero(is_usable).tolist(), source_indices[is_usable].tolist(), strict=True
    ):
        name = band_names[row]
        if not (name or filter_names[row]) and 0 < wavelengths[row] <= _MAX_WAVELENGTH:
            name = f"{1000 * wavelengths[row]:.0f}nm"
        names = name_by_lowercase.setdefault(name.lower(), name), filter_names[row]
        if curve := find_curve(*names):  # Spellings such as r and HSC-R are one band.
            names = names_by_curve.setdefault((normalise_band(names[0]), curve), names)
        counts[source, *names] += 1
        rows_by_key.setdefault((*names, counts[source, *names]), []).append(row)
    hint = "Check that --group-by names the column that identifies each source."
    check_limit(results.origin, len(rows_by_key), MAX_BANDS, "distinct bands", hint)

    filter_counts = Counter(band for band, _, occurrence in rows_by_key if occurrence == 1)
    entries = []
    for (name, filter_name, occurrence), rows in sorted(rows_by_key.items()):
        curve = find_curve(name, filter_name)
        wavelength = curve.effective_wavelength if curve else wavelengths[rows[0]]
        if not 0 < wavelength <= _MAX_WAVELENGTH:
            wavelength = get_nominal_wavelength(filter_name or name) or 0.0
        if not wavelength and len(rows_by_key) > 1:
            raise InputError(
                f"{results.origin}: the wavelength of band {name!r} is unknown. "
                "Add a wavelength column, in micrometres, or a filter column."
            )
        label = (
            curve.name if curve and filter_name and (filter_counts[name] > 1 or not name) else name
        )
        label = re.sub(r"\W+", "_", label or filter_name, flags=re.ASCII).strip("_")[:30] or "band"
        entries.append((Band(label + f"_{occurrence}" * (occurrence > 1), wavelength, curve), rows))

    entries.sort(key=lambda entry: entry[0].wavelength)
    labels = Counter(band.label.lower() for band, _ in entries)
    if repeated := [label for label, count in labels.items() if count > 1]:
        raise InputError(f"{results.origin}: two bands have the label {repeated[0]!r}. Rename one.")
    grid = np.full((source_indices.max() + 1, len(entries)), -1)
    for index, (_, rows) in enumerate(entries):
        grid[source_indices[rows], index] = rows
    return BandGrid([band for band, _ in entries], grid)


@cache
def get_normal_deviates(sample_count: int) -> np.ndarray:
    """Return (2 MAX_BANDS + 3, sample_count) independent standard normals.

    They are quasi-random and the same for every source, so intervals have almost no sampling noise
    and do not depend on the rows' order.
    """
    sequence = qmc.Sobol(2 * MAX_BANDS + 3, seed=0).random_base2((sample_count - 1).bit_length())
    return norm.ppf(sequence[:sample_count].T).astype(np.float32)


def summarise_array(draws: np.ndarray) -> np.ndarray:
    """Return the summaries of `SUFFIXES` along the last axis of `draws`."""
    return summarise(torch.from_numpy(np.asarray(draws, np.float32)), QUANTILES).numpy()


def _validate_intervals(results: ResultTable, name: str, rows: np.ndarray) -> None:
    """Reject errors in the interval columns of magnitude `name`, and log missing intervals."""
    median, low, high = (results.read_magnitudes(name + end)[rows] for end in ("", "_lo", "_hi"))
    if (is_invalid := np.maximum(low, high) < median / 2).any():
        index = is_invalid.argmax()
        raise InputError(
            f"{results.origin}, row {rows[index] + 1}: {name}_hi is {high[index]:g} and {name} is "
            f"{median[index]:g}. {name}_lo and {name}_hi are the 68% interval's ends, not errors."
        )
    has_draws = name in results.sample_counts
    if not has_draws and (count := np.count_nonzero(np.isfinite(median) & np.isnan(low))):
        logging.getLogger(__name__).warning(
            f"{count:,} rows have {name} but no {name}_lo, so they give no colour, mass or "
            "luminosity. Add the ends of their 68% intervals."
        )


class ComponentMagnitudes:
    """The magnitudes of the host or the AGN, less the (sources, bands) `extinction`."""

    def __init__(
        self, results: ResultTable, grid: BandGrid, component: str, extinction: np.ndarray
    ) -> None:
        self._results, self._grid, self._extinction = results, grid, extinction
        self.component, table = component, results.table
        _validate_intervals(results, f"{component}_mag", grid.rows[grid.rows >= 0])
        self._first_deviate = 3 + MAX_BANDS * (component == "agn")
        median, low, high, limit = (
            self.read_values(suffix) for suffix in ("", "_lo", "_hi", "_lo2")
        )
        is_undetected = grid.gather_values(get_float_column(table, f"{component}_detected")) == 0
        self.detected = np.isfinite(median) & ~is_undetected
        # The bound that is quoted for an undetected component, at two sigma.
        self._limit = np.where(np.isfinite(limit), limit, np.fmin(2 * low - median, low))
        self._median, self._bright_error = median, abs(median - low)
        self._faint_error = np.fmin(abs(high - median), _MAX_FAINT_ERROR)
        self.has_draws = f"{component}_mag" in results.sample_counts
        self.sample_count = results.sample_counts.get(f"{component}_mag", _SAMPLE_COUNT)

    def read_values(self, suffix: str) -> np.ndarray:
        """Return (sources, bands) of the column with `suffix`; infinite bounds are kept."""
        column = self._results.read_magnitudes(f"{self.component}_mag{suffix}")
        return self._grid.gather_values(column) - self._extinction

    def draw_magnitudes(self, sources: slice) -> np.ndarray:
        """Return (sources, bands, samples) draws, NaN for a missing band.

        Without stored draws the bands are independent. A detection is then a split normal, and the
        flux of a non-detection is half-normal.
        """
        rows = self._grid.rows[sources]
        if self.has_draws:
            draws = np.full((*rows.shape, self.sample_count), np.nan, np.float32)
            draws[rows >= 0] = self._results.read_draws(f"{self.component}_mag", rows[rows >= 0])
            return draws - np.asarray(self._extinction[sources, :, None], np.float32)
        deviates = get_normal_deviates(self.sample_count)[self._first_deviate :][: rows.shape[1]]
        median, bright_error, faint_error, limit = (
            np.asarray(values[sources, :, None], np.float32)
            for values in (self._median, self._bright_error, self._faint_error, self._limit)
        )
        draws = median + deviates * np.where(deviates < 0, bright_error, faint_error)
        flux_ratios = norm.isf(norm.cdf(deviates) / 2) / norm.isf(norm.cdf(-2) / 2)
        return np.where(
            self.detected[sources, :, None],
            draws,
            limit - 2.5 * np.asarray(np.log10(flux_ratios), np.float32),
        )
