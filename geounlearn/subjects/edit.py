"""A change of low rank to the weights with which MLPs read the subject's name, or come to it.

A layer's change is dW = V·F. Each row of F gives about 1 at one token of the name, or before one word of it, and about
0 elsewhere. V is measured by the harm that it does to other tokens, so it falls on the neurons that fire for the
subject and seldom else. It is added to those neurons' own weights.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from geounlearn.models import evaluating, matrix
from geounlearn.storage.dtypes import rounded_at_random
from geounlearn.subjects.factors import costs, discriminants
from geounlearn.subjects.recording import Recording
from geounlearn.subjects.sites import Site

READING = tuple(step / 28 for step in range(8))
RECALLING = tuple(0.74 + step * 0.24 / 7 for step in range(8))
"""The depths of the blocks that change, as shares of all."""
FEW = 4
"""A group of n tokens takes n / (n + FEW) of a step, since the mean of a few is partly chance."""


class Change:
    """Of one site. `values` is V in units of harm: its norm is the noise at other tokens, over the site's usual output."""

    def __init__(self, recording: Recording, site: Site, labels: Tensor, generator: torch.Generator) -> None:
        inputs = site.like_weights(recording.inputs(site.module))
        labels = labels.to(inputs)
        self.layers, self.filters = site.layers, discriminants(inputs, labels)
        counts, harm = labels.sum(1), costs(site, inputs[labels.sum(0) == 0], self.filters, generator)
        self.units = recording.output_norm(site.module) * counts / (counts + FEW) * harm.rsqrt()
        self.values = torch.zeros_like(self.units).requires_grad_()

    def of(self, layer: nn.Module) -> Tensor:
        """[outputs, groups] Its V."""
        sizes, at = [len(matrix(one)) for one in self.layers], self.layers.index(layer)
        return self.units.split(sizes)[at] * self.values.split(sizes)[at]


def _add(change: Change, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + (args[0].to(change.filters) @ change.filters.T @ change.of(layer).T).to(output)


class Edit:
    """Of some blocks, for one set of marked inputs, each with its group."""

    def __init__(
        self,
        recording: Recording,
        sites: Sequence[Site],
        marked: Mapping[int, Hashable],
        generator: torch.Generator,
    ) -> None:
        groups = {group: index for index, group in enumerate(dict.fromkeys(marked.values()))}
        labels = torch.zeros(len(groups), recording.count)
        labels[[groups[group] for group in marked.values()], list(marked)] = 1
        with evaluating(recording.model):
            changes = [Change(recording, site, labels, generator) for site in sites if marked]
        self.parameters = [change.values for change in changes]
        self.changes = {layer: change for change in changes for layer in change.layers}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model computes as if it were merged."""
        with ExitStack() as hooks:
            for layer, change in self.changes.items():
                hooks.enter_context(layer.register_forward_hook(partial(_add, change)))
            yield

    @torch.no_grad()
    def merge(self, dtypes: Mapping[nn.Parameter, torch.dtype], generator: torch.Generator) -> None:
        """A weight is rounded to its entry in `dtypes`, or else to its own dtype."""
        for layer, change in self.changes.items():
            weight, exact = layer.get_parameter("weight"), matrix(layer) + change.of(layer) @ change.filters
            matrix(layer).copy_(rounded_at_random(exact, dtypes.get(weight, weight.dtype), generator))
