"""What a piece of PyTorch code costs: counted on the meta device, or timed on a real one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_CAUSAL = (aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_backward)
_ATTENTION = (_CAUSAL[0], aten._scaled_dot_product_efficient_attention)
_ATTENTION_BACKWARD = (_CAUSAL[1], aten._scaled_dot_product_efficient_attention_backward)
_CUBIC = {aten.linalg_cholesky_ex: 1 / 3, aten.cholesky_inverse: 2 / 3}
_ALLOCATING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_FILLING = (aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like)
_OVERWRITING = (aten.copy_, aten.zero_, aten.fill_)


@dataclass(frozen=True)
class Machine:
    """FLOP/s by the bytes of an element, and bytes/s."""

    rates: dict[int, float]
    bandwidth: float


H100 = Machine({2: 800e12, 4: 50e12, 8: 50e12}, 3e12)


class _FusedAttention(TorchFunctionMode):
    """The kernels that a GPU takes: flash without a mask, else the memory-efficient one."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        if (mask := kwargs.get("attn_mask")) is None:
            return aten._scaled_dot_product_flash_attention(*args, is_causal=True)[0]
        return aten._scaled_dot_product_efficient_attention(*args, mask, torch.is_grad_enabled())[0]


def _flops(kind: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> float:
    """Attention has a formula of its own, since that of torch 2.11 refuses grouped queries."""
    if kind in _ATTENTION + _ATTENTION_BACKWARD:
        is_backward = kind in _ATTENTION_BACKWARD
        query, key, value = args[is_backward:][:3]
        # Backward, the scores are made again, and each of the two products has two gradients.
        by_key, by_value = (3, 2) if is_backward else (1, 1)
        scores = query.shape[:-1].numel() * key.shape[-2] / (1 + (kind in _CAUSAL))
        return 2 * scores * (by_key * key.shape[-1] + by_value * value.shape[-1])
    if kind in flop_registry:
        return flop_registry[kind](*args[: 2 if kind is aten.mm else None], **kwargs, out_val=result)
    return _CUBIC[kind] * len(args[0]) ** 3 if kind in _CUBIC else 0


def _bytes(kind: Any, tensors: list[Tensor]) -> int:
    """`tensors` are the inputs and then the outputs. Some operations do not read their first input, or only a part."""
    if kind in _ALLOCATING:
        return 0
    if kind in (aten.embedding, aten.gather):
        return 2 * tensors[-1].nbytes
    return sum(x.nbytes for x in tensors[kind in _FILLING + _OVERWRITING :])


class _Counter(TorchDispatchMode):
    """Each operation reads its inputs and writes its outputs once, and takes the longer of its two times."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine, self.totals = machine, np.zeros(3)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (aten.item, aten.is_nonzero, aten._local_scalar_dense) and args[0].is_meta:
            # transformers asks whether the positions are those of one sequence. An integer is an error code.
            return args[0].dtype == torch.bool or args[0].is_floating_point()
        if func is aten.any.default and args[0].is_meta and args[0].is_floating_point():
            return torch.tensor(False)  # `activation`'s whitening matrices have nothing above the diagonal.
        if func is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return (
                torch.eye(len(args[0]), dtype=args[0].dtype) + 0.5
            )  # `step` solves for its Gram matrix there.
        result, kind = func(*args, **kwargs or {}), func.overloadpacket
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        if func.is_view or kind is aten._unsafe_view or not tensors:
            return result
        flops, moved = _flops(kind, args, kwargs or {}, result), _bytes(kind, tensors)
        rate = self.machine.rates[tensors[0].element_size()] if flops else 1
        self.totals += flops, moved, max(flops / rate, moved / self.machine.bandwidth)
        return result


def counted(work: Callable[[], object], machine: Machine = H100) -> np.ndarray:
    """[FLOPs, bytes, seconds on the machine]"""
    with _FusedAttention(), _Counter(machine) as counter:
        work()
    return counter.totals


def this_machine(device: torch.device, dtype: torch.dtype) -> Machine:
    """From a large product in each dtype, and a large copy."""
    side, rates = 2048 if device.type == "cpu" else 8192, {}
    for kind in {dtype, torch.float32, torch.float64}:
        matrix = torch.randn(side, side, dtype=kind, device=device)
        rates[kind.itemsize] = 2 * side**3 / timed(partial(F.linear, matrix, matrix))
    source, target = torch.randn(2, 16 * side**2, device=device)
    return Machine(rates, 2 * source.nbytes / timed(partial(target.copy_, source)))


def timed(work: Callable[[], object]) -> float:
    """Seconds, the best of two runs after a first."""

    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min([once() for _ in range(3)][1:])
