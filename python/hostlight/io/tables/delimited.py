"""Reading CSV and ECSV tables: the dialect, the header line and the records."""

import csv
import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

import msgspec
from astropy.io import ascii as ascii_io
from astropy.io.ascii.ecsv import EcsvOutputter
from astropy.table import Table

from hostlight.errors import InputError
from hostlight.io import limits
from hostlight.io.tables.cells import parse_column, unescape_formula
from hostlight.io.tables.columns import BATCH_ROW_COUNT, MAX_PADDED_WIDTH, Reiterable

_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_MAX_CELL_LENGTH = csv.field_size_limit()
_DELIMITERS = ",;\t| "
_WHITESPACE = " \t\u00a0\u200b\u202f\ufeff"
_COMMENT_PREFIXES = ("# ", "##", "#\t")
_HEADER_KEYS = {"object_id", "image", "psf", "ra", "dec"}
_IDENTIFIER_KEY = re.compile(
    r"id|objid|objectid|name|image|psf|band|status|flag_names|.*_(id|image)"
)
_UNIT = re.compile(r"-*|\[[^]]*]|\(\D*\)|deg(rees?)?|arcsec|(AB ?)?mag|[hd]+:m+:s+", re.IGNORECASE)


def normalise_column_name(name: str) -> str:
    """Return the key by which column names are compared: "Object ID" gives "object_id"."""
    name = unicodedata.normalize("NFKC", name)
    return re.sub(r"[\s_-]+", "_", name.strip(_WHITESPACE + "#").lower())


