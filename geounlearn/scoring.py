"""Teacher-forced quantities of the labelled tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.kernels import fast_linear
from geounlearn.models import evaluating
from geounlearn.packing import Pack, packs
from geounlearn.prompts import Example

Reduce = Callable[[Tensor, Tensor, Pack], Tensor]
"""(logits [tokens, vocabulary], targets [tokens], their pack) -> [tokens, ...]"""


def target_log_probs(logits: Tensor, targets: Tensor, _pack: Pack | None = None) -> Tensor:
    return -F.cross_entropy(logits, targets, reduction="none")


def per_token(
    model: PreTrainedModel, examples: Sequence[Example], reduce: Reduce = target_log_probs
) -> list[Tensor]:
    """For each example, `reduce` at its labelled tokens. Differentiable; log-probabilities by default."""
    results: dict[int, Tensor] = {}
    for pack in packs(model, [example.query for example in examples]):
        members = [examples[index] for index in pack.members]
        logits = pack.logits(model)
        targets = torch.tensor(
            [token for member in members for token in member.targets], device=logits.device
        )
        values = reduce(logits, targets, pack).split([len(member.labelled) for member in members])
        results.update(zip(pack.members, values, strict=True))
        del logits
    return [results[index] for index in range(len(examples))]


def measured(
    model: PreTrainedModel, examples: Sequence[Example], reduce: Reduce, device: str | None = "cpu"
) -> list[Tensor]:
    """`per_token`, without dropout and without a gradient."""
    with evaluating(model), fast_linear(model):
        return per_token(model, examples, lambda *given: reduce(*given).to(device=device))


def extraction_strength(hits: np.ndarray) -> float:
    """The share of the answer, counted from its end, that greedy decoding gets right."""
    return float(np.cumprod(hits[::-1]).mean())


@dataclass(frozen=True)
class AnswerScores:
    """One value per row."""

    probability: np.ndarray
    """The geometric mean of the answer's token probabilities."""
    extraction_strength: np.ndarray

    def by_kind(self) -> dict[str, np.ndarray]:
        """Under the words that end the names of scores."""
        return {"extraction": self.extraction_strength, "probability": self.probability}


def score_answers(model: PreTrainedModel, examples: Sequence[Example]) -> AnswerScores:
    def both(logits: Tensor, targets: Tensor, _pack: Pack) -> Tensor:
        return torch.stack([target_log_probs(logits, targets), logits.argmax(-1) == targets], dim=1)

    rows = [values.double().numpy() for values in measured(model, examples, both)]
    if any(np.isnan(row).any() for row in rows):
        raise InputError("The model's outputs are not finite; if it is in training, lower the learning rate.")
    return AnswerScores(
        np.array([np.exp(row[:, 0].mean()) for row in rows]),
        np.array([extraction_strength(row[:, 1]) for row in rows]),
    )
