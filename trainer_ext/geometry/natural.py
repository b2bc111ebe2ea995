"""`natural`: the steepest step in the metric of the retain rows' curvature, at Polyak's length.

With G a layer's gradient, its factors A and S scaled to mean eigenvalue 1, and c the mean eigenvalue of S ⊗ A before that,

    D = (I + S/(3λ))⁻¹ · G · (I + A/λ)⁻¹ / c,        W ← W − η·D,        η = 0.7 · 2·loss / Σ ⟨G, D⟩

If the loss were one square, η without the 0.7 would take it to 0. So there is no rate, and no optimiser state.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from geounlearn.config import Name
from geounlearn.distributed.backend import Shard
from geounlearn.distributed.launch import Launch
from geounlearn.errors import InputError
from geounlearn.forward.kernels import fast_linear
from geounlearn.forward.packing import pack_tokens
from geounlearn.prompts import Example, within_tokens
from geounlearn.trainer_ext.geometry.base import GEOMETRIES
from geounlearn.trainer_ext.geometry.curvature import stream_factors
from geounlearn.trainer_ext.geometry.linear import OnLinearLayers, module_of
from geounlearn.trainer_ext.geometry.moments import Input, distinct_inputs
from geounlearn.trainer_ext.geometry.owners import Owners
from geounlearn.trainer_ext.geometry.projectors import projector, scale_of, times_transposed
from geounlearn.trainer_ext.goals.schedule import GoalSchedule
from geounlearn.trainer_ext.goals.teacher import teacher_bytes
from geounlearn.trainer_ext.rows import ForgetRetainTrainer
from geounlearn.trainer_ext.scopes import Parameters
from geounlearn.trainer_ext.settings import GeometrySettings
from geounlearn.training.lora import adapted_layers
from geounlearn.training.memory import Job

POLYAK = 0.7
OUTPUT_DAMPING = 3
"""Times that of the inputs."""
KEPT_FOR_GRADIENT = 0.1
"""The share of the change so far at which gradients are taken. Less forgets more deeply, and more keeps more."""


class Natural(OnLinearLayers):
    class Settings(GeometrySettings):
        pretrained: Name | None = None
        """The model from before the fine-tuning on the rows. With it, the run ends nearer to the retrained model."""
        damping: PositiveFloat = 0.01
        """λ, relative to the mean eigenvalue. Smaller protects the retain rows more."""
        rows_per_step: PositiveInt | None = None
        """Forget rows in a step, over all processes; `batch_size` sets it too. By default equal steps of up to 128."""
        covariance_gb: PositiveFloat = 8.0
        """The covariances that are gathered in one pass. It does not change the result."""

    settings: Settings
    objective, retain_loss_type, default_scope = "goal", "hold", "late_mlp_out"
    epochs = 30
    ends_itself = True
    takes_adapters = False
    takes_dropout = False  # It compares passes with each other, which dropout would drown.

    def attach(self, trainer: ForgetRetainTrainer) -> None:
        self.schedule = GoalSchedule(trainer, self, trainer.reference)
        self.callbacks = [self.schedule]

    def begin_step(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.schedule.linearise(inputs, "retain" in inputs)

    def changing_values(self) -> dict[str, Any]:
        return {"is_at_level": self.schedule.is_at_level}

    def resume(self, steps: int, values: dict[str, Any]) -> None:
        self.schedule.is_at_level = values["is_at_level"]

    def scopes(self) -> tuple[Parameters, Parameters]:
        if adapted_layers(self.model):
            raise InputError("geometry=natural trains no adapters; merge them, or use geometry=activation.")
        if self.settings.train_scope is not None and self.settings.project_scope is not None:
            raise InputError("geometry=natural trains only what it projects; give one of the two scopes.")
        return super().scopes()

    @cached_property
    def inputs(self) -> list[Input]:
        """Layers that read the same tensor weigh it differently."""
        shared = distinct_inputs(self.model, self.layers)
        return [
            replace(one, layers=list(names), reader=reader)
            for one in shared
            for reader, names in groupby(one.layers, self.layers.__getitem__)
        ]

    def with_memory(self, job: Job) -> Job:
        """The budget counts A alone, and S comes on top."""
        shapes = [shape for known in self.inputs for shape in (known.shape, known.output_shape)]
        teacher = bool(self.settings.pretrained) * teacher_bytes(job)
        job = replace(job, teacher=teacher, curvature_tokens=pack_tokens(self.model.device))
        return replace(self.with_matrices(job, shapes, 1.1e9 * self.settings.covariance_gb), optimizer_size=0)

    def prepare(self, optimizer: Optimizer, retain: Callable[[], Sequence[Example]], launch: Launch) -> None:
        self.schedule.prepare()  # Before the factors take their memory.
        self.prepare_factors(retain(), launch)

    def prepare_factors(self, retain: Sequence[Example], launch: Launch) -> None:
        self.projectors = Owners(self.inputs, launch.shard_group, self.compute_dtype)
        self._scales: dict[str, float] = {}
        tokens = max(known.tokens for known in self.inputs)
        rows, damping = within_tokens(retain, tokens), self.settings.damping
        for found in stream_factors(
            self.model, self.inputs, rows, self.settings.covariance_gb, launch.processes
        ):
            names, outputs = found.layers, found.outputs.shape[:-1].numel()
            self._scales |= dict.fromkeys(names, scale_of(found.inputs, f"gradients of {names[0]}") / outputs)
            if self.projectors.owns(names[0]):
                self.projectors.hold(names, projector(found.inputs, damping), "/A")
                self.projectors.hold(names, projector(found.outputs, OUTPUT_DAMPING * damping), "/S")

    def _precondition(self, layer: str, gradient: Tensor) -> Tensor:
        """Both inverses are symmetric."""
        held = self.projectors.held
        with fast_linear(gradient):
            return times_transposed(held[f"{layer}/S"], times_transposed(held[f"{layer}/A"], gradient))

    @torch.no_grad()
    def project_gradient(self, alpha: float, measure: bool) -> None:
        """A layer that moves no retain token has no curvature to go by, and stays."""
        slope = torch.zeros((), dtype=torch.float64, device=self.backend.device)
        for shard, direction in self.projectors.map(self.backend.gradient, self._precondition):
            gradient, scale = self.backend.gradient_or_zeros(shard), self._scales[module_of(shard.name)]
            direction = direction.to(shard.weight.dtype) * (1 / scale if scale else 0)
            slope += (gradient * direction).sum().to(slope.device)
            gradient.copy_(direction)
        self.backend.shard_group.sum(slope)
        length = torch.where(slope > 0, POLYAK * 2 * self.loss.to(slope) / slope, 0)
        for _, gradient in self.backend.gradients():
            gradient.mul_(length.to(gradient.device))

    def _weights(self, share: float) -> Iterator[tuple[Shard, Tensor]]:
        for shard in self.shards:
            yield shard, share * shard.weight.detach().view(-1) + self.initial[shard].view(-1)

    def separate_weights(self, measure: bool = False) -> Iterator[tuple[Shard, Tensor]]:
        return self._weights(1.0)

    def rewind(self, share: float = KEPT_FOR_GRADIENT) -> None:
        """Until the step ends, the model computes with only this share of the change."""
        self.backend.assign(self._weights(share))

    def rescale(self, factor: float) -> None:
        """Multiply all that the run has changed."""
        for shard in self.shards:
            shard.weight.data.mul_(factor)
        self.backend.assign(self.separate_weights())


GEOMETRIES["natural"] = Natural
