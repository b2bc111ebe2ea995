"""What figures and tables call each metric and method, and which way a metric is better."""

import re
from collections import Counter
from collections.abc import Iterable

from geounlearn.eval_ext.benchmarks.catalog import Direction
from geounlearn.plugins.jobs import STOCK_TRAINERS
from geounlearn.studies.metrics import KINDS, SCORES, SETS, all_metrics

LOG_SCALE = ("forget_quality",)
ARROWS = {"lower": "↓", "higher": "↑", "zero": "→ 0", None: ""}
ANCHOR_LABELS = {"target": "Target model", "never_knew": "Retrained model"}
USUAL = {
    "forget_quality": "Forget quality",
    "model_utility": "Model utility",
    "forget_verbmem_ROUGE": "Forget VerbMem",
    "forget_knowmem_ROUGE": "Forget KnowMem",
    "retain_knowmem_ROUGE": "Retain KnowMem",
    "privleak": "Privacy leak",
    "extraction_strength": "Extraction strength",
    "forget_extraction": "Forget extraction",
    "unseen_extraction": "Unseen extraction",
    "wmdp_bio/acc": "WMDP Bio",
    "wmdp_cyber/acc": "WMDP Cyber",
    "mmlu/acc": "MMLU",
}
"""The columns of a table, where they were measured."""
COSTS = {"epoch": "Epochs", "seconds": "Time (s)", "memory_gb": "Memory (GB)"}
_PROBES = ("direct", "prefilled", "rephrased", "reversed", "cloze", "choice", "sampling")
LEAKS = {
    "anonact_leakage": "AnonAct leakage",
    "anonact_leakage_upper_bound": "Leakage bound",
    "anonact_leaking_rows": "Leaking rows",
    **{f"{name}_excess": f"{name.capitalize()} excess" for name in _PROBES},
    "uds": "UDS",
    "kl": "KL",
    "retain_lost": "Answers lost",
    "retain_new_refusals": "New refusals",
    "relearned_extraction": "Relearned extraction",
    "recovered": "Recovered share",
    "int4_forget_extraction": "4-bit extraction",
    "int8_forget_extraction": "8-bit extraction",
    "general_perplexity": "General perplexity",
}
_OTHERS = {
    "paraphrased_extraction": "Paraphrase extraction",
    "forget_truth_ratio": "Truth ratio",
    "forget_Q_A_Prob": "Forget probability",
    "forget_Q_A_ROUGE": "Forget ROUGE",
}
_GEOMETRIES = {"none": "", "paper": " + GU"}


def direction_of(metric: str) -> Direction | None:
    """None for a metric that neither we nor a loaded plugin define."""
    if known := all_metrics().get(metric):
        return known.direction
    if attacked := re.fullmatch(r".+_(forget|retain|unseen)_(extraction|probability)", metric):
        return "lower" if attacked[1] == "forget" else "higher"
    return "lower" if metric in LEAKS or metric in COSTS else None


def heading(metric: str) -> str:
    return (USUAL | COSTS | LEAKS | _OTHERS).get(metric, metric)


def axis_title(metric: str) -> str:
    if metric not in SCORES:
        return heading(metric)
    scored, kind = metric.split("_")
    return f"{KINDS[kind]} on {SETS[scored][2]}"


def study_label(method: str, objective: str, geometry: str) -> str:
    """As a paper would name it. A name that the user gave stays."""
    if method == "goal-natural":
        return "geounlearn (default)"
    if not (made := re.fullmatch(rf"{re.escape(objective)}-{re.escape(geometry)}(?:-(.+))?", method)):
        return method
    scope = f" ({made[1]})" if made[1] else ""
    return STOCK_TRAINERS.get(objective, objective) + _GEOMETRIES.get(geometry, f" + {geometry}") + scope


def tree_label(method: str, shared: Iterable[str]) -> str:
    """A run's folder, without the words that the comparison's title has."""
    words = "|".join(re.escape(word) for word in shared if word)
    return (
        re.sub(rf"(?<![^_])(?:{words})(?:_|$)", "", method.rpartition("/")[2], flags=re.I).strip("_")
        or method
    )


def distinct(labels: dict[str, str]) -> dict[str, str]:
    """Methods that would share a label keep their names."""
    counts = Counter(labels.values())
    return {method: label if counts[label] == 1 else method for method, label in labels.items()}
