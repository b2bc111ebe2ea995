"""The rows of each optimiser step: the same whatever the number of processes, and wherever a run resumed."""

from itertools import islice
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DataLoader, RandomSampler
from transformers import Trainer, TrainerCallback

from geounlearn.distributed.processes import Processes
from geounlearn.training import rng


class Steps(TrainerCallback):
    """Every process draws the whole step, with its random retain rows, and later works on its own part.

    Nothing is drawn ahead, so the generators' state after a step decides all later steps.
    """

    def __init__(self, trainer: Trainer, processes: Processes) -> None:
        self.trainer, self.processes = trainer, processes
        self._resumed: dict[str, Any] | None = None
        args, self.sampler = trainer.args, trainer._get_train_sampler()
        if type(self.sampler) is RandomSampler:
            self.sampler = SeedableRandomSampler(trainer.train_dataset)
            self.sampler.initial_seed = args.seed if args.data_seed is None else args.data_seed
        self.loader: DataLoader = DataLoader(
            list(range(len(trainer.train_dataset))),  # type: ignore[arg-type]
            args.train_batch_size * processes.count,
            sampler=self.sampler,
            collate_fn=self._draw,
            drop_last=args.dataloader_drop_last,
        )

    def ends_epoch(self, step: int) -> bool:
        return step % len(self.loader) == 0

    def drawn(self) -> list[int] | None:
        """The items that the run will draw, if `max_steps` ends its first epoch early and their order is known."""
        steps, sampler = self.trainer.args.max_steps, self.sampler
        if not (0 < steps < len(self.loader) and isinstance(sampler, SeedableRandomSampler)):
            return None
        sampler.set_epoch(0)
        return list(islice(sampler, steps * (self.loader.batch_size or 1)))

    def resume(self, state: dict[str, Any], step: int) -> None:
        """Starting an epoch draws a number, which in the middle of one has been drawn already."""
        rng.restore(state)
        self._resumed = None if self.ends_epoch(step) else state

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(state.global_step // len(self.loader))

    def _draw(self, indices: list[int]) -> Any:
        if self._resumed is not None:
            rng.restore(self._resumed)
            self._resumed = None
        if self.processes.count > 1:  # Dropout on a CPU takes the generators apart.
            rng.restore(self.processes.first(rng.capture))
        return self.trainer.data_collator([self.trainer.train_dataset[index] for index in indices])
