"""A change of low rank to a few layers, which acts where the model reads or recalls the subject's name.

A layer's change is dW = V·F. Each row of F gives about 1 at one token of the name, or before one word of it. In an MLP
it picks a neuron that was rewired to fire there and is shut at any other token, so V can be as long as it needs to be.
A layer that has no neurons of its own gets a linear discriminant, which is only near 0 elsewhere.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from geounlearn.subjects.gates import discriminants, gates
from geounlearn.subjects.neurons import Rounding, Site, matrix, rewire, spare
from geounlearn.subjects.recording import Recording

READING = (0.11, 0.21)
RECALLING = (0.88, 0.98)
"""The depths of the blocks that change, as shares of all."""


class Edit:
    """Of some blocks, for one set of marked inputs, each with its group. Making one rewires the model's neurons.

    V is in units of the layer's usual output.
    """

    def __init__(
        self, recording: Recording, sites: Sequence[Site], marked: Mapping[int, Hashable], rounded: Rounding
    ) -> None:
        self.recording, self.rounded = recording, rounded
        self.groups = {group: index for index, group in enumerate(dict.fromkeys(marked.values()))}
        self.sites = list(sites) if marked else []
        self.neurons = {
            site: spare(site, self._inputs(site.inputs[0]), self._inputs(site.output), len(self.groups))
            for site in self.sites
            if site.inputs
        }
        self.counts, self.factors = Counter[tuple[int, int]](), dict[nn.Module, tuple[Tensor, Tensor]]()
        self.aim(marked)

    def _inputs(self, layer: nn.Module) -> Tensor:
        weight = matrix(layer)
        return self.recording.inputs(layer).to(
            weight.device, torch.promote_types(weight.dtype, torch.float32)
        )

    def _filters(self, site: Site) -> Tensor:
        inputs = self._inputs(site.recorded[-1])
        labels = torch.zeros(len(self.groups), len(inputs))
        labels[tuple(zip(*self.counts, strict=True))] = torch.tensor([*self.counts.values()]).to(labels)
        labels = labels.to(inputs)
        if not site.inputs:
            return discriminants(inputs, labels)
        means = labels @ inputs / labels.sum(1, keepdim=True)
        return rewire(site, self.neurons[site], gates(inputs, labels), means, self.rounded)

    def aim(self, marked: Mapping[int, Hashable], times: int = 1) -> None:
        """Fit F anew, with these inputs counted so many `times` more. V stays, and so there is no new group."""
        new = {(self.groups[group], at): times for at, group in marked.items() if group in self.groups}
        self.counts.update(new)
        for site in self.sites if new else ():
            layer, found = site.output, self._filters(site)
            outputs = len(matrix(layer))
            zeros = found.new_zeros(outputs, len(found)).requires_grad_()
            values = self.factors[layer][0] if layer in self.factors else zeros
            self.factors[layer] = values, self.recording.output_norm(layer) / outputs**0.5 * found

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
    def merge(self) -> None:
        for layer, (values, filters) in self.factors.items():
            matrix(layer).copy_(self.rounded(layer.get_parameter("weight"), matrix(layer) + values @ filters))
