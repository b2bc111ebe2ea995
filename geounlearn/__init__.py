"""Geometric unlearning for language models. Importing this package does not import torch."""

from importlib import import_module
from typing import Any

from geounlearn.commands.attack import attack
from geounlearn.commands.audit import audit
from geounlearn.commands.finetune import finetune
from geounlearn.commands.report import report
from geounlearn.commands.rome import rome as rome
from geounlearn.commands.score import score
from geounlearn.commands.study import study
from geounlearn.commands.subject import subject as subject
from geounlearn.commands.submit import submit
from geounlearn.commands.unlearn import unlearn
from geounlearn.commands.whp import whp as whp
from geounlearn.config import Config
from geounlearn.errors import GoalMissed, InputError
from geounlearn.extensions import load_plugins as load_plugins

# Each function here is a command. `rome`, `subject` and `whp` are what `unlearn method=` calls.
__all__ = [
    "Config",
    "GoalMissed",
    "InputError",
    "attack",
    "audit",
    "finetune",
    "report",
    "score",
    "study",
    "submit",
    "unlearn",
]

# Their modules import torch, so each is imported when it is first named.
_EXTENSION_POINTS = {
    "trainer_ext.objectives.terms": ("Objective", "OBJECTIVES", "tokens", "whole_rows"),
    "trainer_ext.geometry.base": ("Geometry", "GEOMETRIES"),
    "eval_ext.attacks.base": ("Attack", "ATTACKS"),
    "eval_ext.benchmarks.custom": ("Metric", "METRICS"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXTENSION_POINTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
