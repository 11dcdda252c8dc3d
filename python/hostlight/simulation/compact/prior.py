"""The named fields of a recipe's `[prior]` table.

Lengths are in pixels, and fluxes in units of the sky's rms in one pixel. A pair is the bounds of
a uniform distribution, and a `*_share` is a probability. The defaults describe one ground-based
image of each source; the `bands` and `space` tables add more.
"""

from itertools import pairwise
from typing import Annotated

from msgspec import Meta, field

from hostlight.networks.bands import MAX_BAND_COUNT
from hostlight.simulation.settings import (
    Count,
    Finite,
    NonNegative,
    Positive,
    Settings,
    UnitInterval,
)

Span = tuple[Finite, Finite]


class Histogram(Settings, frozen=True):
    """A distribution that is uniform within each bin. Weights are the bins' relative masses."""

    edges: tuple[Finite, ...]
    weights: tuple[Finite, ...] = (1.0,)

    def __post_init__(self) -> None:
        if len(self.edges) != len(self.weights) + 1:
            raise ValueError("a histogram needs one more edge than `weights` has elements")
        if any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError(f"a histogram's `edges` must increase; got {self.edges}")
        if min(self.weights) < 0 or sum(self.weights) <= 0:
            raise ValueError(f"`weights` must be non-negative with a positive sum: {self.weights}")


_BT_EDGES = (0.003, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.98, 0.997)
_Q_EDGES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9, 0.99)


class Population(Settings, frozen=True):
    """The prior over the labels. These fields give its density exactly.

    It holds in a source's reference band: index (n - 1) // 2 of its n bands, by wavelength.
    """

    log_flux: Histogram = Histogram((1.9, 2.2, 2.5, 5.2, 6.0, 7.0), (1, 3, 84, 9, 3))
    """log10 of host plus AGN flux."""
    log_contrast: Histogram = Histogram(
        (-3, -2, -1.2, -1, 0, 0.6, 1.4, 3), (5, 2.5, 2.5, 47, 23, 11, 9)
    )
    """log10 of AGN over host flux. The range includes a negligible AGN and a negligible host."""
    log_host_flux_span: Span = (2.8, 5.0)
    """log10 of the flux of faint and of bright hosts. B/T and size are interpolated between."""
    bt_faint: Histogram = Histogram(_BT_EDGES, (14.5, 3, 4, 7.5, 14, 14, 15, 8, 8, 12))
    bt_bright: Histogram = Histogram(_BT_EDGES, (10, 2.5, 3.5, 6, 14, 16, 17, 9, 8, 14))
    log_re: Span = (0.44, 0.84)
    """log10 of the median half-light radius of faint hosts and of bright ones."""
    log_re_scatter: Histogram = Histogram(
        (-0.8, -0.55, -0.4, -0.25, -0.1, 0.1, 0.25, 0.4, 0.55, 0.8),
        (1, 4, 11, 19, 30, 19, 11, 4, 1.5),
    )
    size_exponent: UnitInterval = 0.0
    """With pixels k times finer than 0.168″, sizes in pixels are k to this power times larger."""
    q_disc: Histogram = Histogram(_Q_EDGES, (4, 13, 20, 20, 19, 14, 10))
    q_spheroid: Histogram = Histogram(_Q_EDGES, (1, 6, 16, 21, 24, 18, 14))
    """Axis ratios. A host's is a spheroid's with probability B/T."""

    def __post_init__(self) -> None:
        for name in ("bt_faint", "bt_bright", "q_disc", "q_spheroid"):
            edges = getattr(self, name).edges
            if edges[0] < 0 or edges[-1] > 1:
                raise ValueError(f"the edges of `{name}` must lie between 0 and 1; got {edges}")


class Hosts(Settings, frozen=True):
    """The morphology of a host, conditioned on its labels."""

    disc_index: Histogram = Histogram((0.5, 0.8, 1.2, 1.5), (6, 88, 6))
    bulgeless_index: Histogram = Histogram((0.4, 0.8, 1.2, 1.5), (42, 53, 5))
    """The Sérsic index of a disc whose B/T is under `bulgeless_below`."""
    bulgeless_below: UnitInterval = 0.1
    bulge_index: Histogram = Histogram((2.0, 3.3, 5.0, 6.0), (10, 85, 5))
    pseudobulge_index: Span = (0.8, 2.0)
    pseudobulge_share: UnitInterval = 0.76
    """At B/T = 0. It decreases to 0 at `pseudobulge_below`."""
    pseudobulge_below: Annotated[float, Meta(gt=0, le=1)] = 0.4
    bulge_size: Span = (0.15, 1.0)
    """The bulge's half-light radius over the disc's."""
    smallest_bulge: Finite = 0.6
    bulge_rounder_by: Span = (-0.45, 0.65)
    """The bulge's axis ratio minus the disc's."""
    twist: Finite = 12.0
    """The rms angle, in degrees, between bulge and disc."""
    structure_share: Span = (0.65, 0.25)
    """The fraction of discs with arms, a bar, clumps and an m = 1 mode, at B/T = 0 and at 1."""
    offset_share: UnitInterval = 0.3
    offset: Finite = 0.3
    """The fraction of nuclei offset from their host's centre, and the largest rms offset."""


