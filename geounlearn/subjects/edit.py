"""A change of low rank to a few layers, along the inputs that tell the subject from all else.

A layer's change is dW = V·F. Each row of F is a linear discriminant of the layer's recorded inputs. It gives about 1
where the model reads one token of the name, or recalls one word of it, and about 0 at any other token. So the layer's
output stays nearly as it was on text that does not concern the subject. What is left adds up as noise does, so many
layers with a small change each do less harm than one with a large change.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from geounlearn.errors import InputError
from geounlearn.forward.kernels import fast_linear
from geounlearn.models import LINEAR_LAYERS, find_blocks
from geounlearn.storage.dtypes import rounded_at_random
from geounlearn.subjects.recording import Recording
from geounlearn.trainer_ext.scopes import mlps, output_weights
from geounlearn.training.lora import adapted_layers

READING = tuple(np.linspace(0.04, 0.28, 8))
RECALLING = tuple(np.linspace(0.74, 0.98, 8))
"""The depths of the blocks that change, as shares of all."""
DAMPING = 0.4
"""The ridge, relative to the mean eigenvalue of the inputs' second moment."""
FEW = 4
NEAREST = 64
"""In the reading layers these are the names of the subject's closest peers."""


def _output_layer(block: nn.Module) -> nn.Module:
    """That of the MLP. An expert sees too few tokens, so in a mixture it is the attention's."""
    layers = {
        layer.weight: (name, layer)
        for name, layer in block.named_modules()
        if isinstance(layer, LINEAR_LAYERS)
    }
    dense = [layers[weight] for weight in output_weights(block) if weight in layers]
    inside = {module for mlp in mlps(block) for module in mlp.modules()}
    found = [layer for name, layer in dense if "expert" not in name] or [
        layer
        for name, layer in layers.values()
        if layer not in inside and name.endswith(("o_proj", "out_proj"))
    ]
    if not found:
        raise InputError(
            f"Cannot find the output layer of {type(block).__name__}; give forget rows in place of subject=."
        )
    return found[-1]


def layers_at(model: PreTrainedModel, depths: Sequence[float]) -> list[nn.Module]:
    if adapted_layers(model):
        raise InputError(
            "subject= changes the model's own weights; merge its adapters first, or give their folder."
        )
    blocks = find_blocks(model)[1]
    return [_output_layer(blocks[at]) for at in sorted({int(depth * len(blocks)) for depth in depths})]


def discriminants(inputs: Tensor, marked: Mapping[int, Hashable], nearest: int = 0) -> Tensor:
    """[groups, width] F: Fisher's discriminant of each group of `marked` rows against the other rows.

    Its mean on a group of n rows is n / (n + FEW), since the mean of a few rows is partly chance. The `nearest` other
    rows, those that it would take most for marked ones, count ten times more.
    """
    groups = {group: index for index, group in enumerate(dict.fromkeys(marked.values()))}
    labels = torch.zeros(len(groups), len(inputs))
    labels[[groups[group] for group in marked.values()], list(marked)] = 1
    labels = labels.to(inputs)
    counts, norms = labels.sum(1, keepdim=True), inputs.norm(dim=1, keepdim=True)
    means = labels @ inputs / counts
    # A first token's activations can be a hundred times the others'.
    others = (
        inputs * (1 - labels.sum(0))[:, None] * (3 * norms.median() / norms.clamp(min=1e-12)).clamp(max=1)
    )
    with fast_linear(others):
        moment = F.linear(columns := others.T.contiguous(), columns)
    moment.diagonal().add_(DAMPING * moment.diagonal().mean() + 1e-12)

    def solved() -> Tensor:
        found = torch.cholesky_solve(means.T, torch.linalg.cholesky(moment)).T
        return found * counts / (counts + FEW) / (found * means).sum(1, keepdim=True).clamp(min=1e-30)

    if nearest:
        near = others[(others @ solved().T).abs().amax(1).topk(min(nearest, len(others))).indices]
        moment += 10 * near.T @ near
    return solved()


class Edit:
    """Of some layers, for one set of marked inputs. V is in units of the layer's usual output."""

    def __init__(
        self,
        recording: Recording,
        layers: Sequence[nn.Module],
        marked: Mapping[int, Hashable],
        nearest: int = 0,
    ) -> None:
        self.factors: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for layer in layers if marked else ():
            weight = layer.get_parameter("weight")
            dtype = torch.promote_types(weight.dtype, torch.float32)
            found = discriminants(recording.inputs(layer).to(weight.device, dtype), marked, nearest)
            outputs = weight.numel() // found.shape[1]
            scale = recording.output_norm(layer) / outputs**0.5
            self.factors[layer] = found.new_zeros(outputs, len(found)).requires_grad_(), scale * found

    @property
    def parameters(self) -> list[Tensor]:
        return [values for values, _ in self.factors.values()]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model computes as if it were merged."""

        def add(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            values, filters = self.factors[layer]
            return output + (args[0].to(filters.dtype) @ filters.T @ values.T).to(output.dtype)

        with ExitStack() as hooks:
            for layer in self.factors:
                hooks.enter_context(layer.register_forward_hook(add))
            yield

    @torch.no_grad()
    def merge(self, dtypes: Mapping[nn.Parameter, torch.dtype], generator: torch.Generator) -> None:
        """A weight is rounded to its entry in `dtypes`, or else to its own dtype."""
        for layer, (values, filters) in self.factors.items():
            change, weight = values @ filters, layer.get_parameter("weight")
            exact = weight + (change.T if isinstance(layer, Conv1D) else change)
            weight.copy_(rounded_at_random(exact, dtypes.get(weight, weight.dtype), generator))
