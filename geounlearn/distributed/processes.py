"""The processes that `torchrun` or `accelerate launch` started, and what they say to each other."""

import atexit
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from geounlearn.errors import InputError

T = TypeVar("T")
logger = logging.getLogger(__name__)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def pause_at_exit() -> None:
    """Let Gloo's threads free the tensors of the last collective, for which they need the GIL.

    Before Python 3.14, a thread that waits for it while the interpreter ends is unwound, which aborts the process.
    Nothing joins those threads while anything holds their group, as DeepSpeed does.
    """
    atexit.register(time.sleep, 0.25)


@dataclass(frozen=True)
class Processes:
    """By default this process alone, whatever others there are. All must make the same calls in the same order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def launched(cls) -> "Processes":
        """Join the launcher's processes, each on its own GPU."""
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            on_gpu = torch.cuda.is_available()
            if on_gpu:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            # Otherwise transformers would give weights to the first process only.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
            atexit.register(_leave)
            if dist.get_rank() == 0:
                logger.info("%d processes share the rows", dist.get_world_size())
        if not dist.is_initialized():
            return cls()
        pause_at_exit()
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.rank :: self.count]

    def join(self, share: Sequence[T]) -> list[T]:
        """Undo `share`: every process gets all the rows."""
        shares = self.gather(share)
        return [shares[n % self.count][n // self.count] for n in range(sum(map(len, shares)))]

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. If one of them meets an `InputError`, all raise it."""
        outcome: T | InputError
        try:
            outcome = work()
        except InputError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, InputError):
                raise result
            results.append(result)
        return results

    def first(self, work: Callable[[], T]) -> T:
        """The first process works, and all get its result."""
        results: list[Any] = self.each(lambda: work() if self.is_first else None)
        return results[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """In place."""
        if self.count > 1 and tensor.numel():
            dist.broadcast(tensor, source)
        return tensor

    def exchange(self, sent: Tensor, sizes: Sequence[int], coming: Sequence[int]) -> Tensor:
        """Send the r-th run of a flat tensor to process r. Returns the runs that came, by rank, end to end."""
        received = sent.new_empty(sum(coming))
        dist.all_to_all_single(received, sent, list(coming), list(sizes))
        return received
