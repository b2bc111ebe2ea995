"""A study's results as tables: every checkpoint with its place on the Pareto frontier, and each method's best."""

from collections.abc import Mapping, Sequence
from typing import Any

import moocore
import pandas as pd

from geounlearn.studies.metrics import oriented
from geounlearn.studies.workspace import Scores

FIRST_COLUMNS = ["objective", "geometry", "seed", "epoch", "forget", "retain", "on_frontier", "method"]


def outcome(points: Sequence[Scores], stop_at: float) -> Scores:
    """The checkpoint that stands for a run: the first at the forgetting target, else the nearest to it."""
    return min(points, key=lambda point: max(point["forget_extraction"], stop_at))


def merit(point: Scores, stop_at: float) -> tuple[float, float]:
    """Higher is better: first reach the target, then keep the most."""
    return -max(point["forget_extraction"], stop_at), point["unseen_extraction"]


def checkpoints(
    runs: Sequence[Mapping[str, Any]], anchors: Mapping[str, Scores], axes: Mapping[str, str], stop_at: float
) -> pd.DataFrame:
    """A row for each checkpoint, then for the target and never-knew models, which are never on the frontier."""
    rows = []
    for run in runs:
        settings, best = run["settings"], outcome(run["points"], stop_at)
        own = {key: settings[key] for key in ("objective", "geometry")} | {
            key: run[key] for key in ("method", "seed")
        }
        for point in run["points"]:
            attacks = run.get("attacks", {}) if point is run["points"][-1] else {}
            rows.append(
                own | {"outcome": point is best} | point | attacks | settings | {"command": run["command"]}
            )
    for name, scores in anchors.items():
        rows.append(
            {"objective": name, "geometry": name, "method": name, "epoch": 0, "outcome": False} | scores
        )
    for row in rows:
        row |= {axis: oriented(axis, metric, row.get(metric)) for axis, metric in axes.items()}
    table = pd.DataFrame(rows).assign(on_frontier=False)
    table = table.reindex(columns=[*FIRST_COLUMNS, *(c for c in table.columns if c not in FIRST_COLUMNS)])
    table = table.astype({"seed": "Int64", "forget": float, "retain": float})
    placed = table.loc[~table["method"].isin(anchors), ["forget", "retain"]].dropna()
    if len(placed):
        efficient = moocore.is_nondominated(placed.to_numpy(), maximise=[False, True], keep_weakly=True)
        table.loc[placed.index, "on_frontier"] = efficient
    return table


def best_runs(table: pd.DataFrame, stop_at: float) -> pd.DataFrame:
    """Per method, the mean over seeds of each run's outcome, best first."""
    outcomes = table[table["outcome"]].assign(reached=lambda rows: rows["forget_extraction"] <= stop_at)
    methods = outcomes.groupby("method", sort=False)
    best = methods.mean(numeric_only=True).assign(runs=methods.size(), retain_sd=methods["retain"].std())
    return best.sort_values(["reached", "retain"], ascending=False, kind="stable")
