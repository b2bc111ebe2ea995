"""The layers that change, and the rewiring of an MLP's least needed neurons so that they fire at the subject alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from geounlearn.errors import InputError
from geounlearn.models import LINEAR_LAYERS, find_blocks
from geounlearn.trainer_ext.scopes import mlps, output_weights
from geounlearn.training.lora import adapted_layers

SHARPNESS = 24.0
"""An open gate's pre-activation. A shut one's is under −12, where SiLU and GELU are under 1e-4."""
Rounding = Callable[[nn.Parameter, Tensor], Tensor]
"""(a weight, exact values for it) -> the values that it can store"""


def matrix(layer: nn.Module) -> Tensor:
    """[outputs, inputs] A view of its weight."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


@dataclass(frozen=True)
class Site:
    """Where a block changes."""

    output: nn.Module
    """The MLP's last layer. An expert sees too few tokens, so in a mixture it is the attention's."""
    inputs: tuple[nn.Module, ...] = ()
    """The MLP's first layers, if it has a known form. Stacked, their rows are the gates, then any that they multiply."""

    @property
    def recorded(self) -> tuple[nn.Module, ...]:
        return self.output, *self.inputs[:1]


def _input_layers(mlp: nn.Module, output: nn.Module) -> tuple[nn.Module, ...]:
    layers = {
        name: layer
        for name, layer in mlp.named_children()
        if isinstance(layer, LINEAR_LAYERS) and layer is not output
    }
    for names in (("gate_proj", "up_proj"), ("gate_up_proj",)):
        if set(names) == set(layers):
            return tuple(layers[name] for name in names)
    is_plain = [matrix(layer).T.shape for layer in layers.values()] == [matrix(output).shape]
    return tuple(layers.values()) if is_plain else ()


def _site(block: nn.Module) -> Site:
    layers = {
        layer.weight: (name, layer)
        for name, layer in block.named_modules()
        if isinstance(layer, LINEAR_LAYERS)
    }
    dense = [layers[weight] for weight in output_weights(block) if weight in layers]
    owners = {module: mlp for mlp in mlps(block) for module in mlp.modules()}
    found = [layer for name, layer in dense if "expert" not in name] or [
        layer
        for name, layer in layers.values()
        if layer not in owners and name.endswith(("o_proj", "out_proj"))
    ]
    if not found:
        raise InputError(
            f"Cannot find the output layer of {type(block).__name__}; give forget rows in place of subject=."
        )
    output = found[-1]
    return Site(output, _input_layers(owners[output], output) if output in owners else ())


def sites_at(model: PreTrainedModel, depths: Sequence[float]) -> list[Site]:
    if adapted_layers(model):
        raise InputError(
            "subject= changes the model's own weights; merge its adapters first, or give their folder."
        )
    blocks = find_blocks(model)[1]
    return [_site(blocks[at]) for at in sorted({int(depth * len(blocks)) for depth in depths})]


def spare(site: Site, inputs: Tensor, activations: Tensor, count: int) -> list[int]:
    """The neurons that write least on the recorded tokens.

    Those of earlier requests would be the first. They are told by their gates, which are shut far on the mean input.
    """
    written = activations.square().mean(0) * matrix(site.output).to(activations).square().sum(0)
    is_taken = matrix(site.inputs[0])[: len(written)].to(inputs) @ inputs.mean(0) < -SHARPNESS / 4
    free = written.masked_fill(is_taken, -1).argsort().tolist()[int(is_taken.sum()) :]
    if count > len(free):
        raise InputError(
            f"The names need {count} neurons of an MLP that has {len(free)} left; give fewer subjects or aliases."
        )
    return free[:count]


@torch.no_grad()
def rewire(site: Site, neurons: Sequence[int], gates: Tensor, means: Tensor, rounded: Rounding) -> Tensor:
    """Give each neuron a gate, and have it write nothing yet. `means` are the mean inputs at which the gates open.

    Returns [gates, width] F, such that F·activations is about 1 at an open gate, and 0 at a shut one.
    """
    output = matrix(site.output)
    output[:, list(neurons)], width = 0, output.shape[1]
    parts = [(layer, start) for layer in site.inputs for start in range(0, len(matrix(layer)), width)]
    multiplied = means / means.square().sum(1, keepdim=True) / SHARPNESS
    for (layer, start), rows in zip(parts, (SHARPNESS * gates, multiplied), strict=False):
        at = [start + neuron for neuron in neurons]
        matrix(layer)[at] = rounded(layer.get_parameter("weight"), rows).to(matrix(layer))
        if isinstance(layer.bias, Tensor):
            layer.bias[at] = 0
    picked = torch.nn.functional.one_hot(torch.tensor(neurons), width).to(gates)
    return picked if len(parts) > 1 else picked / SHARPNESS