def _split_record(record: str, delimiter: str, *, strict: bool = False) -> list[str]:
    return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True, strict=strict), [])


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without a leading # and without trailing empty cells."""
    cells = _split_record(line.lstrip("# ").strip("\r\n"), delimiter)
    cells = [cell.strip(_WHITESPACE) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter.

    A header has as many cells as the rows below it; `_HEADER_KEYS` decide between candidates.
    """
    best_score, best_header = (-1.0, False, False, 0), (0, ",")
    is_comment = [line.startswith("#") for line in lines]
    for delimiter in _DELIMITERS:
        rows = [_split_line(line, delimiter) for line in lines]
        data_indices = [index for index, row in enumerate(rows) if row and not is_comment[index]]
        for index, names in enumerate(rows[:200]):
            if not names:
                continue
            width = len(names)
            widths = [len(rows[i]) for i in data_indices[bisect(data_indices, index) :][:30]]
            widths = widths or [width]
            key_count = len(_HEADER_KEYS.intersection(map(normalise_column_name, names)))
            if delimiter == " " and (max(widths) != width or 2 * widths.count(width) < len(widths)):
                continue
            if is_comment[index] and not key_count and index + 1 not in data_indices[:1]:
                continue
            is_plausible = (
                sum(row_width <= width for row_width in widths) / len(widths) > 0.8
                and 2 * max(widths) > width
                and not any(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", name) for name in names)
            )
            if key_count > 1 and is_plausible:
                return index, delimiter
            is_plain_header = is_plausible and not is_comment[index]
            key_score = key_count + 0.5 * is_plausible
            # The earlier line wins a tie: split at its decimal commas, a row resembles a header.
            score = (key_score, is_plausible and width > 1, is_plain_header, -index)
            if score > best_score:
                best_score, best_header = score, (index, delimiter)
    return best_header


def _find_records(text: str, start: int, delimiter: str, column_count: int) -> Iterator[re.Match]:
    """Yield the data records of `text` from the offset `start`, without comments or blank lines.

    A record is a line, extended over line breaks in quoted cells.
    """
    quoted_cell = rf'(?<![^{delimiter} \r\n])"(?:[^"]++|"")*+"(?![^{delimiter}\s])'
    pattern = re.compile(rf'#[ #\t][^\r\n]*|(?:[^"\r\n]++|{quoted_cell}|")++')

    def is_comment(record: str) -> bool:
        # A first cell such as #12 is an id if the record has column_count cells.
        return record.startswith(_COMMENT_PREFIXES) or (
            record.startswith("#") and len(_split_record(record, delimiter)) != column_count
        )

    for match in pattern.finditer(text, start):
        if not (record := match[0]).isspace() and not (record[0] == "#" and is_comment(record)):
            yield match


def _resize_row(cells: list[str], column_count: int) -> list[str]:
    """Pad a short row, or remove the trailing empty cells of a long one."""
    return cells if any(cells[column_count:]) else (cells + [""] * column_count)[:column_count]


def _iterate_records(
    text: str, header_lines: list[str], delimiter: str, column_count: int, path: Path
) -> Iterator[tuple[str, list[str]]]:
    """Yield each record of `text` after `header_lines`, and its stripped cells."""
    start = sum(map(len, header_lines))
    if delimiter == " ":
        lines = (match[0].expandtabs(1).strip() for match in _LINE_PATTERN.finditer(text, start))
        text, start = "\n".join(lines), 0
    for match in _find_records(text, start, delimiter, column_count):
        try:
            if '"' in (record := match[0]) or delimiter == " " or len(record) > _MAX_CELL_LENGTH:
                cells = _split_record(record.rstrip(" "), delimiter, strict=True)
            else:
                cells = record.split(delimiter)
            if len(cells) > column_count and any(map(str.strip, cells[column_count:])):
                raise csv.Error(f"{len(cells)} cells under {column_count} column names")
        except csv.Error as error:
            number = len(header_lines) + len(text[start : match.start()].splitlines()) + 1
            raise InputError(
                f"{path}, line {number}: {error}. "
                f"Quote any cell that contains {delimiter!r}, and close every quote."
            ) from None
        cells = [cell.strip(_WHITESPACE) for cell in cells[:column_count]]
        yield record, cells if len(cells) == column_count else _resize_row(cells, column_count)


def _drop_non_data_rows(rows: Iterable[list[str]], names: list[str]) -> Iterator[list[str]]:
    """Drop empty rows, concatenated files' headers, and two leading rows of units or dashes."""
    rows = (row for row in rows if any(row) and row != names)
    first_rows = list(islice(rows, 3))
    while len(first_rows) > 1 and all(map(_UNIT.fullmatch, first_rows[0])):
        del first_rows[0]
    return chain(first_rows, rows)


def _decode_cells(batches: list[bytes]) -> Reiterable[str]:
    return Reiterable(lambda: chain.from_iterable(map(msgspec.msgpack.decode, batches)))


def read_csv(text: str, path: Path) -> Table:
    """Parse the delimited `text` of the file `path`. Columns are numeric where that is lossless."""
    lines = [match[0] for match in islice(_LINE_PATTERN.finditer(text), 240)]
    first_lines = [line[: 2**16] for line in lines]
    if not any(line.strip() for line in first_lines):
        raise InputError(f"{path}: is empty. A catalogue starts with a line of column names.")
    if any("\0" in line for line in first_lines):
        raise InputError(f"{path}: is not a text file. Save the catalogue as CSV, in UTF-8.")
    header_index, delimiter = _find_header(first_lines)
    names = _split_line(lines[header_index], delimiter)
    limits.check_limit(path, len(names), limits.CATALOGUE_COLUMNS, "columns", "Remove unused ones.")
    if not names:
        raise InputError(f"{path}: has no line of column names. Add one.")

    records = _iterate_records(text, lines[: header_index + 1], delimiter, len(names), path)
    rows = _drop_non_data_rows((cells for _, cells in records), names)
    del text, lines
    # Packed cells take a tenth of the memory of as many `str` objects.
    packed_columns: list[list[bytes]] = [[] for _ in names]
    while batch := list(islice(rows, BATCH_ROW_COUNT // len(names) + 64)):
        for batches, cells in zip(packed_columns, zip(*batch, strict=True), strict=True):
            batches.append(msgspec.msgpack.encode(cells))

    columns = {}
    for index, name in enumerate(names):
        name = unescape_formula(name) or f"col{index}"
        if name in columns:
            raise InputError(f"{path}: has two columns named {name}. Rename one.")
        is_id = bool(_IDENTIFIER_KEY.fullmatch(normalise_column_name(name)))
        columns[name] = parse_column(
            _decode_cells(packed_columns[index]),
            is_identifier=is_id,
            decimal_comma=delimiter == ";",
        )
        packed_columns[index].clear()
    return Table(columns, copy=False)


class _EcsvOutputter(EcsvOutputter):
    """Keeps a column with very long cells as objects, where astropy would pad every cell."""

    def __call__(self, cols: list, meta: dict) -> Table:
        for column in cols:
            if column.dtype == "str" and not column.subtype:
                is_long = max(map(len, column.str_vals), default=0) > MAX_PADDED_WIDTH
                column.dtype = "object" if is_long else "str"
        return super().__call__(cols, meta)


def read_ecsv(text: str, path: Path) -> Table:
    comments = takewhile(
        lambda match: match[0].lstrip()[:1] in ("", "#"), _LINE_PATTERN.finditer(text)
    )
    lines = [match[0] for match in islice(_LINE_PATTERN.finditer(text), len(list(comments)) + 1)]
    header = [line.rstrip("\r\n") for line in lines if line.strip()]
    reader = ascii_io.Ecsv()
    reader.header.get_cols(header)  # Sets the delimiter and the columns.
    delimiter, column_count = reader.header.splitter.delimiter, len(reader.header.cols)
    reader = ascii_io.get_reader(ascii_io.Ecsv, fill_values=[("", "0")])
    reader.outputter = _EcsvOutputter()
    # astropy accepts an unclosed quote, which merges rows, and reports no line numbers. Given
    # lines instead of records, it would remove the blank ones and the indentation from a cell.
    records = [record for record, _ in _iterate_records(text, lines, delimiter, column_count, path)]
    reader.inconsistent_handler = _resize_row
    reader.header.splitter.delimiter = reader.data.splitter.delimiter = delimiter
    reader.data.comment, reader.data.start_line = None, len(header)
    reader.data.splitter.process_line = None  # It would strip the tab after an empty first cell.
    reader.data.splitter.process_val = lambda cell: cell.strip(_WHITESPACE)
    return reader.read([*header, *records])
