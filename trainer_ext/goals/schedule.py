"""A run of `natural`: aim beyond the goals, and end at their level, with no forget row answered."""

import logging
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from scipy.optimize import brentq
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from geounlearn.errors import InputError
from geounlearn.forward.packing import Pack
from geounlearn.prompts import Example, within_tokens
from geounlearn.scoring import log_odds, measured
from geounlearn.trainer_ext.batches import examples_of, original
from geounlearn.trainer_ext.goals.estimate import Goal, token_loss
from geounlearn.trainer_ext.goals.setting import GoalSetter
from geounlearn.trainer_ext.reference import Reference
from geounlearn.trainer_ext.rows import ForgetRetainTrainer

T = TypeVar("T")
logger = logging.getLogger(__name__)

ROWS_PER_STEP = 128
_AIM, _AIM_PER_EPOCH = 1.6, 0.1
"""The first weights' gradients lose their grip as a row fades, so steps aim at this multiple of the way to a goal."""
CHECKED_TOKENS, _TOLERANCE, _MOST_TRIES = 8000, 0.01, 8


def _plain_steps(args: TrainingArguments) -> None:
    """The geometry's direction and length are the step."""
    args.optim, args.learning_rate, args.lr_scheduler_type = OptimizerNames.SGD, 1.0, SchedulerType.CONSTANT
    args.optim_args, args.weight_decay, args.max_grad_norm = None, 0.0, 0.0


def _on_cpu(values: Mapping[Example, Tensor]) -> dict[Example, Tensor]:
    """In one transfer."""
    parts = torch.cat(list(values.values())).cpu().split([len(row.labelled) for row in values])
    return {row: part.clone() for row, part in zip(values, parts, strict=True)}  # A view would be sent whole.


