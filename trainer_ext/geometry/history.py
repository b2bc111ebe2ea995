"""What `paper` and `step` share: the last retain gradients, and inner products with them in the metric H."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from geounlearn.distributed.backend import Backend, Shard
from geounlearn.distributed.launch import Launch
from geounlearn.prompts import Example
from geounlearn.trainer_ext.geometry.base import Geometry
from geounlearn.trainer_ext.geometry.metric import OptimizerMetric
from geounlearn.trainer_ext.geometry.products import factor_dtype, inner_products
from geounlearn.trainer_ext.scopes import Parameters
from geounlearn.training.lora import adapted_layers
from geounlearn.training.memory import Job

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
    """Each process keeps the history of its own shards, in the precision in which the gradients were computed."""

    reads_retain_gradient = True
    settings: Any

    def scopes(self) -> tuple[Parameters, Parameters]:
        trained, _ = super().scopes()
        default = "last_3" if self.settings.train_scope is None and not adapted_layers(self.model) else "all"
        return trained, self.within(trained, self.settings.project_scope or default)

    def with_memory(self, job: Job) -> Job:
        """The history, and the weights before a step."""
        elements = sum(parameter.numel() for parameter in self.projected.values())
        return replace(
            job, history=elements * (max(self.settings.rank, 1) * job.compute_size + 4), accumulates=True
        )

    def prepare(self, optimizer: Optimizer, retain: Callable[[], Sequence[Example]], launch: Launch) -> None:
        self.metric = OptimizerMetric(optimizer)

    def start(self, backend: Backend) -> None:
        super().start(backend)
        self.dtype = self.shards[0].weight.dtype
        self._stores = [
            shard.weight.new_zeros(max(self.settings.rank, 1), shard.weight.numel(), dtype=self.compute_dtype)
            for shard in self.shards
        ]
        self._steps, self._fresh = 0, True
        self._before: list[Tensor] = []

    def changing_tensors(self) -> dict[str, Tensor]:
        held = zip(self.shards, self._stores, strict=True)
        return {f"history/{shard.name}": store[: self._steps] for shard, store in held if store.numel()}

    def resume(self, steps: int, values: dict[str, Any]) -> None:
        self._steps = steps

    @property
    def current(self) -> int:
        """The row of this step's retain gradient."""
        return self._steps % max(self.settings.rank, 1)

    def histories(self) -> list[Tensor]:
        """Uᵀ [k, n] for each projected shard."""
        return [store[: self._steps + 1] for store in self._stores]

    def add_retain_gradient(self, gradients: Iterable[Tensor | None], scale: float) -> None:
        for store, gradient in zip(self._stores, gradients, strict=True):
            if gradient is not None and self._fresh:
                torch.mul(gradient.reshape(-1), scale, out=store[self.current])
            elif gradient is not None:
                store[self.current].add_(gradient.reshape(-1), alpha=scale)
            elif self._fresh:
                store[self.current].zero_()
        self._fresh = False

    def inverse_metric(self, shard: Shard, history: Tensor, part: slice) -> Tensor:
        """A part of H⁻¹."""
        return self.metric.inverse(shard.weight, part)

    def gram(
        self, shard: Shard, history: Tensor, vector: Callable[[slice], Tensor], is_step: bool = False
    ) -> Tensor:
        """This process's term of [U x]ᵀ H [U x] in float64, where `vector` gives a part of x, or of a step H·x."""
        size = len(history) + 1
        gram = history.new_zeros(size, size, dtype=torch.float64)
        for part in parts(shard.weight):
            root, rows = self.inverse_metric(shard, history, part).rsqrt_().view(-1), history[:, part]
            whitened = rows.new_empty(size, rows.shape[1], dtype=factor_dtype(rows))
            torch.mul(rows, root, out=whitened[:-1])
            (torch.div if is_step else torch.mul)(vector(part), root, out=whitened[-1])
            gram += inner_products(whitened, whitened)
        return gram.to(self.backend.device)

    def combination(self, history: Tensor, coefficients: Tensor, part: slice) -> Tensor:
        """A part of U·c. Its terms can cancel, so beside a bfloat16 U, c is a rounded value and a remainder."""
        exact = coefficients.to(history.device)
        rounded = exact.to(history.dtype)
        if history.dtype == self.dtype:
            return rounded @ history[:, part]
        return (torch.stack([rounded, (exact - rounded).to(rounded)]) @ history[:, part]).sum(
            0, dtype=self.dtype
        )

    def remember_weights(self) -> None:
        self._before = [shard.weight.detach().flatten().clone() for shard in self.shards]

    def end_step(self, measure: bool) -> None:
        """Log ⟨g_r, Δθ⟩ over the projected tensors: the realised first-order change of the retain loss."""
        if measure:
            drift = torch.zeros((), dtype=self.dtype, device=self.backend.device)
            for store, shard, before in zip(self._stores, self.shards, self._before, strict=True):
                after = shard.weight.detach().view(-1)
                for part in parts(after):
                    change = store[self.current, part].to(self.dtype) @ (after[part] - before[part])
                    drift += change.to(drift.device)
            self.logs["retain_drift"] = self.backend.shard_group.sum(drift)
        self._steps, self._fresh, self._before = self._steps + 1, True, []
