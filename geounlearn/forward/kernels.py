"""Faster linear layers and attention on a CPU, and the choice of attention on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

# Below this, setting up a kernel for a new shape costs more than it saves.
_SMALLEST_WEIGHT = 2**16
# Beyond this, the scores that plain attention keeps for the backward pass take too much memory.
_LONGEST_PLAIN_ATTENTION = 1024


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs·weightᵀ + bias"""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed, rows = ctx.saved_tensors, ctx.needs_input_grad, gradient.flatten(0, -2)
        product = (
            F.linear if torch.is_grad_enabled() else _product
        )  # Only the former has a second derivative.
        return (
            product(gradient, weight.T) if needed[0] else None,
            product(rows.T, inputs.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """As three products, like transformers' `eager`. The fused kernel takes 2.7 times as long in bfloat16."""
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    return scores.add_(mask).softmax(-1).to(value.dtype) @ value


def _is_packed_attention(args: tuple, kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attn_mask")
    return (
        len(args) == 3
        and args[2].dtype == torch.bfloat16
        and args[0].shape[:-2] == args[1].shape[:-2]
        and mask is not None
        and mask.is_floating_point()
        and mask.shape[-1] <= _LONGEST_PLAIN_ATTENTION
        and not kwargs.get("dropout_p")
    )


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and kwargs and _is_packed_attention(args, kwargs):
            return _attention(args[0], args[1], args[2], kwargs["attn_mask"], kwargs.get("scale"))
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
                return (_Differentiable.apply if torch.is_grad_enabled() else _product)(inputs, weight, bias)
        return func(*args, **kwargs or {})


def _is_tiny(operand: PreTrainedModel | Tensor) -> bool:
    """Such a model has nothing to gain, and looking at each of its calls would take a quarter of its time."""
    return not isinstance(operand, Tensor) and all(
        weight.numel() < _SMALLEST_WEIGHT and weight.dtype == torch.float32 for weight in operand.parameters()
    )


def fast_linear(operand: PreTrainedModel | Tensor) -> AbstractContextManager:
    """Run float32 linear layers through oneDNN, as `torch.compile` does.

    PyTorch's default is MKL, which leaves half the speed of an AMD processor with AVX-512 unused.
    Not for checkpointed layers, which are computed again outside this context.
    `torch.backends.mkldnn.enabled = False` turns it off.
    """
    onednn = torch.backends.mkldnn
    usable = onednn.is_available() and onednn.enabled and torch.backends.cpu.get_cpu_capability() == "AVX512"
    gains = usable and operand.device.type == "cpu" and not _is_tiny(operand)
    return _OneDnnLinear() if gains else nullcontext()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """PyTorch may prefer it on Hopper. It builds a plan for each new shape, and every decoded token brings one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
