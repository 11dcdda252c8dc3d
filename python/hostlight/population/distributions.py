"""The tables and the figure of a sample's inferred distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from astropy.table import Table
from matplotlib import rc_context

from hostlight.evaluation.plots.style import RC_PARAMS, create_grid, get_series_style, save_figure
from hostlight.inference.summary import QUANTILES, SUFFIXES
from hostlight.population.hierarchical import compute_moments, sum_other_axes

SELECTION_NOTE = (
    "These distributions describe the sample as selected, with no selection correction."
)
_DISC_LIMIT = 0.5  # Of B/T.
_INTERVAL_SUFFIXES = SUFFIXES[:5]  # A few hundred samples do not locate the 99.7% interval.


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    label: str
    edges: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def compute_moments(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each row of the histograms `fractions`."""
        return compute_moments(self.edges, fractions)


@dataclass(frozen=True, eq=False)
class BinDistribution:
    """The inferred distribution of one sample bin."""

    source_count: int
    probabilities: np.ndarray
    """Posterior draws of the joint histogram: (samples, bins of the first axis, ...)."""
    medians: Sequence[np.ndarray]
    """Each source's posterior median under the model's prior."""

    @property
    def fractions(self) -> list[np.ndarray]:
        """The (samples, histogram bins) draws of each axis's marginal histogram."""
        axes = range(1, self.probabilities.ndim)
        return [sum_other_axes(self.probabilities, [0, axis]) for axis in axes]


def _summarise_samples(name: str, samples: np.ndarray) -> dict[str, np.ndarray]:
    quantiles = np.quantile(samples, QUANTILES[: len(_INTERVAL_SUFFIXES)], axis=0)
    return dict(zip((name + suffix for suffix in _INTERVAL_SUFFIXES), quantiles, strict=True))


def _compute_median_fractions(medians: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(medians.clip(edges[0], edges[-1]), edges)[0] / len(medians)


def build_distribution_table(axes: Sequence[Axis], bins: Mapping[str, BinDistribution]) -> Table:
    """Return one row for each histogram bin of each quantity in each bin of the sample."""
    rows = []
    for label, distribution in bins.items():
        for axis, fractions, medians in zip(
            axes, distribution.fractions, distribution.medians, strict=True
        ):
            columns = {"low": axis.edges[:-1], "high": axis.edges[1:]}
            columns |= _summarise_samples("fraction", fractions)
            columns["fraction_of_medians"] = _compute_median_fractions(medians, axis.edges)
            rows += [
                {"bin": label, "quantity": axis.name} | dict(zip(columns, values, strict=True))
                for values in zip(*columns.values(), strict=True)
            ]
    return Table(rows, meta={"comments": [SELECTION_NOTE]})


def build_summary_table(axes: Sequence[Axis], bins: Mapping[str, BinDistribution]) -> Table:
    """Return one row for each bin of the sample: its disc fraction, moments and correlations.

    The correlations are those of consecutive `axes`.
    """
    rows = []
    for label, distribution in bins.items():
        is_disc = axes[0].edges[1:] <= _DISC_LIMIT
        row = {"bin": label, "source_count": distribution.source_count}
        row |= _summarise_samples("disc_fraction", distribution.fractions[0] @ is_disc)
        row["disc_fraction_of_medians"] = np.mean(distribution.medians[0] < _DISC_LIMIT)
        scores = []  # For each axis, (samples, bins): the standardised centres.
        for axis, fractions in zip(axes, distribution.fractions, strict=True):
            mean, variance = axis.compute_moments(fractions)
            row |= _summarise_samples(f"{axis.name}_mean", mean)
            row |= _summarise_samples(f"{axis.name}_std", np.sqrt(variance))
            scores.append((axis.centres - mean[:, None]) / np.sqrt(variance)[:, None])
        for first, second in pairwise(range(len(axes))):
            joint = sum_other_axes(distribution.probabilities, [0, first + 1, second + 1])
            correlation = np.einsum("sij,si,sj->s", joint, scores[first], scores[second])
            name = f"{axes[first].name}_{axes[second].name}_correlation"
            row |= _summarise_samples(name, correlation)
        rows.append(row)
    return Table(rows, meta={"comments": [SELECTION_NOTE]})


def draw_distributions(
    axes: Sequence[Axis], bins: Mapping[str, BinDistribution], path: Path
) -> None:
    """Draw a row of panels for each bin, with the histogram of medians beside the inference."""
    with rc_context(RC_PARAMS):
        figure, panels = create_grid(len(bins), len(axes), panel=(2.8, 2.0))
        for index, (label, distribution) in enumerate(bins.items()):
            colour = get_series_style(index)["color"]
            series = zip(
                panels[index], axes, distribution.fractions, distribution.medians, strict=True
            )
            for panel, axis, fractions, medians in series:
                edges, widths = axis.edges, np.diff(axis.edges)
                median, low, high, low2, high2 = _summarise_samples("", fractions / widths).values()
                for bottom, top in ((low2, high2), (low, high)):
                    panel.stairs(top, edges, baseline=bottom, fill=True, color=colour, alpha=0.22)
                panel.stairs(
                    median, edges, baseline=None, color=colour, lw=1.6, label="Inferred; 68%, 95%"
                )
                median_density = _compute_median_fractions(medians, edges) / widths
                panel.stairs(
                    median_density, edges, baseline=None, color="0.3", ls="--", label="Medians"
                )
                panel.set(xlabel=axis.label, ylabel="Density", xlim=edges[[0, -1]], ylim=(0, None))
            panels[index, 0].set_title(
                f"{label}: {distribution.source_count:,} sources", loc="left"
            )
        panels[0, -1].legend(loc="upper left")
        figure.text(
            0.99,
            1 - 0.1 / figure.get_figheight(),
            SELECTION_NOTE,
            ha="right",
            va="top",
            color="0.35",
        )
        save_figure(figure, path, command="infer-population")
