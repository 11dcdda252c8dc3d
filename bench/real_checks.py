"""Comparisons of `measure` on real images with published fits, and with Hubble's images."""

import numpy as np
from astropy.table import Table

import hostlight

from . import peers
from .cosmos_hst import fit_hst, list_hst_targets
from .extended_light import build_extended_light_table
from .replicas import measure_replica_offsets
from .score_tables import format_markdown_table


def compute_sigma(rows, name):
    return np.asarray(rows[f"{name}_hi"] - rows[f"{name}_lo"]) / 2


def select_rows(table, column, keys):
    """Return the row of `table` whose `column` equals each of `keys`."""
    indices = {str(key): index for index, key in enumerate(table[column])}
    return table[[indices[str(key)] for key in keys]]


def fill_column(column):
    return np.ma.filled(np.ma.asarray(column, float), np.nan)


def format_comparison(label, results, host_mag, radius):
    """Return a row that compares `results` with the published `host_mag` and `radius`."""
    offset = fill_column(results["host_mag"]) - fill_column(host_mag)
    is_published = np.isfinite(fill_column(host_mag))
    offset, ratio = offset[is_published], fill_column(results["re"]) / fill_column(radius)
    is_detected = np.asarray(results["host_detected"])[is_published]
    return [
        label,
        len(offset),
        is_detected.sum(),
        f"{np.nanmedian(offset):+.2f}",
        f"{np.median(offset[is_detected]):+.2f}",
        f"{np.quantile(np.nan_to_num(abs(offset), nan=np.inf), 0.68, method='higher'):.2f}",
        f"{np.mean(abs(offset) < 0.4):.0%}",
        f"{np.nanmedian(ratio):.2f}",
    ]


def compare_hubble_agn():
    directory = peers.get_data_directory() / "hst-agn"
    for group_by, mode in ((None, "alone"), ("source_id", "together")):
        results = hostlight.measure(directory / "catalog.csv", group_by=group_by)
        published = select_rows(
            Table.read(directory / "published.csv"), "name", results["source_id"]
        )
        is_acs = results["band"] == "F814W"
        for camera, rows, name in (("WFC3", ~is_acs, "host_mag"), ("ACS", is_acs, "acs_host_mag")):
            values = published[name][rows], published["re_arcsec"][rows]
            yield format_comparison(f"Ding et al., {camera}, {mode}", results[rows], *values)


def compare_hsc_quasars():
    directory = peers.get_data_directory() / "hsc-quasar-hosts"
    published = Table.read(directory / "published.csv")
    results = hostlight.measure([directory / name for name in published["image"]])
    yield format_comparison("Li et al., no PSF", results, published["host_mag"], published["re"])


def compare_jwst_galaxies():
    directory = peers.get_data_directory() / "jwst-galaxies"
    results = hostlight.measure(directory / "catalog.csv", group_by="source_id")
    published = select_rows(
        Table.read(directory / "published.csv"), "object_id", results["object_id"]
    )
    yield format_comparison("GalfitS, 7 bands", results, published["mag"], published["re_arcsec"])


def compare_with_hubble(label, ground, space):
    is_compared = np.asarray(space["trusted"] & ground["host_detected"])
    ground["host_fraction"] = 1 - ground["agn_fraction"]
    for title, name, error_name in (
        ("R_e", "re", "re"),
        ("Host fraction", "host_fraction", "agn_fraction"),
    ):
        ground_values, space_values = (
            np.asarray(ground[name])[is_compared],
            np.asarray(space[name])[is_compared],
        )
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(
            *np.percentile(ground_values / space_values, [50, 16, 84])
        )
        deviation = (
            abs(ground_values - space_values) / compute_sigma(ground, error_name)[is_compared]
        )
        yield [
            f"{title}, {label}",
            len(ground_values),
            ratio,
            (deviation < 1).sum(),
            (deviation < 2).sum(),
        ]


def format_offsets(label, offsets, replica_offsets):
    medians = np.median(replica_offsets, 1)
    replicas = f"{medians.mean():+.2f} ± {medians.std(ddof=1):.2f}"
    return [label, len(offsets), f"{np.median(offsets):+.2f}", replicas]