class Optics(Settings, frozen=True):
    """The PSF, and how the model that users have differs from it."""

    analytic_share: UnitInterval = 0.3
    """The fraction of PSFs that are double Moffats when real ones are given too."""
    analytic_fwhm: Span = (2.6, 6.0)
    size_scatter: Finite = 0.16
    """The rms of the log of the factor by which each PSF is enlarged."""
    ellipticity: Finite = 0.025
    shape_scatter: Finite = 0.16
    """The largest rms of the log of the rings and lobes that vary each PSF's shape. Without them a
    network overfits the few training profiles, and attributes any other's wings to a host."""
    unusual_share: UnitInterval = 0.14
    unusual_fwhm: Span = (1.3, 9.0)
    """Some PSFs are rescaled to a width in this range, for other surveys and for binned images."""
    withheld_share: UnitInterval = 0.25
    widest_withheld: Annotated[float, Meta(ge=0)] = 6.5
    """The fraction of objects given no PSF, and the largest FWHM among them."""
    log_error: Histogram = Histogram((-2.3, -1.55, -1.2), (94, 6))
    """log10 of the rms fractional error of the model's size, as colour and brightness cause."""
    halo_error: Finite = 0.4
    """The largest rms error of the log of the model's halo flux."""
    wings_share: UnitInterval = 0.7
    wings_slope: Span = (2.7, 3.6)
    """The power-law index of a star's wings beyond the edge of the model."""
    small_stamp_share: UnitInterval = 0.12
    round_stamp_share: UnitInterval = 0.0
    moffat_share: UnitInterval = 0.0
    moffat_error: NonNegative = 0.1
    """The fraction of models that are a circular Moffat profile, and the rms error of its FWHM."""
    noisy_share: UnitInterval = 0.15
    log_noise: Span = (-5.0, -2.5)
    """log10 of the noise of a star that is given as the PSF, relative to its peak."""
    miscentred_share: UnitInterval = 0.4
    miscentring: Finite = 0.7
    """The fraction of targets offset from the centre pixel, and the rms offset."""


class Sky(Settings, frozen=True):
    """Neighbours, noise and the defects of real cutouts."""

    log_neighbour_flux: Span = (0.6, 2.3)
    """log10 of the flux of the faintest of a frame's neighbours, which sets the depth."""
    companion_share: UnitInterval = 0.125
    companion_distance: Span = (5.0, 18.0)
    log_companion_ratio: Span = (-2.0, 0.2)
    log_shot_noise: Span = (-3.3, -1.2)
    """log10 of the variance that a unit of flux adds."""
    noise_leak: Histogram = Histogram((0.0, 0.06, 0.3), (88, 12))
    """The fraction of each pixel's noise that resampling adds to the four adjacent pixels."""
    noise_smoothing: Span | None = None
    """The sigma of a Gaussian kernel that correlates the noise, in place of `noise_leak`."""
    gradient: Finite = 0.002
    steep_gradient_share: UnitInterval = 0.0
    steep_gradient: Finite = 0.08
    """The largest rms slope of the sky per pixel: usually, and in a fraction of the images."""
    small_cutout_share: UnitInterval = 0.3
    small_cutout_half: Span = (13.0, 50.0)
    bad_line_share: UnitInterval = 0.06
    masked_patch_share: UnitInterval = 0.15
    bad_pixel_share: UnitInterval = 0.06
    """The fraction of cutouts with a few masked pixels near the target, as from cosmic rays."""
    saturated_share: UnitInterval = 0.08
    interpolated_share: UnitInterval = 0.3
    """The fraction of bright cores that saturate, and of those that are interpolated, unmasked."""


