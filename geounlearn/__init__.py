"""Geometric unlearning for language models. Importing this package does not import torch."""

from geounlearn.commands.audit import audit
from geounlearn.commands.finetune import finetune
from geounlearn.commands.report import report
from geounlearn.commands.score import score
from geounlearn.commands.study import study
from geounlearn.commands.submit import submit
from geounlearn.commands.unlearn import unlearn
from geounlearn.errors import InputError

__all__ = ["InputError", "audit", "finetune", "report", "score", "study", "submit", "unlearn"]
