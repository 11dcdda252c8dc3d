"""Markdown tables of the yardstick's scores."""

import numpy as np

QUANTITIES = ("host_mag", "re", "bt", "agn_mag")
BRIGHT = ("--log-contrast", 0.6, 1.3, "--wings")
SEED = 41
ERROR_COLUMNS = {"host_mag.err68": "Host mag", "host_mag.bias": "Its bias", "re.err68": "R_e"}
ERROR_COLUMNS |= {"bt.err68": "B/T", "agn_mag.err68": "AGN mag", "delta": "Delta"}
ERROR_COLUMNS |= {"host_detected": "Hosts detected", "agn_detected": "AGN detected"}
AGN_COLUMNS = {"agn_mag.err68": "AGN mag", "agn_mag.bias": "Its bias", "delta": "Delta"}
AGN_COLUMNS |= {"agn_mag.cover68": "68% intervals cover", "agn_mag.cover95": "95% intervals cover"}


def format_markdown_table(header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def format_score(scores, name):
    if name not in scores:
        return ""
    if np.isinf(scores[name]):
        return "too few"
    if "cover" in name or "detected" in name or name == "re.err68":
        return f"{scores[name]:.1%}"
    return f"{scores[name]:+.3f}" if "bias" in name else f"{scores[name]:.3f}"


def format_score_table(columns, rows):
    cells = [
        [label, *(format_score(scores, name) for name in columns)] for label, scores in rows.items()
    ]
    return format_markdown_table(["", *columns.values()], cells)


def format_coverage_table(rows):
    cells = [
        [label, *(f"{row[f'{q}.cover68']:.1%}, {row[f'{q}.cover95']:.1%}" for q in QUANTITIES)]
        for label, row in rows.items()
    ]
    return format_markdown_table(["", "Host mag", "R_e", "B/T", "AGN mag"], cells)
