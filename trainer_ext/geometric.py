"""Calling a geometry at the right moments of `Trainer`'s loop, whatever the loss."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from geounlearn.compat import is_checkpointed, tokenizer_of
from geounlearn.errors import InputError
from geounlearn.finetuning import WholeStepTrainer
from geounlearn.trainer_ext.batches import all_examples
from geounlearn.trainer_ext.geometry.base import GeometrySettings
from geounlearn.trainer_ext.settings import Stopping, geometry_class
from geounlearn.trainer_ext.stopping import StopWhenForgotten


class _Moments(TrainerCallback):
    def __init__(self, trainer: "GeometricTrainer") -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.begin()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.geometry.before_step(self.trainer.measuring)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.geometry.after_step(self.trainer.measuring)


class GeometricTrainer(WholeStepTrainer):
    """Subclasses say how the gradients of a step come about, in `differentiate`."""

    def use_geometry(self, settings: GeometrySettings, stopping: Stopping, needs_retain_rows: bool) -> None:
        self.stopping = stopping
        self.geometry = geometry_class(settings)(self.model, settings, self.args.bf16)
        if self.train_dataset is not None:
            self._check_rows(needs_retain_rows)
        self.add_callback(_Moments(self))

    def first_item(self) -> Any:
        with torch.random.fork_rng(devices=[]):
            return self.train_dataset[0]

    def _check_rows(self, needs_retain_rows: bool) -> None:
        if len(self.train_dataset) == 0:
            raise InputError("The forget set is empty; give at least one row.")
        if "forget" not in self.first_item():
            raise InputError("The data has no forget rows; each item must be {'forget': ..., 'retain': ...}.")
        if needs_retain_rows and "retain" not in self.first_item():
            raise InputError("There are no retain rows; give some, or use geometry=none with alpha=0.")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Only the parameters in scope train. Afterwards each has the `requires_grad` that it had."""
        if resume_from_checkpoint or self.state.global_step:
            raise InputError(
                "A run cannot be resumed, as checkpoints lack the geometry's state; make a new trainer."
            )
        before = {parameter: parameter.requires_grad for parameter in self.model.parameters()}
        self._freeze()
        try:
            return super().train(None, *args, **kwargs)
        finally:
            for parameter, trained in before.items():
                parameter.requires_grad_(trained)

    def _freeze(self) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in self.geometry.trained)

    def optimised(self) -> set[nn.Parameter]:
        return {parameter for group in self.optimizer.param_groups for parameter in group["params"]}

    def begin(self) -> None:
        """The optimiser exists, the model is on its device, and no step has been made."""
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # Without accelerate's wrapper.
        self.geometry.restrict(self.optimised())
        self._freeze()
        if is_checkpointed(self.model) and hasattr(self.model, "_require_grads_hook"):
            self.model.disable_input_require_grads()  # It would carry the backward pass below the trained layers.
        self.geometry.start(optimizer, lambda: all_examples(self.train_dataset, "retain"))
        if self.stopping.stop_at is not None:
            answers = all_examples(self.train_dataset, "forget")
            if (tokenizer := tokenizer_of(self)) is not None:
                answers = [answer.without_ending(tokenizer) for answer in answers]
            self.add_callback(StopWhenForgotten(self, answers, self.stopping))

    @property
    def measuring(self) -> bool:
        """Whether the step under way will be logged. Only then is the geometry's effect measured."""
        step = self.state.global_step + 1
        if self.args.logging_strategy == "steps":
            return step % self.state.logging_steps == 0 or (step == 1 and self.args.logging_first_step)
        return self.args.logging_strategy == "epoch" and self.accelerator.gradient_state.end_of_dataloader

    def differentiate(self, inputs: dict[str, Any]) -> tuple[Tensor, float]:
        """Leave gamma·g_f + alpha·g_r in `.grad`, give g_r to a geometry that reads it, return (loss, alpha)."""
        raise NotImplementedError

    def accumulate_gradients(self, inputs: dict[str, Any]) -> Tensor:
        self.geometry.logs.clear()
        loss, alpha = self.differentiate(inputs)
        self.geometry.project_gradient(alpha, self.measuring)
        return loss

    def step_logs(self) -> dict[str, Tensor]:
        return self.geometry.logs

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update({name: float(value) for name, value in self.step_logs().items()})
        super().log(logs, *args, **kwargs)
