"""The Pareto picture: one panel for each objective, with the frontier of the whole study in each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geounlearn.studies.metrics import axis_title
from geounlearn.studies.workspace import MODELS

# The palette of Okabe and Ito, which stays distinct to colour-blind readers; markers differ too, for print.
LOOKS = {
    "none": ("#666666", "o"),
    "paper": ("#0072B2", "s"),
    "step": ("#009E73", "^"),
    "activation": ("#D55E00", "D"),
}
OBJECTIVE_NAMES = {
    "grad_diff": "GradDiff",
    "grad_ascent": "GradAscent",
    "simnpo": "SimNPO",
    "satimp": "SatImp",
}
_ANCHORS = {"target": ("Target model", "*", 150), "never_knew": ("Never-knew reference", "X", 70)}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
_MOST_COLUMNS = 3


def variant(method: str, objective: str) -> str:
    """A method's name within its objective's panel."""
    name = method.removeprefix(f"{objective}-")
    return "{} (scope {})".format(*name.split("-", 1)) if "-" in name and name != method else name


def _panel(axes: Axes, table: pd.DataFrame, objective: str) -> None:
    front = table[table["on_frontier"]].sort_values("forget")
    axes.step(
        front["forget"],
        front["retain"],
        where="post",
        color="#F0C850",
        lw=5,
        alpha=0.6,
        label="Pareto frontier",
    )
    target = table[table["method"] == "target"]
    for (method, _), run in table[table["objective"] == objective].groupby(["method", "seed"], sort=False):
        geometry = run["geometry"].iloc[0]
        colour, marker = LOOKS.get(geometry, ("#CC79A7", "v"))
        plain = method == f"{objective}-{geometry}"
        path = pd.concat([target, run])
        look: dict[str, Any] = {
            "color": colour,
            "ls": "-" if plain else "--",
            "mfc": colour if plain else "white",
            "marker": marker,
        }
        every = list(range(len(target), len(path)))
        axes.plot(
            path["forget"],
            path["retain"],
            lw=1,
            ms=3.5,
            markevery=every,
            label=variant(method, objective),
            **look,
        )
    for name, (label, marker, size) in _ANCHORS.items():
        point = table[table["method"] == name]
        axes.scatter(
            point["forget"], point["retain"], s=size, marker=marker, c="black", lw=0, zorder=5, label=label
        )
    axes.set_title(OBJECTIVE_NAMES.get(objective, objective.upper()))
    axes.grid(color="#E8E8E8", lw=0.6)
    axes.set_axisbelow(True)


def draw(table: pd.DataFrame, axes: Mapping[str, str], stop_at: float, out: Path) -> None:
    """Write `pareto.png` and `pareto.pdf`."""
    objectives = [name for name in table["objective"].unique() if name not in MODELS]
    columns = min(len(objectives), _MOST_COLUMNS)
    rows = -(-len(objectives) // columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(3.5 * columns, 5.5), 3 * rows + 0.9), layout="constrained")
        panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
        legend: dict[str, Any] = {}
        for panel, objective in zip(panels, objectives, strict=False):
            _panel(panel, table, objective)
            if axes["forget"] == "forget_extraction":
                panel.axvline(stop_at, color="black", lw=0.7, ls=":", label="Forgetting target")
            handles, labels = panel.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
            panel.set_xlabel(f"{axis_title('forget', axes['forget'])}\n(lower is better)")
        for panel in panels[len(objectives) :]:
            panel.remove()
        for panel in panels[::columns]:
            panel.set_ylabel(f"{axis_title('retain', axes['retain'])}\n(higher is better)")
        order = sorted(legend, key=lambda label: label[0].isupper())
        figure.legend(
            [legend[k] for k in order],
            order,
            loc="outside upper center",
            ncols=3 + (columns > 1) * 2,
            frameon=False,
        )
        for suffix in ("png", "pdf"):
            figure.savefig(out / f"pareto.{suffix}", dpi=220)
