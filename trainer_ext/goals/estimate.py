"""The log-odds that each forget token would have in a model that never saw its row.

A token that can be guessed without the row keeps its log-odds. Any other goes to the rank that a language model
would give it, going by how rare it is after the retain rows, and gets the logit that the model has at that rank.
One factor on all those sets the level: the mean token loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.forward.packing import Pack
from geounlearn.prompts import Example, within_tokens
from geounlearn.scoring import log_odds, measured
from geounlearn.trainer_ext.goals.ngrams import Trigrams

_GUESSED, _ZIPF, _LAST_RANK = 0.3, 0.6, 4000
"""A token of probability p under the trigrams gets the rank (0.3/p)^0.6, which is better than they would give it."""
_WITHOUT_TEACHER = 0.8
"""The factor without a teacher. docs/results.md says where this was measured."""
_MOST_FACTOR, _COUNTED_TOKENS = 10.0, 1_000_000


@dataclass(frozen=True)
class Goal:
    """[labelled] log-odds of one row."""

    first: Tensor
    wanted: Tensor

    @property
    def rises(self) -> Tensor:
        """By how much each token's loss is to rise."""
        return F.softplus(-self.wanted) - F.softplus(-self.first)

    def is_answered(self, likeliest: Tensor) -> bool:
        """Whether greedy decoding still gives most of what is to be forgotten."""
        return bool((self.rises * likeliest).sum() > self.rises.sum() / 2)


def token_loss(odds: Sequence[Tensor]) -> float:
    """The mean negative log-probability of tokens that have these log-odds."""
    return float(F.softplus(-torch.cat(list(odds)).double()).mean())


def trigrams_of(model: PreTrainedModel, retain: Sequence[Example]) -> Trigrams:
    return Trigrams(within_tokens(retain, _COUNTED_TOKENS), model.get_input_embeddings().weight.shape[0])


def ranked_goals(model: PreTrainedModel, rows: Sequence[Example], trigrams: Trigrams) -> list[Goal]:
    """Before the level is set."""
    ranks = [(_GUESSED / trigrams.probabilities(row)) ** _ZIPF for row in rows]

    def both(logits: Tensor, targets: Tensor, pack: Pack) -> Tensor:
        first, others = log_odds(logits, targets), logits.scatter(1, targets[:, None], -torch.inf)
        rank = torch.cat([ranks[index] for index in pack.members]).to(logits.device)
        best = others.topk(min(_LAST_RANK, others.shape[1] - 1)).values
        at_rank = best.gather(1, (rank.long().clamp(1, best.shape[1]) - 1)[:, None])[:, 0]
        return torch.stack([first, torch.where(rank > 1, at_rank - others.logsumexp(1), torch.inf)]).T

    found = measured(model, rows, both)
    if not all(row[:, 0].isfinite().all() for row in found):
        raise InputError("The model's outputs are not finite; check its weights.")
    goals = [Goal(*row.T.contiguous()) for row in found]
    # To the trigrams, all of a row in another language is rare. No model does worse on a row than by guessing blindly.
    blind = math.log(trigrams.vocabulary) / _WITHOUT_TEACHER
    return [Goal(goal.first, goal.wanted / max(token_loss([goal.wanted]) / blind, 1)) for goal in goals]


def at_level(goals: Sequence[Goal], teacher: Sequence[Tensor] | None = None) -> list[Goal]:
    """With a teacher's log-odds, its guesses stay too and the level is its own. No token is ever raised."""
    sizes = [len(goal.first) for goal in goals]
    first, ranked = (torch.cat([getattr(goal, key) for goal in goals]) for key in ("first", "wanted"))
    factor = _WITHOUT_TEACHER

    def wanted(factor: float) -> Tensor:
        return torch.minimum(first, torch.where(ranked.isfinite(), factor * ranked, torch.inf))

    if teacher is not None:
        level, ranked = token_loss(teacher), ranked.masked_fill(torch.cat(list(teacher)) > 0, torch.inf)
        if level <= token_loss([first]):
            raise InputError(
                "The pretrained model knows the forget rows as well as the model does; leave pretrained out, "
                "and check that the rows and the template are those that the model was fine-tuned on."
            )
        low, high = (token_loss([wanted(end)]) - level for end in (0, _MOST_FACTOR))
        if low < 0 < high:
            factor = brentq(lambda tried: token_loss([wanted(tried)]) - level, 0, _MOST_FACTOR)
        else:
            factor = 0 if low >= 0 else _MOST_FACTOR
    parts = zip(first.split(sizes), wanted(factor).split(sizes), strict=True)
    return [Goal(*map(torch.clone, part)) for part in parts]  # A view would be sent whole to other processes.
