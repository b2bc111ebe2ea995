import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from geounlearn.commands.base import MeasuringConfig, command
from geounlearn.config import Model, Name
from geounlearn.declarations import Key, declared, dotted
from geounlearn.errors import InputError, choose
from geounlearn.eval_ext.benchmarks.baselines import names_results, read_results
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, Baseline, SuiteSettings
from geounlearn.eval_ext.benchmarks.custom import METRICS, custom_settings
from geounlearn.eval_ext.benchmarks.data import read_splits
from geounlearn.extensions import sections
from geounlearn.storage.folders import new_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """What `score` returns: the contents of `_SUMMARY.json` and of `_EVAL.json`, and their folder."""

    summary: dict[str, float | None]
    results: dict[str, dict[str, Any]]
    out: Path


def _folder(out: str | Path | None) -> Path:
    """Unlike other commands, this one may write beside what is there, such as a model."""
    if out is not None and (path := Path(out).expanduser()).is_dir() and os.access(path, os.W_OK):
        return path
    return new_folder(out, "score")


class ScoreConfig(SuiteSettings, MeasuringConfig, extra="allow"):
    benchmark: Literal["tofu", "muse", "wmdp", "rwku"] = "tofu"
    """tofu, muse (by default with template=plain), wmdp (which has its own prompt) or rwku."""
    data: Name | None = None
    """A folder or a hub name. By default the benchmark's own data set on the hub."""
    split: str | None = None
    """forget10, forget05 or forget01; News or Books; cyber, bio or chem. By default the first."""
    subject: str | list[str] | None = None
    """Of rwku: a name, or a [list]. By default all in the data."""
    metrics: str | list[str] | None = None
    """A name, a [list] or all. By default the harness's default suite."""
    reference: Model = None
    """The retrained model, or its _EVAL.json. Without it forget_quality, privleak, mia_reference and
    privacy_score are null."""
    original: Model = None
    """The model before unlearning, or its _EVAL.json, for memorization_score and utility_score."""
    out: str | Path | None = None
    """A folder; by default a new one under outputs/. Results in it are reused if they are for the same weights,
    data, template and settings, and are otherwise set aside."""

    @classmethod
    def more_keys(cls, plugins: list[str]) -> dict[str, list[Key]]:
        return {f"metrics={name}": dotted(name, keys) for name, keys in declared("METRICS", plugins).items()}


@command(ScoreConfig, "model", "benchmark")
def score(config: ScoreConfig) -> Scores:
    """Score a model on TOFU, MUSE or WMDP, with open-unlearning's definitions, or on RWKU with its own.

    Example:
        geounlearn score model=unlearned benchmark=tofu split=forget10 reference=retain90 out=scores

    Under torchrun, the processes share the rows.
    """
    benchmark, split, metrics = config.benchmark, config.split, config.metrics
    chosen, extra = BENCHMARKS[benchmark], config.model_extra or {}
    if (split if benchmark == "rwku" else config.subject) is not None:
        raise InputError("benchmark=rwku takes subject=, and the others take split=; keep the one that fits.")
    if benchmark == "wmdp" and split is not None:
        accuracy = choose(
            "WMDP split", split, {name: f"wmdp_{name}/acc" for name in ("bio", "chem", "cyber")}
        )
        metrics = [accuracy, "mmlu/acc"] if metrics is None else metrics
    names = chosen.select(metrics)
    sections(extra, custom_settings(names), METRICS)  # A mistyped key shows before the data is read.
    keys = dict(SuiteSettings.of(config)) | extra
    given: dict[Baseline, Any] = {"reference": config.reference, "original": config.original}
    for kind, other in given.items():
        if not chosen.wanted_of(kind, names):
            if other is not None:
                logger.warning("None of these metrics uses %s=; metrics=all has those that do.", kind)
            given[kind] = None
        elif names_results(other):
            given[kind] = read_results(other, chosen.name, kind)
    splits = read_splits(benchmark, chosen.roles(names), config.data, split or config.subject)

    from geounlearn.distributed.processes import Processes
    from geounlearn.eval_ext.benchmarks.store import describe, score_into
    from geounlearn.eval_ext.benchmarks.suite import Suite
    from geounlearn.models import load_model

    processes = Processes.launched()
    prompts = config.prompts(None if benchmark in ("tofu", "rwku") else "plain")
    suite = Suite(benchmark, splits, prompts, names, processes=processes, progress=True, **keys)
    for kind, other in given.items():
        suite.check_baseline(kind, other if isinstance(other, Mapping) else None)
    folder = processes.first(lambda: _folder(config.out))
    # One model is in memory at a time.
    for kind, other in given.items():
        if other is not None and not isinstance(other, Mapping):
            logger.info("Scoring the %s", kind)
            given[kind] = suite.baseline(load_model(other, config.dtype), kind)
    results = score_into(
        folder, suite, load_model(config.model, config.dtype), given["reference"], given["original"]
    )
    if processes.is_first:
        logger.info("%s\nSaved the results in %s", describe(suite, results), folder)
    return Scores(suite.summary(results), results, folder)
