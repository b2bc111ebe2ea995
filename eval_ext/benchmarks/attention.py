"""Decoding with grouped-query attention, without a copy of the cache for each query head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel


class _Folded(TorchFunctionMode):
    """The query heads that share a key head become positions of one head. Each row has one new token."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        query, key = args[:2]
        folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        return func(folded, *args[1:], **kwargs or {}).reshape(*query.shape[:3], -1)


@contextmanager
def sharing_key_heads(model: PreTrainedModel) -> Iterator[None]:
    """For steps of one token. transformers 4 repeats all keys and values in every layer at every step."""
    grouped = [module for module in model.modules() if getattr(module, "num_key_value_groups", 1) > 1]
    with ExitStack() as stack:
        if grouped and model.config._attn_implementation == "sdpa":
            for module in grouped:
                stack.callback(setattr, module, "num_key_value_groups", module.num_key_value_groups)
                module.num_key_value_groups = 1
            stack.enter_context(_Folded())
        yield
