"""`hostlight.derive_properties`: colours, stellar masses and AGN luminosities, a row per source."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Column, Table

from hostlight import __version__
from hostlight.errors import InputError
from hostlight.evaluation.catalogues import Catalogue
from hostlight.evaluation.columns import get_float_column
from hostlight.execution.outputs import prepare_outputs
from hostlight.inference.distances import describe_cosmology, kpc_per_arcsec
from hostlight.inference.summary import SUFFIXES
from hostlight.io.sources.catalogue_input import find_optional_column
from hostlight.io.tables.catalogues import write_catalogue
from hostlight.io.tables.delimited import normalise_column_name
from hostlight.population.filters import SURVEY_PREFIXES
from hostlight.population.photometry import (
    BandGrid,
    ComponentMagnitudes,
    build_band_grid,
    summarise_array,
)
from hostlight.population.result_table import ResultTable, get_cosmology, open_result_table
from hostlight.population.sources import SourceIndex, index_sources
from hostlight.progress import track_progress
from hostlight.results.columns import COLUMNS
from hostlight.results.naming import resolve_name_conflicts

_CHUNK_DRAWS = 2**22
_SHAPE_WAVELENGTH = 0.5  # Micrometres at rest: the band nearest this gives the shape.
# astropy's FITS reader does not parse logarithmic units, so the descriptions name them.
_LOGARITHMIC_COLUMNS: dict[str, tuple[str | None, str | None]] = {
    "log_stellar_mass": (None, "log10 of the stellar mass in solar masses"),
    "log_agn_l5100": (None, "log10 of the AGN's lambda L_lambda at 5100 angstroms in erg/s"),
}
_MAX_EBV = 20.0
_EXTINCTION_PATTERN = re.compile(
    r"(^|_)(e_?\(?b.?v|extinction|reddening|mw_transmission)|^(av|a_[vugrizy])$"
)
_log = logging.getLogger(__name__)


def derive_properties(
    hosts: Catalogue,
    output: Path | str | None = None,
    *,
    group_by: str | None = None,
    survey: str | None = None,
    colours: Sequence[str] = (),
    hubble: Any = None,
    omega_matter: float | None = None,
    progress: bool = False,
) -> Table:
    """Return each source's magnitudes, colours and, if it has `z`, rest-frame properties.

    Args:
        hosts: The result of `measure` or `fit`, or any table with `band`, `host_mag`,
            `host_mag_lo` and `host_mag_hi`. With `measure`'s draws, the errors of a source's bands
            keep their correlation; otherwise they are independent. `z`, `ebv` and `filter` columns
            are used if present.
        output: A catalogue to write too.
        group_by: The column that identifies each source. The default is the one that `hosts` was
            measured with, else `source_id`, else `object_id`.
        survey: Whose filters the bands are, such as "hsc". Rows with `z` or `ebv` need it, unless
            they have a `filter` or a space telescope's band.
        colours: Colours besides those of adjacent bands, such as ["g-i"].
        hubble, omega_matter: The flat cosmology. `hubble` may be an astropy cosmology instead.
            The default is the one that `hosts` was measured with, else 70 and 0.3.
        progress: Show a progress bar.
    """
    if (survey := survey.lower() if survey else None) and survey not in SURVEY_PREFIXES:
        raise InputError(f"--survey is {survey!r}. Choose from {', '.join(SURVEY_PREFIXES)}.")
    results = open_result_table(hosts)
    table = results.table
    default_hubble, default_omega_matter = get_cosmology(table)
    hubble = default_hubble if hubble is None else hubble
    omega_matter = default_omega_matter if omega_matter is None else omega_matter
    cosmology = describe_cosmology(hubble, omega_matter)
    required: tuple[str, ...] = ("host_mag", "host_mag_lo", "host_mag_hi")
    required += () if results.find_column("filter") else ("band",)
    if missing_names := [name for name in required if name not in table.colnames]:
        raise InputError(
            f"{results.origin}: lacks the columns {', '.join(missing_names)} "
            f"(found: {', '.join(table.colnames[:12])})."
        )
    output = None if output is None else Path(output).expanduser()
    prepare_outputs(lambda: filter(None, [results.path]), output)

    sources = index_sources(results, group_by)
    z = sources.read_source_values(results, "z", np.finfo(float).tiny, np.inf)
    if not np.isfinite(z).any():
        _log.warning(
            f"{results.origin}: no source has a redshift in a column z, so the output has no "
            "stellar masses, luminosities or rest-frame magnitudes."
        )
    ebv = _read_ebv(results, sources)
    requires_curves = bool(np.isfinite(z).any() or (ebv > 0).any())
    grid = build_band_grid(results, sources.indices, sources.usable, survey, requires_curves)
    if not grid.bands:
        raise InputError(f"{results.origin}: no row has a result. Row 1: {sources.statuses[0]}")
    extinction = np.zeros(grid.rows.shape)
    if (ebv > 0).any():
        coefficients = [band.curve.extinction_coefficient for band in grid.bands if band.curve]
        extinction = np.nan_to_num(ebv)[:, None] * coefficients
    names = ("host", "agn") if "agn_mag" in table.colnames else ("host",)
    components = [ComponentMagnitudes(results, grid, name, extinction) for name in names]

    properties = Table()
    _add_band_columns(properties, results, grid, components, extinction)
    pairs = list(dict.fromkeys(grid.list_adjacent_pairs() + _parse_colours(colours, grid)))
    scale = kpc_per_arcsec(z, hubble, omega_matter)
    # The luminosity distance is (1 + z)^2 times the angular diameter distance.
    moduli = 5 * np.log10(scale / np.radians(1 / 3600) * (1 + z) ** 2 * 100)
    summaries = _summarise_sources(components, grid, pairs, z, moduli, progress)
    for name, summary in summaries.items():
        unit, description = _LOGARITHMIC_COLUMNS.get(name, ("mag", None))
        for suffix, values in zip(SUFFIXES, summary.T, strict=True):
            properties[name + suffix] = Column(values, unit=unit, description=description)
    properties["host_detected"] = components[0].detected.any(1)
    if len(components) > 1:
        properties["agn_detected"] = components[1].detected.any(1)
    _add_shape_columns(properties, results, grid, components[0].detected, z, scale)
    properties["flag_names"], properties["status"] = sources.summarise_rows(results)
    input_columns = sources.build_source_table(results)
    if "z" in input_columns.colnames:
        input_columns["z"] = z
    for index, name in enumerate(
        resolve_name_conflicts(input_columns.colnames, properties.colnames)
    ):
        properties.add_column(input_columns.columns[index], index, name, copy=False)
    properties.meta = {"hostlight_version": __version__, "group_by": sources.column}
    properties.meta |= {"survey": survey or "", "joint_draws": components[0].has_draws}
    properties.meta["bands"] = {band.label: float(band.wavelength) for band in grid.bands}
    if "log_stellar_mass" in summaries:
        properties.meta |= cosmology
        properties.meta |= {"templates": "kcorrect default v4", "imf": "Chabrier (2003)"}
    if output is not None:
        write_catalogue(properties, output)
    return properties


def _read_ebv(results: ResultTable, sources: SourceIndex) -> np.ndarray:
    """Return each source's E(B-V). If no column holds it, log those that are related to it."""
    if column := find_optional_column(results.table, "ebv", results.origin):
        return sources.read_source_values(results, column, 0, _MAX_EBV, strict=True)
    names = results.table.colnames
    if related := [
        name for name in names if _EXTINCTION_PATTERN.search(normalise_column_name(name))
    ]:
        _log.warning(
            f"{results.origin}: magnitudes are not corrected for extinction, despite "
            f"{', '.join(related[:5])}. The correction needs the Galactic E(B-V) in a column ebv; "
            "multiply values from the SFD map by 0.86."
        )
    return np.full(len(sources.first_rows), np.nan)


