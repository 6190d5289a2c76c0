"""Plots, as SVG data URIs. Inside an <img>, no name in them can act as markup."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from engine.reports.pictures import data_uri

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c"]
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": "#8a94a0",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "svg.fonttype": "none",
    "text.parse_math": False,  # a class may be called $x$
}
MOST_LINES = len(_COLOURS)
Series = Mapping[str, tuple[Any, Any]]  # by name, the x and y of a line


@dataclass
class Plot:
    title: str
    source: str = ""


@contextlib.contextmanager
def _drawing(plot: Plot, x: str, y: str, left: float = 0.18) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in any script
        figure = Figure(figsize=(4, 3.1))
        axes = figure.add_axes((left, 0.16, 0.96 - left, 0.81), xlabel=x, ylabel=y)
        yield axes
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    plot.source = data_uri(svg.getvalue(), "image/svg+xml")


def _short(name: object, most: int = 30) -> str:
    text = "".join(c if c.isprintable() else "?" for c in str(name))
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def lines(
    title: str, x: str, y: str, series: Series, square: bool = False, diagonal: bool = False
) -> Plot:
    with _drawing(plot := Plot(title), x, y) as axes:
        drawn = [
            axes.plot(*line, marker="o" if len(line[0]) < 16 else "", markersize=3.5)[0]
            for line in series.values()
        ]
        if diagonal:
            axes.plot([0, 1], [0, 1], color="#8a94a0", linestyle=":", linewidth=1)
        if square:
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if len(series) > 1:
            axes.legend(drawn, map(_short, series))
    return plot


def with_spread(
    title: str, x: str, y: str, values: Sequence[Any], means: Any, spreads: Any
) -> Plot:
    """A curve over a numeric setting, or a dot for each named one."""
    spreads = np.nan_to_num(spreads)
    if np.asarray(values).dtype.kind in "iuf":
        ordered = (np.asarray(v)[np.argsort(values)] for v in (values, means, spreads))
        with _drawing(plot := Plot(title), x, y) as axes:
            axes.errorbar(*ordered, fmt="o-", markersize=3.5)
            if min(values) > 0 and max(values) / min(values) >= 100:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
        return plot
    with _drawing(plot := Plot(title), y, "", left=0.46) as axes:
        axes.errorbar(means[:12], range(len(means[:12])), xerr=spreads[:12], fmt="o")
        axes.set_yticks(range(len(means[:12])), [_short(v, 24) for v in values[:12]], fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.invert_yaxis()
    return plot


def histograms(title: str, by_class: Mapping[str, np.ndarray]) -> Plot:
    edges = np.histogram_bin_edges(np.concatenate(list(by_class.values())).astype(float), 24)
    with _drawing(plot := Plot(title), "", "rows") as axes:
        counts = (np.histogram(values, edges)[0] for values in by_class.values())
        drawn = [axes.stairs(own, edges, fill=True, alpha=0.55) for own in counts]
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.legend(drawn, map(_short, by_class))
    return plot


def confusion(counts: np.ndarray) -> Plot:
    """For more classes than a table can show."""
    plot = Plot("Share of each class, by prediction")
    shares = counts / counts.sum(1).clip(1)[:, None]
    with _drawing(plot, "predicted class number", "true class number") as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.grid(False)
    return plot
