"""`paper`: Geometric-Disentanglement Unlearning (arXiv 2511.17100).

For each tensor, with U the last retain gradients and H the optimiser's metric,

    g_f⊥ = (I - U (UᵀHU)⁺ UᵀH) g_f,    and the optimiser gets gamma·g_f⊥ + alpha·g_r.
"""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from geounlearn.distributed.backend import Shard
from geounlearn.trainer_ext.geometry.base import GEOMETRIES
from geounlearn.trainer_ext.geometry.history import HistoryGeometry, orthonormal_basis, parts
from geounlearn.trainer_ext.settings import GeometrySettings


def removal(gram: Tensor, current: int, in_span: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From [U g]ᵀH[U g] [tensors, k+1, k+1]: c [tensors, k] such that g - U·c is safe, and ‖U·c‖²_H.

    With `in_span`, the components of g in the span that also lower the retain loss stay, scaled down
    to at most `in_span` times the length of g⊥.
    """
    basis = orthonormal_basis(gram[:, :-1, :-1], dtype)
    forget, retain = (gram[:, [-1, current], :-1] @ basis).unbind(1)
    if in_span:
        harmless = torch.where(forget * retain > 0, forget, 0)
        orthogonal = (gram[:, -1, -1] - forget.square().sum(-1)).clamp(min=0).sqrt()
        share = (in_span * orthogonal / harmless.norm(dim=-1)).nan_to_num(0).clamp(max=1)
        forget = forget - share[:, None] * harmless
    return (basis @ forget[..., None])[..., 0], forget.square().sum(-1)


class Paper(HistoryGeometry):
    class Settings(GeometrySettings):
        rank: int = Field(default=8, ge=0, le=64)
        """Retain gradients kept, the current one included."""
        in_span: NonNegativeFloat = 0.0
        """The cap on the harmless in-span part that is kept, relative to the orthogonal part. The paper uses 0.5."""

    settings: Settings

    def _forget_gram(self, shard: Shard, history: Tensor, alpha: float) -> Tensor:
        total, retain = self.backend.gradient_or_zeros(shard), history[self.current]
        return self.gram(
            shard, history, lambda part: total[part].to(self.dtype).sub(retain[part], alpha=alpha)
        )

    @torch.no_grad()
    def project_gradient(self, alpha: float, measure: bool) -> None:
        if self.settings.rank == 0:
            return
        tensors = list(zip(self.shards, self.histories(), strict=True))
        grams = self.backend.shard_group.sum(
            torch.stack([self._forget_gram(*tensor, alpha) for tensor in tensors])
        )
        # A gradient that is not finite stays so, and the trainer reports it.
        coefficients, removed = removal(
            grams.nan_to_num(0, 0, 0), self.current, self.settings.in_span, self.dtype
        )
        for (shard, history), c in zip(tensors, coefficients, strict=True):
            gradient = self.backend.gradient_or_zeros(shard)
            for part in parts(gradient):
                gradient[part].sub_(self.combination(history, c, part))
        self.logs["gradient_removed"] = (removed.sum() / grams[:, -1, -1].sum()).nan_to_num(0).sqrt()

    def before_step(self, measure: bool) -> None:
        if measure:
            self.remember_weights()

    def after_step(self, measure: bool) -> None:
        self.end_step(measure)


GEOMETRIES["paper"] = Paper