def _parse_colours(colours: Sequence[str], grid: BandGrid) -> list[tuple[int, int]]:
    labels = [band.label.lower() for band in grid.bands]
    pairs = []
    for colour in [colours] if isinstance(colours, str) else colours:
        first, _, second = (part.strip() for part in colour.lower().partition("-"))
        if first not in labels or second not in labels:
            raise InputError(
                f"--colour is {colour!r}. Join two of {', '.join(labels)} with a hyphen."
            )
        pairs.append((labels.index(first), labels.index(second)))
    return pairs


def _add_band_columns(
    properties: Table,
    results: ResultTable,
    grid: BandGrid,
    components: list[ComponentMagnitudes],
    extinction: np.ndarray,
) -> None:
    for magnitudes in components:
        name = f"{magnitudes.component}_mag"
        suffixes = [suffix for suffix in SUFFIXES if name + suffix in results.table.colnames]
        values = {
            suffix: np.asarray(magnitudes.read_values(suffix), np.float32) for suffix in suffixes
        }
        for index, band in enumerate(grid.bands):
            for suffix in suffixes:
                column = Column(values[suffix][:, index], unit="mag")
                properties[f"{name}_{band.label}{suffix}"] = column
            properties[f"{magnitudes.component}_detected_{band.label}"] = magnitudes.detected[
                :, index
            ]
    for index, band in enumerate(grid.bands if extinction.any() else ()):
        properties[f"extinction_{band.label}"] = Column(extinction[:, index], unit="mag")


