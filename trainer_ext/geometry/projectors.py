"""The matrices Q of `activation`. Under ZeRO and FSDP each is held, and applied, by one process."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from geounlearn.errors import InputError
from geounlearn.kernels import fast_linear
from geounlearn.scale.backend import Backend, Shard
from geounlearn.scale.processes import Processes
from geounlearn.trainer_ext.geometry.moments import Input, Moment


def projector(moment: Tensor, damping: float, root: bool = False) -> Tensor:
    """P = λ(A + λI)⁻¹ for A scaled to mean eigenvalue 1, or with `root` a Q with QᵀQ = P."""
    a = moment.double() / moment.diagonal().mean().clamp(min=torch.finfo(moment.dtype).tiny)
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


class Projectors:
    """Sending a matrix to the owner of its Q moves less data than sending Q, and no Q is stored twice."""

    def __init__(
        self, inputs: Sequence[Input], holders: Processes, damping: float, whiten: bool, dtype: torch.dtype
    ) -> None:
        self.holders, self.damping, self.whiten, self.dtype = holders, damping, whiten, dtype
        self.scales: dict[str, float] = {}
        """By layer: the mean eigenvalue of A before scaling."""
        self.held: dict[str, Tensor] = {}
        self._owners: dict[str, int] = {}
        dealt: Counter[tuple[int, int]] = Counter()
        for known in inputs:  # Inputs of one kind go round, which balances both memory and work.
            kind = known.width, len(known.layers)
            self._owners |= dict.fromkeys(known.layers, dealt[kind] % holders.count)
            dealt[kind] += 1

    def add(self, moment: Moment) -> None:
        scale = float(moment.matrix.diagonal().mean())
        if not math.isfinite(scale):
            raise InputError(f"The inputs of {moment.layers[0]} are not finite; check the model's weights.")
        self.scales |= dict.fromkeys(moment.layers, scale)
        if self._owners[moment.layers[0]] == self.holders.rank:
            matrix = projector(moment.matrix, self.damping, self.whiten).to(self.dtype).contiguous()
            self.held |= dict.fromkeys(moment.layers, matrix)

    def serve(self, backend: Backend, layers: Mapping[Shard, str], transposed: Collection[Shard]) -> None:
        """In each round, every holder works on one matrix, and all on matrices of about one size."""
        self._backend, self._layers, self._transposed = backend, layers, transposed
        ordered = sorted(layers, key=lambda shard: tuple(shard.shape))
        queues = [
            [s for s in ordered if self._owners[layers[s]] == rank] for rank in range(self.holders.count)
        ]
        self._rounds = list(zip_longest(*queues))

    def _apply(self, shard: Shard, adjoint: bool, matrix: Tensor) -> Tensor:
        """GPT-2's Conv1D stores the transposed weight."""
        held = self.held[self._layers[shard]]
        held = held if adjoint or not self.whiten else held.T  # P is symmetric.
        with fast_linear(matrix):
            return held @ matrix if shard in self._transposed else F.linear(matrix, held)

    def times(
        self, part_of: Callable[[Shard], Tensor | None], adjoint: bool = False
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Given this process's flat part of each matrix M that is not None, its part of M·Q, or of M·Qᵀ."""
        for shards in self._rounds:
            found = [part_of(shard) if shard else None for shard in shards]
            parts = [None if x is None else (s, x.to(self.dtype)) for s, x in zip(shards, found, strict=True)]
            if any(parts):
                results = self._backend.at_owners(
                    parts, partial(self._apply, shards[self.holders.rank], adjoint)
                )
                yield from zip([part[0] for part in parts if part], results, strict=True)
