"""The `GeometricUnlearning` trainer: any of our objectives under any geometry."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from geounlearn.compat import tokenizer_argument
from geounlearn.distributed.backend import Shard
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.errors import InputError
from geounlearn.prompts import Example
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate, examples_of, original
from geounlearn.trainer_ext.geometric import GeometricTrainer
from geounlearn.trainer_ext.method import Method
from geounlearn.trainer_ext.objectives.terms import Batch, Objective
from geounlearn.trainer_ext.reference import Reference
from geounlearn.training.loop import training_arguments
from geounlearn.training.memory import Job
from geounlearn.training.settings import Schedule


def trainer_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Remove `Trainer`'s own keywords from `given`, and return them as this transformers names them."""
    tokenizer = given.pop("processing_class", None) or given.get("tokenizer")
    given.pop("tokenizer", None)
    names = [name for name in inspect.signature(Trainer.__init__).parameters if name in given]
    return {name: given.pop(name) for name in names} | tokenizer_argument(tokenizer)


class GeometricUnlearning(GeometricTrainer):
    """Minimises gamma · objective(forget rows) + alpha · retain loss(retain rows) under a geometry.

    It takes `Trainer`'s keywords and those of `Method` and `ParallelConfig`. Items of the data set are
    `{"forget": row, "retain": row}`, each row with `input_ids` and `labels`. `learning_rate=None` in `args`
    stands for the geometry's own.
    """

    def __init__(self, model: PreTrainedModel, args: TrainingArguments, **keywords: Any) -> None:
        own = trainer_keywords(keywords)
        own["data_collator"] = own.get("data_collator") or collate
        parallel_config, self.method = ParallelConfig.take(keywords), Method.of(**keywords)
        super().__init__(model=model, args=args, parallel_config=parallel_config, **own)
        self.reference = Reference()
        self.use_geometry(self.method.geometry, self.method.stopping, self.method.needs_retain_rows)
        if self.method.loss.momentum is not None:
            self.args.adam_beta1 = float(self.method.loss.momentum)
        needs_alternates = self.method.loss.forget.needs_alternates and self.train_dataset is not None
        if needs_alternates and "alternate" not in self.first_item()["forget"]:
            raise InputError(
                f"objective={self.method.loss.objective} needs an answer to prefer for each forget row; give the "
                "rows an `alternate` column, or in the harness use data/datasets@data.forget=TOFU_QA_forget_idk."
            )
        self._losses: dict[str, Tensor] = {}

    def settings(self) -> dict[str, Any]:
        return self.method.flat()

    @property
    def _copies_model(self) -> bool:
        loss = self.method.loss
        return "model" in (loss.forget.reference, self.method.uses_retain_batches and loss.retain.reference)

    def job(self) -> Job:
        job = super().job()
        copied = job.shape.parameters if self.launch.is_sharded else job.trained
        return replace(
            job,
            rows=job.rows * (1 + self.method.loss.forget.needs_alternates),
            reference=self._copies_model * copied * job.weight_size,
            accumulates=job.accumulates or self.method.uses_retain_batches,
        )

    def begin(self) -> None:
        super().begin()
        if self._copies_model:
            self.reference.keep_copy(self.model, sharing=not self.launch.is_sharded)
        elif self.method.loss.forget.reference == "forget_rows":
            self.reference.remember(self.model, self.trained_examples(), self.processes)
        if self.method.loss.forget.reference == "retain_tokens" and "retain" in self.first_item():
            self.reference.count_tokens(self.examples("retain"))

    def _backward(
        self,
        objective: Objective,
        parameters: Mapping[str, Any],
        part: Mapping[str, Any],
        weight: float,
        only: Sequence[Shard] | None = None,
    ) -> Tensor:
        """Add `weight` times the objective's gradient to the backend's, and return the objective's value."""
        rows = examples_of(original(part))
        alternates = examples_of(part["alternate"]) if objective.needs_alternates else rows
        if len(alternates) != len(rows):
            raise InputError("A forget row or its alternate has no labelled token; check the maximum length.")
        count = objective.count(rows, **parameters)
        batches = zip(self.micro_batches(rows), self.micro_batches(alternates), strict=True)
        with_terms = [batch for batch in batches if objective.count(batch[0], **parameters)]
        value = torch.zeros((), device=self.args.device)
        for batch, counts in self.local_micro_batches(with_terms):
            terms = objective.terms(Batch(self.backend.runner, self.reference, *batch), **parameters)
            if terms.numel() != (counted := objective.count(batch[0], **parameters)):
                raise InputError(
                    f"The objective gave {terms.numel()} terms where its count is {counted}; return one for each "
                    "labelled token, with no mean taken, or one for each row with count=geounlearn.whole_rows."
                )
            share = counts * terms.sum() / count
            self.backend.backward(weight * self.processes.count * share, only)
            value = value + share.detach().to(value.device)
        return self.processes.sum(value)

    def _retain_backward(self, part: Mapping[str, Any]) -> Tensor:
        """At alpha 0 the retain gradient is a constraint only, and is taken for the projected tensors alone."""
        loss = self.method.loss
        value = self._backward(
            loss.retain, {}, part, loss.alpha or 1, None if loss.alpha else self.geometry.shards
        )
        if self.geometry.reads_retain_gradient:
            self.give_retain_gradient(1 / (loss.alpha or 1))
        if not loss.alpha:
            self.backend.clear()
        return value

    def differentiate(self, inputs: dict[str, Any]) -> tuple[Tensor, float]:
        loss = self.method.loss
        self._losses = {}
        parts = ("forget", "retain") if self.method.uses_retain_batches else ("forget",)
        inputs = self.geometry.begin_step({part: inputs[part] for part in parts})
        if "retain" in inputs:
            self._losses["retain_loss"] = self._retain_backward(inputs["retain"])
        self._losses["forget_loss"] = self._backward(
            loss.forget, loss.parameters, inputs["forget"], loss.gamma
        )
        self.backend.average(self.backend.shards.values())
        total = loss.gamma * self._losses["forget_loss"] + loss.alpha * self._losses.get("retain_loss", 0)
        return total, loss.alpha

    def step_logs(self) -> dict[str, Tensor]:
        return self._losses | super().step_logs()


def unlearner(
    model: PreTrainedModel,
    examples: Sequence[Sequence[Example]],
    schedule: Schedule,
    out: Path,
    bf16: bool,
    **keys: Any,
) -> GeometricUnlearning:
    """The trainer of our own commands, at a constant learning rate. `examples` are the forget, retain and alternate rows."""
    args = training_arguments(schedule, out, bf16, lr_scheduler_type="constant")
    trainer = GeometricUnlearning(model, args, train_dataset=ForgetRetainRows(*examples), **keys)
    if schedule.batch_size is None and schedule.micro_batch_size is None:
        trainer.fill_micro_batches()
    return trainer
