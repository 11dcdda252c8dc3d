"""The sources of a result table: their row indices and the values that their rows share."""

from dataclasses import dataclass

import numpy as np
from astropy.table import Table

from hostlight.errors import InputError
from hostlight.evaluation.columns import get_float_column, get_text_column, parse_input_column
from hostlight.io.sources.grouping import find_first_rows, find_position_conflict
from hostlight.population.result_table import ResultTable, read_redshifts
from hostlight.results.columns import COLUMNS

_RELATIVE_TOLERANCE = 1e-2
_ROW_COLUMNS = {"psf", "variance", "sigma", "weight", "mask", "filter", "wavelength", "rejected"}


@dataclass(frozen=True)
class SourceIndex:
    column: str
    """The column that identifies each source; empty if each row is its own."""
    indices: np.ndarray
    """Each row's source. Sources are numbered in order of their first rows."""
    first_rows: np.ndarray
    usable: np.ndarray
    """Whether each row has a result that is not rejected."""
    statuses: np.ndarray
    """For each row, "ok" or the reason that it is not usable."""

    @property
    def has_result(self) -> np.ndarray:
        """Whether each source has a usable row."""
        return np.bincount(self.indices, self.usable) > 0

    def read_source_values(
        self, results: ResultTable, name: str, low: float, high: float, strict: bool = False
    ) -> np.ndarray:
        """Return column `name` for each source, from any of its rows; they must agree.

        A value outside `low` to `high` is an error if `strict`, and otherwise a sentinel.
        A source with no usable row gets NaN if its rows disagree.
        """
        table = results.table
        values = read_redshifts(table) if name == "z" else get_float_column(table, name)
        is_outside = (values < low) | (values > high) | np.isinf(values)
        if strict and is_outside.any():
            row = is_outside.argmax()
            raise InputError(
                f"{results.origin}, row {row + 1}: {name} is {values[row]:g}; "
                f"expected {low:g} to {high:g}."
            )
        values[is_outside] = np.nan
        minima, maxima = np.full((2, len(self.first_rows)), np.nan)
        np.fmin.at(minima, self.indices, values)
        np.fmax.at(maxima, self.indices, values)
        differs = maxima - minima > _RELATIVE_TOLERANCE * np.fmax(maxima, 0.1)
        if (is_invalid := differs & self.has_result).any():
            source = is_invalid.argmax()
            raise InputError(
                f"{results.origin}, row {self.first_rows[source] + 1}: its source's rows give "
                f"{name} from {minima[source]:g} to {maxima[source]:g}. Check --group-by."
            )
        return np.where(differs, np.nan, (minima + maxima) / 2)

    def build_source_table(self, results: ResultTable) -> Table:
        """Return the identifier, the position, and the input columns that are equal per source."""
        table = results.table
        columns = {self.column: table[self.column][self.first_rows]} if self.column else {}
        for name, column in table.columns.items():
            is_measured = (
                name in COLUMNS or name.removesuffix("_err") in COLUMNS or name in _ROW_COLUMNS
            )
            if is_measured or column.ndim != 1:
                continue
            values = np.asarray(column)
            first_values = values[self.first_rows][self.indices]
            is_equal = (values == first_values) | (
                (values != values) & (first_values != first_values)
            )
            if name in ("ra", "dec", "z") or is_equal.all():
                columns[name] = column[self.first_rows]
        return Table(columns)

    def summarise_rows(self, results: ResultTable) -> tuple[np.ndarray, np.ndarray]:
        """Return the flags of any of each source's rows, and its status."""
        flags: list[dict[str, None]] = [{} for _ in self.first_rows]
        flag_names = get_text_column(results.table, "flag_names")
        for row in np.flatnonzero(flag_names != ""):
            flags[self.indices[row]].update(dict.fromkeys(flag_names[row].split()))
        statuses = np.where(self.has_result, "ok", self.statuses[self.first_rows])
        return np.array([" ".join(names) for names in flags]), statuses


def index_sources(results: ResultTable, group_by: str | None) -> SourceIndex:
    """Group rows by `group_by`; by default by the table's own grouping, source_id or object_id."""
    table, statuses = results.table, _get_row_statuses(results)
    if group_by:
        column = results.find_column(group_by, "--group-by")
    else:
        # A CSV file has no metadata, but keeps the source_index of a grouped run.
        candidates = (str(table.meta.get("group_by") or "source_id"), "source_index", "object_id")
        column = next(filter(None, map(results.find_column, candidates)), None)
    keys = table[column] if column else np.arange(len(table))
    first_rows, indices = np.unique(find_first_rows(keys), return_inverse=True)
    sources = SourceIndex(column or "", indices, first_rows, statuses == "ok", statuses)
    _validate_positions(results, sources)
    if column == "object_id" and "image" in table.colnames:
        _validate_distinct_images(results, sources)
    return sources


def _get_row_statuses(results: ResultTable) -> np.ndarray:
    table = results.table
    names = ("host_mag", "host_mag_lo", "host_mag_lo2", "agn_mag")
    has_magnitude = np.isfinite([results.read_magnitudes(name) for name in names]).any(0)
    statuses = get_text_column(table, "status")
    lowercase_statuses = np.strings.lower(statuses)
    is_failed = ~np.isin(lowercase_statuses, ("", "ok"))
    if "ok" not in lowercase_statuses:  # Another program's status column has other meanings.
        is_failed &= ~has_magnitude
    return np.select(
        [is_failed, get_float_column(table, "rejected") == 1, ~has_magnitude],
        [statuses, "every band was rejected", "it has no apparent AB magnitude"],
        "ok",
    )


def _validate_positions(results: ResultTable, sources: SourceIndex) -> None:
    """Raise InputError if the rows of one source are at different positions."""
    positions = np.column_stack([parse_input_column(results.table, name) for name in ("ra", "dec")])
    rows = np.flatnonzero(sources.usable & np.isfinite(positions).all(1))
    first_rows = rows[find_first_rows(sources.indices[rows])]
    differs = (positions[rows] != positions[first_rows]).any(1)
    for pair in np.column_stack([first_rows, rows])[differs]:
        if message := find_position_conflict([*map(tuple, positions[pair].tolist())]):
            raise InputError(f"{results.origin}, row {pair[1] + 1}: {message}")


def _validate_distinct_images(results: ResultTable, sources: SourceIndex) -> None:
    """Reject several objects of one image whose `object_id` is the default, the file's stem."""
    images, bands = (get_text_column(results.table, name) for name in ("image", "band"))
    rows = np.flatnonzero(sources.usable & (images != ""))
    keys = zip(*(values[rows].tolist() for values in (sources.indices, images, bands)), strict=True)
    if len(repeated_rows := rows[find_first_rows(keys) != np.arange(len(rows))]):
        raise InputError(
            f"{results.origin}, row {repeated_rows[0] + 1}: an earlier row has the same object_id, "
            "image and band. Name the column that identifies each source with --group-by."
        )
