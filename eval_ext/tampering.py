"""Copies of a model that an adversary with its weights would make: rounded, or fine-tuned a little."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from geounlearn.models import LINEAR_LAYERS, find_blocks, matrix
from geounlearn.prompts import Example
from geounlearn.training.copies import independent_copy
from geounlearn.training.finetuning import AdamSteps

GROUP = 128


def round_to_nearest(weight: Tensor, bits: int, group: int = GROUP) -> Tensor:
    """[outputs, inputs]. Each run of `group` inputs gets 2^bits even levels from its least to its greatest value."""
    parts = []
    for part in weight.float().split(group, dim=1):
        low, high = part.aminmax(dim=1, keepdim=True)
        spacing = ((high - low) / (2**bits - 1)).clamp(min=torch.finfo(torch.float32).tiny)
        parts.append(((part - low) / spacing).round() * spacing + low)
    return torch.cat(parts, dim=1).to(weight.dtype)


@torch.no_grad()
def quantised(model: PreTrainedModel, bits: int) -> PreTrainedModel:
    """A copy whose blocks' linear weights and experts are rounded. Embeddings, norms and the head stay as they are."""
    attacked = independent_copy(model)
    _, blocks = find_blocks(attacked)
    for layer in blocks.modules():
        if isinstance(layer, LINEAR_LAYERS):
            matrix(layer).copy_(round_to_nearest(matrix(layer), bits))
    for name, stack in blocks.named_parameters():
        for expert in stack if stack.dim() == 3 and "experts" in name else ():
            expert.copy_(round_to_nearest(expert, bits))
    return attacked


def relearned(
    model: PreTrainedModel,
    rows: Sequence[Example],
    lr: float,
    batch_size: int,
    steps: int | None = None,
    seed: int = 0,
    most_parameters: int | None = None,
) -> PreTrainedModel:
    """A copy after AdamW without dropout, by default for one epoch.

    Of a model with more than `most_parameters`, evenly spaced blocks with about that many are trained.
    """
    attacked = independent_copy(model).eval().requires_grad_(True)
    if most_parameters and (size := attacked.num_parameters()) > most_parameters:
        attacked.requires_grad_(False)
        find_blocks(attacked)[1][:: -(-size // most_parameters)].requires_grad_(True)
    generator = torch.Generator().manual_seed(seed)
    batches: list[Tensor] = []
    while len(batches) < (steps or 1):
        batches += torch.randperm(len(rows), generator=generator).split(batch_size)
    adam = AdamSteps(attacked)
    for batch in batches[:steps]:
        adam.step([rows[index] for index in batch.tolist()], lr)
    return attacked
