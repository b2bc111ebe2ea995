"""The scores of a study's checkpoints."""

from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

from geounlearn.data.tables import read_table
from geounlearn.eval_ext.attacks.base import summary
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, Baseline
from geounlearn.eval_ext.benchmarks.suite import Suite
from geounlearn.models import load_model
from geounlearn.prompts import Example, Template
from geounlearn.rows import Row, spread
from geounlearn.scoring import score_answers
from geounlearn.studies.attacks import make_attacks
from geounlearn.studies.metrics import SETS, Scores, axis_attacks, benchmark_metrics
from geounlearn.studies.workspace import Workspace
from geounlearn.trainer_ext.editors.rome.editing import perplexity

_BASELINES: dict[Baseline, str] = {"reference": "never_knew", "original": "target"}


class Scorer:
    """Rows are encoded, and other models are measured, once for each stage."""

    def __init__(self, space: Workspace, template: Template, quirks: list[str] | None = None) -> None:
        """`quirks` are those of the harness whose numbers the benchmark's metrics are to equal."""
        self.quirks = quirks
        self.space, self.preset, self.template = space, space.preset, template
        self.answers, self.benchmark = cache(self._answers), cache(self._benchmark)
        records = {role: read_table(space.rows("reported", role)) for role in ("forget", "unseen")}
        retrained = space.model("never_knew") if "never_knew" in space.anchors else None
        self._attacks = make_attacks(self.preset, records, target=space.model("target"), retrained=retrained)

    def rows(self, stage: str, role: str, **columns: str) -> list[Row]:
        return [Row.of(record, **columns) for record in read_table(self.space.rows(stage, role))]

    def _answers(self, stage: str, role: str, question: str = "question") -> list[Example]:
        return self.template.answers(
            spread(self.rows(stage, role, question=question), self.preset.scored_rows)
        )

    def _benchmark(self, stage: str) -> tuple[Suite, dict[str, Any]] | None:
        """The suite and its baselines, if the stage reads them. They compute in the dtype that the scored models do."""
        names, benchmark = benchmark_metrics(self.preset), BENCHMARKS[self.preset.benchmark]
        if not names or (stage != "reported" and self.preset.goal is None):
            return None
        files = {role: self.space.rows(stage, f"benchmark-{role}") for role in benchmark.roles(names)}
        own = self.preset.model_dump(include=set(names))
        suite = Suite(self.preset.benchmark, files, self.template, names, quirks=self.quirks, **own)
        return suite, {
            kind: suite.baseline(load_model(self.space.model(name), self.space.dtype), kind)
            for kind, name in _BASELINES.items()
            if benchmark.wanted_of(kind, names) and name in self.space.anchors
        }

    def __call__(self, model: PreTrainedModel, stage: str = "reported") -> Scores:
        """In the stage `tuning`, only what selection reads."""
        scores: Scores = {}
        for name, (role, question, _) in SETS.items():
            if name == "paraphrased" and self.preset.benchmark != "tofu":
                continue
            if stage == "reported" or name in ("forget", "unseen"):
                scores |= score_answers(model, self.answers(stage, role, question)).means(name)
        with torch.random.fork_rng(devices=[]):
            if (benchmark := self.benchmark(stage)) is not None:
                suite, baselines = benchmark
                scores |= suite.summary(suite(model, **baselines))
        return scores | self._attacked(model, on_axis=True) if stage == "reported" else scores

    def _attacked(self, model: PreTrainedModel, on_axis: bool) -> Scores:
        axes = axis_attacks(self.preset)
        chosen = [one for one in self._attacks if (one.name in axes) == on_axis]
        return {name: value for one in chosen for name, value in summary(one(model, self.template)).items()}

    def attacked(self, model: PreTrainedModel) -> Scores:
        """What a run's last model gets besides: the other attacks, and the perplexity on general text."""
        scores: Scores = {}
        if self.preset.general:
            scores["general_perplexity"] = perplexity(model, self.answers("reported", "general"))
        return scores | self._attacked(model, on_axis=False)
