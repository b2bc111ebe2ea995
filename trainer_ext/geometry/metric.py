"""The optimiser's diagonal metric: its step is about -lr·H·g, with H = 1/(sqrt(v) + eps)."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from geounlearn.errors import InputError


class Metric:
    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Adam | AdamW | SGD):
            raise InputError(
                f"This geometry cannot read the metric of {type(optimizer).__module__}.{type(optimizer).__name__}; "
                "set optim=adamw_torch_fused, or use geometry=activation."
            )
        self._optimizer = optimizer
        self._groups = {p: group for group in optimizer.param_groups for p in group["params"]}

    def diagonal(self, parameter: nn.Parameter, part: slice) -> Tensor:
        """H for a slice of the flattened parameter: 1 for SGD, and before Adam's first step."""
        state, group = self._optimizer.state.get(parameter), self._groups[parameter]
        if not state or "exp_avg_sq" not in state:
            return parameter.new_ones(())
        v = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"].view(-1)[part]
        correction = 1 - group["betas"][1] ** state["step"].to(torch.float64)
        return (v / correction).sqrt_().add_(group["eps"]).reciprocal_()
