"""Running a study's training through open-unlearning's own `train.py`. The scores and attacks stay the study's."""

import gc
import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import Trainer

from geounlearn.data.tables import read_table
from geounlearn.models import default_device
from geounlearn.plugins import jobs
from geounlearn.plugins.checkout import Checkout, quoted, run_script, write_data_set
from geounlearn.plugins.trainers import WriteRecord
from geounlearn.storage.files import whole_folder
from geounlearn.studies.metrics import benchmark_metrics
from geounlearn.studies.run.execution import Execution, child_command, sharded_backend
from geounlearn.studies.run.local import Local
from geounlearn.studies.run.observer import Observer
from geounlearn.studies.trials import Trial
from geounlearn.studies.workspace import Workspace
from geounlearn.trainer_ext.method import Method
from geounlearn.training.settings import Schedule
from geounlearn.training.tracking import tracked
from geounlearn.training.trainer import WholeStepTrainer

logger = logging.getLogger(__name__)


def _absolute(source: str | Path) -> str | Path:
    return Path(source).resolve() if Path(source).is_dir() else source


class Hosted(Local):
    def __init__(self, space: Workspace, execution: Execution) -> None:
        super().__init__(space, execution)
        self.checkout, self.out = Checkout.find(execution.harness), space.out.resolve()
        self.cwd = self.out / "harness"
        (self.cwd / "configs").mkdir(parents=True, exist_ok=True)

    def _model(self, source: str | Path) -> dict[str, Any]:
        return jobs.model_config(_absolute(source), self.out / "base", self.template)

    def _rows(self, stage: str, *roles: str) -> dict[str, Any]:
        files = [self.space.rows(stage, role).resolve() for role in roles]
        passages = self.preset.passages if self.preset.benchmark != "tofu" else None
        return jobs.text_config(files, passages.tokens) if passages else jobs.rows_config(files)

    def _experiment(self, name: str, config: dict[str, Any], defaults: Sequence[Any]) -> list[str]:
        name = name.replace("/", "_").replace(".", "_")
        return [*jobs.write_experiment(self.cwd / "configs", name, config, defaults), f"task_name={name}"]

    def _launch(self, script: str, words: Sequence[str], folder: Path, through: Sequence[str] = ()) -> None:
        """Its files go to `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        words = [*words, f"paths.output_dir={quoted(folder.resolve())}"]
        self.checkout.run(script, words, self.cwd, folder / "harness.log", through or [*child_command(), "-"])

    def fine_tune(self, name: str, roles: list[str], folder: Path) -> None:
        assert (finetuning := self.preset.teach) is not None
        logger.info("Fine-tuning %s in the harness; its log is %s", name, folder / "harness.log")
        trainer, settings = jobs.trainer_config(None, Schedule.of(finetuning, seed=self.preset.seed), {})
        config = {"model": self._model(self.out / "base"), "trainer": settings}
        config["data"] = {"train": self._rows("reported", *roles)}
        defaults = [{"override /trainer": trainer}, {"override /data": None}]
        self._launch("train", self._experiment(name, config, defaults), folder)

    def _evaluate(self, name: str, source: str | Path, folder: Path, reference: Path | None) -> None:
        names = benchmark_metrics(self.preset)
        config = {"model": self._model(source), "eval": jobs.evaluator_config(reference)}
        words = self._experiment(f"eval_{name}", config, jobs.metric_configs(self.checkout, names))
        self._launch("eval", words, folder)

    def evaluate(self, trial: Trial) -> None:
        """A kept model's TOFU metrics by the harness's own `eval.py`, into `evals/` beside it."""
        folder, names = self.out / trial.folder, benchmark_metrics(self.preset)
        if self.preset.benchmark != "tofu" or not jobs.metric_configs(self.checkout, names):
            return
        splits = {
            role if role == "holdout" else f"{role}_perturbed": {
                "train": [r.fields for r in read_table(file)]
            }
            for file in self.out.glob("data/reported/benchmark-*.jsonl")
            for role in [file.stem.removeprefix("benchmark-")]
        }
        write_data_set(self.cwd / "locuslab" / "TOFU", splits)  # What its metrics' configs read.
        reference = self.cwd / "reference" if "never_knew" in self.space.anchors else None
        if reference and not reference.exists():
            with whole_folder(reference) as partial:
                self._evaluate("never_knew", self.space.model("never_knew"), partial, None)
        if not (folder / "evals").exists():
            with whole_folder(folder / "evals") as partial:
                partial.chmod(0o700)  # It will quote the forget rows.
                self._evaluate(
                    trial.folder, folder / "model", partial, reference and reference / "TOFU_EVAL.json"
                )

    def _unlearning(self, trial: Trial) -> tuple[list[str], str]:
        """The words of `train.py` that make the trial, and the handler that trains."""
        keys, shared = self.space.settings(trial), self.space.schedule(trial)
        keys |= {"pretrained": str(_absolute(keys["pretrained"]))} if keys.get("pretrained") else {}
        data = {role: self._rows(trial.stage, role) for role in ("forget", "retain")}
        theirs = self.execution.survey["trainers"][keys["trainer"]] if "trainer" in keys else None
        if theirs:
            schedule, needs_alternates = Schedule(lr=keys.get("lr"), **shared), theirs["handler"] == "DPO"
        else:
            method, schedule = Method.with_schedule(keys | shared)
            needs_alternates = method.loss.forget.needs_alternates
        if needs_alternates:
            data["forget"] = jobs.with_alternates(data["forget"])
        processes = self.execution.processes(trial)
        method_args = {key: value for key, value in keys.items() if key != "lr"}
        method_args |= {"parallel": sharded_backend()} if processes > 1 else {}
        args = {"lr_scheduler_type": "constant"}
        name, trainer = jobs.trainer_config(method_args, schedule, args, theirs, processes)
        if name == jobs.OURS:
            trainer["method_args"]["plugins"] = self.preset.plugins
        config = {"model": self._model(self.space.model("target")), "trainer": trainer, "data": data}
        words = self._experiment(
            trial.folder, config, [{"override /trainer": name}, {"override /data": None}]
        )
        return ["--config-name=unlearn.yaml", *words], trainer.get("handler", name)

    def run(self, trial: Trial, folder: Path) -> dict[str, Any]:
        words, handler = self._unlearning(trial)
        self._launch("train", words, folder / "model", self._ordered(trial, folder))
        result, processes = self._outcome(folder), self.execution.processes(trial)
        launch = [
            sys.executable,
            "-B",
            *["-m", "torch.distributed.run", f"--nproc-per-node={processes}"] * (processes > 1),
        ]
        for point in result["points"]:
            ends_itself = trial.kind.ends_itself or point["step"] is None
            limit = [] if ends_itself else [f"++trainer.args.max_steps={point['step']}"]
            command = self.checkout.command("train", [*words, *limit], launch)
            point["command"] = f"cd {shlex.quote(str(self.cwd))} && {shlex.join(command)}"
        return result | {"trainer": handler}

    def observe(self, trial: Trial, command: Sequence[str]) -> dict[str, Any]:
        """In the child process: run `train.py`, with an `Observer` on whichever trainer it loads."""
        self.scorer.benchmark(trial.stage)
        checks = self.preset.goal is None and not trial.kind.ends_itself
        sys.path.insert(0, str(self.checkout.home / "src"))
        host, observers = import_module("trainer"), []
        load_trainer = host.load_trainer

        def observed(*args: Any, **keywords: Any) -> Any:
            observers.append(
                observer := Observer(self.scorer, trial, self.preset.check_every if checks else None)
            )
            loaded = load_trainer(*args, **keywords)
            observer.trainer = trainer = loaded[0]
            trainer.remove_callback(WriteRecord)  # Its evidence would count as our methods' cost.
            if isinstance(trainer, WholeStepTrainer) or type(trainer).train is Trainer.train:
                observer.watch(trainer)
            if not self.space.keeps(trial):
                trainer.save_model = lambda *_, **__: None
            stack.enter_context(tracked(trainer, self.execution.report_to, trial.folder))
            return loaded

        with patch.object(host, "load_trainer", observed), ExitStack() as stack:
            run_script(command)
        (observer,) = observers
        model = observer.trainer.accelerator.unwrap_model(
            observer.trainer.model, keep_fp32_wrapper=False
        ).eval()
        if not observer.points:  # A trainer with a loop of its own is scored once, at its end.
            observer.measure(model, epoch=None, step=None)
        log = observer.trainer.state.log_history
        del observer.trainer
        gc.collect()
        return observer.result(model.to(default_device()), [""] * len(observer.points)) | {"log": log}
