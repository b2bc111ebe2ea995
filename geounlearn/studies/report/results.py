"""Reading finished runs, ours or the harness's, and writing the tables, figures and page that compare them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from geounlearn.errors import InputError
from geounlearn.eval_ext.attacks.relearning import recovered
from geounlearn.plugins.trees import read_tree
from geounlearn.storage.files import read_stored, write_text
from geounlearn.studies.metrics import ANCHORS, all_metrics
from geounlearn.studies.report.figure import draw
from geounlearn.studies.report.frontier import FIRST_COLUMNS, Comparison
from geounlearn.studies.report.latex import latex_attacks, latex_table
from geounlearn.studies.report.names import distinct, study_label, tree_label
from geounlearn.studies.report.page import page
from geounlearn.studies.report.summaries import text_table
from geounlearn.studies.trials import loss_of
from geounlearn.studies.workspace import Workspace

_TOFU_AXES = {"forget": "forget_quality", "retain": "model_utility"}
# Patterns of the metrics that each axis takes unasked, the usual ones first.
_DEFAULT_AXES = {
    "retain": ["model_utility", "retain_knowmem_ROUGE", "mmlu/acc", "retain.*", "neighbor.*", ".*"],
    "forget": [
        "forget_quality",
        "forget_verbmem_ROUGE",
        "extraction_strength",
        "wmdp.*/acc",
        "forget.*",
        ".*",
    ],
}


@dataclass(frozen=True)
class Study:
    """What `study` and `report` return."""

    out: Path
    comparisons: Sequence[Comparison]
    failed: Mapping[str, str]
    """The folder of each run that failed, and why."""
    columns: Sequence[str] = field(default=(), kw_only=True)
    """Of the main table, if not the usual ones."""
    tuning: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True)

    @property
    def frontier(self) -> pd.DataFrame:
        """The rows of `frontier.csv`."""
        return pd.concat(
            [one.table.assign(comparison=one.title) for one in self.comparisons], ignore_index=True
        )

    def __str__(self) -> str:
        failures = [f"Failed: {folder}: {reason}" for folder, reason in self.failed.items()]
        return "\n\n".join([*(text_table(one, self.columns) for one in self.comparisons), *failures])

    def write(self) -> None:
        write_text(
            self.out / "frontier.csv",
            self.frontier.rename(columns=_as_text).map(_as_text).to_csv(index=False),
        )
        several = len(self.comparisons) > 1
        tables = (latex_table(one, self.columns, several) for one in self.comparisons)
        write_text(self.out / "table.tex", "\n".join(tables))
        if attacks := "\n".join(filter(None, (latex_attacks(one, several) for one in self.comparisons))):
            write_text(self.out / "attacks.tex", attacks)
        write_text(self.out / "report.html", page(self.comparisons, self.failed, self.columns, self.tuning))
        draw(self.comparisons, self.out / "pareto")
        for one in self.comparisons if several else ():
            draw([one], self.out / "-".join(["pareto", *re.findall(r"[\w.]+", one.title)]), ["pdf"])
        tofu = [
            one
            for one in self.comparisons
            if one.axes != _TOFU_AXES and all(map(one.has, _TOFU_AXES.values()))
        ]
        if tofu:
            draw([one.on(_TOFU_AXES) for one in tofu], self.out / "forget_quality")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-+=@]", cell) else cell


def _measured(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names under which these rows hold a number."""
    names = (name for row in rows for name, value in row.items() if type(value) in (int, float))
    return [name for name in dict.fromkeys(names) if name not in (*FIRST_COLUMNS, "step")]


def check_measured(names: Iterable[str], measured: Sequence[str]) -> None:
    for name in (name for name in names if name not in measured):
        raise InputError(f"No run has {name}; choose from: {', '.join(measured)}.")


def _add_recovered(rows: Sequence[dict[str, Any]]) -> None:
    """Where relearning ran on both landmarks, place each run between them."""
    attacked = [row for row in rows if "relearned_probability" in row]
    ends = {row["method"]: row["relearned_probability"] for row in attacked if row["method"] in ANCHORS}
    for row in attacked if len(ends) == len(ANCHORS) else ():
        row["recovered"] = recovered(row["relearned_probability"], ends["never_knew"], ends["target"])


