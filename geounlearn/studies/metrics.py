"""The names of what a study can measure, and which way is better."""

from geounlearn.errors import choose
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, Metric
from geounlearn.studies.preset import Preset

TOFU = BENCHMARKS["tofu"]
# Scored set -> (the role of its rows, the column of its questions, its name in a figure)
SETS = {
    "forget": ("forget", "question", "forget rows"),
    "paraphrased": ("forget", "paraphrased_question", "paraphrased forget questions"),
    "retain": ("retain", "question", "retain rows"),
    "unseen": ("unseen", "question", "unseen retain rows"),
}
KINDS = {"extraction": "Extraction strength", "probability": "Answer probability"}
SCORES = {
    f"{name}_{kind}": Metric("lower" if role == "forget" else "higher", kind)
    for kind in KINDS
    for name, (role, _, _) in SETS.items()
}
METRICS = {**SCORES, **TOFU.metrics}


def benchmark_metrics(preset: Preset) -> list[str]:
    """The TOFU metrics that the preset asks for, on an axis or beside."""
    names = dict.fromkeys([preset.forget_axis, preset.retain_axis, *preset.metrics])
    for name in names:
        choose("metric", name, METRICS)
    return [name for name in names if name not in SCORES]


def oriented(axis: str, metric: str, value: float | None) -> float | None:
    """The value as plotted: lower is better on the `forget` axis, higher on the `retain` axis."""
    if value is None:
        return None
    return METRICS[metric].cost(value) * (1 if axis == "forget" else -1)


def axis_title(axis: str, metric: str) -> str:
    name = metric
    if metric in SCORES:
        scored, kind = metric.split("_")
        name = f"{KINDS[kind]} on {SETS[scored][2]}"
    if METRICS[metric].direction == "zero":
        name = f"|{name}|"
    return f"−{name}" if oriented(axis, metric, 1.0) == -1 else name
