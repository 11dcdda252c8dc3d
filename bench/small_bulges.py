"""The intervals' coverage for large, bright discs with small bulges, which the yardstick lacks."""

import galsim
import numpy as np
from astropy.table import Table

import hostlight

from .fit_intervals import format_coverage
from .score_tables import SEED, format_markdown_table

COUNT, SIDE, ZERO_POINT = 300, 251, 27
PSF = galsim.Moffat(3.5, fwhm=3.6)  # Lengths are in pixels, and fluxes in units of the noise.


def render_profile(profile, side):
    return profile.drawImage(nx=side, ny=side, scale=1, method="no_pixel").array


def simulate_case(rng):
    """Return a noisy image, and its host's and its AGN's magnitudes."""
    host_flux, bt, radius = 10 ** rng.uniform(3.9, 4.7), rng.uniform(0.05, 0.6), rng.uniform(12, 36)
    agn_flux, angle = host_flux * 10 ** rng.uniform(-0.5, 0.6), rng.uniform(0, 180)
    scene = PSF * agn_flux
    for fraction, indices, size in (
        (1 - bt, (0.7, 1), radius),
        (bt, (1, 2, 4), radius * rng.uniform(0.1, 0.35)),
    ):
        q, index = rng.uniform(0.5, 1), rng.choice(indices)
        profile = galsim.Sersic(index, half_light_radius=size * q**0.5, flux=fraction * host_flux)
        scene += galsim.Convolve(profile.shear(q=q, beta=angle * galsim.degrees), PSF)
    image = render_profile(scene.shift(*rng.uniform(-0.5, 0.5, 2)), SIDE)
    return image + rng.normal(size=image.shape), ZERO_POINT - 2.5 * np.log10([host_flux, agn_flux])


def build_small_bulge_table():
    rng = np.random.default_rng(SEED)
    images, magnitudes = map(
        np.array, zip(*(simulate_case(rng) for _ in range(COUNT)), strict=True)
    )
    truth = Table(magnitudes, names=("host_mag", "agn_mag"))
    options = {"psf": render_profile(PSF, 41), "zero_point": ZERO_POINT, "pixel_scale": 0.03}
    results = {"`measure`": hostlight.measure(images, **options)}
    for model in ("sersic", "bulge-disc"):
        results[f"`fit`, `{model}`"] = hostlight.fit(images, model=model, agn=True, **options)
    rows = []
    for label, table in results.items():
        rows.append([label])
        for name in truth.colnames:
            error = np.nanquantile(abs(table[name] - truth[name]), 0.68)
            rows[-1] += [f"{error:.3f}", format_coverage(table, truth, name)]
    return format_markdown_table(["", "Host mag", "Coverage", "AGN mag", "Coverage"], rows)
