"""The `GeometricUnlearning` trainer: any of our objectives under any geometry."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from geounlearn.compat import tokenizer_argument
from geounlearn.errors import InputError
from geounlearn.trainer_ext.batches import all_examples, collate, examples_of, original
from geounlearn.trainer_ext.geometric import GeometricTrainer
from geounlearn.trainer_ext.objectives.terms import Batch, Objective
from geounlearn.trainer_ext.reference import Reference
from geounlearn.trainer_ext.settings import Method


def trainer_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Remove `Trainer`'s own keywords from `given`, and return them as this transformers names them."""
    tokenizer = given.pop("processing_class", None) or given.get("tokenizer")
    given.pop("tokenizer", None)
    names = [name for name in inspect.signature(Trainer.__init__).parameters if name in given]
    return {name: given.pop(name) for name in names} | tokenizer_argument(tokenizer)


class GeometricUnlearning(GeometricTrainer):
    """Minimises gamma · objective(forget rows) + alpha · retain loss(retain rows) under a geometry.

    It takes `Trainer`'s keywords and those of `Method`. Items of the data set are
    `{"forget": row, "retain": row}`, each row with `input_ids` and `labels`.
    """

    def __init__(self, model: PreTrainedModel, args: TrainingArguments, **keywords: Any) -> None:
        own = trainer_keywords(keywords)
        self.method = Method.of(**keywords)
        super().__init__(
            model=model, args=args, **own | {"data_collator": own.get("data_collator") or collate}
        )
        self.use_geometry(self.method.geometry, self.method.stopping, self.method.needs_retain_rows)
        needs_alternates = self.method.loss.forget.needs_alternates and self.train_dataset is not None
        if needs_alternates and "alternate" not in self.first_item()["forget"]:
            raise InputError(
                f"objective={self.method.loss.objective} needs an answer to prefer for each forget row; give the "
                "rows an `alternate` column, or in the harness use data/datasets@data.forget=TOFU_QA_forget_idk."
            )
        self.reference = Reference()
        self._losses: dict[str, Tensor] = {}

    def begin(self) -> None:
        super().begin()
        loss = self.method.loss
        if loss.forget.reference == "model" or (
            self.method.uses_retain_batches and loss.retain.reference == "model"
        ):
            self.reference.keep_copy(self.model)
        elif loss.forget.reference == "forget_rows":
            self.reference.remember(self.model, all_examples(self.train_dataset, "forget"))

    def _backward(
        self,
        objective: Objective,
        parameters: Mapping[str, float],
        part: Mapping[str, Any],
        weight: float,
        inputs: Sequence[nn.Parameter] | None = None,
    ) -> Tensor:
        """Add `weight` times the objective's gradient to `.grad`, and return the objective's value."""
        rows = examples_of(original(part))
        alternates = examples_of(part["alternate"]) if objective.needs_alternates else rows
        if len(alternates) != len(rows):
            raise InputError("A forget row or its alternate has no labelled token; check the maximum length.")
        count = objective.count(rows, **parameters)
        value = torch.zeros((), device=self.model.device)
        for some, their_alternates in zip(
            self.micro_batches(rows), self.micro_batches(alternates), strict=True
        ):
            terms = objective.terms(Batch(self.model, self.reference, some, their_alternates), **parameters)
            if len(terms):
                share = terms.sum() / count
                (weight * share).backward(inputs=inputs)
                value = value + share.detach().to(value.device)
        return value

    def _retain_backward(self, part: Mapping[str, Any]) -> Tensor:
        """At alpha 0 the retain gradient is a constraint only, and is taken for the projected tensors alone."""
        loss, projected = self.method.loss, self.geometry.parameters
        value = self._backward(loss.retain, {}, part, loss.alpha or 1, None if loss.alpha else projected)
        self.geometry.add_retain_gradient([parameter.grad for parameter in projected], 1 / (loss.alpha or 1))
        if not loss.alpha:
            self.model.zero_grad()
        return value

    def differentiate(self, inputs: dict[str, Any]) -> tuple[Tensor, float]:
        loss = self.method.loss
        self._losses = {}
        if self.method.uses_retain_batches:
            self._losses["retain_loss"] = self._retain_backward(inputs["retain"])
        self._losses["forget_loss"] = self._backward(
            loss.forget, loss.parameters, inputs["forget"], loss.gamma
        )
        total = loss.gamma * self._losses["forget_loss"] + loss.alpha * self._losses.get("retain_loss", 0)
        return total, loss.alpha

    def step_logs(self) -> dict[str, Tensor]:
        return self._losses | super().step_logs()
