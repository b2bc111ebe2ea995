"""The model as it was before unlearning, kept only as far as the losses need it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.models import evaluating
from geounlearn.packing import Pack
from geounlearn.prompts import Example
from geounlearn.scoring import per_token


class Reference:
    """The log-probabilities of rows, each computed once, and a frozen copy if one was asked for."""

    def __init__(self) -> None:
        self.model: PreTrainedModel | None = None
        self._known: dict[Example, Tensor] = {}

    def keep_copy(self, model: PreTrainedModel) -> None:
        """The copy shares the parameters that do not train."""
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        self.model = copy.deepcopy(model, frozen).eval()

    def remember(self, model: PreTrainedModel, rows: Sequence[Example]) -> None:
        new = [row for row in dict.fromkeys(rows) if row not in self._known]
        with evaluating(model):
            self._known.update(zip(new, (values.sum() for values in per_token(model, new)), strict=True))

    def row_log_probs(self, rows: Sequence[Example]) -> Tensor:
        if self.model is not None:
            self.remember(self.model, rows)
        elif any(row not in self._known for row in rows):
            raise InputError(
                "A forget row appeared that the data set did not give before training, so its reference "
                "log-probability is unknown; use forget rows that are the same in every epoch."
            )
        return torch.stack([self._known[row] for row in rows])

    @torch.no_grad()
    def logits(self, pack: Pack) -> Tensor:
        return pack.logits(self.model)
