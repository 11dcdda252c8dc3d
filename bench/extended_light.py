"""The extended light of the COSMOS AGN in HSC's images and in Hubble's, with no host model.

Each image is convolved with the other telescope's PSF model, so both have one resolution. The
extended light is what remains in an annulus after a point source with the core's flux is removed.
"""

import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy.ndimage import map_coordinates
from scipy.signal import fftconvolve

from . import peers
from .cosmos_hst import ZERO_POINT, list_hst_targets
from .score_tables import format_markdown_table

HST_PIXEL_SCALE, HSC_PIXEL_SCALE, HSC_ZERO_POINT = 0.03, 0.168, 27
CORE_RADIUS, ANNULUS = 0.3, (0.35, 2.2)  # Arcseconds.
OFFSETS = np.indices((249, 249)) - 124
RADII = HST_PIXEL_SCALE * np.hypot(*OFFSETS)
GROUPS = {"Over 40%": (0.4, np.inf), "10% to 40%": (0.1, 0.4), "Under 10%": (0, 0.1)}


def resample_image(image, start, pixel_scale):
    """Return `image` on Hubble's pixels, centred on its centroid near the (row, column) `start`."""
    image, centre = np.nan_to_num(image.astype(float)), np.array(start, float)
    indices, sigma = np.indices(image.shape), max(2, 0.15 / pixel_scale)
    for _ in range(25):
        distances = np.hypot(*(indices - centre[:, None, None]))
        weight = image * np.exp(-0.5 * (distances / sigma) ** 2)
        centre = (weight * indices).sum((1, 2)) / weight.sum()
    step = HST_PIXEL_SCALE / pixel_scale
    return step**2 * map_coordinates(image, centre[:, None, None] + step * OFFSETS, order=5)


def read_image_and_psf(row, directory, pixel_scale):
    image, header = fits.getdata(directory / row["image"], header=True)
    start = WCS(header, fix=False).world_to_pixel_values(row["ra"], row["dec"])[::-1]
    psf = fits.getdata(directory / row["psf"])
    psf = resample_image(psf / psf.sum(), np.array(psf.shape) // 2, pixel_scale)
    return resample_image(image, start, pixel_scale), psf


def measure_extended_light(image, psf, other_psf):
    """Return the extended flux, and the flux of the point source that matches the core."""
    image, psf = (fftconvolve(frame, other_psf, "same") for frame in (image, psf))
    point_flux = image[RADII < CORE_RADIUS].sum() / psf[RADII < CORE_RADIUS].sum()
    in_annulus = (ANNULUS[0] <= RADII) & (ANNULUS[1] > RADII)
    return (image - point_flux * psf)[in_annulus].sum(), point_flux


def build_extended_light_table():
    directory = peers.get_data_directory() / "hsc-cosmos-agn"
    ground_rows = {row["object_id"]: row for row in Table.read(directory / "catalog_grizy.csv")}
    fractions = []
    for row in list_hst_targets(peers.get_data_directory()):
        image, psf = read_image_and_psf(row, directory, HST_PIXEL_SCALE)
        image *= 10 ** (0.4 * (HSC_ZERO_POINT - ZERO_POINT))
        ground_row = ground_rows[f"{row['source_id']}_i"]
        ground_image, ground_psf = read_image_and_psf(ground_row, directory, HSC_PIXEL_SCALE)
        space_flux, point_flux = measure_extended_light(image, psf, ground_psf)
        ground_flux, _ = measure_extended_light(ground_image, ground_psf, psf)
        fractions.append([space_flux / point_flux, ground_flux / point_flux])
    space, ground = np.transpose(fractions)
    rows = []
    for label, (low, high) in GROUPS.items():
        in_group = (low <= space) & (space < high)
        ratio, deficit = (np.median(x[in_group]) for x in (ground / space, space - ground))
        rows.append([label, in_group.sum(), f"{ratio:.2f}", f"{deficit:.1%}"])
    header = ["Hubble's extended light over its core", "Objects", "HSC i over Hubble"]
    return format_markdown_table([*header, "Their difference over the core"], rows)
