"""Check `derive-properties` and `infer-population`, and fill in the tables of docs/properties.md.

HOSTLIGHT_TEST_DATA=... python -m bench.population
"""

import re
from pathlib import Path

import numpy as np
from astropy.table import Table, vstack

import hostlight

from . import peers
from .accuracy import COUNT, SIM_SOURCE_COUNT, SMALL_COUNT, SPACE_COUNT
from .score_tables import BRIGHT, SEED, format_markdown_table

PAGE = Path(__file__).parents[1] / "docs" / "properties.md"
SAMPLE_SIZE, REPEAT_COUNT, REAL_COUNT = 1000, 20, 2000
MAGNITUDE_ERROR = 0.1  # The published catalogue states none.


def compare_masses():
    published = Table.read(
        peers.get_data_directory() / "hsc-quasar-hosts" / "five_band_catalog.csv"
    )
    bands = []
    for band in "grizy":
        rows = published["id", "z", "logmstar"]
        magnitudes = np.ma.filled(published[f"host_mag_{band}"], np.nan)
        rows["band"], rows["host_mag"] = band, np.where(magnitudes < 28, magnitudes, np.nan)
        rows["host_mag_lo"] = rows["host_mag"] - MAGNITUDE_ERROR
        rows["host_mag_hi"] = rows["host_mag"] + MAGNITUDE_ERROR
        bands.append(rows)
    cells = []
    for label, rows in (("g, r, i, z, y", vstack(bands)), ("i alone", bands[2])):
        sources = hostlight.derive_properties(rows, group_by="id", survey="hsc")
        offsets = np.asarray(sources["log_stellar_mass"] - sources["logmstar"])
        offsets = offsets[np.isfinite(offsets)]
        low, median, high = np.percentile(offsets, [15.865, 50, 84.135])
        figures = f"{median:+.3f}", f"{(high - low) / 2:.3f}", f"{offsets.std():.3f}"
        cells.append([label, f"{len(offsets):,}", *figures])
    header = ["Bands", "Quasars", "Median offset", "Half the 68% range", "Standard deviation"]
    return format_markdown_table(header, cells)


def score_colours(directory, model="compact"):
    hosts = hostlight.measure(
        directory / "catalog.csv", group_by="source_id", draws=True, model=model
    )
    sources = hostlight.derive_properties(hosts, survey="hsc", colours=["g-i"])
    truth, cells = Table.read(directory / "truth.csv"), []
    for first, second in ("gr", "ri", "iz", "zy", "gi"):
        cells.append([f"{first} − {second}"])
        for component in ("host", "agn"):
            blue, red = (
                truth[f"{component}_mag"][truth["band"] == band] for band in (first, second)
            )
            name, expected = (
                f"{component}_colour_{first}_{second}",
                np.asarray(blue) - np.asarray(red),
            )
            is_covered = (sources[f"{name}_lo"] < expected) & (expected < sources[f"{name}_hi"])
            error = np.nanpercentile(abs(sources[name] - expected), 68)
            cells[-1] += [f"{error:.3f}", f"{is_covered.mean():.0%}"]
    return format_markdown_table(["", "Host: error", "Coverage", "AGN: error", "Coverage"], cells)


