"""Inner products of long vectors, which add up in at least float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from geounlearn.compat import multiplies_into_float32


def factor_dtype(rows: Tensor) -> torch.dtype:
    """On a GPU, rows that were computed in bfloat16 are multiplied in it too."""
    is_half = not rows.is_cpu and rows.dtype == torch.bfloat16 and multiplies_into_float32()
    return rows.dtype if is_half else torch.promote_types(rows.dtype, torch.float32)


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """left·rightᵀ, of matrices in a `factor_dtype`."""
    if left.dtype == torch.bfloat16:
        return torch.mm(left, right.T, out_dtype=torch.float32)
    return F.linear(left, right)
