"""`Sources` from a table: column names to fields, and their units."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.table import Column, Table

from hostlight.errors import InputError
from hostlight.io.compression import split_file_name
from hostlight.io.sources.positions import find_positions
from hostlight.io.sources.rows import (
    NUMERIC_FIELDS,
    PLANE_FIELDS,
    POSITION_FIELDS,
    Sources,
    parse_field,
)
from hostlight.io.tables.columns import format_cells, normalise_table
from hostlight.io.tables.delimited import normalise_column_name

_FIELDS = ("object_id", *PLANE_FIELDS, *NUMERIC_FIELDS, "band")
# In descending priority, because a table may match several. The last three for ra and dec are
# Pan-STARRS's two positions and the column of a serialised SkyCoord.
_ALIAS_PATTERNS = {
    "object_id": ["objectid|obj_?id"],
    "ra": [
        r"ra_?j2000|ra_(deg|\(deg\)|\[deg]|icrs)|alpha_j2000",
        r"radeg|_raj2000|ra_\(j2000\)|(coord|target)_ra|alphawin_j2000|right_ascension",
        *("ramean", "rastack", r".*\.ra"),
    ],
    "dec": [
        r"(de|dec|dec_)j2000|dec_(deg|\(deg\)|\[deg])|dec?_icrs|delta_j2000|decl",
        r"dec?deg|_dej2000|dec_\(j2000\)|(coord|target)_dec|deltawin_j2000|declination",
        *("decmean", "decstack", r".*\.dec"),
    ],
    "z": [
        "redshift",
        r"(z|redshift)_?(spec|sp|phot|ph|best|qso|sys)|(spec|photo?)_?z(_best|_redshift)?",
    ],
    "ebv": [r"e_?\(?b[_\u2013\u2212]?v[)_]?(_gal|_mw)?"],
    "zero_point": ["zeropoint"],
    "pixel_scale": ["pixelscale|pixscale"],
}
_ROUNDED_ID = re.compile(r"^\d[.,]\d+[eE]\+1[5-9]$", re.MULTILINE)
_UNITS = {"ra": units.deg, "dec": units.deg, "pixel_scale": units.arcsec, "psf_fwhm": units.arcsec}
_UNITS |= {"wavelength": units.um, "psf_error": units.one, "x_pixel": units.pix}
_UNITS |= {"y_pixel": units.pix}
ECHOED_FIELDS = ("psf_error", "psf_fwhm")
"""Fields whose names are also result columns. A result table has them with the prefix `input_`."""
_MAX_MEDIAN_REDSHIFT = 10
_MAX_FILE_NAME_LENGTH = 255


def convert_field_units(field: str, value: Any) -> Any:
    """Return a quantity or column as unitless values, in the unit that `ObservationSpec` uses."""
    if (
        field in _UNITS
        and isinstance(value, list | tuple)
        and any(hasattr(v, "unit") for v in value)
    ):
        return [convert_field_units(field, item) for item in value]
    unit = getattr(value, "unit", None)
    if field in PLANE_FIELDS or not isinstance(value, np.ndarray):
        return value
    values = value.data if isinstance(value, Column) else np.asarray(value)
    if field in _UNITS and isinstance(unit, units.UnitBase) and values.dtype.kind in "fiu":
        unit = units.hourangle if unit == units.hour else unit
        if convertible := [u for u in (unit, unit * units.pix) if u.is_equivalent(_UNITS[field])]:
            values = values * convertible[0].to(_UNITS[field])
        elif field not in ("ra", "dec", "pixel_scale") and unit != units.one:
            # As text with its unit, each value is invalid, and the error message shows why.
            cells = [
                cell and f"{cell} {unit}" for cell in format_cells(np.ma.masked_invalid(values))
            ]
            values = np.array(cells).reshape(values.shape)
    if field == "zero_point" and isinstance(unit, units.UnitBase) and unit.is_equivalent("Jy"):
        values = unit.to(units.ABmag, values)
    return values if np.ndim(values) else np.asarray(values).item()


def _is_magnitude_column(column: Any) -> bool:
    """Whether a `column` named z contains z-band magnitudes rather than redshifts."""
    cells = [parse_field("z", cell) for cell in format_cells(column[:1000])]
    values = [value for value in cells if value is not None]
    return bool(values) and np.median(values) > _MAX_MEDIAN_REDSHIFT


def is_result_table(table: Table) -> bool:
    return {"status", "flags", "flag_names"} <= set(table.colnames)


def _match_columns(table: Table, field: str) -> list[str]:
    """Return the columns of `table` that match `field`, or else its first alias with a match."""
    keys = {name: normalise_column_name(name) for name in table.colnames}
    for pattern in (field, *_ALIAS_PATTERNS.get(field, ())):
        names = [name for name, key in keys.items() if re.fullmatch(pattern, key)]
        if field == "z":
            names = [name for name in names if not _is_magnitude_column(table[name])]
            names = names[:1] if field not in names and len({*map(keys.get, names)}) == 1 else names
        if field == "ebv" and {"b_v", "bv"} & {*keys.values()}:  # VizieR's e_B-V is B-V's error.
            names = [name for name in names if keys[name] not in ("e_b_v", "e_bv")]
        if names:
            return [field] if field in names else names
    return []


def find_optional_column(table: Table, field: str, origin: object) -> str | None:
    """Return the column that holds `field`. If several could, log them and return None."""
    if len(names := _match_columns(table, field)) > 1:
        logging.getLogger(__name__).warning(
            f"{origin}: {' and '.join(names)} could both be {field}, so they only pass through. "
            f"Rename one to {field}."
        )
    return names[0] if len(names) == 1 else None


def map_field_columns(table: Table, origin: object) -> dict[str, str]:
    """Map `ObservationSpec` fields to column names of `table`, which errors call `origin`."""
    name_by_field = {}
    for field in _FIELDS:
        if field in ECHOED_FIELDS and is_result_table(table):
            if f"input_{field}" in table.colnames:
                name_by_field[field] = f"input_{field}"
            continue
        if len(names := _match_columns(table, field)) == 1:
            name_by_field[field] = names[0]
        elif names and field != "z":
            raise InputError(f"{origin}: {' and '.join(names)} could both be {field}. Rename one.")
    # A numeric column named sigma or weight is a measurement, not a list of paths.
    return {
        field: name
        for field, name in name_by_field.items()
        if field not in PLANE_FIELDS or table[name].ndim != 1 or table[name].dtype.kind in "SUOT"
    }


def build_table_sources(table: Table, path: Path | None = None) -> Sources:
    """List the rows of `table`, which was read from `path` unless that is None."""
    origin = path or "The table"
    name_by_field = map_field_columns(table, origin)
    if "z" not in name_by_field:
        find_optional_column(table, "z", origin)  # It logs ambiguous columns.
    if not name_by_field.keys() & {"ra", "dec"} and (position := find_positions(table, origin)):
        table = Table(table, copy=False)
        table["ra"], table["dec"] = position
        name_by_field |= {"ra": "ra", "dec": "dec"}
    if path is not None and table.has_mixin_columns:
        table = normalise_table(table)
    if "image" not in name_by_field and len(table):
        raise InputError(
            f"{origin}: has no image column (found: {', '.join(table.colnames[:12])}). "
            "Add one with the path of each object's FITS file."
        )
    for first, second in POSITION_FIELDS:
        if (first in name_by_field) != (second in name_by_field):
            raise InputError(
                f"{origin}: has only one of the columns {first} and {second}. Give both or neither."
            )
    columns, array_column_names = {}, set()
    for field, name in name_by_field.items():
        columns[field] = column = convert_field_units(field, table[name])
        if field in PLANE_FIELDS:
            columns[field] = column.data if isinstance(column, Column) else np.asarray(column)
            if len(table) and np.ndim(columns[field][0]):
                array_column_names.add(name)
    is_in_memory = name_by_field.get("image") in array_column_names
    has_paths = "image" in columns and not is_in_memory
    image_paths = columns["image"] if has_paths else np.full(len(table), "")
    if "object_id" not in columns:
        columns["object_id"] = np.arange(len(table)) if is_in_memory else _get_stems(image_paths)
    if rounded_id := _ROUNDED_ID.search("\n".join(format_cells(columns["object_id"][:100]))):
        logging.getLogger(__name__).warning(
            f"{origin}: ids such as {rounded_id[0]} have lost digits, as happens in a spreadsheet. "
            "Import the object_id column as text to prevent that."
        )
    passthrough = Table({"object_id": columns["object_id"], "image": image_paths}, copy=False)
    field_by_name = {name: field for field, name in name_by_field.items()}
    for name, column in table.columns.items():
        field = field_by_name.get(name, "")
        if field not in ("object_id", "image") and name not in array_column_names:
            output_name = field if field and normalise_column_name(name) == field else name
            if field in ECHOED_FIELDS:
                output_name = f"input_{field}"
            elif name in ECHOED_FIELDS:  # An earlier run's result, which must not become an input.
                output_name = f"previous_{name}"
            passthrough.add_column(column, name=output_name, copy=False, rename_duplicate=True)
    if path is None:
        return Sources(passthrough, columns, {}, Path.cwd())
    return Sources(passthrough, columns, {}, path.absolute().parent, (path.absolute(),))


def _get_stems(image_paths: np.ndarray) -> np.ndarray:
    cells = image_paths.tolist()
    paths = (cell.decode() if isinstance(cell, bytes) else str(cell or "") for cell in cells)
    names = (path.replace("\\", "/").rpartition("/")[2] for path in paths)
    stems = [split_file_name(name)[0][:_MAX_FILE_NAME_LENGTH] for name in names]
    return np.array(stems, str)
