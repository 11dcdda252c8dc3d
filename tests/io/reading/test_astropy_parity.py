"""Seeded property tests: whatever astropy reads gives the same pixels, cards and coordinates."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

from hostlight.io.fitsfile import FitsFile, Header
from hostlight.io.sources.reader import ObservationReader
from hostlight.observation import ObservationSpec

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")

DTYPES = ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
TILE_CODECS = [None, "RICE_1", "GZIP_1", "GZIP_2", "NOCOMPRESS", "HCOMPRESS_1", "PLIO_1"]
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def compress_file(path, suffix):
    compressed_path = path.with_name(path.name + suffix)
    if suffix == ".zip":
        with zipfile.ZipFile(compressed_path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, path.name)
    elif suffix:
        compressed_path.write_bytes(COMPRESSORS[suffix](path.read_bytes()))
    return compressed_path


def is_supported_by_astropy(dtype, codec):
    if codec == "PLIO_1":
        return dtype in ("u1", "i2", "i4")
    return dtype not in ("i8", "u8") or codec not in ("RICE_1", "HCOMPRESS_1")


@pytest.mark.parametrize(
    "dtype, codec",
    [(d, c) for d in DTYPES for c in TILE_CODECS if is_supported_by_astropy(d, c)],
)
@pytest.mark.parametrize("seed", range(2))
def test_pixels_match_astropy(tmp_path, dtype, codec, seed):
    rng = np.random.default_rng([seed, DTYPES.index(dtype), TILE_CODECS.index(codec)])
    shape = (3,) * rng.integers(2) + (8 * rng.integers(3, 6), 8 * rng.integers(3, 6))
    data = rng.normal(60, 10, shape).astype(dtype)
    if dtype[0] == "f":
        data[..., 11, 12] = np.nan
    elif codec not in ("PLIO_1", "HCOMPRESS_1"):
        data[..., 11, 12:14] = np.iinfo(dtype).max, np.iinfo(dtype).min
    hdu = fits.ImageHDU(data)
    if codec:
        hdu = fits.CompImageHDU(
            data,
            compression_type=codec,
            tile_shape=(1,) * (data.ndim - 2) + (8, 8) if seed or codec[0] == "H" else None,
            quantize_method=rng.choice([-1, 1, 2]).item() if codec[0] != "H" else 1,
            quantize_level=rng.choice([0, 16]).item() if codec[0] == "G" else 16,
            dither_seed=1,
        )
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(path := tmp_path / "image.fits")
    if dtype in ("i2", "i4") and seed and not codec:
        with fits.open(path, "update", do_not_scale_image_data=True) as hdus:
            hdus[1].header.update(BSCALE=0.25, BZERO=-3.5, BLANK=60)
    layer_index, window = 2 * (data.ndim - 2), (slice(5, 21), slice(3, 22))
    expected = fits.getdata(path).reshape(-1, *shape[-2:])[layer_index][window]
    path = compress_file(path, rng.choice(["", "", ".zip", *COMPRESSORS]).item())
    file = FitsFile(path)
    assert_allclose(file.read_values(file.hdus[1], layer_index, *window), expected, rtol=2e-7)


@pytest.mark.parametrize("seed", range(40))
def test_cards_match_astropy(seed):
    rng = np.random.default_rng(seed)
    key_forms = ["{:8}= ", "{}= ", "HIERARCH {} = ", "HIERARCH {}="]
    number_forms = ["{:.6f}", "{:+.6E}", "{:.6e}", "{:020.5f}", "{:30.4f}", "{:.0f}.", "{:.0f}"]
    cards = []
    for key in rng.choice(["MAGZERO", "ZP", "EXPTIME", "BSCALE", "PIXAR_SR"], 8):
        value = rng.choice(number_forms).format(rng.normal(0, 100))
        value = value.replace("E", rng.choice(["E", "D", " E"])).replace(
            "e", rng.choice(["e", "d"])
        )
        key = rng.choice([key, key.lower()])
        cards.append(rng.choice(key_forms).format(key) + value + rng.choice(["", " / it's 1/2"]))
    text = rng.choice(["a/b", "O'Neil", "x = 1", "long text, " * 12 + "end", "&"]).item()
    cards.insert(rng.integers(8), fits.Card("OBJECT", text, "a comment").image)
    raw = "".join(card.ljust(80) for card in cards)
    header, expected = Header(raw.encode()), fits.Header.fromstring(raw)
    assert header.get_text("OBJECT") == text
    for key in set(expected) - {"OBJECT"}:
        assert header.get_number(key.upper()) == expected[key], key


def build_wcs_cards(rng, projection, matrix_form, frame):
    scale, angle = rng.uniform(0.03, 0.5) / 3600, rng.uniform(0, 2 * np.pi)
    axes = ("GLON", "GLAT") if frame == "galactic" else ("RA--", "DEC-")
    cards = {"CRVAL1": rng.uniform(0, 360), "CRVAL2": rng.uniform(-80, 80)}
    cards |= {f"CTYPE{axis}": f"{name}-{projection}" for axis, name in enumerate(axes, 1)}
    cards |= {f"CRPIX{axis}": rng.uniform(-900, 900) for axis in (1, 2)}
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    if matrix_form.startswith("CD"):
        rotation = rotation * [[-scale], [scale]]
    else:
        cards |= {"CDELT1": -scale, "CDELT2": scale}
    if matrix_form == "CROTA2":
        cards["CROTA2"] = np.degrees(angle)
    else:
        cards |= {matrix_form.format(i + 1, j + 1): v for (i, j), v in np.ndenumerate(rotation)}
    if projection == "TAN-SIP":
        cards |= {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 4e-6, "A_1_1": 2e-6, "B_0_2": 5e-6}
    if projection == "TPV":
        # wcslib applies the polynomial before CDELT, so with CDELT its variables are in pixels.
        unit = 1 if matrix_form.startswith("CD") else scale
        cards |= {"PV1_1": 1.01, "PV2_1": 1.01, "PV1_4": 0.02 * unit, "PV2_4": 0.03 * unit}
    if projection == "ZPN":
        cards |= {"PV2_1": 1.0, "PV2_3": 44.0}
    frame_cards = {"fk4": {"EQUINOX": 1950.0}, "fk5": {"RADESYS": "FK5", "EQUINOX": 1975.0}}
    return cards | frame_cards.get(frame, {})


MATRIX_FORMS = ["CD{}_{}", "PC{}_{}", "PC00{}00{}", "CD00{}00{}", "CROTA2"]
WCS_FORMS = [(p, m) for p in ("TAN", "TAN-SIP", "SIN", "ZEA", "ZPN", "TPV") for m in MATRIX_FORMS]


@pytest.mark.parametrize("projection, matrix_form", WCS_FORMS)
def test_position_and_pixel_scale_match_astropy(tmp_path, projection, matrix_form):
    rng = np.random.default_rng(list((projection + matrix_form).encode()))
    for index, frame in enumerate(["icrs", rng.choice(["fk4", "fk5", "galactic"])]):
        header = fits.Header(build_wcs_cards(rng, projection, matrix_form, frame))
        if rng.random() < 0.3:
            header.append(("CRPIX1", header["CRPIX1"] + 5), end=True)
        data = rng.normal(size=(50, 60)).astype("f4")
        fits.writeto(path := tmp_path / f"{index}.fits", data, header)
        x, y = rng.uniform(10, 40, 2)
        points = WCS(fits.getheader(path)).pixel_to_world([x, x + 1, x], [y, y, y + 1]).icrs
        jacobian = [offset.arcsec for offset in points[0].spherical_offsets_to(points[1:])]
        spec = ObservationSpec(1, path, ra=points[0].ra.deg, dec=points[0].dec.deg, zero_point=0)
        observation = ObservationReader().read_observation(spec, 60)
        assert_array_equal(observation.image, data)
        assert (observation.x, observation.y) == pytest.approx((x, y), abs=1e-3)
        assert observation.pixel_scale == pytest.approx(abs(np.linalg.det(jacobian)) ** 0.5, 1e-3)
        assert_allclose(observation.compute_sky_jacobian(), jacobian, atol=1e-4)
