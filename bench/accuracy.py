"""Score the shipped model on the yardstick and on real AGN, and fill in docs/accuracy.md.

HOSTLIGHT_TEST_DATA=... python -m bench.accuracy [one-band] [five-band] [space] [real] [peers]
"""

import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
from astropy.table import Table

import hostlight

from . import peers
from .real_checks import build_real_tables
from .reference_times import run_galfit_peer
from .score_tables import (
    AGN_COLUMNS,
    BRIGHT,
    ERROR_COLUMNS,
    QUANTITIES,
    SEED,
    format_coverage_table,
    format_markdown_table,
    format_score,
    format_score_table,
)
from .small_bulges import build_small_bulge_table

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
# The cases of the large sets give each band or filter at least 1,000, and its errors 3% precision.
COUNT, SMALL_COUNT, SOURCE_COUNT, SIM_SOURCE_COUNT, SPACE_COUNT = 10_000, 5000, 1000, 3000, 5000
PEER_SEED, PEER_SET_COUNT, IMFIT_COUNT, GALFIT_COUNT = 7, 2000, 458, 100
ABSENT_COMPONENTS = {
    "A host, in `points`": ("host_detected", "points", SMALL_COUNT, "--wings"),
    "A host, in `stars`": ("host_detected", "stars", 2000),
    "An AGN, in `inactive`": ("agn_detected", "inactive", 2000),
}


@cache
def score_case_set(model, *arguments, psf=True):
    """Return the scores of `model` on `peers.create_cases(*arguments)`, by row label."""
    directory = peers.create_cases(*arguments, seed=SEED)
    catalogue = directory / ("catalog.csv" if psf else "catalog_nopsf.csv")
    return label_groups(peers.score_groups(hostlight.measure(catalogue, model=model), directory))


def label_groups(groups):
    names = {"all": "All", "R<1.8": "Contrast under 1.8", "R>1.8": "Contrast over 1.8"}
    return {names.get(name, name): scores for name, scores in groups.items()}


def score_simulated_hosts(model):
    return score_case_set(model, "sim", COUNT) | {
        "All, no PSF given": score_case_set(model, "sim", COUNT, psf=False)["All"],
        "`bright`": score_case_set(model, "sim", SMALL_COUNT, *BRIGHT)["All"],
    }


def build_one_band_tables():
    simulated = {model: score_simulated_hosts(model) for model in ("compact", "one-band")}
    yield "errors", format_score_table(ERROR_COLUMNS, simulated["compact"])
    yield "coverage", format_coverage_table(simulated["compact"])

    real = {model: score_case_set(model, "real", COUNT) for model in simulated}
    directory = peers.create_cases("real", PEER_SET_COUNT, seed=PEER_SEED)
    results = hostlight.measure(directory / "catalog.csv")[:IMFIT_COUNT]
    peer_row = {f"Imfit's {IMFIT_COUNT} cases": peers.score_results(results, directory)}
    yield "real", format_score_table(AGN_COLUMNS, real["compact"] | peer_row)

    rows = []
    for label, (name, *arguments) in ABSENT_COMPONENTS.items():
        scores = [
            score_case_set(model, *arguments, psf=psf)["All"]
            for model in simulated
            for psf in (True, False)
        ]
        rows.append([label, f"{scores[0]['n']:,.0f}", *(format_score(s, name) for s in scores)])
    header = ["Falsely detected", "Cases", "With a PSF", "Without"]
    yield "absent", format_markdown_table([*header, "`one-band`, with", "Without"], rows)
    yield "models", format_model_comparison(simulated, real)


def format_model_comparison(simulated, real):
    """Tabulate the range of each score's change from the `one-band` model, over a set's rows."""
    coverages = {
        f"{name}.cover{level}": f"{ERROR_COLUMNS[f'{name}.err68']}, {level}% coverage"
        for level in (68, 95)
        for name in QUANTITIES
    }
    rows = {}
    for scores, columns, prefix in (
        (simulated, ERROR_COLUMNS | coverages, ""),
        (real, AGN_COLUMNS, "`real`: "),
    ):
        for name, title in columns.items():
            new, old = (
                np.array([scores[model][label][name] for label in scores["compact"]])
                for model in ("compact", "one-band")
            )
            is_finite = np.isfinite(old)
            if name.endswith("bias"):
                changes, template = abs(new) - abs(old), "{:+.3f} mag"
            else:
                changes, template = new[is_finite] / old[is_finite] - 1, "{:+.1%}"
            rows[prefix + title] = map(template.format, (changes.min(), changes.max()))
    header = ["Change from `one-band`", "Least", "Greatest"]
    return format_markdown_table(header, [[title, *cells] for title, cells in rows.items()])


