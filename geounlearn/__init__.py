"""Geometric unlearning for language models. Importing this package does not import torch."""

from geounlearn.commands.finetune import finetune
from geounlearn.errors import InputError

__all__ = ["InputError", "finetune"]
