"""Running a study's models and trials with our own trainer."""

import gc
import math
import shlex
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from geounlearn.models import default_device, load_model
from geounlearn.plugins.checkout import hydra_value, run_logged
from geounlearn.storage.files import read_stored
from geounlearn.studies.metrics import Scores
from geounlearn.studies.run.execution import Execution, child_command, sharded_backend, write_order
from geounlearn.studies.run.observer import Observer
from geounlearn.studies.run.scorer import Scorer
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Workspace
from geounlearn.trainer_ext.method import Method
from geounlearn.trainer_ext.trainer import unlearner
from geounlearn.training.finetuning import Finetuner
from geounlearn.training.loop import save, train, training_arguments
from geounlearn.training.precision import computes_in_bf16, training_dtype
from geounlearn.training.settings import Schedule
from geounlearn.training.tracking import tracked

ORDER, OUTCOME = "order.json", "outcome.json"
"""In a trial's folder: what a child process is to do, and what came of it."""


class Local:
    def __init__(self, space: Workspace, execution: Execution) -> None:
        self.space, self.preset, self.template = space, space.preset, space.template()
        self.execution = execution
        self.scorer = Scorer(space, self.template, execution.survey.get("quirks"))
        self.bf16 = computes_in_bf16(asked=self.preset.bf16 or None)

    def fine_tune(self, name: str, roles: list[str], folder: Path) -> None:
        assert (finetuning := self.preset.teach) is not None
        model = load_model(self.space.out / "base", self.space.dtype)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # The benchmarks' own targets have none.
                module.p = 0.0
        examples = self.template.examples(
            [row for role in roles for row in self.scorer.rows("reported", role)]
        )
        schedule = Schedule.of(finetuning, seed=self.preset.seed)
        trainer = Finetuner(
            model, self.template.tokenizer, examples, training_arguments(schedule, folder, self.bf16)
        )
        train(trainer, f"fine-tune {name}")
        save(trainer, dict(schedule))

    def _load(self, name: str, dtype: torch.dtype | str, stage: str = "reported") -> PreTrainedModel:
        self.scorer.benchmark(stage)  # First, so that a baseline's model is never in memory beside this one.
        return load_model(self.space.model(name), dtype)

    def score(self, name: str) -> Scores:
        model = self._load(name, self.space.dtype)
        return self.scorer(model) | self.scorer.attacked(model)

    def _command(self, trial: Trial, keys: dict[str, Any], epoch: float) -> str:
        target, processes = self.space.model("target"), self.execution.processes(trial)
        texts = {
            "model": target,
            # A model that the study did not save may lack a tokenizer, as MUSE's do, or have another.
            "tokenizer": self.space.out / "base" if target == self.preset.model else None,
            **{role: self.space.rows(trial.stage, role) for role in ("forget", "retain")},
            **self.preset.model_dump(include={"template", "system_prompt"}, exclude_defaults=True),
        }
        keys = {
            "plugins": self.preset.plugins or None,
            **keys,
            **({"epochs": math.ceil(epoch)} if "epochs" in keys else {}),
            "bf16": self.bf16,
            "on_miss": "warn",  # An early checkpoint is short of the goal.
            "parallel": sharded_backend() if processes > 1 else None,
        }
        words = [f"{key}={value}" for key, value in texts.items() if value is not None]
        words += [f"{key}={hydra_value(value)}" for key, value in keys.items() if value is not None]
        launch = ["torchrun", f"--nproc-per-node={processes}", "-m"] if processes > 1 else []
        return shlex.join([*launch, "geounlearn", "unlearn", *words])

    def train(self, trial: Trial, folder: Path) -> dict[str, Any]:
        """Train to the goal, or else through every epoch. The last model is the one that is attacked and kept."""
        preset, keep = self.preset, self.space.keeps(trial)
        keys = self.space.settings(trial) | self.space.schedule(trial)
        if preset.goal is None and not trial.kind.ends_itself:
            keys |= {"stop_at": self.space.goal.level, "check_every": preset.check_every}
        method, schedule = Method.with_schedule(keys)
        rows = [self.scorer.rows(trial.stage, role) for role in ("forget", "retain")]
        if method.loss.forget.needs_alternates:
            rows.append(self.scorer.rows(trial.stage, "forget", answer="alternate"))
        model = self._load("target", training_dtype(self.bf16), trial.stage)
        observer, examples = Observer(self.scorer, trial), list(map(self.template.examples, rows))
        given = method.flat() | {"tokenizer": self.template.tokenizer}
        given |= {"parallel": sharded_backend()} if observer.processes.count > 1 else {}
        observer.watch(
            unlearner(model, examples, schedule, folder / "model" if keep else folder, self.bf16, **given)
        )
        with tracked(observer.trainer, self.execution.report_to, trial.folder):
            train(observer.trainer, trial.folder)
        if keep:
            save(observer.trainer, method.flat() | dict(schedule) | observer.trainer.schedule())
        log = observer.trainer.state.log_history
        del observer.trainer
        gc.collect()
        commands = [self._command(trial, keys, point["epoch"]) for point in observer.points]
        return observer.result(model.to(default_device()), commands) | {"log": log}

    def _ordered(self, trial: Trial, folder: Path) -> list[str]:
        """The command of a child process that runs the trial."""
        write_order(folder / ORDER, self.space, self.execution, [trial])
        return [*child_command(self.execution.processes(trial)), str(folder.resolve() / ORDER)]

    @staticmethod
    def _outcome(folder: Path) -> dict[str, Any]:
        outcome = read_stored(folder / OUTCOME)
        for name in (ORDER, OUTCOME):
            (folder / name).unlink()
        return outcome

    def run(self, trial: Trial, folder: Path) -> dict[str, Any]:
        if self.execution.processes(trial) == 1:
            return self.train(trial, folder)
        run_logged("The trial", self._ordered(trial, folder), Path.cwd(), folder / "trial.log")
        return self._outcome(folder)