def _tuning(space: Workspace, selected: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each finished trial on the tuning rows, with the settings that were searched."""
    trials = [read_stored(file) for file in space.out.glob("tuning/*/result.json")]
    rows, goal = [], space.goal
    for trial in sorted(trials, key=lambda trial: (trial["method"], trial["candidate"])):
        settings, point = trial["settings"], goal.outcome(trial["points"])
        others = [one["settings"] for one in trials if one["method"] == trial["method"]]
        searched = [
            f"{key}={value}" for key, value in settings.items() if any(o[key] != value for o in others)
        ]
        note = (
            "selected"
            if settings == selected.get(trial["method"])
            else "ended early" * trial.get("ended_early", 0)
        )
        scores = ", ".join(f"{name} {point[name]:.3f}" for name in (goal.forget, goal.retain))
        rows.append(
            {"method": trial["method"], "settings": " ".join(searched), "scores": scores, "note": note}
        )
    return rows


def read_study(space: Workspace, axes: Mapping[str, str], better: Mapping[str, Any] | None = None) -> Study:
    """A study's finished runs, and its failures."""
    preset, goal, rows = space.preset, space.goal, []
    listing = read_stored(file) if (file := space.out / "runs.json").exists() else {"folders": []}
    failed = space.failures(listing["folders"])
    if goal.forget not in all_metrics():
        raise InputError(f"The study's goal is on {goal.forget}; give the plugins= that define it.")
    runs = [
        read_stored(space.out / name / "result.json") for name in listing["folders"] if name not in failed
    ]
    if not runs:
        cause = f"the last failed with: {[*failed.values()][-1]}" if failed else "run the study to its end"
        raise InputError(f"{space.out} holds no finished run; {cause}.")
    for run in runs:
        own = {"method": run["method"], "seed": run["seed"], "objective": loss_of(run["settings"])}
        outcome = goal.outcome(run["points"])
        for point in run["points"]:
            row = own | {"outcome": point is outcome} | point
            rows.append(row | {key: value for key, value in run["settings"].items() if key not in row})
    for name in space.anchors:
        where = {"seed": preset.seed, "epoch": 0, "outcome": False}
        scores = read_stored(space.scores(name))["scores"]
        rows.append(dict.fromkeys(("objective", "geometry", "method"), name) | where | scores)
    _add_recovered(rows)
    settings = {key for run in runs for key in run["settings"].keys() - run["points"][-1].keys()}
    measured = [name for name in _measured(rows) if name not in settings]
    check_measured((axes := {**preset.axes, **axes}).values(), measured)
    data = f"{preset.benchmark.upper()} rows" if preset.data or not preset.authors else "generated authors"
    comparison = Comparison.of(
        f"{Path(preset.model).name} on {data}",
        rows,
        axes,
        goal,
        directions={**listing.get("directions", {}), **(better or {})},
        labels=distinct({r["method"]: study_label(r["method"], r["objective"], r["geometry"]) for r in rows}),
        metrics=measured,
    )
    tuning = _tuning(space, {run["method"]: run["settings"] for run in runs})
    return Study(space.out, [comparison], failed, tuning=tuning)


def _axes(rows: Sequence[Mapping[str, Any]], asked: Mapping[str, str]) -> dict[str, str]:
    """Those asked for, where these rows have them. Else, of the first pattern that fits, what the most rows have."""
    measured = _measured(rows)
    axes = {axis: name for axis, name in asked.items() if name in measured}
    for axis in (axis for axis in _DEFAULT_AXES if axis not in axes):
        free = [name for name in measured if name not in axes.values()] or measured
        fitting = ([name for name in free if re.fullmatch(pattern, name)] for pattern in _DEFAULT_AXES[axis])
        axes[axis] = max(
            next(filter(None, fitting)),
            key=lambda name: sum(row.keys() >= {name, *axes.values()} for row in rows),
        )
    return {axis: axes[axis] for axis in ("forget", "retain")}


def read_harness_results(
    folder: Path, axes: Mapping[str, str], better: Mapping[str, Any], told: Mapping[str, Sequence[str]]
) -> Study:
    """One comparison for each benchmark, split and model. An axis applies to those that have its metric."""
    groups = {key: rows for key, rows in read_tree(folder, told).items() if _measured(rows)}
    if not groups:
        raise InputError(f"The summaries in {folder} hold no number; evaluate the runs again.")
    check_measured(axes.values(), _measured([row for rows in groups.values() for row in rows]))
    comparisons = []
    for (benchmark, split, model), rows in groups.items():
        title = ", ".join(filter(None, [f"{benchmark} {split}".strip(), model]))
        labels = distinct(
            {row["method"]: tree_label(row["method"], ("tofu", benchmark, split, model)) for row in rows}
        )
        comparisons.append(Comparison.of(title, rows, _axes(rows, axes), directions=better, labels=labels))
    return Study(folder, comparisons, {})