def replicate_hubble_agn():
    directory = peers.get_data_directory() / "hst-agn"
    references = Table.read(directory / "catalog.csv")
    references["psf"] = [str(directory / name) for name in references["psf"]]
    fits = select_rows(Table.read(directory / "published.csv"), "name", references["source_id"])
    is_acs = references["band"] == "F814W"
    host_mag, percent = (
        np.where(is_acs, fits[f"acs_{name}"], fits[name]) for name in ("host_mag", "host_percent")
    )
    references["host_mag"] = host_mag
    references["agn_mag"] = host_mag - 2.5 * np.log10(100 / percent - 1)
    references["re"], references["n"] = fits["re_arcsec"], fits["n"]
    references["q"] = 0.75  # It is not published.
    for group_by, mode in ((None, "alone"), ("source_id", "together")):
        results = hostlight.measure(directory / "catalog.csv", group_by=group_by)
        references["sky_rms"] = results["sky_rms"]
        offsets = fill_column(results["host_mag"]) - host_mag
        replica_offsets = measure_replica_offsets(references, group_by)
        is_resolved = np.asarray(references["re"] > results["psf_fwhm"])
        for camera, rows in (
            ("WFC3, resolved", ~is_acs & is_resolved),
            ("WFC3, unresolved", ~is_acs & ~is_resolved),
            ("ACS", is_acs),
        ):
            label = f"Ding et al., {camera}, {mode}"
            yield format_offsets(label, offsets[rows], replica_offsets[:, rows])


def replicate_cosmos_agn(ground, space):
    """Compare `measure` with the `space` fits whose Sérsic index is over 2."""
    has_high_index = np.asarray(space["trusted"] & (space["n"] > 2))
    references = Table(space["source_id", "host_mag", "agn_mag", "re", "n", "q"][has_high_index])
    for name in ("band", "zero_point", "pixel_scale", "sky_rms"):
        references[name] = ground[name][has_high_index]
    directory = peers.get_data_directory() / "hsc-cosmos-agn"
    references["psf"] = [str(directory / name) for name in ground["psf"][has_high_index]]
    offsets = fill_column(ground["host_mag"] - space["host_mag"])[has_high_index]
    yield format_offsets("COSMOS, n > 2, HSC i", offsets, measure_replica_offsets(references))

    hubble = hostlight.measure(list_hst_targets(peers.get_data_directory()))
    for name in ("band", "zero_point", "pixel_scale", "sky_rms", "psf"):
        references[name] = hubble[name][has_high_index]
    offsets = fill_column(hubble["host_mag"] - space["host_mag"])[has_high_index]
    yield format_offsets("COSMOS, n > 2, ACS", offsets, measure_replica_offsets(references))


def format_host(row):
    return f"{1 - row['agn_fraction']:.0%}, {row['re']:.1f}″" if row["host_detected"] else "none"


def build_cosmos_tables():
    catalogue = peers.get_data_directory() / "hsc-cosmos-agn" / "catalog_grizy.csv"
    space = fit_hst(peers.get_data_directory())
    separate_results, joint_results = (
        hostlight.measure(catalogue, group_by=key) for key in (None, "source_id")
    )

    def select_band(results, band):
        return select_rows(results, "object_id", [f"{key}_{band}" for key in space["source_id"]])

    rows = [
        *compare_with_hubble("i alone", select_band(separate_results, "i"), space),
        *compare_with_hubble("five bands", select_band(joint_results, "i"), space),
    ]
    header = ["", "Objects", "Ground over Hubble", "Within 1σ", "Within 2σ"]
    yield "hubble", format_markdown_table(header, rows)

    rows = [
        *replicate_hubble_agn(),
        *replicate_cosmos_agn(select_band(separate_results, "i"), space),
    ]
    header = ["", "Images", "Offset of the real images", "Offset of their replicas"]
    yield "replicas", format_markdown_table(header, rows)
    yield "extended-light", build_extended_light_table()

    rows = []
    for first, second in ("ri", "iz", "rz"):
        a, b = select_band(separate_results, first), select_band(separate_results, second)
        is_detected, cells = np.asarray(a["host_detected"] & b["host_detected"]), []
        for name in ("re", "bt", "q"):
            sigma = np.hypot(compute_sigma(a, name), compute_sigma(b, name))
            deviation = (abs(np.asarray(a[name] - b[name])) / sigma)[is_detected]
            cells.append(f"{(deviation < 1).sum()}, {(deviation < 2).sum()}")
        rows.append([f"{first} and {second}", is_detected.sum(), *cells])
    yield "bands", format_markdown_table(["", "Hosts detected in both", "R_e", "B/T", "q"], rows)

    bands = [select_band(joint_results, band) for band in "grizy"]
    rows = [
        [f"{space['z'][row]:.2f}", *(format_host(results[row]) for results in bands)]
        for row in np.flatnonzero(space["z"] > 1.4)
    ]
    yield "quasars", format_markdown_table(["Redshift", *"grizy"], rows)


def build_real_tables():
    header = ["", "Images", "Hosts detected", "Host mag offset", "Where detected"]
    header += ["Host mag error", "Within 0.4 mag", "R_e ratio"]
    rows = [*compare_hubble_agn(), *compare_hsc_quasars(), *compare_jwst_galaxies()]
    yield "published", format_markdown_table(header, rows)
    yield from build_cosmos_tables()
