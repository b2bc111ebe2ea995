"""The layers that change: those through which a block's MLP reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.models import LINEAR_LAYERS, find_blocks, matrix
from geounlearn.trainer_ext.scopes import mlps, output_weights
from geounlearn.training.lora import adapted_layers


@dataclass(frozen=True)
class Site:
    """Where a block changes."""

    module: nn.Module
    """The MLP if it has a known form, and else its last layer. An expert sees too few tokens, so in a mixture it is
    the attention's last layer."""
    layers: tuple[nn.Module, ...]
    """Those that read the module's input."""

    def like_weights(self, inputs: Tensor) -> Tensor:
        """On the module's device, and in at least float32."""
        weight = matrix(self.layers[0])
        return inputs.to(weight.device, torch.promote_types(weight.dtype, torch.float32))


def _input_layers(mlp: nn.Module, output: nn.Module) -> tuple[nn.Module, ...]:
    layers = {
        name: layer
        for name, layer in mlp.named_children()
        if isinstance(layer, LINEAR_LAYERS) and layer is not output
    }
    is_plain = [matrix(layer).T.shape for layer in layers.values()] == [matrix(output).shape]
    is_gated = set(layers) in ({"gate_proj", "up_proj"}, {"gate_up_proj"})
    return tuple(layers.values()) if is_plain or is_gated else ()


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
    mlp = owners.get(output)
    # Some MLPs, such as Bloom's, also take the residual stream.
    if mlp and len(signature(mlp.forward).parameters) == 1 and (inputs := _input_layers(mlp, output)):
        return Site(mlp, inputs)
    return Site(output, (output,))


def sites_at(model: PreTrainedModel, depths: Sequence[float]) -> list[Site]:
    if adapted_layers(model):
        raise InputError(
            "subject= changes the model's own weights; merge its adapters first, or give their folder."
        )
    blocks = find_blocks(model)[1]
    return [_site(blocks[at]) for at in sorted({int(depth * len(blocks)) for depth in depths})]
