"""`margin`: push the log-odds of each rare token below a margin, and leave the common tokens alone.

What a row has to give away lies in its rare tokens. Its common ones also make up the retained text, where
lowering them does the damage. A token that the row has already shown, such as the name in its question, can be copied
with no knowledge; lowering it teaches one switch for the whole subject, which relearning soon turns back.
And a late token falls with the earlier ones that it reads, so without a taper a row's first facts would be the last to go.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from geounlearn.packing import Pack
from geounlearn.prompts import Example
from geounlearn.scoring import per_token
from geounlearn.trainer_ext.objectives.terms import Batch


class _LogOdds(torch.autograd.Function):
    """log(p / (1 - p)) of each target, which keeps its gradient where p rounds to 1.

    That gradient is the target's one-hot vector less the softmax of the other logits. Written out, it takes only two
    copies of the logits.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        index = targets[:, None]
        others = logits.scatter(1, index, -math.inf)
        top = others.amax(1, keepdim=True)
        total = others.sub_(top).exp_().sum(1, keepdim=True)
        ctx.save_for_backward(others, total, index)
        return (logits.gather(1, index) - top - total.log())[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        others, total, index = ctx.saved_tensors
        return (others * (-gradient[:, None] / total)).scatter_(1, index, gradient[:, None]), None


def log_odds(logits: Tensor, targets: Tensor, _pack: Pack | None = None) -> Tensor:
    return _LogOdds.apply(logits, targets)


def _weights(row: Example, shares: Mapping[int, float], rarity: float, copied: float, taper: float) -> Tensor:
    """u·exp(-taper·s) scaled to mean 1, so that a row made of common or copied words is forgotten too.

    u = c/(rarity + f), where f is the token's share of the retain tokens, and c is `copied` if the token stands earlier
    in the row and else 1. s is the share of the row's u that comes before the token.
    """
    first = {token: at for at, token in reversed(list(enumerate(row.ids)))}
    pairs = zip(row.labelled, row.targets, strict=True)
    own = [(copied if first[token] < at else 1) / (rarity + shares.get(token, 0.0)) for at, token in pairs]
    u = torch.tensor(own, dtype=torch.float64)
    weights = u * torch.exp(-taper * (u.cumsum(0) - u) / u.sum())
    return weights / weights.mean()


def margin(batch: Batch, beta: float, **weighting: float) -> Tensor:
    """w · softplus(log-odds + β) per token."""
    odds = torch.cat(per_token(batch.model, batch.rows, log_odds))
    weights = torch.cat([_weights(row, batch.reference.token_shares, **weighting) for row in batch.rows])
    return weights.to(odds) * F.softplus(odds + beta)
