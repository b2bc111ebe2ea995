"""The settings that all training shares. Importing this does not import torch."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from geounlearn.config import Config, Seed, listed
from geounlearn.distributed.settings import require
from geounlearn.errors import InputError


class Schedule(Config):
    lr: PositiveFloat | None = None
    """The learning rate. By default the method's own."""
    epochs: PositiveInt = 10
    batch_size: PositiveInt | None = 8
    """Rows per optimiser step, over all processes."""
    micro_batch_size: PositiveInt | None = None
    """Rows that one process holds at once. It does not change the result. Under natural, what fills the device."""
    seed: Seed = 0
    gradient_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""
    optim: Literal["adamw_torch_fused", "paged_adamw_32bit"] = "adamw_torch_fused"
    """Or paged_adamw_32bit, whose state moves to the CPU when the GPU is full."""

    def split(self, processes: int = 1) -> tuple[int, int]:
        """The rows of a micro-batch, and how many of those each process takes in a step. It checks the settings."""
        if self.optim.startswith("paged"):
            require("bitsandbytes", "paged", f"optim={self.optim}")
        batch, micro = self.batch_size, self.micro_batch_size
        if batch is None:  # The trainer makes its own steps.
            return micro or 8, 1
        if micro and batch % micro:
            raise InputError(
                f"micro_batch_size={micro} does not divide batch_size={batch}; choose one that does."
            )
        rows = batch // processes
        if batch % processes or rows % min(micro or rows, rows):
            unit = processes * (micro or 1)
            raise InputError(
                f"batch_size={batch} cannot be shared equally by {processes} processes; give a multiple of {unit}."
            )
        return min(micro or rows, rows), max(rows // (micro or rows), 1)


class CheckpointConfig(Config):
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default one every 15 minutes, and always one on Ctrl-C."""


def _trackers(value: object) -> list[object]:
    return [name for name in listed(value) if name != "none"]


class Tracking(Config):
    report_to: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_trackers)] = []
    """wandb, tensorboard or a [list]: where the logs of training go. By default nowhere."""

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        for name in self.report_to:
            require(name, name, f"report_to={name}")
