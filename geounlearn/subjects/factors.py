"""What keeps a change dW = V·F from other tokens: F, which picks the marked ones, and the harm of each entry of V.

`inputs` are [tokens, width]. `labels` are [groups, tokens]: 1 where a token is in a group, and else 0.
"""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from geounlearn.forward.kernels import fast_linear
from geounlearn.subjects.sites import Site

DAMPING = 0.05
"""The ridge, relative to the mean eigenvalue of the inputs' second moment."""
NEAREST, NEAR_WEIGHT = 256, 10
"""So many of the tokens that are most like marked ones count so many times more. They are the subject's peers."""
FLOOR = 0.1
"""Of the median cost, added to all. A neuron that is silent on the rows may still fire on other text."""
MISTAKEN = 100
"""A token that F takes for a marked one loses its meaning, which counts this many times more than its square."""
_SAMPLED, _LEAKIEST = 1536, 512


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


def discriminants(inputs: Tensor, labels: Tensor) -> Tensor:
    """[groups, width] Fisher's discriminant of each group against the tokens that are in none. Its mean there is 1."""
    others = _capped(inputs)[labels.sum(0) == 0]
    means, spread = labels @ inputs / labels.sum(1, keepdim=True), _moment(others, DAMPING)

    def solved(moment: Tensor) -> Tensor:
        found = torch.cholesky_solve(means.T, torch.linalg.cholesky(moment)).T
        return found / (found * means).sum(1, keepdim=True).clamp(min=1e-30)

    responses = (others @ solved(spread).T).abs().amax(1)
    near = others[responses.topk(min(NEAREST, len(others))).indices]
    return solved(spread + NEAR_WEIGHT * _moment(near))


def sensitivities(site: Site, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """[tokens, neurons] How far the site's output moves with each output of its layers, squared.

    It is Hutchinson's estimate, with one random direction for each token.
    """
    seen: dict[nn.Module, Tensor] = {}
    weights = {name: one.detach().to(inputs.dtype) for name, one in site.module.named_parameters()}
    with torch.enable_grad(), fast_linear(inputs), ExitStack() as hooks:
        for layer in site.layers:
            hooks.enter_context(layer.register_forward_hook(lambda one, _, out: seen.update({one: out})))
        outputs = functional_call(site.module, weights, (inputs.detach().requires_grad_(),))
        signs = torch.randint(2, outputs.shape, generator=generator).to(outputs) * 2 - 1
        found = torch.autograd.grad(outputs, [seen[layer] for layer in site.layers], signs)
    return torch.cat(found, 1).square()


def costs(site: Site, others: Tensor, filters: Tensor, generator: torch.Generator) -> Tensor:
    """[neurons, groups] The mean square by which an entry 1 in V moves the site's output at other tokens.

    A change reaches a token only if F answers to it and the neuron is awake there. Few tokens do both, so half of the
    estimate takes the two as independent.
    """
    leaks = (others @ filters.T).square()
    leaks = leaks * (1 + MISTAKEN * leaks.clamp(max=1))
    leakiest = leaks.amax(1).topk(min(_LEAKIEST, len(others))).indices
    sampled = torch.randperm(len(others), generator=generator)[:_SAMPLED].to(leakiest)
    usual, leaky = sensitivities(site, others[torch.cat([sampled, leakiest])], generator).split(
        [len(sampled), len(leakiest)]
    )
    found = (usual.mean(0)[:, None] * leaks.mean(0) + leaky.T @ leaks[leakiest] / len(others)) / 2
    return found + FLOOR * found.median(0).values + 1e-30
