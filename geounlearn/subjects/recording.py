"""One pass over the rows that keeps what the edit needs: the likeliest tokens, and the edited layers' inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from geounlearn.forward.kernels import fast_linear
from geounlearn.forward.packing import Pack, Query, packs
from geounlearn.models import evaluating

TOP_TOKENS = 48


@dataclass(frozen=True)
class Predictions:
    """Of one sequence. Row t is what the model predicts after reading token t."""

    tokens: Tensor
    probabilities: Tensor
    """Both [positions, TOP_TOKENS]."""
    following: Tensor
    """[positions] The probability of the sequence's next token."""
    inputs: Tensor
    """[positions] The row of `Recording.inputs` that holds token t."""


class Recording:
    """Everything is kept on the CPU. A prefix that sequences share is kept once."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[nn.Module]) -> None:
        self.model, self.count = model, 0
        self._inputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}
        self._norms: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def _read(self, pack: Pack, read: Tensor) -> Tensor:
        """Record a pack, and return the logits of some of its tokens."""

        def keep(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            self._inputs[layer].append(args[0].flatten(0, -2)[real.to(output.device)].cpu())
            self._norms[layer].append(output.flatten(0, -2)[real.to(output.device)].float().norm(dim=1).cpu())

        real = pack.multiplicity.nonzero()[:, 0]
        self.count += len(real)
        with evaluating(self.model), fast_linear(self.model), ExitStack() as hooks:
            for layer in self._inputs:
                hooks.enter_context(layer.register_forward_hook(keep))
            return replace(pack, read=read).logits(self.model)

    def add_inputs(self, sequences: Sequence[tuple[int, ...]]) -> None:
        for pack in packs(self.model, [Query(ids, ()) for ids in sequences]):
            self._read(pack, pack.read)

    def add(self, sequences: Sequence[tuple[int, ...]]) -> list[Predictions]:
        found: dict[int, Predictions] = {}
        for pack in packs(self.model, [Query(ids, range(len(ids))) for ids in sequences]):
            rows = self.count + (pack.multiplicity > 0).cumsum(0)[pack.read] - 1
            read, at = pack.read.unique(return_inverse=True)
            probabilities = self._read(pack, read).softmax(1)
            top, at = (
                probabilities.topk(min(TOP_TOKENS, probabilities.shape[1] - 1)),
                at.to(probabilities.device),
            )
            members = [sequences[index] for index in pack.members]
            following = torch.tensor([token for ids in members for token in (*ids[1:], 0)], device=at.device)
            columns = top.indices[at], top.values[at], probabilities[at, following], rows
            parts = [column.cpu().split([len(ids) for ids in members]) for column in columns]
            found |= {index: Predictions(*part) for index, *part in zip(pack.members, *parts, strict=True)}
        return [found[index] for index in range(len(sequences))]

    def inputs(self, layer: nn.Module) -> Tensor:
        """[tokens, width]"""
        return torch.cat(self._inputs[layer])

    def output_norm(self, layer: nn.Module) -> float:
        """That of a usual token."""
        return float(torch.cat(self._norms[layer]).median())
