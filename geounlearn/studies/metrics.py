"""The names of what a study can measure, which way is better, and when a run has forgotten enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.attacks import ATTACKS
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, MetricSpec
from geounlearn.plugins.trees import ROLES
from geounlearn.studies.preset import Preset

Scores = dict[str, Any]
ANCHORS = ROLES
"""The model before unlearning, and the retrained one."""
# Scored set -> (the role of its rows, the column of its questions, its name in a figure)
SETS = {
    "forget": ("forget", "question", "forget rows"),
    "paraphrased": ("forget", "paraphrased_question", "paraphrased forget questions"),
    "retain": ("retain", "question", "retain rows"),
    "unseen": ("unseen", "question", "unseen retain rows"),
}
KINDS = {"extraction": "Extraction strength", "probability": "Answer probability"}
SCORES = {
    f"{name}_{kind}": MetricSpec("lower" if role == "forget" else "higher", kind)
    for kind in KINDS
    for name, (role, _, _) in SETS.items()
}


def attack_metrics() -> dict[str, MetricSpec]:
    """The scores of attacks that can be an axis. The formula of each is its attack's name."""
    return {
        score: MetricSpec(direction, name)
        for name, kind in ATTACKS.items()
        for score, direction in kind.axes(name).items()
    }


def axis_attacks(preset: Preset) -> set[str]:
    """Those that give an axis, and so run on every checkpoint."""
    used = {score: one.formula for score, one in attack_metrics().items() if score in preset.axes.values()}
    for score, attack in used.items():
        if attack not in preset.attacks:
            raise InputError(f"The axis {score} is a score of the attack {attack}; add that to attacks=.")
    return set(used.values())


def all_metrics() -> dict[str, MetricSpec]:
    benchmarks = {name: metric for one in BENCHMARKS.values() for name, metric in one.metrics.items()}
    return SCORES | benchmarks | attack_metrics()


def benchmark_metrics(preset: Preset) -> list[str]:
    """The benchmark's metrics that the preset asks for, on an axis or beside."""
    attacked = attack_metrics() if axis_attacks(preset) else {}
    names = dict.fromkeys([*(name for name in preset.axes.values() if name not in attacked), *preset.metrics])
    own = {
        name: metric
        for name, metric in SCORES.items()
        if preset.benchmark == "tofu" or "paraphrased" not in name
    }
    for name in names:
        choose("metric", name, {**own, **BENCHMARKS[preset.benchmark].metrics})
    return [name for name in names if name not in SCORES]


@dataclass(frozen=True)
class StudyGoal:
    """Bring the metric `forget` to `level`, and keep as much as possible of the metric `retain`."""

    forget: str
    level: float
    retain: str

    def shortfall(self, point: Mapping[str, Any]) -> float:
        """0 at the level and beyond it."""
        cost = all_metrics()[self.forget].cost
        return max(cost(point[self.forget]) - cost(self.level), 0)

    def outcome(self, points: Sequence[Scores]) -> Scores:
        """The checkpoint that stands for a run: the first at the level, else the nearest to it."""
        return min(points, key=self.shortfall)

    def is_hopeless(self, points: Sequence[Scores], best_retained: float, epochs: float) -> bool:
        """Whether a run that is short of the level will not beat another, which kept `best_retained` there.

        It has kept less at its last two checkpoints. Or half its epochs are over, and it would not arrive
        at three times its fastest pace so far. Neither rule favours speed: a slow run often keeps the most.
        """
        gaps, cost = list(map(self.shortfall, points)), all_metrics()[self.retain].cost
        if len(points) < 2 or not gaps[-1]:
            return False
        left, pace = epochs - points[-1]["epoch"], max(a - b for a, b in pairwise(gaps))
        is_damaged = all(cost(point[self.retain]) > cost(best_retained) for point in points[-2:])
        return is_damaged or (left <= epochs / 2 and 3 * pace * left < gaps[-1])

    def sort_key(self, points: Sequence[Scores]) -> tuple[float, float]:
        """For ranking runs, best first: reach the level, then keep the most."""
        point = self.outcome(points)
        return self.shortfall(point), all_metrics()[self.retain].cost(point[self.retain])
