"""`Sources`: the input rows, stored as columns and parsed to an `ObservationSpec` on access."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from astropy.table import Table

from hostlight.io.psfs.auto import AutoPsf
from hostlight.io.psfs.paths import list_psf_names, list_psf_paths
from hostlight.io.tables.cells import format_path, is_missing, parse_angle, parse_number, parse_path
from hostlight.io.tables.columns import BATCH_ROW_COUNT
from hostlight.observation import NOISE_FIELDS, ObservationSpec
from hostlight.psf.model import StarFiles

PLANE_FIELDS = ("image", "psf", *NOISE_FIELDS, "mask")
NUMERIC_FIELDS: tuple[str, ...] = (
    "ra",
    "dec",
    "z",
    "zero_point",
    "pixel_scale",
    "psf_oversampling",
)
NUMERIC_FIELDS += ("wavelength", "psf_error", "psf_fwhm", "x_pixel", "y_pixel")
POSITION_FIELDS = (("ra", "dec"), ("x_pixel", "y_pixel"))
MIN_SENTINEL_REDSHIFT = 90
"""A redshift at or above it, such as 99 or 9999, is unknown."""
_VALID_RANGES = {
    "zero_point": (-math.inf, math.inf),
    "x_pixel": (-math.inf, math.inf),
    "y_pixel": (-math.inf, math.inf),
    # GALEX to MIRI. Any of these in nanometres or Angstrom is above the range.
    "wavelength": (0.1, 30.0),
    "psf_error": (0.0, 0.5),
    "psf_fwhm": (0.01, 20.0),
}
_EXPECTED_VALUES = {
    "ra": "degrees, or hh:mm:ss",
    "dec": "degrees between -90 and 90, or dd:mm:ss",
    **dict.fromkeys(("zero_point", "x_pixel", "y_pixel"), "a number"),
    "wavelength": "0.1 to 30 micrometres (620 nm and 6200 Angstrom are 0.62)",
    "psf_error": "a fraction from 0 to 0.5 (1.5% is 0.015)",
    "psf_fwhm": "0.01 to 20 arcseconds",
    **dict.fromkeys(PLANE_FIELDS, "a file name"),
}
_NO_IMAGE = Path()
_PATH_TYPES = (str, bytes, Path)
_PARSE_ROW_COUNT = 256


def parse_field(field: str, cell: Any, directory: Path = Path()) -> Any:
    """Return `cell` as the spec's `field`, or None if missing. Raise ValueError if invalid."""
    if field in PLANE_FIELDS:
        is_array = isinstance(cell, np.ndarray) and cell is not np.ma.masked
        return cell if is_array or isinstance(cell, AutoPsf) else parse_path(cell, directory)
    if field in ("header", "psf_header", "error_message", "source_index"):
        return cell
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if field == "object_id":
        return cell
    if field == "band":
        return None if is_missing(cell) else str(cell).strip()
    if field in ("ra", "dec"):
        value = parse_angle(cell, default_to_hours=field == "ra")
        is_valid = value is None or abs(value) <= (360 if field == "ra" else 90)
    elif field == "z":
        # The redshift is optional, so a placeholder such as -99 or "?" does not fail the row.
        try:
            value = parse_number(cell)
        except (TypeError, ValueError):
            return None
        return value if value is not None and 0 <= value < MIN_SENTINEL_REDSHIFT else None
    else:
        value = parse_number(cell, may_reach_1000=field in ("x_pixel", "y_pixel", "wavelength"))
        minimum, maximum = _VALID_RANGES.get(field, (math.ulp(0), math.inf))
        is_valid = value is None or minimum <= value <= maximum
    if not is_valid:
        raise ValueError(cell)
    return value


def format_field_error(field: str, value: Any) -> str:
    return (
        f"{field} is {value!r:.100}. Expected {_EXPECTED_VALUES.get(field, 'a positive number')}."
    )


def get_overridden_fields(options: Mapping[str, Any]) -> set[str]:
    """Return the fields that `options` override. One noise field overrides all three."""
    return options.keys() | (NOISE_FIELDS if options.keys() & NOISE_FIELDS else ())


def _convert_scalar(cell: Any) -> Any:
    return cell.item() if isinstance(cell, np.generic) else cell


def _list_cells(column: np.ndarray) -> list[Any]:
    """Return the cells of `column`, with Python's scalars in place of NumPy's."""
    is_plain = type(column) is np.ndarray and column.ndim == 1 and column.dtype != object
    return column.tolist() if is_plain else list(map(_convert_scalar, column))


