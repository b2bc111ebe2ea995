"""What `paper` and `step` share: the last retain gradients, and inner products with them in the metric H."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from geounlearn.prompts import Example
from geounlearn.trainer_ext.geometry.base import Geometry
from geounlearn.trainer_ext.geometry.metric import Metric
from geounlearn.trainer_ext.scopes import Parameters

# Columns handled at once: on a CPU they stay in cache, and on a GPU they bound the scratch memory.
CPU_COLUMNS = 1 << 16
GPU_COLUMNS = 1 << 24


def parts(parameter: Tensor) -> Iterator[slice]:
    width = CPU_COLUMNS if parameter.device.type == "cpu" else GPU_COLUMNS
    return (slice(start, start + width) for start in range(0, parameter.numel(), width))


def orthonormal_basis(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """From G = UᵀHU [..., k, k], C such that the columns of U·C are H-orthonormal or zero, and span U.

    The gradients are scaled to unit length first, so that only dependence, not size, drops a direction.
    """
    lengths = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    scale = torch.where(lengths > 0, 1 / lengths, 0)
    values, vectors = torch.linalg.eigh(gram * scale[..., None, :] * scale[..., :, None])
    independent = values > 16 * torch.finfo(dtype).eps * values[..., -1:]
    return scale[..., :, None] * vectors * torch.where(independent, values.rsqrt(), 0)[..., None, :]


class HistoryGeometry(Geometry):
    reads_retain_gradient = True
    default_rank: int

    def scopes(self) -> tuple[Parameters, Parameters]:
        trained, _ = super().scopes()
        default = "last_3" if self.settings.train_scope is None else "all"
        return trained, self.within(trained, self.settings.project_scope or default)

    def start(self, optimizer: Optimizer, retain: Callable[[], Sequence[Example]]) -> None:
        self.metric = Metric(optimizer)
        self.rank = self.default_rank if self.settings.rank is None else int(self.settings.rank)
        self._stores = [p.new_empty(max(self.rank, 1), p.numel()) for p in self.parameters]
        self._steps, self._fresh = 0, True
        self._before: list[Tensor] = []

    @property
    def current(self) -> int:
        """The row of this step's retain gradient."""
        return self._steps % max(self.rank, 1)

    def histories(self) -> list[Tensor]:
        """Uᵀ [k, n] for each projected tensor."""
        return [store[: self._steps + 1] for store in self._stores]

    def add_retain_gradient(self, gradients: Sequence[Tensor | None], scale: float) -> None:
        for store, gradient in zip(self._stores, gradients, strict=True):
            if self._fresh:
                store[self.current].zero_()
            if gradient is not None:
                store[self.current].add_(gradient.reshape(-1), alpha=scale)
        self._fresh = False

    def gram(
        self, parameter: nn.Parameter, history: Tensor, vector: Callable[[slice, Tensor], Tensor]
    ) -> Tensor:
        """[U x]ᵀ H [U x] in float64, where `vector(part, H)` gives a part of x."""
        size = len(history) + 1
        gram = history.new_zeros(size, size, dtype=torch.float64)
        for part in parts(parameter):
            h = self.metric.diagonal(parameter, part)
            whitened = torch.cat([history[:, part], vector(part, h)[None]]).mul_(h.sqrt())
            gram += whitened @ whitened.T
        return gram.to(self.model.device)

    def remember_weights(self) -> None:
        self._before = [p.detach().flatten().clone() for p in self.parameters]

    def end_step(self, measure: bool) -> None:
        """Log ⟨g_r, Δθ⟩ over the projected tensors: the realised first-order change of the retain loss."""
        if measure:
            changes = [
                store[self.current] @ (p.detach().view(-1) - before)
                for store, p, before in zip(self._stores, self.parameters, self._before, strict=True)
            ]
            self.logs["retain_drift"] = torch.stack(
                [change.to(self.model.device) for change in changes]
            ).sum()
        self._steps, self._fresh, self._before = self._steps + 1, True, []
