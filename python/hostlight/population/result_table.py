"""A result catalogue whose posterior draws are read on demand, by row."""

import gc
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table, vstack

from hostlight.errors import InputError
from hostlight.evaluation.catalogues import (
    Catalogue,
    find_column,
    load_catalogue,
    normalise_names,
    normalise_units,
)
from hostlight.evaluation.columns import get_float_column, parse_input_column
from hostlight.formats import CATALOGUE, migrate_record
from hostlight.io.compression import open_decompressed
from hostlight.io.fitsfile import FitsFile
from hostlight.io.sources.arrays import is_path
from hostlight.io.sources.catalogue_input import find_optional_column
from hostlight.io.sources.rows import MIN_SENTINEL_REDSHIFT
from hostlight.io.tables.columns import normalise_table
from hostlight.io.tables.fitstable import convert_table_hdu

MAGNITUDE_RANGE = (-5, 38)
"""Outside it, a magnitude is a sentinel such as 99."""

_BLOCK_BYTES = 2**27
_DRAWS_SUFFIX = "_draws"


@dataclass(frozen=True)
class _FitsRows:
    """The location of a FITS table's rows in an uncompressed file."""

    path: Path
    offset: int
    dtype: np.dtype
    row_count: int

    def read_cells(self, name: str, rows: np.ndarray) -> np.ndarray:
        # Not memory-mapped: the pages around scattered rows would count as resident memory.
        cell_type, cell_offset = self.dtype[name], self.dtype.fields[name][1]  # type: ignore[index]
        with self.path.open("rb", buffering=0) as file:
            offsets = self.offset + cell_offset + rows.astype(np.int64) * self.dtype.itemsize
            cells = [
                os.pread(file.fileno(), cell_type.itemsize, start) for start in offsets.tolist()
            ]
        return np.frombuffer(b"".join(cells), cell_type)


@dataclass(frozen=True)
class ResultTable:
    """The scalar columns of a catalogue, and access to its `*_draws` columns."""

    table: Table
    origin: object
    """The name of the catalogue in messages."""
    path: Path | None
    sample_counts: dict[str, int]
    """The number of draws per row of each quantity that has them."""
    _draws: Table | _FitsRows

    def read_draws(self, quantity: str, rows: np.ndarray) -> np.ndarray:
        """Return the (len(rows), samples) float32 draws of `quantity`."""
        name = quantity + _DRAWS_SUFFIX
        if isinstance(self._draws, _FitsRows):
            return np.asarray(self._draws.read_cells(name, rows), np.float32)
        return np.asarray(np.ma.filled(self._draws[name].data[rows], np.nan), np.float32)

    def read_magnitudes(self, name: str) -> np.ndarray:
        """Return column `name` with NaN for sentinels. An interval's faint end may be infinite."""
        values, (low, high) = get_float_column(self.table, name), MAGNITUDE_RANGE
        is_valid = ((low < values) & (values < high)) | (np.isposinf(values) & ("_hi" in name))
        return np.where(is_valid, values, np.nan)

    def find_column(self, name: str, option: str = "") -> str | None:
        """Return the column that `name` denotes. If `option` names it, it must exist."""
        if (column := find_column(self.table, name, self.origin)) is None and option:
            raise InputError(f"{self.origin}: has no column {name!r}, which {option} names.")
        return column


def open_result_table(catalogue: Catalogue) -> ResultTable:
    """Open a table, or a file in any format. Draws in an uncompressed FITS file stay on disk."""
    path = Path(catalogue).expanduser() if is_path(catalogue) else None
    origin = path or "The table"
    draws: Table | _FitsRows
    if path and (fits_rows := _locate_fits_draws(path)):
        table, draws = _read_scalar_columns(fits_rows), fits_rows
        shapes = {name: fits_rows.dtype[name].shape for name in fits_rows.dtype.names or ()}
    else:
        draws = load_catalogue(catalogue)
        shapes = {name: column.shape[1:] for name, column in draws.columns.items()}
        table = Table(draws, copy=False)
        table.remove_columns([name for name, shape in shapes.items() if _is_draws(name, shape)])
    if not len(table):
        raise InputError(f"{origin}: has no rows.")
    if redshift_name := find_optional_column(table, "z", origin):
        table.rename_column(redshift_name, "z")
    sample_counts = {
        name.removesuffix(_DRAWS_SUFFIX): shape[0]
        for name, shape in shapes.items()
        if _is_draws(name, shape)
    }
    return ResultTable(normalise_units(table, origin), origin, path, sample_counts, draws)


def read_redshifts(table: Table) -> np.ndarray:
    """Return column `z`, with NaN for a sentinel such as -99, 99 or "?"."""
    values = parse_input_column(table, "z")
    return np.where(values < MIN_SENTINEL_REDSHIFT, values, np.nan)


def get_cosmology(table: Table) -> tuple[float, float]:
    """Return the `hubble` and `omega_matter` that `table` was measured with, or their defaults."""
    return table.meta.get("hubble", 70.0), table.meta.get("omega_matter", 0.3)


def _is_draws(name: str, cell_shape: tuple[int, ...]) -> bool:
    return name.endswith(_DRAWS_SUFFIX) and len(cell_shape) == 1


def _locate_fits_draws(path: Path) -> _FitsRows | None:
    """Return None unless `path` is a complete, uncompressed FITS table with draws."""
    with open_decompressed(path), path.open("rb") as file:
        if file.read(9) != b"SIMPLE  =":
            return None
    if len(FitsFile(path).hdus) < 2:  # Unlike astropy, it raises InputError for a corrupt file.
        return None
    with fits.open(path) as hdus:
        if type(hdu := hdus[1]) is not fits.BinTableHDU:
            return None
        dtype, offset = hdu.columns.dtype.newbyteorder(">"), hdu.fileinfo()["datLoc"]
        row_count = hdu.header["NAXIS2"]
    has_draws = any(_is_draws(name, dtype[name].shape) for name in dtype.names)
    is_complete = offset + row_count * dtype.itemsize <= path.stat().st_size
    return (
        _FitsRows(path, offset, dtype, row_count)
        if has_draws and is_complete and row_count
        else None
    )


def _read_scalar_columns(rows: _FitsRows) -> Table:
    # Blocks are read as bytes, since astropy copies every column of a mapped table that it closes.
    header, row_bytes = fits.getheader(rows.path, 1), rows.dtype.itemsize
    blocks, block_size = [], max(_BLOCK_BYTES // row_bytes, 1)
    with rows.path.open("rb") as file:
        file.seek(rows.offset)
        for start in range(0, rows.row_count, block_size):
            header["NAXIS2"] = row_count = min(block_size, rows.row_count - start)
            content = header.tostring().encode() + file.read(row_count * row_bytes)
            block = convert_table_hdu(fits.BinTableHDU.fromstring(content, character_as_bytes=True))
            names = [name for name in block.colnames if not _is_draws(name, block[name].shape[1:])]
            blocks.append(block[names])  # A copy.
            gc.collect()  # An HDU is a reference cycle, which would keep `content` allocated.
    table = vstack(blocks, metadata_conflicts="silent")
    table.meta = migrate_record(CATALOGUE, blocks[0].meta, rows.path)
    return normalise_names(normalise_table(table), rows.path)