@dataclass
class Sources:
    """The objects to process. An invalid row raises only when its pixels are read."""

    table: Table
    """object_id, image and the columns that pass through to the output."""
    columns: dict[str, np.ndarray]
    """The per-row fields of `ObservationSpec`, unparsed."""
    shared: dict[str, Any]
    """Default fields of `ObservationSpec`, for the rows that lack them."""
    directory: Path
    """The absolute path against which the paths in `columns` are resolved."""
    catalogues: tuple[Path, ...] = ()
    row_indices: np.ndarray | None = None
    """Each row's index in the input; None unless the rows were sliced or sorted."""
    group_column: str | None = None
    """The column of `table` whose equal values define a source, if there is one."""
    input_rows: np.ndarray | None = None
    """Each row's index in the input before expansion; None unless `band="all"` has added rows."""

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[ObservationSpec]:
        for start in range(0, len(self), _PARSE_ROW_COUNT):
            rows = slice(start, start + _PARSE_ROW_COUNT)
            columns = [_list_cells(column[rows]) for column in self.columns.values()]
            for index, cells in enumerate(zip(*columns, strict=True), start):
                yield self._parse_row(index, cells)

    @overload
    def __getitem__(self, index: int) -> ObservationSpec: ...
    @overload
    def __getitem__(self, index: slice) -> "Sources": ...
    def __getitem__(self, index: int | slice) -> "ObservationSpec | Sources":
        if isinstance(index, slice):
            return self.select_rows(index)
        cells = [_convert_scalar(column[index]) for column in self.columns.values()]
        return self._parse_row(index % len(self), cells)

    def _parse_row(self, index: int, cells: Sequence[Any]) -> ObservationSpec:
        """Return row `index`, given its cell in each of `columns`."""
        fields: dict[str, Any] = {}
        errors: dict[str, str] = {}
        for field, cell in zip(self.columns, cells, strict=True):
            try:
                value = parse_field(field, cell, self.directory)
            except (TypeError, ValueError):
                errors[field] = format_field_error(field, cell)
                continue
            if value is not None and value is not np.ma.masked:
                fields[field] = value
        # A value that this row does not need is not an error.
        if "psf" in fields or "psf" in self.shared:
            errors.pop("psf_fwhm", None)
        if "source_index" not in fields:
            errors.pop("wavelength", None)
        message = next(iter(errors.values()), fields.get("error_message", ""))
        has_noise = not fields.keys().isdisjoint(NOISE_FIELDS)
        for field, value in self.shared.items():
            if not (has_noise and field in NOISE_FIELDS):
                fields.setdefault(field, value)
        if "image" not in fields:
            message = message or "the image cell is empty. Expected the path of a FITS file."
        for first, second in POSITION_FIELDS:
            if (first in fields) != (second in fields) and not message:
                message = f"only one of {first} and {second} is given. Give both, or neither."
        row_index = index if self.row_indices is None else self.row_indices[index]
        fields["row_index"] = int(row_index)
        if message:
            origin = self.catalogues[0] if len(self.catalogues) == 1 else "the input"
            fields["error_message"] = f"{origin}, row {self.get_row_number(index)}: {message}"
        return ObservationSpec(**{"object_id": "", "image": _NO_IMAGE, **fields})

    def select_rows(self, rows: slice | np.ndarray) -> "Sources":
        """Return the `rows`, a slice or non-negative indices, which keep their `row_index`."""
        if self.row_indices is not None:
            row_indices = self.row_indices[rows]
        else:
            row_indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            table=self.table[rows],
            columns={field: column[rows] for field, column in self.columns.items()},
            row_indices=row_indices,
            input_rows=None if self.input_rows is None else self.input_rows[rows],
        )

    def get_row_indices(self) -> np.ndarray:
        return np.arange(len(self)) if self.row_indices is None else self.row_indices

    def get_row_number(self, index: int) -> int:
        """Return the 1-based number in the user's input of the row at `index`."""
        indices = self.row_indices if self.input_rows is None else self.input_rows
        return 1 + int(index % len(self) if indices is None else indices[index])

    def has_field(self, field: str) -> bool:
        return field in self.columns or field in self.shared

    def list_files(self) -> list[Path]:
        """Return the unique input files, including catalogues and the files of a PSF directory."""
        return list(map(Path, dict.fromkeys(self.iterate_file_names())))

    def iterate_file_names(self) -> Iterator[str]:
        """Yield the paths of `list_files` in bounded memory. A path may be repeated."""
        yield from map(str, self.catalogues)
        for field in PLANE_FIELDS:
            if isinstance(option := self.shared.get(field), Path | StarFiles):
                yield from map(str, list_psf_paths(option) if field == "psf" else [option])
            column = self.columns.get(field)
            if column is None or column.ndim != 1:
                continue
            for start in range(0, len(column), BATCH_ROW_COUNT):
                cells = column[start : start + BATCH_ROW_COUNT].tolist()
                for cell in {cell: None for cell in cells if isinstance(cell, _PATH_TYPES)}:
                    try:
                        name = format_path(cell, self.directory)
                    except ValueError:  # Reading the row reports it.
                        continue
                    if name:
                        yield from list_psf_names(name) if field == "psf" else [name]
