"""Faster linear layers on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

# Below this, setting up a kernel for a new shape costs more than it saves.
_SMALLEST_WEIGHT = 2**16


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            plain = (
                type(weight) in (Tensor, torch.nn.Parameter) and inputs.dtype == weight.dtype == torch.float32
            )
            if (
                plain
                and not torch.is_autocast_enabled("cpu")
                and weight.numel() >= _SMALLEST_WEIGHT
                and inputs.numel()
            ):
                return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def fast_linear(operand: PreTrainedModel | Tensor) -> AbstractContextManager:
    """Without gradients: run float32 linear layers through oneDNN, as `torch.compile` does.

    PyTorch's default is MKL, which leaves half the speed of an AMD processor with AVX-512 unused.
    """
    usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnnLinear() if usable and operand.device.type == "cpu" else nullcontext()
