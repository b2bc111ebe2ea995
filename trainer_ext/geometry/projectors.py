"""The matrices Q of `activation`. Under ZeRO and FSDP each is held, and applied, by one process."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from geounlearn.distributed.backend import Shard
from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError
from geounlearn.forward.kernels import fast_linear
from geounlearn.trainer_ext.geometry.moments import Input, Moment
from geounlearn.trainer_ext.geometry.owners import Owners

_MOST_BLOCKS, _NARROWEST_BLOCK = 8, 1024


def projector(moment: Tensor, damping: float, root: bool = False) -> Tensor:
    """P = λ(A + λI)⁻¹ for A scaled to mean eigenvalue 1, or with `root` a Q with QᵀQ = P.

    A stack stands for a matrix with these blocks on its diagonal. So an expert that no retain token reaches is free.
    """
    scale = moment.diagonal(0, -2, -1).mean().clamp(min=torch.finfo(moment.dtype).tiny)
    if moment.dim() == 2:
        return _damped_inverse(moment.double() / scale, damping, root)
    return torch.stack(
        [_damped_inverse(block.double() / scale, damping, root).to(moment.dtype) for block in moment]
    )


def _damped_inverse(a: Tensor, damping: float, root: bool) -> Tensor:
    shifted = a / damping
    shifted.diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(shifted)
    if not failed and root:
        identity = shifted.zero_().fill_diagonal_(1)
        return torch.linalg.solve_triangular(factor, identity, upper=False)
    if not failed:
        return torch.cholesky_inverse(factor)
    # λ is below the rounding error of A, which has made some eigenvalues negative.
    values, vectors = torch.linalg.eigh(a)
    return vectors * (damping / (values.clamp(min=0) + damping)) ** (0.5 if root else 1) @ vectors.T


def times_transposed(first: Tensor, second: Tensor) -> Tensor:
    """first·secondᵀ, where either may be a stack. As a linear layer, it can take `fast_linear`."""
    return F.linear(first, second) if second.dim() == 2 else first @ second.mT


def times_lower(matrix: Tensor, lower: Tensor, adjoint: bool) -> Tensor:
    """M·L, or M·Lᵀ, without L's blocks of zeros: down to 9/16 of the work."""
    size = lower.shape[-1]
    width = max(_NARROWEST_BLOCK, math.ceil(size / _MOST_BLOCKS))
    spans = [(start, start + width) for start in range(0, size, width)]
    if adjoint:
        pairs = [(matrix[..., :end], lower[..., start:end, :end]) for start, end in spans]
    else:
        pairs = [(matrix[..., start:], lower[..., start:, start:end].mT) for start, end in spans]
    return torch.cat([times_transposed(*pair) for pair in pairs], -1)


def scale_of(moment: Tensor, what: str) -> float:
    """The mean eigenvalue."""
    scale = float(moment.diagonal(0, -2, -1).mean())
    if not math.isfinite(scale):
        raise InputError(f"The {what} are not finite; check the model's weights.")
    return scale


class Projectors(Owners):
    def __init__(
        self,
        inputs: Sequence[Input],
        shard_group: Processes,
        damping: float,
        whiten: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(inputs, shard_group, dtype)
        self.damping, self.whiten = damping, whiten
        self._triangular: set[str] = set()
        self.scales: dict[str, float] = {}
        """By layer: the mean eigenvalue of A before scaling."""

    def add(self, moment: Moment) -> None:
        self.scales |= dict.fromkeys(moment.layers, scale_of(moment.matrix, f"inputs of {moment.layers[0]}"))
        if self.owns(moment.layers[0]):
            self.hold(moment.layers, projector(moment.matrix, self.damping, self.whiten))
            self._triangular.update(layer for layer in moment.layers if not self.held[layer].triu(1).any())

    def _apply(self, adjoint: bool, layer: str, matrix: Tensor) -> Tensor:
        with fast_linear(matrix):
            if layer in self._triangular:
                return times_lower(matrix, self.held[layer], adjoint)
            return times_transposed(matrix, self.held[layer])  # It is symmetric.

    def times(
        self, part_of: Callable[[Shard], Tensor | None], adjoint: bool = False
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Given this process's flat part of each matrix M that is not None, its part of M·Q, or of M·Qᵀ."""
        return self.map(part_of, partial(self._apply, adjoint))
