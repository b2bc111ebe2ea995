"""Gradient ascent on the token loss, plain or weighted. Weights carry no gradient."""

from torch import Tensor

from geounlearn.trainer_ext.objectives.terms import Batch


def ascent(batch: Batch) -> Tensor:
    """log p per token. It has no lower bound."""
    return batch.token_log_probs()


def wga(batch: Batch, beta: float) -> Tensor:
    """p^β · log p per token: a token that is already unlikely is left alone."""
    log_p = batch.token_log_probs()
    return log_p.detach().exp() ** beta * log_p


def satimp(batch: Batch, beta1: float, beta2: float) -> Tensor:
    """p^β₁ · (1 - p)^β₂ · log p per token."""
    log_p = batch.token_log_probs()
    p = log_p.detach().exp()
    return p**beta1 * (1 - p) ** beta2 * log_p
