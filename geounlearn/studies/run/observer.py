"""Watching one trial, under any trainer: its scores and cost at each epoch, and when it ends."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel, TrainerCallback

from geounlearn.distributed.processes import Processes
from geounlearn.scoring import score_answers
from geounlearn.studies.metrics import Scores
from geounlearn.studies.run.scorer import Scorer
from geounlearn.studies.trials import Trial
from geounlearn.training import rng


class Observer(TrainerCallback):
    """The time and memory spent on scoring are kept out of the run's own.

    Args:
        check_every: Steps between checks of the goal, for a trainer that makes none itself.
    """

    trainer: Any

    def __init__(self, scorer: Scorer, trial: Trial, check_every: int | None = None) -> None:
        self.scorer, self.trial, self.check_every = scorer, trial, check_every
        self.goal, self.processes = scorer.space.goal, Processes.launched()
        self.points: list[Scores] = []
        self.seconds, self.peak, self.is_hopeless = 0.0, 0, False
        self._resume()

    def watch(self, trainer: Any) -> None:
        self.trainer = trainer
        trainer.add_callback(self)

    def _resume(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.since = time.perf_counter()

    def _whole_model(self, model: PreTrainedModel) -> AbstractContextManager:
        return self.trainer.evaluating() if self.processes.count > 1 else rng.preserved(model.device)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        on_gpu = torch.cuda.is_available()
        used = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
        self.peak = max(self.peak, used)

    def on_step_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
        if self.check_every and state.global_step % self.check_every == 0 and state.epoch % 1:
            with self._whole_model(model):
                scores = score_answers(model, self.scorer.answers(self.trial.stage, "forget")).means("forget")
            control.should_training_stop |= self.goal.shortfall(self.processes.gather(scores)[0]) == 0

    def measure(self, model: PreTrainedModel, **where: Any) -> Scores:
        """Add a point. All processes go by the first one's scores, or they might part at the goal."""
        self.seconds += time.perf_counter() - self.since
        if not self.peak:
            self.on_optimizer_step()
        cost = {"seconds": round(self.seconds, 2), "memory_gb": round(self.peak / 1e9, 2)}
        with self._whole_model(model):
            scores = self.processes.gather(self.scorer(model, self.trial.stage))[0]
        self.points.append(where | cost | scores)
        self._resume()
        return scores

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **_: Any) -> None:
        if self.trial.kind.ends_itself and not control.should_training_stop:
            return
        scores = self.measure(model, epoch=round(state.epoch, 4), step=state.global_step)
        logs = {f"eval_{name}": value for name, value in scores.items() if isinstance(value, float)}
        should_log = control.should_log  # Logging clears it, which would swallow this epoch's loss.
        self.trainer.callback_handler.on_log(args, state, control, logs)
        control.should_log = should_log
        if self.trial.best_retained is not None and not control.should_training_stop:
            self.is_hopeless = self.goal.is_hopeless(
                self.points, self.trial.best_retained, args.num_train_epochs
            )
        control.should_training_stop |= self.is_hopeless or self.goal.shortfall(scores) == 0

    def result(self, model: PreTrainedModel, commands: Sequence[str]) -> dict[str, Any]:
        """With the attacks on the last model. They need the memory of the trainer, which must be gone by now."""
        points = [point | {"command": command} for point, command in zip(self.points, commands, strict=True)]
        if self.trial.stage == "reported" and self.processes.is_first:
            if self.scorer.preset.bf16:  # As the anchors were loaded.
                for parameter in model.parameters():
                    parameter.data = parameter.data.bfloat16()
            points[-1] |= self.scorer.attacked(model)
        return {
            "points": points,
            "ended_early": self.is_hopeless,
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "processes": self.processes.count,
            "versions": {name: version(name) for name in ("geounlearn", "torch", "transformers")},
        }
