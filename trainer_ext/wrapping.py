"""A geometry around another trainer's own loss."""

from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from geounlearn.errors import InputError
from geounlearn.finetuning import WholeStepTrainer
from geounlearn.models import find_blocks
from geounlearn.trainer_ext.batches import split
from geounlearn.trainer_ext.geometric import GeometricTrainer
from geounlearn.trainer_ext.geometry.base import GeometrySettings
from geounlearn.trainer_ext.settings import Stopping


class _Wrapping(GeometricTrainer):
    """Stands before the other trainer in the order of bases, and hands it one micro-batch at a time.

    The retain gradient is that of its `compute_retain_loss`, whose weight in the total loss is read from
    the backward pass. If it calls none, the gradient of the retain rows' token loss is the constraint.
    """

    _retain_weights: list[Tensor] | None = None

    def __init__(self, geometry: GeometrySettings, stopping: Stopping, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.use_geometry(geometry, stopping, needs_retain_rows=geometry.geometry != "none")

    def begin(self) -> None:
        settings = self.geometry.settings
        if (
            self.geometry.reads_retain_gradient
            and settings.project_scope is None
            and settings.train_scope is None
        ):
            self._project_where_the_loss_reaches()
        super().begin()

    def _project_where_the_loss_reaches(self) -> None:
        """A loss on an inner layer, like RMU's, has no gradient in the last blocks: take the last that have."""
        optimised = self.optimised()
        reached = {name: p for name, p in self.geometry.trained.items() if p in optimised}
        if hasattr(super(), "compute_retain_loss"):
            batch = self._prepare_inputs(self.data_collator([self.first_item()]))
            loss = self.compute_retain_loss(self.model, batch["retain"])
            gradients = torch.autograd.grad(loss, list(reached.values()), allow_unused=True)
            reached = {
                name: p for (name, p), g in zip(reached.items(), gradients, strict=True) if g is not None
            }
        if not self.geometry.projected.keys() <= reached.keys():
            prefix, blocks = find_blocks(self.model)
            inside = [
                {n: p for n, p in reached.items() if n.startswith(f"{prefix}.{i}.")}
                for i in range(len(blocks))
            ]
            self.geometry.projected = {
                n: p for block in [*filter(None, inside)][-3:] for n, p in block.items()
            } or reached

    def compute_retain_loss(
        self, model: Any, retain_inputs: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        loss = super().compute_retain_loss(model, retain_inputs, *args, **kwargs)
        if self._retain_weights is not None:
            self._give_retain_gradient(loss)
            loss.register_hook(self._retain_weights.append)
        return loss

    def _give_retain_gradient(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.geometry.parameters, retain_graph=True, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise InputError(
                "The retain loss does not depend on project_scope; name parameters that it reaches."
            )
        self.geometry.add_retain_gradient(gradients, self._share)

    def differentiate(self, inputs: dict[str, Any]) -> tuple[Tensor, float]:
        batches = list(split(inputs, self.micro_batch_size))
        self._share = 1 / len(batches)
        losses, alpha = [], torch.zeros((), device=self.args.device)
        for batch in batches:
            weights: list[Tensor] = []
            self._retain_weights = weights if self.geometry.reads_retain_gradient else None
            losses.append(super(WholeStepTrainer, self).training_step(self.model, batch))
            self._retain_weights = None
            if self.geometry.reads_retain_gradient and not weights:
                rows = {key: batch["retain"][key] for key in ("input_ids", "attention_mask", "labels")}
                self._give_retain_gradient(self.model(**rows).loss)
            alpha = alpha + sum(weights) * self._share
        for parameter in self.model.parameters():
            if parameter.grad is not None and len(batches) > 1:
                parameter.grad.mul_(self._share)
        return torch.stack(losses).mean(), float(alpha)


def with_geometry(base: type, geometry: GeometrySettings, stopping: Stopping, **keywords: Any) -> Trainer:
    """An instance of the trainer `base` under a geometry. `keywords` go to its constructor."""

    def overrides(method: str) -> bool:
        return getattr(base, method, None) is not getattr(Trainer, method)

    name = base.__name__
    if not issubclass(base, Trainer) or overrides("train") or overrides("_inner_training_loop"):
        raise InputError(
            f"{name} has a training loop of its own, where no geometry can act; run it as it is."
        )
    if not overrides("compute_loss") and not overrides("training_step"):
        raise InputError(f"{name} has no unlearning loss; name an unlearning trainer, or an objective.")
    if overrides("training_step") and geometry.geometry == "paper":
        raise InputError(
            f"{name} makes its own gradients in training_step, so paper cannot tell forget from retain; "
            "use geometry=activation or geometry=step."
        )
    return type(f"Geometric{name}", (_Wrapping, base), {})(geometry, stopping, **keywords)
