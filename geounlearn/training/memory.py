"""The memory that one process of a run will need, and the setting that would make it fit."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from geounlearn.distributed.backend import STEP_ELEMENTS
from geounlearn.errors import InputError

_MOST_PROCESSES = 64


@dataclass(frozen=True)
class Shape:
    """A decoder, in elements."""

    parameters: int
    blocks: int
    hidden: int
    inner: int
    """The width of the MLP."""
    vocabulary: int
    block: int
    """The parameters of one block."""

    def kept_per_token(self, size: int) -> int:
        """Bytes that one block keeps for the backward pass, with `size` bytes to an activation.

        Two norms keep a float32 input and two more vectors each. Attention keeps q, k, v, its output and that
        output merged. The MLP keeps the gate, its activation, the other branch and their product.
        """
        return 8 * self.hidden + size * (9 * self.hidden + 4 * self.inner)


@dataclass(frozen=True)
class Job:
    shape: Shape
    trained: int
    tokens: float
    """Of one row."""
    labelled: float
    """Positions of one row whose logits are computed."""
    rows: int
    """In one micro-batch."""
    weight_size: int = 4
    """Bytes of a weight in the model: 2 for bfloat16."""
    compute_size: int = 4
    optimizer_size: int = 8
    """Bytes of state per trained element that must stay on the device."""
    backend: str = "single"
    processes: int = 1
    checkpointing: bool = False
    trained_blocks: int | None = None
    """From the lowest one that trains."""
    accumulates: bool = True
    """Whether a step has several backward passes, so that gradients and activations are held together."""
    history: int = 0
    """Bytes that grow with the projected tensors."""
    separate: int = 0
    """Elements whose optimised tensor is not the weight."""
    projectors: int = 0
    """Bytes."""
    covariances: int = 0
    """Bytes of those that are gathered in one pass, before training."""
    inversion: int = 0
    """Bytes that the largest of them needs to become a projector."""
    curvature_tokens: int = 0
    """Of a pass, if they are gathered in backward passes. It does not depend on the micro-batch."""
    reference: int = 0
    """Bytes of a frozen copy, which every process holds whole."""
    teacher: int = 0
    """Bytes of another model and its training, before anything else."""
    evaluates: bool = False

    def parts(self) -> dict[str, float]:
        """Bytes at the peak, on one process."""
        shape, size, backend = self.shape, self.compute_size, self.backend
        shards = 1 if backend in ("single", "ddp") else self.processes
        gathers, zero = backend in ("zero3", "fsdp"), backend.startswith("zero")
        stored = 4 if backend == "fsdp" else self.weight_size
        head = shape.vocabulary * shape.hidden
        copied = self.trained if stored < 4 else self.trained * zero + self.separate
        gradients = self.trained * stored / shards

        blocks, per_block = self.trained_blocks or shape.blocks, shape.kept_per_token(size)
        per_token = blocks * size * shape.hidden + per_block if self.checkpointing else blocks * per_block
        # The log-softmax, its gradient, and the gradient of the logits, in float32.
        per_row = self.tokens * per_token + self.labelled * 12 * shape.vocabulary
        passing = self.rows * per_row
        if gathers:  # The embeddings and two blocks, whole, and a whole gradient.
            passing += size * (3 * head + 3 * shape.block)
        elif stored > size:  # Autocast keeps a rounded copy of each weight.
            passing += size * shape.parameters
        if backend == "zero2":  # Each backward pass fills a buffer of its own.
            passing += gradients
        elif not self.accumulates and shards == 1:  # Gradients appear as activations go.
            passing = max(passing - gradients, 0)
        piece = (
            self.trained / shards if backend == "zero2" else min(self.trained / shards, STEP_ELEMENTS + head)
        )
        stepping = piece * (4 * (stored < 4) + stored * zero)
        evaluating = self.weight_size * shape.parameters * (gathers and self.evaluates)
        parts = {
            "weights": shape.parameters * stored / (shards if gathers else 1) + 4 * copied / shards,
            "gradients": gradients,
            "optimiser": self.trained * self.optimizer_size / shards,
            "geometry": (self.history + self.projectors + self.separate * self.weight_size) / shards,
            "reference": self.reference,
            "activations": max(passing, stepping, evaluating),
        }
        # Before the first step, every process has the whole model.
        preparing = self.weight_size * shape.parameters + self.projectors / shards
        gathering = per_row * max(self.curvature_tokens / self.tokens, 1) if self.curvature_tokens else 0
        preparing += max(self.covariances + max(self.inversion, gathering), self.reference)
        if self.teacher:
            preparing = max(
                preparing, self.weight_size * shape.parameters + self.teacher + self.tokens * per_token
            )
        return parts | {"preparation": max(preparing - sum(parts.values()), 0)}

    @property
    def peak(self) -> float:
        return sum(self.parts().values())

    def describe(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts().items() if size)
        return f"{self.peak / 1e9:.1f} GB per process ({parts})"


def _lighter(job: Job, on_gpu: bool) -> Iterator[tuple[str, Job]]:
    """Other settings: first those that leave the result as it is, each on top of the ones before."""
    changes: list[str] = []

    def change(words: str, **fields: object) -> tuple[str, Job]:
        nonlocal job
        job = replace(job, **fields)  # type: ignore[arg-type]
        changes.append(words)
        return " and ".join(changes), job

    if job.covariances > 1e9 and job.parts()["preparation"]:
        yield change("covariance_gb=1", covariances=10**9)
    for rows in range(job.rows - 1, 1, -1):
        if job.rows % rows == 0:
            yield f"micro_batch_size={rows}", replace(job, rows=rows, accumulates=True)
    if job.rows > 1:
        yield change("micro_batch_size=1", rows=1, accumulates=True)
    if not job.checkpointing:
        yield change("gradient_checkpointing=true", checkpointing=True)
    if job.processes > 1 and job.backend != "zero3":
        yield change("parallel=zero3", backend="zero3")
    if on_gpu and job.optimizer_size == 8:
        yield " and ".join([*changes, "optim=paged_adamw_32bit"]), replace(job, optimizer_size=0)
    adapters = 16 * job.shape.blocks * (11 * job.shape.hidden + 3 * job.shape.inner)
    if adapters < job.trained:
        share = adapters / job.trained
        low_rank = replace(
            job, trained=adapters, history=int(job.history * share), separate=int(job.separate * share)
        )
        yield " and ".join([*changes, "lora_rank=16"]), low_rank
    for power in range(int(math.log2(job.processes)) + 1, int(math.log2(_MOST_PROCESSES)) + 1):
        more = replace(job, backend="zero3", processes=2**power)
        yield " and ".join([*changes, f"parallel=zero3 on {2**power} processes"]), more


def check_fits(job: Job, capacity: float, on_gpu: bool, key_names: Mapping[str, str] | None = None) -> None:
    if job.peak > capacity:
        fitting = ((words, other) for words, other in _lighter(job, on_gpu) if other.peak <= capacity)
        remedy = next(
            (f"use {words} ({other.peak / 1e9:.1f} GB)" for words, other in fitting), "use a smaller model"
        )
        advice = f"{remedy}, or set memory_gb higher to try anyway."
        raise InputError(
            f"Training needs about {job.describe()} and {capacity / 1e9:.1f} GB are there; "
            + re.sub(r"\w+", lambda word: (key_names or {}).get(word[0], word[0]), advice)
        )