class Space(Settings, frozen=True):
    """The PSFs and noise of images from space telescopes."""

    library_size: Count = 96
    """The number of random telescopes. Each takes about 50 ms to compute on a CPU."""
    lambda_over_d: tuple[Positive, Positive] = (0.7, 7.5)
    """The bounds of the log-uniform wavelength over aperture, in pixels."""
    segmented_share: UnitInterval = 0.4
    """The fraction of pupils with 18 hexagons. The others are obscured circles with struts."""
    wavefront_error: NonNegative = 0.6
    """The largest rms phase error, in radians."""
    drizzled_share: UnitInterval = 0.7
    """The fraction of images whose pixels are smaller than the detector's."""
    log_error: Histogram = Histogram((-2.2, -1.7, -0.9, -0.7), (25, 67, 8))
    """log10 of the rms fractional error of the width of the model's core."""
    core_error: NonNegative = 0.0
    """The largest rms error of the log of the core's flux against the wings', in units of the
    width's error. 3.5 reproduces the differences between drizzled Hubble stars."""
    pixel_error: NonNegative = 0.0
    """The largest rms error of the log of each pixel of the core, in the same units. It comes from
    the pixel phases of the exposures. 3.5 reproduces the same stars' residuals."""
    halo_error: NonNegative = 0.25
    small_stamp_share: UnitInterval = 0.3
    noisy_share: UnitInterval = 0.6
    log_noise: Span = (-5.0, -2.5)
    withheld_share: UnitInterval = 0.06
    """As in `Optics`."""
    noise_smoothing: Span = (0.1, 1.0)
    log_shot_noise: Span = (-3.2, -0.6)
    """As in `Sky`."""


_BandCount = Annotated[int, Meta(ge=0, le=MAX_BAND_COUNT)]
_CONFIGURATIONS = (
    *((1, 0, 320), (2, 0, 18), (3, 0, 16), (4, 0, 7), (5, 0, 58), (6, 0, 5), (7, 0, 1), (8, 0, 2)),
    *((0, 1, 120), (0, 2, 16), (0, 3, 4), (0, 4, 4), (0, 6, 1), (0, 7, 1), (0, 8, 1)),
    *((1, 1, 6), (3, 2, 2), (5, 1, 4), (4, 4, 2)),
)


class Bands(Settings, frozen=True):
    """The instruments that observe a source, and its spectra."""

    configurations: tuple[tuple[_BandCount, _BandCount, Positive], ...] = _CONFIGURATIONS
    """Each is the number of ground-based images, the number from space, and a relative weight."""
    survey_share: UnitInterval = 0.6
    survey_pixel_scale: Positive = 0.168
    survey_wavelengths: tuple[Positive, ...] = (0.481, 0.622, 0.770, 0.890, 0.978)
    """The fraction of sources from one survey, and its pixel scale and bands in micrometres. The
    wavelengths apply to sources with that number of ground-based images."""
    log_ground_pixel_scale: Histogram = Histogram((-1.7, -0.85, -0.3, 0.3), (12, 76, 12))
    log_space_pixel_scale: Histogram = Histogram((-1.9, -1.55, -0.88, -0.5), (12, 80, 8))
    """log10 of the other pixel scales, in arcseconds."""
    rotated_share: UnitInterval = 0.15
    """The fraction of sources whose images differ in orientation, besides those that have images
    from both the ground and space."""
    size_slope: Finite = -0.08
    """The mean power-law index of a component's radius against wavelength."""
    host_optical_depth: NonNegative = 0.0
    """The largest optical depth of a host's dust at a rest wavelength of 0.55 µm."""
    agn_slope: Finite = 0.5
    agn_slope_scatter: NonNegative = 0.65
    reddened_share: UnitInterval = 0.22
    """The power-law index of an AGN's f_nu against wavelength; and the fraction that are redder."""
    agn_scatter: tuple[NonNegative, NonNegative] = (0.05, 0.4)
    """The bounds of the rms of an AGN's log flux about that power law, from emission lines and
    variability. Values near the lower bound are the most probable."""
    stated_error_scatter: NonNegative = 0.25
    """The rms of the log of the stated `psf_error` over the true one."""
    unstated_error_share: UnitInterval = 0.18
    """The fraction of sources whose stated `psf_error` is the default or a guess."""

    def __post_init__(self) -> None:
        totals = [ground + space for ground, space, _ in self.configurations]
        if not totals or min(totals) < 1 or max(totals) > MAX_BAND_COUNT:
            raise ValueError(
                f"each of `configurations` needs 1 to {MAX_BAND_COUNT} images; got {totals}"
            )
        if not self.survey_wavelengths:
            raise ValueError("`survey_wavelengths` is empty")


class Prior(Settings, frozen=True):
    """Everything that the compact family's simulator assumes."""

    population: Population = field(default_factory=Population)
    hosts: Hosts = field(default_factory=Hosts)
    optics: Optics = field(default_factory=Optics)
    sky: Sky = field(default_factory=Sky)
    bands: Bands | None = None
    """Without this table, each source has one image."""
    space: Space | None = None
    """Without this table, `optics` and `sky` describe the images from space too."""

    def __post_init__(self) -> None:
        if self.space is not None and self.bands is None:
            raise ValueError("`[prior.space]` needs `[prior.bands]`, which selects its images")
