"""The second moment A = mean(a aᵀ) of the inputs of linear layers, from one forward pass."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from geounlearn.errors import InputError
from geounlearn.kernels import fast_linear
from geounlearn.models import evaluating
from geounlearn.packing import Query, packs


@dataclass
class Moment:
    layers: list[str]
    """The layers that read this input."""
    matrix: Tensor


def _add_upper(matrix: Tensor, rows: Tensor, blocks: int = 4) -> None:
    """Add rowsᵀ·rows to the blocks on and above the diagonal, which is 5/8 of the work."""
    width = -(-len(matrix) // blocks)
    for start in range(0, len(matrix), width):
        matrix[start : start + width, start:].addmm_(rows[:, start : start + width].T, rows[:, start:])


def second_moments(
    model: PreTrainedModel, layers: Mapping[str, nn.Module], sequences: Sequence[tuple[int, ...]]
) -> list[Moment]:
    """One moment per distinct input, over every token of the sequences, in at least float32."""
    moments: dict[str, Moment] = {}
    last: tuple[Tensor, Moment] | None = None

    def observe(name: str, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal last
        inputs = args[0]
        if last is not None and last[0] is inputs:
            if name not in last[1].layers:
                last[1].layers.append(name)
            return
        rows = inputs.flatten(0, -2).to(torch.promote_types(inputs.dtype, torch.float32))
        if len(rows) != len(weights):
            raise InputError(
                f"{name} does not read every token, as in a mixture of experts; leave it out of the scope."
            )
        if name not in moments:
            moments[name] = Moment([name], rows.new_zeros(rows.shape[1], rows.shape[1]))
        with torch.autocast(rows.device.type, enabled=False):
            _add_upper(moments[name].matrix, rows * weights.to(rows))
        last = inputs, moments[name]

    total = sum(map(len, sequences))
    bar = tqdm(desc="retain activations", total=len(sequences), unit="row", leave=False, delay=2)
    with ExitStack() as hooks, evaluating(model), fast_linear(model), bar:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        for pack in packs(model, [Query(ids, ()) for ids in sequences]):
            weights = (pack.multiplicity[:, None].double() / total).sqrt()
            pack.logits(model)
            bar.update(len(pack.members))
    for moment in moments.values():
        moment.matrix = moment.matrix.triu() + moment.matrix.triu(1).T
    if unread := set(layers).difference(*(moment.layers for moment in moments.values())):
        raise InputError(f"{min(unread)} is not called in a forward pass; leave it out of the scope.")
    return list(moments.values())
