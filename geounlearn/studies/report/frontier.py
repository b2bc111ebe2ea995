"""Results as tables: every checkpoint with its place on the Pareto frontier, and each method's best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import moocore
import pandas as pd

from geounlearn.eval_ext.benchmarks.catalog import Direction, MetricSpec
from geounlearn.studies.metrics import ANCHORS, StudyGoal
from geounlearn.studies.report.names import ANCHOR_LABELS, direction_of

FIRST_COLUMNS = ["objective", "geometry", "seed", "epoch", "forget", "retain", "on_frontier", "method"]
_USUAL_DIRECTION: dict[str, Direction] = {"forget": "lower", "retain": "higher"}


def on_frontier(points: pd.DataFrame) -> pd.DataFrame:
    """Those that no other of them beats on both axes."""
    points = points.dropna(subset=["forget", "retain"])
    if points.empty:
        return points
    values = points[["forget", "retain"]].to_numpy()
    return points[moocore.is_nondominated(values, maximise=[False, True], keep_weakly=True)]


@dataclass(frozen=True)
class Comparison:
    """Checkpoints that were scored on the same rows."""

    title: str
    table: pd.DataFrame
    """A row for each checkpoint. `outcome` marks the one that stands for its run. `forget` and `retain` are the axes'
    metrics, turned so that lower and higher are better; what is shown comes from the metrics' own columns."""
    axes: Mapping[str, str]
    """`forget` and `retain` -> the metric on that axis"""
    goal: StudyGoal | None = None
    directions: Mapping[str, Direction] = field(default_factory=dict)
    """Those that the study stored, or the user gave."""
    labels: Mapping[str, str] = field(default_factory=dict)
    metrics: Sequence[str] = ()
    """The stored ones, where not every other column of numbers is one."""

    @classmethod
    def of(
        cls,
        title: str,
        rows: Sequence[Mapping[str, Any]],
        axes: Mapping[str, str],
        goal: StudyGoal | None = None,
        **more: Any,
    ) -> "Comparison":
        table = pd.DataFrame(rows)
        rest = [column for column in table.columns if column not in (*FIRST_COLUMNS, "command")]
        table = table.reindex(columns=[*FIRST_COLUMNS, *rest, "command"])
        return cls(title, table.astype({"seed": "Int64", "epoch": float}), axes, goal, **more).on(axes)

    def on(self, axes: Mapping[str, str]) -> "Comparison":
        """The target and retrained models are landmarks, and are never on the frontier."""
        table = self.table.copy()
        for axis, name in axes.items():
            cost = MetricSpec(self.direction(name) or _USUAL_DIRECTION[axis], "").cost
            table[axis] = table[name].astype(float).map(cost) * (1 if axis == "forget" else -1)
        table["on_frontier"] = table.index.isin(on_frontier(table[~table["method"].isin(ANCHORS)]).index)
        return replace(self, table=table, axes=axes)

    def direction(self, metric: str) -> Direction | None:
        return self.directions.get(metric) or direction_of(metric)

    def label(self, method: str) -> str:
        return ANCHOR_LABELS.get(method) or self.labels.get(method, method)

    def has(self, metric: str) -> bool:
        return metric in self.table and bool(self.table[metric].notna().any())

    @cached_property
    def stored(self) -> list[str]:
        """Whatever can be an axis."""
        numbers = self.table.select_dtypes("number").columns.difference([*FIRST_COLUMNS, "step"], sort=False)
        return [name for name in numbers if self.has(name) and (not self.metrics or name in self.metrics)]

    @cached_property
    def runs(self) -> pd.DataFrame:
        return self.table[~self.table["method"].isin(ANCHORS)]

    @property
    def anchors(self) -> pd.DataFrame:
        return self.table[self.table["method"].isin(ANCHORS)].sort_values("method", ascending=False)

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        return self.runs[self.runs["outcome"]]

    @cached_property
    def attacked(self) -> pd.DataFrame:
        """The checkpoints that hold the attacks' scores. A study attacks each run's last, outcome or not."""
        return self.runs.drop_duplicates(["method", "seed"], keep="last") if self.goal else self.outcomes

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row for each run: its outcome, with the scores that only its attacked checkpoint has."""
        outcomes = self.outcomes
        return outcomes.where(outcomes.notna(), self.attacked.set_axis(outcomes.index))

    @cached_property
    def best(self) -> pd.DataFrame:
        """Per method, best first: the share of its runs that `reached` the goal, and their mean `retain`."""
        results = self.results
        reached = [self.goal is None or self.goal.shortfall(row) == 0 for row in results.to_dict("records")]
        methods = results.assign(reached=reached).astype({"reached": float}).groupby("method", sort=False)
        best = methods[["reached", "retain"]].mean().assign(runs=methods.size())
        return best.sort_values(["reached", "retain"], ascending=False, kind="stable")

    def baseline_of(self, method: str) -> str | None:
        """The method with the same objective and no geometry; the one on all parameters, if there is one."""
        own = self.runs[self.runs["method"] == method].iloc[0]
        plain = self.runs[(self.runs["objective"] == own["objective"]) & (self.runs["geometry"] == "none")]
        return None if own["geometry"] == "none" else min(plain["method"], key=len, default=None)
