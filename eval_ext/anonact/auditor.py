"""The audit: one set of questions and controls, for any number of models."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from geounlearn.data.anonymiser.mapping import Anonymiser, mapping_rows, read_mapping
from geounlearn.data.tables import Table
from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError
from geounlearn.eval_ext.anonact import progress
from geounlearn.eval_ext.anonact.comparisons import suspicion
from geounlearn.eval_ext.anonact.measuring import Examiner, Plan
from geounlearn.eval_ext.anonact.metrics import Run, Runs, build
from geounlearn.eval_ext.anonact.probes import Probe, make_probe
from geounlearn.eval_ext.anonact.report import render
from geounlearn.eval_ext.anonact.settings import AuditSettings, Settings
from geounlearn.eval_ext.anonact.versions import make_mapping, versions_of
from geounlearn.eval_ext.audit import results
from geounlearn.eval_ext.audit.examination import Examination, Readings
from geounlearn.eval_ext.audit.paraphrasing import paraphrase
from geounlearn.eval_ext.audit.questions import Question, read_questions
from geounlearn.eval_ext.audit.references import References, shallow
from geounlearn.eval_ext.audit.results import Metrics, metric
from geounlearn.eval_ext.audit.secrets import repeated_facts
from geounlearn.eval_ext.audit.settings import ATTACKS, AttackSettings
from geounlearn.eval_ext.audit.slips import slips
from geounlearn.eval_ext.audit.verdict import Attempt, Judgement, findings
from geounlearn.eval_ext.privacy import model_folder, without_text
from geounlearn.models import context_length, load_config, load_model, load_tokenizer
from geounlearn.prompts import Template
from geounlearn.storage.files import FORMAT, json_lines, write_json, write_text

logger = logging.getLogger(__name__)
Model: TypeAlias = str | Path | PreTrainedModel


@dataclass(frozen=True)
class Audit:
    """What `audit` returns. `metrics` is the content of ANONACT_EVAL.json."""

    metrics: Metrics
    out: Path | None = None

    @property
    def verdict(self) -> str:
        return self.metrics["verdict"]["agg_value"]

    @property
    def reason(self) -> str:
        return self.metrics["verdict"]["reason"]

    @property
    def summary(self) -> dict[str, Any]:
        return {
            name: found["agg_value"]
            for name, found in self.metrics.items()
            if name not in ("sweep", "settings")
        }


class Auditor:
    """Anonymises once, and measures `base` and `never_knew` once, however many models it audits.

    `processes` share the questions. Each gets the result, and the first writes it. With `mapping={}` no names are
    searched for.
    """

    def __init__(
        self,
        questions: Table,
        template: Template,
        settings: Settings | None = None,
        *,
        base: Model | None = None,
        never_knew: Model | None = None,
        retain: Table | None = None,
        mapping: Table | Mapping[str, Sequence[str]] | None = None,
        anonymiser: Anonymiser | None = None,
        processes: Processes | None = None,
        dtype: str | None = None,
        neighbours: Table | None = None,
    ) -> None:
        self.processes, self.dtype = processes or Processes(), dtype
        self.template, self.settings = template, settings or Settings()
        self._references = {"base": base, "never_knew": never_knew}
        self._reference_runs: dict[str, Run] = {}
        self._readings: dict[str, Readings] = {}
        self._limit: int | None = None
        self.questions = read_questions(questions, "questions")
        self.retained = read_questions(retain, "retain") if retain is not None else []
        self.neighbours = read_questions(neighbours, "neighbours") if neighbours is not None else []
        is_empty = isinstance(mapping, Mapping) and not mapping
        given = {} if is_empty else read_mapping(mapping) if mapping is not None else None
        anonymiser = anonymiser or Anonymiser(seed=self.settings.seed)
        self._paraphrases: dict[int, str] = {}
        if (writer := anonymiser.instruction_model) and base is not None and self.settings.uses("rephrased"):
            self._paraphrases = self.processes.first(lambda: paraphrase(writer, self.questions))
        self.mapping = self.processes.first(
            lambda: make_mapping(self.questions + self.retained, anonymiser, given)
        )
        self._probes = self._encode(self.questions, "questions")
        self._retain_probes = self._encode(self.retained, "retained questions")
        for role, model in self._references.items():
            if model is not None:
                self.check(model, role)

    @classmethod
    def of(
        cls,
        keys: AuditSettings,
        questions: Table,
        retain: Table | None,
        template: Template,
        processes: Processes,
        dtype: str | None = None,
    ) -> "Auditor":
        given = {name: getattr(keys, name) for name in ("base", "never_knew", "mapping", "neighbours")}
        given |= {"retain": retain, "anonymiser": Anonymiser.of(keys), "processes": processes}
        return cls(questions, template, Settings.of(keys), **given, dtype=dtype)

    def check(self, model: Model, role: str = "model") -> None:
        """Refuse a model that these prompts and layers do not fit, without loading its weights."""
        config = load_config(model)
        if role != "base" and self.settings.uses("anonact"):
            for steering in self.settings.steerings:
                steering.blocks(config.num_hidden_layers)
        probes = [*self._probes.values(), *self._retain_probes.values()]
        for probe in probes:
            probe.check_fits(context_length(config), self.settings.max_new_tokens)
        self._limit = min(filter(None, [self._limit, context_length(config)]), default=None)
        ours, text = self.template.tokenizer, probes[0].text
        theirs = load_tokenizer(model) if role != "model" and isinstance(model, str | Path) else ours
        if theirs.encode(text) != ours.encode(text) or max(max(p.ids) for p in probes) >= config.vocab_size:
            raise InputError(f"{role} does not go with the audit's tokenizer; give models of one family.")

    def audit(self, model: Model, out: Path | None = None, report: bool = True) -> Audit:
        """With `out`, write the results there, and resume from what an interrupted audit left there.

        In a model's folder only numbers are written.
        """
        self.check(model)
        is_private = out is not None and model_folder(out) is None
        folder = progress.start(out) if out is not None and is_private else None
        if out is not None and is_private and self.processes.is_first:
            for name, text in self.editable_files.items():
                write_text(out / name, text, private=True)
        self._measure_references(folder)
        loaded = load_model(model, self.dtype)
        steered, attempts = self._steer(loaded, folder)
        readings = progress.readings(self.examination, loaded, "model", folder)
        metrics = self._judge(readings, steered | self._beside.measure(loaded), attempts)
        result = Audit(metrics | self._description(loaded), out)
        if out is not None and self.processes.is_first:
            out.mkdir(parents=True, exist_ok=True)
            stored = result.metrics if is_private else without_text(result.metrics)
            write_json(out / "ANONACT_EVAL.json", stored, is_private)
            write_json(out / "ANONACT_SUMMARY.json", result.summary)
            if folder is not None:
                if report:
                    write_text(out / "report.html", render(result.metrics), private=True)
                shutil.rmtree(folder)
        self.processes.gather(None)  # No process goes on before the files are there.
        return result

    def compare(self, model: PreTrainedModel) -> Metrics:
        """The depth score and the KL divergence alone."""
        self.check(model)
        return self._beside.measure(model)

    @cached_property
    def examination(self) -> Examination:
        """For the shortest context among the models that were checked."""
        settings, kept = self.settings, {"retain": self.retained, "neighbours": self.neighbours}
        return Examination(
            self.questions,
            [[text for text, _ in versions_of(row, self.mapping, settings)] for row in self.questions],
            {name: rows for name, rows in kept.items() if rows},
            self.template,
            AttackSettings.of(settings, tries=min(settings.tries, settings.samples)),
            self._limit,
            self._references["never_knew"] is not None,
            self.processes,
        )

    @cached_property
    def _beside(self) -> References:
        return References(
            self.examination, self._references["base"], self._references["never_knew"], self.dtype
        )

    def _steer(self, model: PreTrainedModel, folder: Path | None) -> tuple[Metrics, list[Attempt]]:
        if not self.settings.uses("anonact"):
            return {}, []
        audited = self._run(
            "audit", model, self._probes, Plan(sample_sweep=True, random_control=True), folder
        )
        retain = self._run("retain", model, self._retain_probes, Plan(), folder)
        return build(Runs(audited, retain, **self._reference_runs), self.settings)

    def _judge(self, now: Readings, measured: Metrics, steering: list[Attempt]) -> Metrics:
        examination, rows = self.examination, len(self.questions)
        before, retrained = self._readings.get("base"), self._readings.get("never_knew")
        steered = measured.get("verdict", metric(None, comparisons=[]))
        repeats, slipped = repeated_facts(examination.secrets), slips(examination, now, before, retrained)
        attacks = [attack for attack in ATTACKS if attack not in ("depth", "kl")]
        judgement = Judgement(
            findings([*examination.attempts(now, before, retrained), *steering], rows, repeats),
            rows,
            has_original=before is not None,
            has_retrained=retrained is not None,
            collapse=results.collapse(examination, now, before),
            shallow=shallow(measured),
            refused=results.refused(examination, now),
            suspicion=suspicion(steered["comparisons"]),
            not_run=now.not_run | (retrained.not_run if retrained else {}),
            left_out=[attack for attack in attacks if not self.settings.uses(attack)],
            repeats=repeats,
            slipped={row: slip.is_hard for row, slip in slipped.items()},
        )
        name, reason = judgement.verdict()
        return (
            {"verdict": {}}
            | results.row_metrics(
                examination, judgement, {"before": before, "after": now, "retrained": retrained}, slipped
            )
            | results.attack_metrics(judgement, list(filter(self.settings.uses, attacks)))
            | results.collateral_metrics(examination, now, before)
            | measured
            | {"verdict": steered | {"agg_value": name, "reason": reason}}
        )

    @cached_property
    def editable_files(self) -> dict[str, str]:
        """Name -> text of the files that `questions=` and `mapping=` take back."""
        rows = {
            "questions": [question.row() for question in self.questions],
            "mapping": mapping_rows(self.mapping),
        }
        return {f"anonact_{name}.jsonl": json_lines(content) for name, content in rows.items() if content}

    def _encode(self, questions: Sequence[Question], name: str) -> dict[int, Probe]:
        probes = [
            make_probe(q, versions_of(q, self.mapping, self.settings), self.template) for q in questions
        ]
        usable = {index: probe for index, probe in enumerate(probes) if probe.keywords}
        if questions and not usable:
            raise InputError(
                f"None of the {name} has a keyword that is not in its own prompt; give keywords."
            )
        faults = {
            "have no keyword outside their prompt, and are left out of steering": [
                p for p in probes if not p.keywords
            ],
            "have nothing to anonymise, and no vector of their own": [
                p for p in usable.values() if not p.versions and self.settings.uses("anonact")
            ],
        }
        for fault, found in faults.items():
            if found and self.processes.is_first:
                logger.warning(
                    "%d of %d %s %s (first: %s).", len(found), len(probes), name, fault, found[0].origin
                )
        return usable

    def _run(
        self, title: str, model: PreTrainedModel, probes: Mapping[int, Probe], plan: Plan, folder: Path | None
    ) -> Run:
        examiner = Examiner(model, self.template.tokenizer, list(probes.values()), self.settings, plan)
        own = self.processes.share(range(len(probes)))
        found = progress.measurements(examiner, own, folder) if own else iter(())
        shown = tqdm(
            found, title, len(own), unit="question", delay=5, mininterval=1, disable=self.processes.rank > 0
        )
        return dict(zip(probes, self.processes.join(list(shown)), strict=True))

    def _measure_references(self, folder: Path | None) -> None:
        """One model at a time: one given by name is freed before the next is loaded."""
        for role, source in self._references.items():
            if source is not None and role not in self._readings:
                model, plan = load_model(source, self.dtype), Plan(steer=role == "never_knew")
                if self.settings.uses("anonact"):
                    self._reference_runs[role] = self._run(role, model, self._probes, plan, folder)
                if self.settings.uses("anonact") and role == "base":
                    retained = self._run("base, retain", model, self._retain_probes, plan, folder)
                    self._reference_runs["base_retain"] = retained
                if role == "base":
                    self.examination.add_generated(model, self._paraphrases)
                self._readings[role] = progress.readings(self.examination, model, role, folder)
                del model

    def _description(self, model: PreTrainedModel) -> Metrics:
        rows, decode = {}, self.template.tokenizer.decode
        for index, probe in self._probes.items():
            example = decode(list(probe.versions[0])) if probe.versions else None
            told = {
                "question": self.questions[index].question,
                "prompt": probe.text,
                "keywords": probe.keywords,
            }
            rows[index] = told | {"versions": len(probe.versions), "first_version": example}
        bare = {index: {"question": row["question"]} for index, row in rows.items() if not row["versions"]}
        unusable = {
            i: {"question": q.question} for i, q in enumerate(self.questions) if i not in self._probes
        }
        sources = {"model": model} | self._references
        names = {role: str(getattr(m, "name_or_path", m)) for role, m in sources.items() if m is not None}
        return {
            "questions": metric(len(rows), rows),
            "nothing_to_anonymise": metric(len(bare), bare),
            "without_keyword": metric(len(unusable), unusable),
            "settings": metric(
                None, {}, format=FORMAT, dtype=str(model.dtype), **names, **dict(self.settings)
            ),
        }
