"""A study's folder: what it holds, and how a second start finds the finished work in it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from geounlearn.errors import InputError
from geounlearn.eval_ext.privacy import check_outside_models
from geounlearn.models import load_tokenizer
from geounlearn.prompts import Template
from geounlearn.storage.files import read_stored, store
from geounlearn.storage.folders import check_free, new_folder, try_lock
from geounlearn.storage.identity import differences
from geounlearn.studies.metrics import ANCHORS, StudyGoal
from geounlearn.studies.preset import Preset
from geounlearn.studies.preset_files import validated
from geounlearn.studies.trials import Trial
from geounlearn.training.precision import computes_in_bf16, training_dtype

logger = logging.getLogger(__name__)
INPUTS = ("harness", "evaluator", "rows", "weights")
"""What a study's identity holds besides its preset."""


@dataclass(frozen=True)
class Workspace:
    out: Path
    preset: Preset

    @classmethod
    def read(cls, out: Path) -> "Workspace":
        identity = read_stored(out / "study.json")["identity"]
        if "case" in identity:
            raise InputError(f"{out} holds an unfinished case study; run it to its end.")
        return cls(out, Preset.take(identity | {"plugins": None}))

    @property
    def anchors(self) -> list[str]:
        return list(ANCHORS if self.preset.teach or self.preset.never_knew else ANCHORS[:1])

    @property
    def goal(self) -> StudyGoal:
        preset, level = self.preset, self.preset.stop_at
        if preset.goal is not None:
            return StudyGoal(preset.forget_axis, preset.goal, preset.retain_axis)
        if level == "never_knew":
            level = read_stored(self.scores(level))["scores"]["forget_extraction"]
        return StudyGoal("forget_extraction", float(level), "unseen_extraction")

    @property
    def dtype(self) -> torch.dtype | str:
        """In which the study loads the models that it fine-tunes or scores: as stored, on a GPU."""
        return torch.bfloat16 if self.preset.bf16 else training_dtype(computes_in_bf16())

    def model(self, name: str) -> str | Path:
        """Where `target` or `never_knew` loads from."""
        if self.preset.teach:
            return self.out / name
        if name == "never_knew":
            return str(self.preset.never_knew)
        return self.out / "base" if (self.out / "base" / "config.json").exists() else self.preset.model

    def settings(self, trial: Trial) -> dict[str, Any]:
        """The trial's, with the study's pretrained model for a method that reads one and does not say otherwise."""
        pretrained = str((self.out / "base").resolve()) if self.preset.teach else self.preset.pretrained
        reads = "pretrained" in trial.kind.Settings.model_fields
        return ({"pretrained": pretrained} if reads else {}) | dict(trial.settings)

    def schedule(self, trial: Trial) -> dict[str, Any]:
        """The keys of `geounlearn unlearn` that all methods share. One that ends itself has its own epochs and steps."""
        shared = {"micro_batch_size", "gradient_checkpointing"}
        if not trial.kind.ends_itself:
            shared |= {"epochs", "batch_size"}
        return self.preset.model_dump(include=shared, exclude_defaults=True) | {"seed": trial.seed}

    def keeps(self, trial: Trial) -> bool:
        """Whether its last model is saved."""
        return trial.stage == "reported" and bool({"all", trial.method} & set(self.preset.keep))

    def result(self, folder: str) -> dict[str, Any] | None:
        """Of a trial that has finished."""
        file = self.out / folder / "result.json"
        return read_stored(file) if file.exists() else None

    def template(self) -> Template:
        return Template.named(
            load_tokenizer(self.out / "base"), self.preset.template, self.preset.system_prompt
        )

    def failures(self, folders: Iterable[str]) -> dict[str, str]:
        """Why each of these trials has no result."""
        files = {
            name: self.out / name / "failure.json"
            for name in folders
            if not (self.out / name / "result.json").exists()
        }
        unfinished = "It did not finish; start the study again to resume"
        return {
            name: read_stored(file)["reason"] if file.exists() else unfinished for name, file in files.items()
        }

    def rows(self, stage: str, role: str) -> Path:
        return self.out / "data" / stage / f"{role}.jsonl"

    def scores(self, model: str) -> Path:
        """Of `target` or `never_knew`."""
        return self.out / f"{model}.json"


def check_resumable(out: str | Path | None, preset: Any, inputs: Mapping[str, Any] | None = None) -> bool:
    """Whether `out` holds this very study, or case study. Anything else in it is refused."""
    check_outside_models(out)
    manifest = Path(out or "").expanduser() / "study.json"
    if out is None or not manifest.is_file():
        check_free(out)
        return False
    stored = read_stored(manifest)["identity"]
    with suppress(InputError):  # Keys that are newer than the folder get their defaults.
        keys = {key: value for key, value in stored.items() if key not in (*INPUTS, "plugins")}
        stored |= validated(keys).model_dump(mode="json")
    if changed := differences(
        stored, preset.model_dump(mode="json") | dict(inputs or {}), ignored=["plugins"]
    ):
        raise InputError(f"out={out} holds a study that differs in {changed}; give a new folder.")
    return True


@contextmanager
def open_workspace(out: str | Path | None, preset: Any, inputs: Mapping[str, Any]) -> Iterator[Workspace]:
    """Hold the folder, new or resumed, against other studies. `inputs` is what else the results depend on."""
    folder = (
        Path(out).expanduser() if out and check_resumable(out, preset, inputs) else new_folder(out, "study")
    )
    if not (lock := try_lock(folder / ".lock")):
        raise InputError(f"Another study is running in {folder}; wait for it, or give another out=.")
    with lock:
        if (manifest := folder / "study.json").exists():
            check_resumable(folder, preset, inputs)
        else:
            store(manifest, {"identity": preset.model_dump(mode="json") | dict(inputs)})
        for file in (
            file for file in preset.plugins if Path(file).stat().st_mtime > manifest.stat().st_mtime
        ):
            logger.warning(
                "%s has changed since the study began. Delete a finished trial's folder to repeat it.", file
            )
        logger.info("Working in %s", folder)
        yield Workspace(folder, preset)