def _add_shape_columns(
    properties: Table,
    results: ResultTable,
    grid: BandGrid,
    detected: np.ndarray,
    z: np.ndarray,
    kpc_scale: np.ndarray,
) -> None:
    """Copy each source's shape from its detected band nearest `_SHAPE_WAVELENGTH`."""
    table = results.table
    if "re" not in table.colnames:
        return
    wavelengths = np.array([band.wavelength or 1 for band in grid.bands])
    distances = abs(np.log(wavelengths / _SHAPE_WAVELENGTH / (1 + np.nan_to_num(z))[:, None]))
    nearest_bands = np.where(detected, distances, np.inf).argmin(1)
    rows, has_host = grid.rows[np.arange(len(z)), nearest_bands], detected.any(1)
    labels = np.array([band.label for band in grid.bands])
    properties["shape_band"] = np.where(has_host, labels[nearest_bands], "")
    for quantity in ("re", "bt", "q", "n", *["re_kpc"] * bool(np.isfinite(z).any())):
        for suffix in SUFFIXES:
            if (name := quantity.removesuffix("_kpc") + suffix) in table.colnames:
                values = np.where(has_host, get_float_column(table, name)[rows], np.nan)
                values *= kpc_scale if quantity == "re_kpc" else 1
                properties[quantity + suffix] = Column(
                    np.asarray(values, np.float32), unit=COLUMNS[quantity][0]
                )


def _summarise_sources(
    components: list[ComponentMagnitudes],
    grid: BandGrid,
    pairs: list[tuple[int, int]],
    z: np.ndarray,
    moduli: np.ndarray,
    progress: bool,
) -> dict[str, np.ndarray]:
    """Return (sources, len(SUFFIXES)) for each colour and rest-frame quantity."""
    source_count, band_count = grid.rows.shape
    summaries: dict[str, np.ndarray] = defaultdict(
        lambda: np.full((source_count, len(SUFFIXES)), np.nan, np.float32)
    )
    model = None
    if np.isfinite(z).any():
        from hostlight.population.rest_frame import RestFrameModel  # It needs the extra.

        model = RestFrameModel(grid.bands, z)
    chunk_size = max(_CHUNK_DRAWS // (band_count * components[0].sample_count), 1)
    with track_progress(source_count, show=progress) as advance:
        for start in range(0, source_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            for magnitudes in components:
                draws = magnitudes.draw_magnitudes(chunk)
                for first, second in pairs:
                    name = f"{grid.bands[first].label}_{grid.bands[second].label}"
                    colour_draws = draws[:, first] - draws[:, second]
                    summaries[f"{magnitudes.component}_colour_{name}"][chunk] = summarise_array(
                        colour_draws
                    )
                if model:
                    arguments = draws, magnitudes.detected[chunk], z[chunk], moduli[chunk]
                    for name, summary in model.summarise_component(
                        magnitudes.component, *arguments
                    ):
                        summaries[name][chunk] = summary
            advance(len(z[chunk]))
    return summaries
