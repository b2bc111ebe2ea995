"""`step`: move the step d that the optimiser made into the cone Uᵀd ≤ 0, by the least distance in H⁻¹.

The nearest point is d - H·U·μ, where μ ≥ 0 minimises ½·μᵀ(UᵀHU)μ - μᵀUᵀd. All projected tensors
count as one vector.
"""

import torch
from pydantic import Field
from scipy.optimize import nnls
from torch import Tensor

from geounlearn.distributed.backend import Shard
from geounlearn.trainer_ext.geometry.base import GEOMETRIES
from geounlearn.trainer_ext.geometry.history import HistoryGeometry, orthonormal_basis, parts
from geounlearn.trainer_ext.settings import GeometrySettings

_LEAST_ALPHA = 0.1
"""The metric is at least that of an optimiser which saw the retain gradients with this weight."""


def cone_multipliers(gram: Tensor, products: Tensor, dtype: torch.dtype) -> Tensor:
    """μ [k] from UᵀHU [k, k] and Uᵀd [k], as non-negative least squares in an orthonormal basis of U."""
    if (products <= 0).all():
        return torch.zeros_like(products)
    basis = orthonormal_basis(gram, dtype)
    coordinates, target = basis.T @ gram, basis.T @ products
    # The solver's tolerances are absolute, so it gets unit columns and a unit target.
    lengths = coordinates.norm(dim=0).where(gram.diagonal() > 0, 1)
    size = target.norm().clamp(min=torch.finfo(gram.dtype).tiny)
    solution, _ = nnls((coordinates / lengths).numpy(), (target / size).numpy(), maxiter=100 * len(products))
    return torch.from_numpy(solution) * size / lengths


class Step(HistoryGeometry):
    class Settings(GeometrySettings):
        rank: int = Field(default=9, ge=0, le=64)
        """Retain gradients kept, the current one included."""

    settings: Settings

    def project_gradient(self, alpha: float, measure: bool) -> None:
        self._unseen = _LEAST_ALPHA - alpha

    def inverse_metric(self, shard: Shard, history: Tensor, part: slice) -> Tensor:
        """With 1/H ≥ (0.1 - alpha)·|u| for each retain gradient u.

        At alpha 0, v is near 0 on weights that only retain rows use, such as their tokens' embeddings. With H up to
        1/eps those would take the whole correction, and move far beyond where the first order holds.
        """
        inverse = super().inverse_metric(shard, history, part)
        if self._unseen <= 0:
            return inverse
        return torch.maximum(inverse, self._unseen * history[:, part].abs().amax(0).to(self.dtype))

    def before_step(self, measure: bool) -> None:
        self.remember_weights()

    def _step_gram(self, shard: Shard, history: Tensor, before: Tensor) -> Tensor:
        """With x = H⁻¹d, so that UᵀHx = Uᵀd."""
        after = shard.weight.view(-1)
        return self.gram(shard, history, lambda part: after[part] - before[part], is_step=True)

    @torch.no_grad()
    def after_step(self, measure: bool) -> None:
        if self.settings.rank:
            tensors = list(zip(self.shards, self.histories(), self._before, strict=True))
            own = torch.stack([self._step_gram(*tensor) for tensor in tensors]).sum(0)
            gram = self.backend.shard_group.sum(own).cpu()
            gram.nan_to_num_(0, 0, 0)  # A step that is not finite stays so, and the trainer reports it.
            mu = cone_multipliers(gram[:-1, :-1], gram[-1, :-1], self.dtype)
            self.logs["gradient_removed"] = (mu @ gram[:-1, :-1] @ mu / gram[-1, -1]).nan_to_num(0).sqrt()
            if mu.any():
                self._correct(mu.to(self.backend.device))
        self.end_step(measure)

    def _correct(self, mu: Tensor) -> None:
        for shard, history in zip(self.shards, self.histories(), strict=True):
            for part in parts(shard.weight):
                direction, inverse = (
                    self.combination(history, mu, part),
                    self.inverse_metric(shard, history, part),
                )
                shard.weight.view(-1)[part].addcdiv_(direction, inverse, value=-1)


GEOMETRIES["step"] = Step
