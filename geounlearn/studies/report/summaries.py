"""Each method's result over its seeds, as the cells of a table, and as text for the terminal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, MetricSpec
from geounlearn.studies.report.frontier import Comparison
from geounlearn.studies.report.names import ARROWS, COSTS, LEAKS, LOG_SCALE, USUAL, heading
from geounlearn.studies.report.noise import estimate

_LATER = (
    "* A run missed the goal: its attacks are on its last checkpoint, "
    "and its other scores on the one nearest to the goal."
)


@dataclass(frozen=True)
class Cell:
    value: str = ""
    margin: str = ""
    is_best: bool = False
    is_later: bool = False
    """Whether it was measured at another checkpoint than the outcome."""

    def __str__(self) -> str:
        return self.value + f" ± {self.margin}" * bool(self.margin) + "*" * self.is_later


def _cell(metric: str, values: pd.Series) -> Cell:
    if (values := values.dropna()).empty:
        return Cell()
    mean, low, high = estimate(metric, values)
    if metric in LOG_SCALE:
        return Cell(f"{mean:.1e}" if mean < 0.01 else f"{mean:.3f}")
    digits = 1 if metric in COSTS or metric == "privleak" or abs(mean) >= 100 else 3
    has_margin = len(values) > 1 and metric not in COSTS
    return Cell(f"{mean:z.{digits}f}", f"{(high - low) / 2:.{digits}f}" * has_margin)


def _attacked_later(comparison: Comparison) -> set[str]:
    """The methods with a run that was attacked at another checkpoint than its outcome."""
    rows = comparison.attacked
    measured = rows.filter([*LEAKS, "anonact_verdict"]).notna().any(axis=1)
    return set(rows.loc[measured & ~rows["outcome"], "method"])


def _column(comparison: Comparison, metric: str, methods: Iterable[str]) -> dict[str, Cell]:
    results = comparison.results
    cells = {method: _cell(metric, results.loc[results["method"] == method, metric]) for method in methods}
    shown = {method: float(cell.value) for method, cell in cells.items() if cell.value}
    if (direction := comparison.direction(metric)) == "zero":  # Misses on both sides of it do not cancel.
        shown = results[metric].abs().groupby(results["method"]).mean().dropna().to_dict()
    if direction and metric != "epoch" and len(set(shown.values())) > 1:
        cost = MetricSpec(direction, "").cost
        least = min(map(cost, shown.values()))
        cells |= {m: replace(cells[m], is_best=True) for m, value in shown.items() if cost(value) == least}
    if metric in LEAKS and metric not in comparison.axes.values():
        cells |= {m: replace(cells[m], is_later=True) for m in _attacked_later(comparison) & shown.keys()}
    anchors = comparison.anchors.groupby("method", sort=False)[metric]
    return {name: Cell() if metric in COSTS else _cell(metric, own) for name, own in anchors} | cells


def cells(comparison: Comparison, metrics: Sequence[str]) -> pd.DataFrame:
    """The landmarks, then the methods from the best on. A column for each of `metrics` that was measured."""
    methods = comparison.best.index
    columns = {name: _column(comparison, name, methods) for name in metrics if comparison.has(name)}
    return pd.DataFrame(columns, index=[*comparison.anchors["method"], *methods])


def scores(comparison: Comparison) -> list[str]:
    """The axes, and the field's usual columns."""
    names = dict.fromkeys([*comparison.axes.values(), *USUAL, *BENCHMARKS["rwku"].default])
    return [name for name in names if comparison.has(name)]


def leaks(comparison: Comparison) -> list[str]:
    """With the forget rows' extraction after each attack of a plugin."""
    others = [name for name in comparison.stored if name.endswith("_forget_extraction")]
    return [name for name in dict.fromkeys([*LEAKS, *others]) if comparison.has(name)]


def costs(comparison: Comparison) -> list[str]:
    return [name for name in COSTS if comparison.runs.reindex(columns=[name])[name].notna().any()]


def headed(comparison: Comparison, metric: str) -> str:
    return f"{heading(metric)} {ARROWS[None if metric == 'epoch' else comparison.direction(metric)]}".strip()


def summary(comparison: Comparison, columns: Sequence[str] = ()) -> pd.DataFrame:
    """The main table, with how many runs reached the goal."""
    table = cells(comparison, columns or [*scores(comparison), *costs(comparison)])
    table.columns = [headed(comparison, name) for name in table.columns]
    if comparison.goal:
        counts = comparison.best.itertuples()
        reached = {row.Index: Cell(f"{row.reached * row.runs:.0f} of {row.runs}") for row in counts}
        table["Reached"] = [reached.get(method, Cell()) for method in table.index]
    return table


def attacks(comparison: Comparison) -> pd.DataFrame:
    """The table of the attacks, with the audit's verdicts. It has no column if none ran."""
    table = cells(comparison, leaks(comparison))
    table.columns = [headed(comparison, name) for name in table.columns]
    if comparison.has("anonact_verdict"):
        audited = comparison.table.dropna(subset="anonact_verdict").groupby("method")["anonact_verdict"]
        verdicts, later = (
            audited.agg(lambda each: ", ".join(dict.fromkeys(each))),
            _attacked_later(comparison),
        )
        table["Audit"] = [Cell(verdicts.get(method, ""), is_later=method in later) for method in table.index]
    return table


def footnote(comparison: Comparison) -> str:
    """What the stars of `attacks` mean, if it has any."""
    return _LATER if _attacked_later(comparison) else ""


def legend(comparison: Comparison) -> str:
    """How to read the tables."""
    sentences, goal = [], comparison.goal
    if goal:
        natural = ", and natural at its own end" * ("natural" in set(comparison.runs["geometry"]))
        sentences.append(
            f"Each run at its first checkpoint with {goal.forget} at {goal.level:g} or better{natural}."
        )
        target = comparison.anchors[comparison.anchors["method"] == "target"].dropna(subset=goal.forget)
        if any(goal.shortfall(row) == 0 for row in target.to_dict("records")):
            sentences.append("The target model already meets that goal, so reaching it shows no forgetting.")
    if (comparison.best["runs"] > 1).any():
        geometric = "; forget quality is a geometric mean" * comparison.has("forget_quality")
        sentences.append(f"Means over seeds with 95% intervals{geometric}.")
        runs = comparison.best["runs"]
        if fewer := [f"{comparison.label(name)} has {n}" for name, n in runs.items() if n < runs.max()]:
            sentences.append(f"Of {runs.max()} seeds, {', '.join(fewer)}.")
    for axis, name in comparison.axes.items():
        if comparison.direction(name) is None:
            way, other = ("lower", "higher") if axis == "forget" else ("higher", "lower")
            sentences.append(
                f"The frontier takes {way} {name} as better; if not, give better={{{name}:{other}}}."
            )
    return " ".join(sentences)


def text_table(comparison: Comparison, columns: Sequence[str] = ()) -> str:
    tables = [table for table in (summary(comparison, columns), attacks(comparison)) if len(table.columns)]
    lines = [comparison.title, "\n\n".join(table.map(str).to_string() for table in tables)]
    return "\n".join(filter(None, [*lines, legend(comparison), footnote(comparison)]))