class GoalSchedule(TrainerCallback):
    def __init__(self, trainer: ForgetRetainTrainer, geometry: Any, reference: Reference) -> None:
        """`geometry` is the `Natural` that made this, and moves the weights for it."""
        self.trainer, self.geometry, self.reference = trainer, geometry, reference
        if trainer.optimizer is not None or trainer.lr_scheduler is not None:
            raise InputError(
                "geometry=natural makes its own steps; give no optimiser, or use another geometry."
            )
        _plain_steps(trainer.args)
        self._set_step_size()
        self.loss: float | None = None
        self.answered = 0
        """Both at the last check."""
        self.is_at_level = False

    def _set_step_size(self) -> None:
        """An epoch's steps are about equal, since a small one would be a long one. The batch size is the micro-batch."""
        trainer, count = self.trainer, self.trainer.processes.count
        rows = len(trainer.train_dataset) if trainer.train_dataset is not None else 1
        equal = 8 * math.ceil(rows / math.ceil(rows / ROWS_PER_STEP) / 8)
        trainer.args.per_device_train_batch_size = -(
            -(self.geometry.settings.rows_per_step or equal) // count
        )
        trainer.args.dataloader_drop_last = False
        trainer._train_batch_size = trainer.args.train_batch_size

    def prepare(self) -> None:
        """While every process has the whole model."""
        trainer, self.setter = self.trainer, GoalSetter(self.trainer, self.geometry)
        every, drawn = dict.fromkeys(trainer.examples("forget")), dict.fromkeys(trainer.trained_examples())
        self.is_sampled = trainer.steps.drawn() is not None
        """Whether the run cannot read all rows. It then goes by some that it does not read."""
        self.checked = within_tokens([row for row in every if row not in drawn] or [*every], CHECKED_TOKENS)
        self._sets_late = self.is_sampled and not self.geometry.settings.pretrained
        rows = self.checked if self._sets_late else [*drawn | dict.fromkeys(self.checked)]
        self.goals = dict(zip(rows, self.setter.together(rows), strict=True))
        self.first_loss = token_loss([self.goals[row].first for row in self.checked])
        self.level = token_loss([self.goals[row].wanted for row in self.checked])

    def _share(
        self, rows: Sequence[Example], work: Callable[[Sequence[Example]], list[T]]
    ) -> dict[Example, T]:
        """Of this process's micro-batches."""
        found: dict[Example, T] = {}
        for some, _ in self.trainer.local_micro_batches(list(self.trainer.micro_batches(rows))):
            found |= zip(some, work(some), strict=True)
        return found

    def _own(self, rows: Sequence[Example]) -> dict[Example, Tensor]:
        """Under the present weights: [labelled, (log-odds, is it the likeliest)]."""

        def both(logits: Tensor, targets: Tensor, _pack: Pack) -> Tensor:
            return torch.stack([log_odds(logits, targets), logits.argmax(-1) == targets], dim=1)

        return self._share(rows, lambda some: measured(self.trainer.model, some, both, device=None))

    def _all(self, rows: Sequence[Example]) -> list[Tensor]:
        found = ChainMap(*self.trainer.processes.gather(_on_cpu(self._own(rows))))
        return [found[row] for row in rows]

    def _set_missing(self, rows: Sequence[Example]) -> None:
        if not (missing := [row for row in rows if row not in self.goals]):
            return
        if not self._sets_late:
            raise InputError(
                "A forget row appeared that the data set did not give before training, so it has no goal; "
                "use forget rows that are the same in every epoch."
            )
        self.geometry.rewind(0.0)
        for found in self.trainer.processes.gather(self._share(missing, self.setter.without_teacher)):
            self.goals |= found
        self.geometry.rewind(1.0)

    def _aim(self, goal: Goal, present: Tensor) -> Tensor:
        """Once the level is reached, only rows that are still answered move."""
        if self.is_at_level and not goal.is_answered(present[:, 1]):
            return present[:, 0]
        epoch = self.trainer.state.global_step // len(self.trainer.steps.loader)
        return torch.lerp(goal.first, goal.wanted, _AIM + _AIM_PER_EPOCH * epoch)

    def linearise(self, inputs: Mapping[str, Any], holds: bool) -> dict[str, Any]:
        """Measure the step's rows, then rewind the model. Returns the rows, with half the retained."""
        parts = {"forget": original(inputs["forget"])}
        if holds and not self.is_at_level:  # Polyak's length for their small errors alone would be huge.
            parts["retain"] = {key: value[: -(-len(value) // 2)] for key, value in inputs["retain"].items()}
        rows = {role: examples_of(part) for role, part in parts.items()}
        self._set_missing(rows["forget"])
        own = {role: self._own(some) for role, some in rows.items()}
        self.reference.aims = {
            row: self._aim(self.goals[row], now) for row, now in _on_cpu(own["forget"]).items()
        }
        self.reference.present = {row: now[:, 0] for row, now in ChainMap(*own.values()).items()}
        self.geometry.rewind()
        return parts

    def _measure(self) -> float:
        return token_loss([values[:, 0] for values in self._all(self.checked)])

    def _come_back(self, loss: float) -> float:
        """Shrink the change until the loss is at the level. The root of the loss's rise is about linear in it."""
        losses, scale = {0.0: self.first_loss, 1.0: loss}, 1.0

        def move(to: float) -> None:
            nonlocal scale
            self.geometry.rescale(to / scale)
            scale = to

        def excess(tried: float) -> float:
            if tried not in losses:
                move(tried)
                losses[tried] = self._measure()
            if abs(losses[tried] - self.level) <= _TOLERANCE * self.level:
                return 0.0
            return math.sqrt(max(losses[tried] - self.first_loss, 0)) - math.sqrt(
                self.level - self.first_loss
            )

        move(brentq(excess, 0.0, 1.0, maxiter=_MOST_TRIES, disp=False))
        return self._measure() if scale not in losses else losses[scale]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        if not (self.is_sampled or self.trainer.steps.ends_epoch(step) or step >= state.max_steps):
            return
        self.loss, logs = self._measure(), dict[str, float]()
        if not self.is_at_level and self.loss >= (1 - _TOLERANCE) * self.level:
            self.loss, self.is_at_level = self._come_back(self.loss), True
        if self.is_at_level:  # The mean can hide a row that has hardly moved.
            rows = self.checked if self.is_sampled else list(self.goals)
            self.answered = logs["rows_still_answered"] = sum(
                self.goals[row].is_answered(now[:, 1]) for row, now in zip(rows, self._all(rows), strict=True)
            )
            control.should_training_stop |= self.is_sampled or not self.answered
        if args.max_steps > 0:
            logs["max_steps"] = args.max_steps
        if self.is_sampled:
            logs["rows_read"] = step * self.trainer.steps.loader.batch_size
        logs = {"forget_token_loss": self.loss, **self.setter.logs, "level": self.level, **logs}
        self.trainer.log_aside(logs, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.loss is None or not state.is_world_process_zero:
            return
        short = f"{self.answered} forget rows are still answered" if self.answered else ""
        if not self.is_at_level and self.trainer.stopping.stop_at is None:
            short = f"the forget rows' token loss is {self.loss:.2f} of {self.level:.2f}"
        if short:
            logger.warning("The run ended before its goal: %s.", short)
