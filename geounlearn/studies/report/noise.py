"""How much of a comparison is chance, judged from the spread between seeds."""

from collections.abc import Sequence
from typing import Any

import moocore
import numpy as np
import pandas as pd
from scipy import stats

from geounlearn.studies.report.frontier import Comparison
from geounlearn.studies.report.names import LOG_SCALE


def seed_interval(values: Sequence[float] | np.ndarray | pd.Series) -> dict[str, Any]:
    """The mean, and half the width of Student's 95% interval: None for one seed."""
    sample = np.asarray(values, dtype=float)
    margin = float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)) if len(sample) > 1 else None
    return {"mean": float(sample.mean()), "margin": margin, "seeds": len(sample)}


def _logarithm(values: pd.Series) -> pd.Series:
    return np.log10(values.clip(lower=np.finfo(float).tiny))


def estimate(metric: str, values: pd.Series) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of its interval. P-values are averaged as logarithms, and end at 1."""
    is_log = metric in LOG_SCALE
    found = seed_interval(_logarithm(values) if is_log else values)
    mean, margin = found["mean"], found["margin"] or 0.0
    if is_log:
        return 10**mean, 10 ** max(mean - margin, -300), 10 ** min(mean + margin, 0)
    return mean, mean - margin, mean + margin


def hypervolumes(comparison: Comparison) -> dict[str, dict[str, Any]]:
    """Per method, the area that a run's checkpoints dominate, with both axes scaled to [0, 1].

    An axis that lies within [0, 1] keeps its scale. Another, or a logarithmic one, is scaled by its range in the comparison.
    """
    table = comparison.table.copy()
    for axis, name in comparison.axes.items():
        if name in LOG_SCALE:
            table[axis] = _logarithm(table[name]) * (-1 if axis == "forget" else 1)
        low, high = table[axis].min(), table[axis].max()
        if low < 0 or high > 1:
            table[axis] = (table[axis] - low) / (high - low or 1)
    runs = table.loc[comparison.runs.index].dropna(subset=["forget", "retain"])
    areas: dict[str, list[float]] = {}
    for (method, _), run in runs.groupby(["method", "seed"], sort=False, dropna=False):
        points = run[["forget", "retain"]].to_numpy()
        areas.setdefault(method, []).append(moocore.hypervolume(points, ref=[1, 0], maximise=[False, True]))
    return {method: seed_interval(values) for method, values in areas.items()}


def differences(comparison: Comparison) -> list[dict[str, Any]]:
    """Each geometry's gain on the retain axis over each run without one, for the same objective, seed by seed."""
    outcomes, best = comparison.results.dropna(subset=["seed", "retain"]), comparison.best
    plain, geometric = (outcomes[(outcomes["geometry"] == "none") == wanted] for wanted in (True, False))
    pairs = geometric.merge(plain, on=["objective", "seed"], suffixes=("", "_plain"))
    results = []
    for (method, baseline), paired in pairs.groupby(["method", "method_plain"], sort=False):
        gain = seed_interval(paired["retain"] - paired["retain_plain"])
        if comparison.goal is None or best.loc[[method, baseline], "reached"].min() < 1:
            verdict = "not at equal forgetting"
        elif gain["margin"] is None:
            verdict = "unknown: one seed"
        else:
            verdict = "beyond noise" if abs(gain["mean"]) > gain["margin"] else "within noise"
        results.append({"method": method, "baseline": baseline, "verdict": verdict, **gain})
    return results
