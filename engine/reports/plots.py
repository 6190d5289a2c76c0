"""Plots, as SVG data URIs. Inside an <img>, no name in them can act as markup."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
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
MOST_LINES, _MOST_ROWS = len(_COLOURS), 20
_POINT: Any = {"marker": "D", "markersize": 7, "markeredgecolor": "white", "linestyle": ""}
Series = Mapping[str, tuple[Any, Any]]  # by name, the x and y of a line
CSV_START, SVG_START = "series,", r"(?s).{0,1000}<dc:title>patchjet<"  # of a figure's files


@dataclass
class Plot:
    title: str
    svg: str = ""
    numbers: pd.DataFrame = field(default_factory=pd.DataFrame)  # the first column is `series`

    @property
    def source(self) -> str:
        return data_uri(self.svg.encode(), "image/svg+xml")

    @property
    def name(self) -> str:
        """For its files."""
        return re.sub(r"\W+", "_", self.title.lower())[:60]


@contextlib.contextmanager
def _drawing(plot: Plot, x: str, y: str, left: float = 0.18) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in any script
        figure = Figure(figsize=(4, 3.1))
        axes = figure.add_axes((left, 0.16, 0.96 - left, 0.81), xlabel=x, ylabel=y)
        yield axes
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": "patchjet"})
    plot.svg = svg.getvalue().decode()


def _short(name: object, most: int = 30) -> str:
    text = "".join(c if c.isprintable() else "?" for c in str(name))
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def lines(
    title: str,
    x: str,
    y: str,
    series: Series,
    square: bool = False,
    diagonal: bool = False,
    points: Series | None = None,
) -> Plot:
    """`points` has the operating point of some of the series."""
    points = points or {}
    marked = {f"{name}: operating point": ([u], [v]) for name, (u, v) in points.items()}
    with _drawing(plot := Plot(title, numbers=_long({**series, **marked}, x, y)), x, y) as axes:
        drawn = [
            axes.plot(*line, marker="o" if len(line[0]) < 16 else "", markersize=3.5)[0]
            for line in series.values()
        ]
        legend = list(zip(drawn, map(_short, series), strict=True)) * (len(series) > 1)
        for name, line in reversed(list(zip(series, drawn, strict=True))):  # the first on top
            if name in points:
                axes.plot(*points[name], color=line.get_color(), **_POINT)
        if points:
            legend.append((axes.plot([], color="#5a6675", **_POINT)[0], "operating point"))
        if square:
            _unit_square(axes, diagonal)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if legend:
            axes.legend(*zip(*legend, strict=True), **_legend(len(legend)))
    return plot


def _legend(entries: int) -> dict[str, Any]:
    """Framed, so that its marks are not taken for data."""
    size = 9 if entries <= 4 else 6.5
    return {"frameon": True, "edgecolor": "#dde2e8", "fontsize": size, "title_fontsize": size}


def _unit_square(axes: Any, diagonal: bool) -> None:
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    if diagonal:
        axes.plot([0, 1], [0, 1], color="#8a94a0", linestyle=":", linewidth=1)


def _long(series: Mapping[str, Sequence[Any]], *columns: str) -> pd.DataFrame:
    named = (
        {"series": name, **dict(zip(columns, own, strict=True))} for name, own in series.items()
    )
    return pd.concat(map(pd.DataFrame, named), ignore_index=True)


def reliability(x: str, y: str, series: Mapping[str, Sequence[np.ndarray]]) -> Plot:
    """Each series is what was predicted, what was observed, and in how many examples."""
    plot = Plot("Calibration", numbers=_long(series, x, y, "examples"))
    with _drawing(plot, x, y) as axes:
        drawn = []
        for predicted, observed, counts in series.values():
            drawn += axes.plot(predicted, observed, linewidth=1)
            areas = 5 + 250 * counts / counts.sum()
            axes.scatter(
                predicted, observed, areas, drawn[-1].get_color(), alpha=0.8, lw=0, clip_on=False
            )
        _unit_square(axes, True)
        names = list(map(_short, series)) * (len(series) > 1)
        axes.legend(drawn[: len(names)], names, title="area: examples", **_legend(len(names)))
    return plot


def forest(title: str, x: str, rows: pd.DataFrame, overall: float | None) -> Plot:
    """`rows` has series, then `x`, low, high and too_small, which is drawn hollow."""
    plot = Plot(title, numbers=rows)
    with _drawing(plot, x, "", left=0.36) as axes:
        for place, row in enumerate(rows[:_MOST_ROWS].to_dict("records")):
            colour = _COLOURS[-1] if row["too_small"] else _COLOURS[0]
            axes.plot([row["low"], row["high"]], [place] * 2, color=colour)
            face = "white" if row["too_small"] else colour
            axes.plot(row[x], place, "o", color=colour, markerfacecolor=face, markersize=5)
        if overall is not None:
            axes.axvline(overall, color="#8a94a0", linestyle=":", linewidth=1)
        names = [_short(name, 18) for name in rows["series"][:_MOST_ROWS]]
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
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


def confusion(counts: np.ndarray, classes: Sequence[str]) -> Plot:
    """Shaded by the share of each class. Many classes are numbered."""
    numbers = pd.DataFrame(counts, columns=[f"predicted {name}" for name in classes])
    numbers.insert(0, "series", list(classes))
    plot, named = Plot("Confusion matrix", numbers=numbers), len(classes) <= 6
    shares, numbered = counts / counts.sum(1).clip(1)[:, None], "" if named else " number"
    with _drawing(plot, f"predicted class{numbered}", f"true class{numbered}", 0.26) as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.grid(False)
        for axis, most in ((axes.xaxis, 40 // len(classes)), (axes.yaxis, 11)) if named else ():
            axis.set_ticks(
                range(len(classes)), [_short(name, most) for name in classes], fontsize=8
            )
        for (row, column), count in np.ndenumerate(counts) if named else ():
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    return plot
