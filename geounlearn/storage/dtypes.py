"""The dtypes in which a model's weights were stored, where it holds them in wider ones."""

import math
from collections import Counter

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from geounlearn.storage import source
from geounlearn.storage.files import read_json


def _ending(name: str) -> str:
    """Releases of transformers rename a weight's parents as they load it."""
    return ".".join(name.split(".")[-3:])


def stored_dtypes(model: PreTrainedModel) -> dict[nn.Parameter, torch.dtype]:
    """Of the parameters that are wider than they were stored. A model with adapters has none, as only those are saved."""
    if hasattr(model, "peft_config") or (origin := source.origin_of(model)) is None:
        return {}
    stored, sizes = {}, Counter[torch.dtype]()
    for name, header in source.tensors_in(origin).items():
        if header.dtype is not None:
            stored[_ending(name)] = header.dtype
            sizes[header.dtype] += math.prod(header.shape)
    config = read_json(origin / "config.json")
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), torch.float32)
    usual = max(sizes, key=sizes.__getitem__, default=named)
    dtypes = {weight: stored.get(_ending(name), usual) for name, weight in model.named_parameters()}
    return {weight: dtype for weight, dtype in dtypes.items() if dtype.itemsize < weight.dtype.itemsize}


@torch.no_grad()
def round_as_stored(model: PreTrainedModel, only: nn.Parameter | None = None) -> torch.dtype | None:
    """Give the weights the values that they have in the input's dtype, and return that if it is a narrower one."""
    dtypes = {
        weight: dtype for weight, dtype in stored_dtypes(model).items() if only is None or weight is only
    }
    for weight, dtype in dtypes.items():
        weight.copy_(weight.to(dtype))
    return next(iter(dtypes.values()), None)


def rounded_at_random(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Up or down, so that the mean is `values`. Rounding to the nearest drops any change under half a step."""
    if dtype.itemsize >= values.dtype.itemsize:
        return values.to(dtype)
    step = torch.finfo(dtype).eps * values.abs().clamp(min=torch.finfo(dtype).tiny).log2().floor().exp2()
    noise = torch.rand(values.shape, generator=generator).to(values)
    return ((values / step + noise.clamp(max=1 - 2**-12)).floor() * step).to(dtype)
