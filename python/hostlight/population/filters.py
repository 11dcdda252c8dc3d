"""Filter transmission curves, from speclite, sedpy or a file, and Galactic extinction in them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from hostlight.errors import InputError, require_extra
from hostlight.io.images.surveys import EUCLID_BANDS, is_band, normalise_band

SURVEY_PREFIXES = {
    "hsc": ("hsc2017-",),
    "sdss": ("sdss2010-",),
    "legacy": ("decamDR1-", "wise2010-"),
    "decam": ("decamDR1-", "decam2014-"),
    "des": ("decamDR1-",),
    "panstarrs": ("panstarrs-",),
    "rubin": ("lsst2023-",),
    "lsst": ("lsst2023-",),
    "cfht": ("cfht_megacam-",),
    "johnson": ("bessell-", "twomass-"),
    "euclid": ("Euclid-",),
    "hst": ("acs_wfc_", "wfc3_ir_", "wfc3_uvis_"),
    "jwst": ("jwst_", "jwst_niriss_"),
    "roman": ("roman_wfi_",),
}
"""Each survey's curves are named by one of these, followed by the band."""
_SPACE_PREFIXES = (*SURVEY_PREFIXES["hst"], *SURVEY_PREFIXES["jwst"], *SURVEY_PREFIXES["roman"])
_EUCLID_ALIASES = {"I_E": "VIS", "Y_E": "NIR_Y", "J_E": "NIR_J", "H_E": "NIR_H"}
_SURVEY_BAND_PATTERN = re.compile(rf"({'|'.join(SURVEY_PREFIXES)})[-_ ]?(.+)")
_WAVELENGTH_RANGE = (920.0, 300_000.0)  # Angstroms: that of the extinction law.


@dataclass(frozen=True, eq=False)
class FilterCurve:
    """A photon-counting response as a function of wavelength in angstroms."""

    name: str
    wavelength: np.ndarray
    response: np.ndarray

    def compute_weighted_mean(self, values: np.ndarray) -> float:
        """Average `values` over the photons of a source with constant f_nu."""
        log_wavelength = np.log(self.wavelength)
        total = np.trapezoid(self.response * values, log_wavelength)
        return float(total / np.trapezoid(self.response, log_wavelength))

    @property
    def effective_wavelength(self) -> float:
        """In micrometres."""
        return 1e-4 * float(np.exp(self.compute_weighted_mean(np.log(self.wavelength))))

    @property
    def extinction_coefficient(self) -> float:
        """A / E(B-V), for the Milky Way law of Gordon et al. (2023) with R_V = 3.1."""
        with require_extra("properties", "The ebv column"):
            from dust_extinction.parameter_averages import G23
        from astropy import units

        wavelength = self.wavelength.clip(*_WAVELENGTH_RANGE) * units.AA
        return 3.1 * self.compute_weighted_mean(G23(Rv=3.1)(wavelength))


@cache
def _list_library_curves() -> dict[str, str]:
    """Map each lower-case curve name to its spelling in speclite or sedpy."""
    with require_extra("properties", "derive-properties"):
        import speclite.filters
        from sedpy.observate import list_available_filters
    directory = Path(speclite.filters.get_path_of_data_file("filters"))
    names = [*list_available_filters(), *(path.stem for path in directory.glob("*.ecsv"))]
    return {name.lower(): name for name in names}


@cache
def load_library_curve(name: str) -> FilterCurve:
    """Load a curve by its name in speclite, which has a hyphen, or in sedpy."""
    name = _list_library_curves()[name.lower()]
    if "-" in name:
        import speclite.filters

        curve = speclite.filters.load_filter(name)
        return FilterCurve(name, np.array(curve.wavelength), np.array(curve.response))
    from sedpy.observate import Filter

    curve = Filter(name)
    return FilterCurve(name, np.array(curve.wavelength), np.array(curve.transmission))


def load_named_curve(name: str, directory: Path) -> FilterCurve:
    """Load the curve that a `filter` cell names: a library's, or a file relative to `directory`."""
    if name.lower() in _list_library_curves():
        return load_library_curve(name.lower())
    try:
        wavelength, response = np.loadtxt(directory / name, usecols=(0, 1), unpack=True)
    except (OSError, ValueError) as error:
        raise InputError(
            f"filter is {name!r}, which is neither a curve of speclite or sedpy, such as "
            "hsc2017-g or jwst_f356w, nor a text file of wavelength in angstroms and response."
        ) from error
    wavelength, order = np.unique(wavelength, return_index=True)
    low, high = _WAVELENGTH_RANGE
    if len(order) < 4 or not (response.max() > 0 and low < np.median(wavelength) < high):
        raise InputError(
            f"{name}: expected at least 4 rows of wavelength, from {low:.0f} to {high:.0f} "
            "angstroms, and a positive response."
        )
    return FilterCurve(Path(name).stem, wavelength, response[order].clip(min=0))


def is_band_name(name: str) -> bool:
    """Return whether a `filter` cell names a band, such as HSC-G or F814W, and not a curve."""
    is_known_band = is_band(name) or name in EUCLID_BANDS or normalise_band(name) != name
    return is_known_band and name.lower() not in _list_library_curves()


def find_survey_curve(band: str, survey: str | None) -> FilterCurve | None:
    """Return the curve of `band` in `survey`.

    A name that identifies its instrument, such as HSC-G, NIR_Y or F814W, overrides `survey`.
    """
    name = band.lower()
    if match := _SURVEY_BAND_PATTERN.fullmatch(name):
        survey, name = match.groups()
    if (euclid_band := _EUCLID_ALIASES.get(name.upper(), normalise_band(name))) in EUCLID_BANDS:
        survey, name = "euclid", euclid_band.removeprefix("NIR_")
    prefixes = SURVEY_PREFIXES[survey] if survey else ()
    if re.fullmatch(r"f\d{3}\w*", name):
        prefixes = (*prefixes, *_SPACE_PREFIXES)
    names = (f"{prefix}{name}".lower() for prefix in prefixes)
    return next((load_library_curve(key) for key in names if key in _list_library_curves()), None)