def build_peer_tables():
    directory = peers.create_cases("sim", PEER_SET_COUNT, seed=PEER_SEED)
    catalogue = Table.read(directory / "catalog.csv")[:GALFIT_COUNT]
    for column in ("image", "psf"):
        catalogue[column] = [str(directory / name) for name in catalogue[column]]
    results = {
        "`measure`": hostlight.measure(catalogue),
        "`fit`, disc + bulge + point": hostlight.fit(catalogue, model="bulge-disc", agn=True),
        "GALFIT, disc + bulge + point": run_galfit_peer(directory, "bulge-disc", GALFIT_COUNT),
        "GALFIT, Sérsic + point": run_galfit_peer(directory, "sersic", GALFIT_COUNT),
    }
    rows = {label: peers.score_results(table, directory) for label, table in results.items()}
    del rows["GALFIT, Sérsic + point"]["bt.err68"]  # It has no bulge.
    yield "peers", format_score_table(ERROR_COLUMNS, rows)
    yield "small-bulges", build_small_bulge_table()


def score_five_band_set(kind, *options, count=SOURCE_COUNT, psf=True, **measure_options):
    directory = peers.create_joint_cases(kind, count, *options, seed=SEED)
    catalogue = directory / ("catalog.csv" if psf else "catalog_nopsf.csv")
    results = hostlight.measure(catalogue, group_by="source_id", **measure_options)
    return peers.score_results(results, directory)


def build_five_band_tables():
    sim = score_five_band_set("sim", count=SIM_SOURCE_COUNT, draws=True)
    no_psf = score_five_band_set("sim", count=SIM_SOURCE_COUNT, psf=False)
    rows = {"`sim`": sim, "`sim`, no PSF given": no_psf}
    rows["`bright`"] = score_five_band_set("sim", *BRIGHT)
    yield "five-band-errors", format_score_table(ERROR_COLUMNS, rows)
    yield "five-band-coverage", format_coverage_table(rows)

    columns = {"err68": "Error", "bias": "Its bias", "cover68": "68% intervals cover"}
    rows = {
        f"{blue} − {red}": {key: sim[f"host_{blue}-{red}.{key}"] for key in columns}
        for blue, red in ("gi", "rz")
    }
    yield "colours", format_score_table(columns, rows)
    yield "five-band-real", format_score_table(AGN_COLUMNS, {"`real`": score_five_band_set("real")})

    points, biased = ("points", "--wings"), ("points", "--wings", "--psf-bias", 0.08)
    rows = {
        "`points`": score_five_band_set(*points),
        "The same, no PSF given": score_five_band_set(*points, psf=False),
        "PSFs 8% too narrow": score_five_band_set(*biased),
        "The same, with `--psf-error 0.08`": score_five_band_set(*biased, psf_error=0.08),
    }
    columns = {"host_detected": "False hosts", "agn_mag.err68": "AGN mag"}
    yield "five-band-points", format_score_table(columns | {"agn_mag.bias": "Its bias"}, rows)
    rows = {
        "`inactive`": score_five_band_set("inactive"),
        "The same, no PSF given": score_five_band_set("inactive", psf=False),
    }
    yield "five-band-inactive", format_score_table({"agn_detected": "False AGN"}, rows)


def build_space_tables():
    directory = peers.create_space_cases("sim", SPACE_COUNT, seed=SEED)
    results = hostlight.measure(directory / "catalog.csv")
    groups = label_groups(peers.score_groups(results, directory))
    yield "space-errors", format_score_table(ERROR_COLUMNS, groups)
    yield "space-coverage", format_coverage_table(groups)

    directory = peers.create_space_cases("points", SOURCE_COUNT, seed=SEED)
    points = peers.score_results(hostlight.measure(directory / "catalog.csv"), directory)
    is_flagged = ["psf_out_of_range" in str(names) for names in results["flag_names"]]
    rows = [
        ["False hosts in `points`", format_score(points, "host_detected")],
        ["AGN mag in `points`", format_score(points, "agn_mag.err68")],
        ["`psf_out_of_range` in `sim`", f"{np.mean(is_flagged):.1%}"],
    ]
    yield "space-points", format_markdown_table(["", "Figure"], rows)


SECTIONS = {"one-band": build_one_band_tables, "five-band": build_five_band_tables}
SECTIONS |= {"space": build_space_tables, "real": build_real_tables, "peers": build_peer_tables}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        for name, text in SECTIONS[section]():
            page = PAGE.read_text(encoding="utf-8")
            page, match_count = re.subn(rf"(<!-- {name} -->\n\n)(\|.*\n)*", rf"\g<1>{text}\n", page)
            assert match_count == 1, name
            PAGE.write_text(page, encoding="utf-8")
