"""Dividing a sample into bins of one column."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from astropy.table import Table

from hostlight.errors import InputError
from hostlight.evaluation.columns import get_float_column, get_text_column
from hostlight.io.limits import validate_integer
from hostlight.population.result_table import read_redshifts

MAX_BINS = 20
_DEFAULT_BIN_COUNT = 3


def assign_bins(
    table: Table, column: str, bins: int | Sequence[float] | None
) -> dict[str, np.ndarray]:
    """Return a mask of the rows in each named bin. A row may be in none.

    `bins` is a number of equally populated bins, or their edges. By default a column of text, or
    of a few distinct numbers, has a bin for each value.
    """
    if column == "z":  # A sentinel such as -99 or "?" is in no bin.
        table = Table({column: read_redshifts(table)})
    is_numeric = table[column].dtype.kind in "fiu"
    values = get_float_column(table, column) if is_numeric else np.array([])
    finite_values = values[np.isfinite(values)]
    if not is_numeric or (bins is None and len(np.unique(finite_values)) <= 2 * _DEFAULT_BIN_COUNT):
        if bins is not None:
            raise InputError(f"--bins needs a numeric column, and {column} is not one.")
        texts = get_text_column(table, column)
        categories = [text for text in np.unique(texts) if text not in ("", "nan")]
        if not 1 <= len(categories) <= MAX_BINS:
            raise InputError(
                f"--bin-by {column}: the sample has {len(categories):,} distinct values. Choose a "
                f"column of numbers, or of 1 to {MAX_BINS} categories."
            )
        return {f"{column} = {text}": texts == text for text in categories}
    if bins is None or np.ndim(bins) == 0:
        count = validate_integer("bins", _DEFAULT_BIN_COUNT if bins is None else bins, 1, MAX_BINS)
        edges = (
            np.unique(np.quantile(finite_values, np.linspace(0, 1, count + 1)))
            if len(finite_values)
            else finite_values
        )
    else:
        try:
            edges = np.array(bins, float).ravel()
        except (TypeError, ValueError):
            raise InputError(f"bins is {bins!r}; expected a count or increasing numbers.") from None
    if not (2 <= len(edges) <= MAX_BINS + 1 and (np.diff(edges) > 0).all()):
        raise InputError(
            f"The bin edges of {column} are {edges.tolist()}; "
            f"expected 2 to {MAX_BINS + 1} increasing values."
        )
    indices = np.where(
        (edges[0] <= values) & (values <= edges[-1]), edges[1:-1].searchsorted(values, "right"), -1
    )
    return {
        f"{column} {low:.6g} to {high:.6g}": indices == index
        for index, (low, high) in enumerate(pairwise(edges))
    }
