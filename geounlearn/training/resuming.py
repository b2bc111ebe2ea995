"""The part of our trainer that saves, evaluates and resumes, under any backend."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerState

from geounlearn.compat import tokenizer_of
from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError
from geounlearn.models import fingerprint
from geounlearn.storage.card import has_other_card, write_card
from geounlearn.storage.commit import commit
from geounlearn.storage.identity import digest
from geounlearn.storage.saving import write_model
from geounlearn.storage.source import CARD
from geounlearn.training import checkpoints, lora, rng
from geounlearn.training.state import StatefulTrainer

logger = logging.getLogger(__name__)
_DECISIVE = (
    *(
        "seed",
        "data_seed",
        "train_batch_size",
        "num_train_epochs",
        "max_steps",
        "dataloader_drop_last",
        "bf16",
    ),
    *("optim", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)


def _widened(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class ResumingTrainer(StatefulTrainer):
    def _identity(self) -> dict[str, Any]:
        return self.settings() | {
            "weights": fingerprint(self.model),
            "rows": [len(self.train_dataset), digest(self.sample())],
            "parallel": self.launch.backend,
            "processes": self.processes.count,
            "lora_rank": self.parallel_config.lora_rank,
            **{name: getattr(self.args, name) for name in _DECISIVE},
        }

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """True resumes from the last checkpoint if there is one. The model must be the run's original one."""
        if self.state.global_step:
            raise InputError("This trainer has run; make a new one, on the original model.")
        if self.args.load_best_model_at_end:
            raise InputError("load_best_model_at_end is not supported; use stop_at, or load that checkpoint.")
        wanted = resume_from_checkpoint or self.args.resume_from_checkpoint
        if wanted is True:
            wanted = self.processes.first(lambda: [None, *checkpoints.found_in(self.args.output_dir)][-1])
        if wanted or self.keeps_progress or self.args.save_strategy != "no":
            self.identity = self.processes.first(self._identity)
        if wanted:
            manifest = checkpoints.check(Path(wanted), self.identity)
            self.identity = manifest["run"]
            self.first_step = TrainerState.load_from_json(Path(wanted, "trainer_state.json")).global_step
            self.args.eval_on_start = self.args.ignore_data_skip = False
            if manifest["finished"]:
                self.args.max_steps, self.args.num_train_epochs = -1, 0
            if self.processes.is_first:
                logger.info("Resuming from %s", wanted)
        return super().train(str(wanted) if wanted else None, *args, **kwargs)

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights come with the optimiser's state, once the backend exists."""

    _load_rng_state = _load_from_checkpoint

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A callback's `before_resuming` is the last to see the original weights."""
        if checkpoint is not None:
            for callback in self.callback_handler.callbacks:
                if hasattr(callback, "before_resuming"):
                    callback.before_resuming()
            checkpoints.load(self, Path(checkpoint))

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        checkpoints.save(self, True, not self.args.save_only_model, self.args.save_total_limit)

    @contextmanager
    def _exact_model(self) -> Iterator[None]:
        """During training, the first process has inside what it would have after training, on its CPU."""
        is_first = self.processes.is_first
        home = "cpu" if is_first else "meta"
        weights = self.backend.gathered(self.exact_weights(), self.final_dtypes, home, copy=True)
        with self.backend.layout.lent(weights):
            if self.parallel_config.lora_rank and is_first:
                lora.merge(self.model)
            yield

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A folder that plain `from_pretrained` loads. All processes must call it."""
        folder = Path(output_dir or self.args.output_dir)

        def write(scratch: Path) -> None:
            write_model(self.model, tokenizer_of(self), scratch)
            if has_other_card(folder):
                (scratch / CARD).unlink(missing_ok=True)  # peft writes one too.
            else:
                write_card(self.model, self.settings(), scratch)

        with self._exact_model() if self.is_distributed else nullcontext():
            self.processes.first(lambda: commit(folder, write, "config.json", Processes()))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, each process has an ordinary model, and nothing that it draws changes the course of training.

        Its logits are at least float32, as accelerate makes them where it wraps the model.
        """
        with (
            rng.preserved(self.args.device),
            self.backend.plain() if self.is_distributed else nullcontext(),
            self.model.get_output_embeddings().register_forward_hook(_widened),
        ):
            yield

    def evaluate_plain(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self.evaluating():
            return self.evaluate_plain(*args, **kwargs)
