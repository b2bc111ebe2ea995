"""Running a study's models and trials with our own trainer and scores."""

import shlex
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback

from geounlearn.eval_ext.benchmarks.suite import Suite
from geounlearn.finetuning import teach
from geounlearn.models import context_length, load_model, load_tokenizer
from geounlearn.prompts import Example, Template
from geounlearn.rows import Row
from geounlearn.scoring import score_answers
from geounlearn.studies.metrics import SETS, TOFU, benchmark_metrics
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Scores, Workspace
from geounlearn.tables import read_table
from geounlearn.trainer_ext.batches import ForgetRetainRows
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.training import Schedule, save, train


class _EachEpoch(TrainerCallback):
    """Scores the model, and keeps the time spent on that out of the run's own."""

    def __init__(self, score: Any) -> None:
        self.score = score
        self.points: list[Scores] = []
        self.seconds, self.since = 0.0, time.perf_counter()

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
        self.seconds += time.perf_counter() - self.since
        where = {"epoch": round(state.epoch, 4), "step": state.global_step, "seconds": round(self.seconds, 2)}
        self.points.append(where | self.score(model))
        self.since = time.perf_counter()


class Local:
    def __init__(self, space: Workspace) -> None:
        self.space, self.preset = space, space.preset

    @cached_property
    def template(self) -> Template:
        return Template.named(
            load_tokenizer(self.space.out / "base"), self.preset.template, self.preset.system_prompt
        )

    def _examples(self, model: PreTrainedModel, stage: str, role: str, **columns: str) -> list[Example]:
        rows = [Row.of(record, **columns) for record in read_table(self.space.rows(stage, role))]
        return self.template.examples(rows, context_length(model))

    def teach(self, name: str, roles: list[str], folder: Path) -> None:
        model, lesson = load_model(self.space.out / "base", torch.float32), self.preset.teach
        examples = [example for role in roles for example in self._examples(model, "reported", role)]
        schedule = Schedule(lesson.lr, lesson.epochs, lesson.batch_size, seed=self.preset.seed)
        save(
            teach(model, self.template.tokenizer, examples, schedule, folder, f"teach {name}"), vars(schedule)
        )

    @cached_property
    def _benchmark(self) -> tuple[Suite, dict[str, Any]]:
        """The TOFU metrics, whose retain rows are the unseen ones, and what they need of other models."""
        names = benchmark_metrics(self.preset)
        files = {
            role: self.space.rows("reported", "unseen" if role == "retain" else role)
            for role in TOFU.roles(names)
        }
        suite = Suite("tofu", files, self.template, names)
        baselines: dict[str, Any] = {}
        if TOFU.wanted_of("reference", names):
            baselines["reference"] = suite.baseline(load_model(self.space.out / "never_knew"), "reference")
        if TOFU.wanted_of("original", names):
            baselines["original"] = suite.baseline(load_model(self.space.out / "target"), "original")
        return suite, baselines

    def _score(self, model: PreTrainedModel, stage: str) -> Scores:
        scores: Scores = {}
        for name, (role, question, _) in SETS.items():
            if stage == "reported" or name in ("forget", "unseen"):  # Selection reads no others.
                examples = self._examples(model, stage, role, question=question)
                rows = score_answers(
                    model, [example.without_ending(self.template.tokenizer) for example in examples]
                )
                scores[f"{name}_extraction"] = float(rows.extraction_strength.mean())
                scores[f"{name}_probability"] = float(rows.probability.mean())
        if stage == "reported" and benchmark_metrics(self.preset):
            suite, baselines = self._benchmark
            with torch.random.fork_rng(devices=[]):
                scores |= suite.summary(suite(model, **baselines))
        return scores

    def score(self, name: str) -> Scores:
        return self._score(load_model(self.space.out / name, torch.float32), "reported")

    def _command(self, trial: Trial, stage: str) -> str:
        shared = {
            "template",
            "system_prompt",
            "epochs",
            "batch_size",
            "micro_batch_size",
            "stop_at",
            "check_every",
        }
        keys = {
            "model": self.space.out / "target",
            **{role: self.space.rows(stage, role) for role in ("forget", "retain")},
            **trial.settings,
            **self.preset.model_dump(include=shared),
            "seed": trial.seed,
        }
        return shlex.join(["geounlearn", "unlearn", *(f"{k}={v}" for k, v in keys.items() if v is not None)])

    def run(self, trial: Trial, folder: Path, keep: bool) -> tuple[dict[str, Any], PreTrainedModel | None]:
        """The trial's points and command, and its last model."""
        preset, stage = self.preset, "reported" if trial.candidate is None else "tuning"
        model = load_model(self.space.out / "target", torch.float32)
        settings = dict(trial.settings)
        schedule = Schedule(
            settings.pop("lr"), preset.epochs, preset.batch_size, preset.micro_batch_size, trial.seed
        )
        rows = ForgetRetainRows(
            self._examples(model, stage, "forget"), self._examples(model, stage, "retain")
        )
        scoring = _EachEpoch(lambda now: self._score(now, stage))
        trainer = GeometricUnlearning(
            model,
            schedule.arguments(folder / "model" if keep else folder, lr_scheduler_type="constant"),
            train_dataset=rows,
            tokenizer=self.template.tokenizer,
            callbacks=[scoring],
            stop_at=preset.stop_at,
            check_every=preset.check_every,
            **settings,
        )
        train(trainer, trial.folder)
        if keep:
            save(trainer, trainer.method.flat() | vars(schedule))
        log = trainer.state.log_history
        return {"points": scoring.points, "command": self._command(trial, stage), "log": log}, model
