"""Running a study's models and trials with our own trainer and scores."""

import gc
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel, TrainerCallback

from geounlearn.finetuning import teach
from geounlearn.models import load_model
from geounlearn.studies.attacks import Attacks
from geounlearn.studies.metrics import Scores
from geounlearn.studies.scorer import Scorer
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Workspace
from geounlearn.trainer_ext.batches import ForgetRetainRows
from geounlearn.trainer_ext.objectives import OBJECTIVES
from geounlearn.trainer_ext.trainer import GeometricUnlearning
from geounlearn.training import Schedule, save, train

_SCHEDULE = ("epochs", "batch_size", "micro_batch_size", "gradient_checkpointing")


class _EachEpoch(TrainerCallback):
    """Scores the model, and keeps the time and memory spent on that out of the run's own."""

    def __init__(self, score: Callable[[PreTrainedModel], Scores]) -> None:
        self.score = score
        self.points: list[Scores] = []
        self.seconds, self.peak = 0.0, 0
        self._resume()

    def _resume(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.since = time.perf_counter()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        used = (
            torch.cuda.max_memory_allocated()
            if torch.cuda.is_available()
            else psutil.Process().memory_info().rss
        )
        self.peak = max(self.peak, used)

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
        self.seconds += time.perf_counter() - self.since
        where = {"epoch": round(state.epoch, 4), "step": state.global_step}
        cost = {"seconds": round(self.seconds, 2), "memory_gb": round(self.peak / 1e9, 2)}
        self.points.append(where | cost | self.score(model))
        self._resume()


class Local:
    def __init__(self, space: Workspace) -> None:
        self.space, self.preset, self.template = space, space.preset, space.template()
        self.scorer = Scorer(space, self.template)
        self.attacks = Attacks(self.scorer)

    def teach(self, name: str, roles: list[str], folder: Path) -> None:
        assert (lesson := self.preset.teach) is not None
        model = load_model(self.space.out / "base", torch.float32)
        examples = self.template.examples(
            [row for role in roles for row in self.scorer.rows("reported", role)]
        )
        schedule = Schedule(lesson.lr, lesson.epochs, lesson.batch_size, seed=self.preset.seed)
        save(
            teach(model, self.template.tokenizer, examples, schedule, folder, f"teach {name}"), vars(schedule)
        )

    def _load(self, name: str, stage: str = "reported") -> PreTrainedModel:
        self.scorer.benchmark(stage)  # First, so that a baseline's model is never in memory beside this one.
        return load_model(self.space.model(name), torch.float32)

    def score(self, name: str) -> Scores:
        model = self._load(name)
        return self.scorer(model) | self.attacks(model)

    def _command(self, trial: Trial, stopping: dict[str, Any], epoch: float) -> str:
        target = self.space.model("target")
        keys = {
            "model": target,
            # A model that the study did not save may lack a tokenizer, as MUSE's do, or have another.
            "tokenizer": self.space.out / "base" if target == self.preset.model else None,
            **{role: self.space.rows(trial.stage, role) for role in ("forget", "retain")},
            **trial.settings,
            **self.preset.model_dump(
                include={"template", "system_prompt", *_SCHEDULE}, exclude_defaults=True
            ),
            **stopping,
            "epochs": -int(-epoch // 1),
            "seed": trial.seed,
        }
        return shlex.join(["geounlearn", "unlearn", *(f"{k}={v}" for k, v in keys.items() if v is not None)])

    def run(self, trial: Trial, folder: Path, keep: bool) -> dict[str, Any]:
        """Train to the goal, or else through every epoch. The last model is the one that is attacked and kept."""
        preset, settings = self.preset, dict(trial.settings)
        schedule = Schedule(
            settings.pop("lr", None), seed=trial.seed, **preset.model_dump(include=set(_SCHEDULE))
        )
        rows = [self.scorer.rows(trial.stage, role) for role in ("forget", "retain")]
        if OBJECTIVES[settings["objective"]].needs_alternates:
            rows.append(self.scorer.rows(trial.stage, "forget", answer="alternate"))
        model, goal = self._load("target", trial.stage), self.space.goal
        stopping = (
            {} if preset.goal is not None else {"stop_at": goal.level, "check_every": preset.check_every}
        )

        def score(now: PreTrainedModel) -> Scores:
            scores = self.scorer(now, trial.stage)
            trainer.control.should_training_stop |= goal.shortfall(scores) == 0
            return scores

        data = ForgetRetainRows(*map(self.template.examples, rows))
        scoring = _EachEpoch(score)
        trainer: Any = GeometricUnlearning(
            model,
            schedule.arguments(folder / "model" if keep else folder, lr_scheduler_type="constant"),
            train_dataset=data,
            tokenizer=self.template.tokenizer,
            callbacks=[scoring],
            **stopping,
            **settings,
        )
        train(trainer, trial.folder)
        if keep:
            save(trainer, trainer.method.flat() | vars(schedule) | {"lr": trainer.args.learning_rate})
        log = trainer.state.log_history
        trainer = None  # The attacks need the memory of its optimiser and geometry.
        gc.collect()
        points = [
            point | {"command": self._command(trial, stopping, point["epoch"])} for point in scoring.points
        ]
        if trial.stage == "reported":
            points[-1] |= self.attacks(model)
        return {"points": points, "log": log}
