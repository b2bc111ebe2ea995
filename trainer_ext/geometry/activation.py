"""`activation`: keep each linear layer's change out of the directions that retain tokens use.

With A the second moment of a layer's retain inputs, scaled to mean eigenvalue 1, and P = λ(A + λI)⁻¹,

    W = W0 + B·P,    and the optimiser trains B from 0, on the gradient G·P.

The model keeps its own modules and always holds the merged W: B lives in the optimiser alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.pytorch_utils import Conv1D

from geounlearn.errors import InputError
from geounlearn.kernels import fast_linear
from geounlearn.prompts import Example
from geounlearn.trainer_ext.geometry.base import Geometry, GeometrySettings
from geounlearn.trainer_ext.geometry.moments import second_moments
from geounlearn.trainer_ext.scopes import LINEAR_LAYERS, Parameters, Scope, resolve


def projector(moment: Tensor, damping: float) -> Tensor:
    """P = λ(A + λI)⁻¹ for A scaled to mean eigenvalue 1."""
    a = moment.double() / moment.diagonal().mean().clamp(min=torch.finfo(moment.dtype).tiny)
    shifted = a / damping
    shifted.diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(shifted)
    if not failed:
        return torch.cholesky_inverse(factor)
    # λ is below the rounding error of A, which has made some eigenvalues negative.
    values, vectors = torch.linalg.eigh(a)
    return vectors * (damping / (values.clamp(min=0) + damping)) @ vectors.T


@dataclass(frozen=True)
class _Layer:
    weight: nn.Parameter
    initial: Tensor
    change: nn.Parameter
    """B, in the layout of the weight."""
    projector: Tensor
    scale: Tensor
    """The mean eigenvalue of A before scaling."""
    inputs_first: bool
    """GPT-2's Conv1D stores the transposed weight."""

    def project(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self.projector.dtype)
        with fast_linear(matrix):  # P is symmetric.
            return self.projector @ matrix if self.inputs_first else F.linear(matrix, self.projector)


def _squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack([tensor.norm().to(device) for tensor in tensors]).square().sum()


class Activation(Geometry):
    wants_retain_loss = False
    learning_rate = 2e-4

    @staticmethod
    def trained_scope(settings: GeometrySettings) -> Scope:
        return (settings.project_scope or "linear") if settings.train_scope is None else settings.train_scope

    def scopes(self) -> tuple[Parameters, Parameters]:
        given, scope = self.settings.train_scope, self.settings.project_scope
        key = "project_scope" if given is None else "train_scope"
        trained = resolve(self.model, self.trained_scope(self.settings), key)
        candidates = self.within(trained, scope or "all")
        tied = self.model.get_input_embeddings().weight
        projected = {
            name: parameter
            for name, parameter in candidates.items()
            if name.endswith(".weight")
            and isinstance(self._layer(name), LINEAR_LAYERS)
            and parameter is not tied
        }
        if not projected:
            raise InputError(
                "geometry=activation projects the weights of linear layers, but not a head that is tied to the "
                f"embedding, and the scope {scope or given!r} holds none; use linear, mlp or mlp_out."
            )
        # Only a train_scope given beside a project_scope trains anything unprojected.
        return trained if given is not None and scope is not None else projected, projected

    def _layer(self, weight_name: str) -> nn.Module:
        return self.model.get_submodule(weight_name.removesuffix(".weight"))

    def start(self, optimizer: Optimizer, retain: Callable[[], Sequence[Example]]) -> None:
        modules = {name: self._layer(name) for name in self.projected}
        moments = second_moments(self.model, modules, [example.ids for example in retain()])
        self.layers = []
        while moments:
            moment = moments.pop()
            scale = moment.matrix.diagonal().mean()
            if not scale.isfinite():
                raise InputError(
                    f"The inputs of {moment.layers[0]} are not finite; check the model's weights."
                )
            shared = projector(moment.matrix, self.settings.damping).to(self.compute_dtype).contiguous()
            for name in moment.layers:
                weight = self.projected[name]
                change = nn.Parameter(torch.zeros_like(weight))
                transposed = isinstance(modules[name], Conv1D)
                self.layers.append(_Layer(weight, weight.detach().clone(), change, shared, scale, transposed))
        changes = {layer.weight: layer.change for layer in self.layers}
        for group in optimizer.param_groups:
            group["params"] = [changes.get(parameter, parameter) for parameter in group["params"]]

    @torch.no_grad()
    def project_gradient(self, alpha: float, measure: bool) -> None:
        whole, removed = [], []
        for layer in self.layers:
            gradient = layer.weight.grad
            if gradient is not None:
                projected = layer.project(gradient)
                if measure:
                    whole.append(gradient.norm())
                    removed.append(gradient.sub_(projected).norm())
                gradient.copy_(projected)
            layer.change.grad = gradient  # One tensor, so that clipping the model's gradients clips B's.
        if whole:
            ratio = _squared_norm(removed, self.model.device) / _squared_norm(whole, self.model.device)
            self.logs["gradient_removed"] = ratio.nan_to_num(0).sqrt()

    @torch.no_grad()
    def after_step(self, measure: bool) -> None:
        drifts = []
        for layer in self.layers:
            layer.change.grad = None
            delta = layer.project(layer.change)
            torch.add(layer.initial, delta, out=layer.weight)
            if measure:  # A·P = λ(I - P), so tr(dW·A·dWᵀ) = λ⟨B - dW, dW⟩, and A need not be kept.
                drift = layer.scale * self.settings.damping * ((layer.change - delta) * delta).sum()
                drifts.append(drift.to(self.model.device))
        if measure:
            self.logs["retain_drift"] = torch.stack(drifts).sum()
