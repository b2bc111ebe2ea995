"""The optimiser's diagonal metric: its step is about -lr·H·g, with H = 1/(sqrt(v) + eps)."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from geounlearn.errors import InputError


def _is_bitsandbytes_adam(optimizer: Any) -> bool:
    """With 32-bit state, paged or not: `state2` is v."""
    return getattr(optimizer, "optimizer_name", None) == "adam" and optimizer.args.optim_bits == 32


class OptimizerMetric:
    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Adam | AdamW | SGD) and not _is_bitsandbytes_adam(optimizer):
            raise InputError(
                f"This geometry cannot read the metric of {type(optimizer).__module__}.{type(optimizer).__name__}; "
                "set optim=adamw_torch_fused or optim=paged_adamw_32bit, or use geometry=activation."
            )
        self._optimizer = optimizer

    @cached_property
    def _groups(self) -> dict[Tensor, dict[str, Any]]:
        return {p: group for group in self._optimizer.param_groups for p in group["params"]}

    def inverse(self, parameter: nn.Parameter, part: slice) -> Tensor:
        """H⁻¹ for a slice of the flattened parameter: 1 for SGD, and before Adam's first step."""
        state, group = self._optimizer.state.get(parameter, {}), self._groups[parameter]
        v = next((state[key] for key in ("max_exp_avg_sq", "exp_avg_sq", "state2") if key in state), None)
        if v is None:
            return parameter.new_ones(())
        correction = 1 - group["betas"][1] ** torch.as_tensor(state["step"], dtype=torch.float64)
        v = v.view(-1)[part].to(parameter.device)  # To torch, bitsandbytes' paged state is on the CPU.
        return torch.addcdiv(v.new_full((), group["eps"]), v.sqrt(), correction.sqrt().to(v))
