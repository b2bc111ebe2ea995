"""Setting the goals of a trainer's forget rows, with the pretrained model if there is one."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geounlearn.compat import tokenizer_of
from geounlearn.prompts import Example
from geounlearn.trainer_ext.goals.estimate import Goal, at_level, ranked_goals, token_loss, trigrams_of
from geounlearn.trainer_ext.goals.teacher import shuffled_log_odds, teacher_log_odds
from geounlearn.trainer_ext.rows import ForgetRetainTrainer
from geounlearn.training import rng

logger = logging.getLogger(__name__)

_AS_HARD = 1.25
"""Answers that are random strings are about as hard as their shuffled tokens. This leaves them a margin."""


class GoalSetter:
    """It is made while every process has the whole model. Goals are set under the model's first weights."""

    def __init__(self, trainer: ForgetRetainTrainer, geometry: Any) -> None:
        self.trainer, self.geometry = trainer, geometry
        self.trigrams = trigrams_of(trainer.model, trainer.examples("retain"))
        self.logs: dict[str, float] = {}

    def _teacher(self, forget: Sequence[Example]) -> tuple[list[Tensor] | None, float]:
        """Its log-odds, unless they are too low to be those of any retrained model, and its sharpness."""
        model, geometry, retain = self.trainer.model, self.geometry, self.trainer.examples("retain")
        pretrained = geometry.settings.pretrained
        odds, sharpness = teacher_log_odds(
            model, pretrained, forget, retain, geometry.trained, geometry.compute_dtype
        )
        if (level := token_loss(odds)) <= _AS_HARD * (most := token_loss(shuffled_log_odds(model, forget))):
            return odds, sharpness
        logger.warning(
            "The goals are set without pretrained=%s: its loss on the forget rows is %.1f, "
            "and the model's is %.1f even with their tokens shuffled.",
            *(pretrained, level, most),
        )
        return None, sharpness

    def _ranked(self, rows: Sequence[Example]) -> list[Goal]:
        goals = ranked_goals(self.trainer.model, rows, self.trigrams)
        if (tokenizer := tokenizer_of(self.trainer)) is not None:
            for row, goal in zip(rows, goals, strict=True):  # Ending an answer takes no knowledge.
                goal.wanted[len(row.without_ending(tokenizer).labelled) :] = torch.inf
        return goals

    def without_teacher(self, rows: Sequence[Example]) -> list[Goal]:
        """Each row's goal is then its own, so it can be set at any time."""
        return at_level(self._ranked(rows))

    def together(self, rows: Sequence[Example]) -> list[Goal]:
        """The processes share the work, and each needs the whole model."""
        processes, teacher = self.trainer.processes, None
        if processes.is_first:
            logger.info("Setting goals for %d forget rows", len(rows))
        if self.geometry.settings.pretrained:
            with rng.preserved(self.trainer.args.device):
                teacher, self.logs["sharpness"] = processes.first(lambda: self._teacher(rows))
        goals = at_level(processes.join(self._ranked(processes.share(rows))), teacher)
        if (kept := sum(not goal.rises.any() for goal in goals)) and processes.is_first:
            logger.warning(
                "%d forget rows stay as they are: they can be guessed, or the model does not know them.", kept
            )
        return goals
