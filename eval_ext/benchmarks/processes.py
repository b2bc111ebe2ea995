"""Sharing rows among the processes that `torchrun` or `accelerate launch` started."""

import atexit
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Processes:
    """By default this process alone, whatever others there are."""

    rank: int = 0
    count: int = 1

    @classmethod
    def launched(cls) -> "Processes":
        """Join the launcher's processes, each on its own GPU. All of them must then make the same calls."""
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)
            if dist.get_rank() == 0:
                logger.info("%d processes share the rows", dist.get_world_size())
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def share(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def join(self, shares: Sequence[Sequence[T]]) -> list[T]:
        """Undo `share`."""
        return [shares[n % self.count][n // self.count] for n in range(sum(map(len, shares)))]
