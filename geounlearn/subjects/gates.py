"""Linear functions of a layer's inputs that tell the marked tokens from all others.

`inputs` are [tokens, width]. `labels` are [groups, tokens]: how many times a token counts in a group, and else 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from geounlearn.forward.kernels import fast_linear

DAMPING = 0.4
"""The ridge, relative to the mean eigenvalue of the inputs' second moment."""
FEW = 4
NEAREST = 64
"""In the reading layers these are the names of the subject's closest peers."""
SHUT = 0.5
"""A gate is to be 1 on its group, and at most minus this on every other token."""
SPREAD_COST = 50.0
"""The cost of a gate's variance over all tokens, against that of one token's squared miss."""
RIDGE = 2.0
_NEWTON_STEPS = 12


def _capped(inputs: Tensor) -> Tensor:
    """A first token's activations can be a hundred times the others'."""
    norms = inputs.norm(dim=1, keepdim=True)
    return inputs * (3 * norms.median() / norms.clamp(min=1e-12)).clamp(max=1)


def _moment(rows: Tensor, ridge: float = 0) -> Tensor:
    """rowsᵀ·rows, with a ridge relative to its mean eigenvalue."""
    with fast_linear(rows):
        found = F.linear(columns := rows.T.contiguous(), columns)
    found.diagonal().add_(ridge * found.diagonal().mean() + 1e-12)
    return found


def _solved(matrix: Tensor, rows: Tensor) -> Tensor:
    return torch.cholesky_solve(rows.T, torch.linalg.cholesky(matrix)).T


def discriminants(inputs: Tensor, labels: Tensor) -> Tensor:
    """[groups, width] Fisher's discriminant of each group against the rows that are in none.

    Its mean on a group of n rows is n / (n + FEW), since the mean of a few rows is partly chance. The NEAREST other
    rows, those that it would take most for marked ones, count ten times more.
    """
    counts, others = labels.sum(1, keepdim=True), _capped(inputs) * (labels.sum(0) == 0)[:, None]
    means, spread = labels @ inputs / counts, _moment(others, DAMPING)

    def scaled(found: Tensor) -> Tensor:
        return found * counts / (counts + FEW) / (found * means).sum(1, keepdim=True).clamp(min=1e-30)

    responses = (others @ scaled(_solved(spread, means)).T).abs().amax(1)
    near = others[responses.topk(min(NEAREST, len(others))).indices]
    return scaled(_solved(spread + 10 * _moment(near), means))


def gates(inputs: Tensor, labels: Tensor) -> Tensor:
    """[groups, width] For each group, the w that minimises

        Σ_group label·(w·x − 1)² + Σ_unmarked max(0, w·x + SHUT)² + SPREAD_COST·wᵀ(Cov + ridge)w.

    An unmarked token counts only while it is near the threshold, so the hardest ones shape the gate. Newton's method
    solves by least squares on those, and then finds them anew.
    """
    others = inputs[labels.sum(0) == 0]
    cost = SPREAD_COST / len(others) * _moment(others - others.mean(0), RIDGE)
    everything = _moment(others), others.sum(0)

    def gate(own: Tensor, counts: Tensor) -> Tensor:
        fixed, wanted = cost + own.T * counts @ own, counts @ own
        near, (square, total) = torch.ones_like(others[:, 0], dtype=torch.bool), everything
        for _ in range(_NEWTON_STEPS):
            found = _solved(fixed + square, (wanted - SHUT * total)[None])[0]
            before, near = near, others @ found > -SHUT
            if torch.equal(before, near):
                break
            square, total = _moment(rows := others[near]), rows.sum(0)
        return found

    return torch.stack([gate(inputs[group > 0], group[group > 0]) for group in labels])
