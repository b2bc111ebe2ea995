"""The Pareto picture: all the methods of a comparison in one plot, with retention across and forgetting upwards."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from geounlearn.studies.report.frontier import Comparison, on_frontier
from geounlearn.studies.report.names import ARROWS, LOG_SCALE, axis_title
from geounlearn.studies.report.noise import estimate

# From the palettes of Okabe and Ito and of Tol, which stay distinct to colour-blind readers. Markers differ too, for print.
_COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#332288", "#999933", "#882255", "#777777", "#44AA99", "#661100"),
)
MARKERS = {
    **{"o": "circle", "s": "square", "^": "triangle-up", "D": "diamond", "v": "triangle-down"},
    **{"P": "cross", "<": "triangle-left", ">": "triangle-right", "p": "pentagon"},
}
"""matplotlib's name -> plotly's"""
_ANCHORS = {"target": {"marker": "*", "ms": 12, "mew": 0}, "never_knew": {"marker": "X", "ms": 8, "mew": 0}}
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
_SIGNIFICANCE = 0.05
_LEGEND_ROWS = 20
_LEAST_SPAN = 0.1


def looks(comparison: Comparison) -> dict[str, tuple[str, str]]:
    """Method -> (colour, marker). Where the colours do not suffice, those of one objective share one."""
    objectives = comparison.runs.drop_duplicates("method").set_index("method")["objective"]
    markers = list(MARKERS)
    if len(objectives) > len(_COLOURS) >= objectives.nunique():
        colours = dict(zip(objectives.unique(), _COLOURS, strict=False))
        places = objectives.groupby(objectives).cumcount()
        return {m: (colours[own], markers[places[m] % len(markers)]) for m, own in objectives.items()}
    pairs = zip(itertools.cycle(_COLOURS), itertools.cycle(markers))
    return dict(zip(objectives.index, pairs, strict=False))


def _plain(text: str) -> str:
    """matplotlib reads mathematics between dollar signs, and leaves a label with a first underscore out."""
    return " " * text.startswith("_") + text.replace("$", r"\$")


def _method(axes: Axes, comparison: Comparison, method: str, colour: str, marker: str) -> Line2D | None:
    """Its checkpoints, their frontier, and the mean of its runs with the interval. Returns its entry in the legend."""
    x, y = comparison.axes["retain"], comparison.axes["forget"]
    points = comparison.runs[comparison.runs["method"] == method].dropna(subset=["forget", "retain"])
    if points.empty:
        return None
    front = on_frontier(points).sort_values("retain")
    axes.plot(points[x], points[y], marker, color=colour, ms=2.5, mew=0, alpha=0.35)
    axes.plot(front[x], front[y], color=colour, lw=1.1, alpha=0.8)
    # Translucent, so that of two methods at one point neither hides the other.
    style: dict[str, Any] = {"color": colour, "marker": marker, "ms": 7, "mfc": (colour, 0.35), "mew": 1.1}
    results = comparison.results[comparison.results["method"] == method].dropna(subset=["forget", "retain"])
    if len(results):
        (at, left, right), (height, low, high) = estimate(x, results[x]), estimate(y, results[y])
        # The intervals may be far wider than the data, so they are added in a way that sets no limits.
        for xs, ys, cap in (([left, right], [height] * 2, "|"), ([at] * 2, [low, high], "_")):
            axes.add_artist(Line2D(xs, ys, color=colour, lw=0.6, alpha=0.6, marker=cap, ms=4, mew=0.6))
        axes.plot(at, height, zorder=4, **style)
    return Line2D([], [], lw=1.1, label=_plain(comparison.label(method)), **style)


def _scale(axes: Axes, side: str, metric: str) -> None:
    """A linear axis is wide enough that noise in the fourth digit does not look like a difference."""
    if metric in LOG_SCALE:
        axes.set(**{f"{side}scale": "log"})
        return
    low, high = axes.get_xlim() if side == "x" else axes.get_ylim()
    if high - low < _LEAST_SPAN < abs(high):
        axes.set(**{f"{side}lim": ((low + high - _LEAST_SPAN) / 2, (low + high + _LEAST_SPAN) / 2)})
    (axes.xaxis if side == "x" else axes.yaxis).set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))


def _plot(axes: Axes, comparison: Comparison) -> None:
    x, y, goal = comparison.axes["retain"], comparison.axes["forget"], comparison.goal
    entries = []
    for row in comparison.anchors.dropna(subset=["forget", "retain"]).to_dict("records"):
        style: dict[str, Any] = _ANCHORS[row["method"]] | {"label": comparison.label(row["method"])}
        entries += axes.plot(row[x], row[y], ls="", color="black", zorder=5, **style)
    drawn = (_method(axes, comparison, method, *look) for method, look in looks(comparison).items())
    entries += filter(None, drawn)
    level: dict[str, Any] = {"color": "black", "lw": 0.7, "ls": ":"}
    if goal and goal.forget == y:
        entries.append(axes.axhline(goal.level, label="Forgetting goal", **level))
    elif y == "forget_quality":
        entries.append(axes.axhline(_SIGNIFICANCE, label=f"p = {_SIGNIFICANCE}", **level))
    _scale(axes, "x", x)
    _scale(axes, "y", y)
    for name, label in ((x, axes.set_xlabel), (y, axes.set_ylabel)):
        label(f"{_plain(axis_title(name))} {ARROWS[comparison.direction(name)]}".strip())
    axes.grid(color="#E8E8E8", lw=0.6)
    columns = 1 + len(entries) // _LEGEND_ROWS
    place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1.03, 0.5), "ncols": columns}
    axes.legend(handles=entries, fontsize=8 if len(entries) < 14 else 6.5, fancybox=False, **place)


def draw(comparisons: Sequence[Comparison], file: Path, suffixes: Sequence[str] = ("png", "pdf")) -> None:
    """A plot for each comparison. One alone has no title, which is left to a paper's caption."""
    columns = min(len(comparisons), 2 if len(comparisons) < 9 else 3)
    rows = -(-len(comparisons) // columns)
    entries = max(one.table["method"].nunique() + 1 for one in comparisons)
    longest = max(len(one.label(method)) for one in comparisons for method in one.table["method"])
    width = max(5.5, 3.9 + (1 + entries // _LEGEND_ROWS) * (0.5 + 0.055 * longest))
    with matplotlib.rc_context(STYLE | {"text.parse_math": True}):  # For the powers on a log axis.
        figure = Figure(figsize=(width * columns, 3.3 * rows), layout="constrained")
        for place, comparison in enumerate(comparisons, start=1):
            _plot(axes := figure.add_subplot(rows, columns, place), comparison)
            axes.set_title(_plain(comparison.title) * (len(comparisons) > 1))
        for suffix in suffixes:
            figure.savefig(f"{file}.{suffix}", dpi=220 if len(comparisons) == 1 else 110)
