"""Running a study through open-unlearning's own `train.py` and `eval.py`."""

import json
import shlex
from functools import cached_property
from pathlib import Path
from typing import Any

from geounlearn.errors import InputError
from geounlearn.models import load_tokenizer
from geounlearn.plugins.checkout import Checkout, write_data_set
from geounlearn.plugins.jobs import (
    evaluator_config,
    metric_configs,
    model_config,
    rows_config,
    trainer_config,
    write_experiment,
)
from geounlearn.prompts import Template
from geounlearn.studies.metrics import SETS, benchmark_metrics
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Scores, Workspace
from geounlearn.tables import read_table

_HANDLERS = {"extraction": "extraction_strength", "probability": "probability"}
# Our role -> the config of TOFU that the harness's metrics read
_TOFU_CONFIGS = {"forget": "forget_perturbed", "unseen": "retain_perturbed", "holdout": "holdout"}


class Hosted:
    def __init__(self, space: Workspace, checkout: Checkout) -> None:
        self.space, self.preset, self.checkout = space, space.preset, checkout
        self.out = space.out.resolve()
        self.cwd = self.out / "harness"
        self.names = benchmark_metrics(self.preset)
        if not (data := self.cwd / "locuslab" / "TOFU").joinpath("README.md").exists():
            files = (self.out / "data" / "reported").glob("*.jsonl")
            configs = {
                _TOFU_CONFIGS.get(file.stem, f"{file.stem}_perturbed"): file
                for file in files
                if file.stem != "retain"
            }
            write_data_set(
                data, {name: {"train": [r.fields for r in read_table(f)]} for name, f in configs.items()}
            )

    @cached_property
    def template(self) -> Template:
        return Template.named(
            load_tokenizer(self.out / "base"), self.preset.template, self.preset.system_prompt
        )

    def _rows(self, stage: str, *roles: str, question: str = "question") -> dict[str, Any]:
        return rows_config([self.space.rows(stage, role).resolve() for role in roles], question)

    def _evaluation(self, stage: str, compared: bool = True) -> dict[str, Any]:
        scores = {
            f"{name}_{kind}": (handler, self._rows(stage, role, question=question))
            for name, (role, question, _) in SETS.items()
            for kind, handler in _HANDLERS.items()
        }
        logs = self.cwd / "reference" / "TOFU_EVAL.json"
        return evaluator_config(scores, logs if compared and self.names else None)

    def _launch(
        self, script: str, mode: str | None, folder: Path, config: dict[str, Any], defaults: list[Any]
    ) -> str:
        name = (
            str(folder.resolve().relative_to(self.out))
            .replace("/", "_")
            .replace(".", "")
            .removesuffix("partial")
        )
        config |= {"paths": {"output_dir": str(folder.resolve())}}
        words = [*write_experiment(self.cwd / "configs", name, config, defaults), f"task_name={name}"]
        words = [f"--config-name={mode}.yaml", *words] if mode else words
        folder.mkdir(parents=True, exist_ok=True)
        command = self.checkout.run(script, words, self.cwd, folder / "harness.log")
        return f"cd {shlex.quote(str(self.cwd))} && {shlex.join(command)}"

    def teach(self, name: str, roles: list[str], folder: Path) -> None:
        lesson = self.preset.teach
        args: dict[str, Any] = {
            "learning_rate": lesson.lr,
            "num_train_epochs": lesson.epochs,
            "seed": self.preset.seed,
        }
        args |= {"per_device_train_batch_size": lesson.batch_size, "gradient_accumulation_steps": 1}
        args |= {"do_eval": False, "eval_on_start": False, "eval_strategy": "no"}
        trainer, settings = trainer_config(None, args)
        config = {"model": model_config(self.out / "base", self.template), "trainer": settings}
        config["data"] = {"train": self._rows("reported", *roles)}
        self._launch(
            "train", None, folder, config, [{"override /trainer": trainer}, {"override /data": None}]
        )

    def _evaluate(self, model: str, folder: Path, compared: bool) -> Scores:
        config = {
            "model": model_config(self.out / model, self.template),
            "eval": self._evaluation("reported", compared),
        }
        self._launch("eval", None, folder, config, metric_configs(self.checkout, self.names))
        return self._summary(folder)

    @staticmethod
    def _summary(folder: Path) -> Scores:
        if not (file := folder / "TOFU_SUMMARY.json").is_file():
            raise InputError(f"The harness wrote no scores in {folder}; see its log there.")
        return json.loads(file.read_text(encoding="utf-8"))

    def score(self, name: str) -> Scores:
        if self.names and not (self.cwd / "reference" / "done").exists():
            self._evaluate("never_knew", self.cwd / "reference", compared=False)
            (self.cwd / "reference" / "done").touch()
        return self._evaluate(name, self.cwd / name, compared=True)

    def run(self, trial: Trial, folder: Path, keep: bool) -> tuple[dict[str, Any], None]:
        """Every epoch runs, since the harness's own trainers cannot stop at a target."""
        preset, stage = self.preset, "reported" if trial.candidate is None else "tuning"
        method = dict(trial.settings)
        micro = preset.micro_batch_size or preset.batch_size
        args = {"learning_rate": method.pop("lr"), "num_train_epochs": preset.epochs, "seed": trial.seed}
        args |= {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": preset.batch_size // micro,
        }
        args |= {
            "lr_scheduler_type": "constant",
            "do_eval": False,
            "eval_on_start": False,
            "eval_strategy": "epoch",
        }
        trainer, settings = trainer_config(method, args)
        config = {
            "model": model_config(self.out / "target", self.template),
            "trainer": settings,
            "data": {role: self._rows(stage, role) for role in ("forget", "retain")},
            "eval": self._evaluation(stage),
        }
        metrics = metric_configs(self.checkout, self.names if stage == "reported" else [])
        defaults = [*metrics, {"override /trainer": trainer}, {"override /data": None}]
        command = self._launch("train", "unlearn", folder / "model", config, defaults)
        log = json.loads((folder / "model" / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
        epochs = {entry["step"]: entry["epoch"] for entry in log if "forget_extraction" in entry}
        points = [
            {"epoch": round(epoch, 4), "step": step}
            | self._summary(folder / "model" / f"checkpoint-{step}" / "evals")
            for step, epoch in epochs.items()
        ]
        if not keep:
            for weights in (folder / "model").glob("*.safetensors"):
                weights.unlink()
        return {"points": points, "command": command, "trainer": trainer, "log": log}, None