def score_disc_fractions(directory, model="compact", repeat_count=REPEAT_COUNT):
    hosts = hostlight.measure(directory / "catalog.csv", draws=True, model=model)
    is_disc = np.asarray(Table.read(directory / "truth.csv")["bt"] < 0.5)
    rng, cells = np.random.default_rng(SEED), []
    for fraction in (0.2, 0.5, 0.8):
        summaries, disc_counts = [], rng.binomial(SAMPLE_SIZE, fraction, repeat_count)
        for disc_count in disc_counts:
            discs = rng.choice(np.flatnonzero(is_disc), disc_count, replace=False)
            bulges = rng.choice(np.flatnonzero(~is_disc), SAMPLE_SIZE - disc_count, replace=False)
            summaries.append(hostlight.infer_population(hosts[np.r_[discs, bulges]]).summary)
        summary = vstack(summaries, metadata_conflicts="silent")
        inferred = summary["disc_fraction"]
        errors = abs(inferred - disc_counts / SAMPLE_SIZE)
        cells.append([f"{fraction:.0%}", f"{inferred.mean():.3f}"])
        cells[-1] += [f"{(errors < 0.05).sum()} of {repeat_count}", f"{errors.max():.3f}"]
        for level in ("", "2"):
            low, high = (summary[f"disc_fraction_{end}{level}"] for end in ("lo", "hi"))
            cells[-1].append(f"{((low < fraction) & (fraction < high)).sum()} of {repeat_count}")
        cells[-1].append(f"{summary['disc_fraction_of_medians'].mean():.3f}")
    header = [
        "Discs",
        "Inferred, mean",
        "Within 0.05",
        "Largest error",
        "In the 68% interval",
        "In the 95%",
        "Of the medians",
    ]
    return format_markdown_table(header, cells)


def score_moments():
    """Tabulate the errors of whole sets' moments, beside half their 68% intervals."""
    sim = peers.create_cases("sim", COUNT, seed=SEED)
    five_band = peers.create_joint_cases("sim", SIM_SOURCE_COUNT, seed=SEED)
    catalogues = {
        "`sim`": (sim / "catalog.csv", None),
        "No PSF given": (sim / "catalog_nopsf.csv", None),
        "`bright`": (
            peers.create_cases("sim", SMALL_COUNT, *BRIGHT, seed=SEED) / "catalog.csv",
            None,
        ),
        "Five bands": (five_band / "catalog.csv", "source_id"),
        "Space": (peers.create_space_cases("sim", SPACE_COUNT, seed=SEED) / "catalog.csv", None),
    }
    cells = []
    for label, (catalogue, group_by) in catalogues.items():
        hosts = hostlight.measure(catalogue, group_by=group_by, draws=True)
        (summary,) = hostlight.infer_population(hosts).summary
        truth = Table.read(catalogue.with_name("truth.csv"))[hosts["is_reference"]]
        log_contrast = 0.4 * (truth["host_mag"] - truth["agn_mag"])
        expected = {
            "disc_fraction": np.mean(truth["bt"] < 0.5),
            "bt_mean": truth["bt"].mean(),
            "log_re_mean": np.log10(truth["re"]).mean(),
            "log_re_std": np.log10(truth["re"]).std(),
            "log_contrast_mean": log_contrast.mean(),
        }
        cells.append([label])
        for name, value in expected.items():
            error = (summary[f"{name}_hi"] - summary[f"{name}_lo"]) / 2
            cells[-1].append(f"{summary[name] - value:+.3f} ± {error:.3f}")
    return format_markdown_table(["", *(f"`{name}`" for name in expected)], cells)


def score_real_galaxies(directory, model="compact"):
    hosts = hostlight.measure(directory / "catalog.csv", draws=True, model=model)[:REAL_COUNT]
    tables = {
        "`measure`": hosts,
        "After `infer-population`": hostlight.infer_population(hosts).hosts,
    }
    cells = []
    for label, table in tables.items():
        figures = peers.score_results(table, directory)
        error, bias, coverage = (
            figures[f"agn_mag.{name}"] for name in ("err68", "bias", "cover68")
        )
        cells.append([label, f"{error:.3f}", f"{bias:+.3f}", f"{coverage:.0%}"])
    return format_markdown_table(["", "AGN mag", "Its bias", "68% intervals cover"], cells)


if __name__ == "__main__":
    tables = {
        "masses": compare_masses(),
        "colours": score_colours(peers.create_joint_cases("sim", SIM_SOURCE_COUNT, seed=SEED)),
        "discs": score_disc_fractions(peers.create_cases("sim", COUNT, seed=SEED)),
        "moments": score_moments(),
        "real": score_real_galaxies(peers.create_cases("real", COUNT, seed=SEED)),
    }
    page = PAGE.read_text(encoding="utf-8")
    for name, text in tables.items():
        page = re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", rf"\g<1>{text}\n", page)
    PAGE.write_text(page, encoding="utf-8")
