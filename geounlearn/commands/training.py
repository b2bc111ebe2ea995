"""What `finetune` and `unlearn` share: a run that the same command resumes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from geounlearn.commands.base import SavingConfig, show_first
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.rows import Row
from geounlearn.storage.identity import digest
from geounlearn.storage.runs import run_folder, unfinished_settings
from geounlearn.training.settings import CheckpointConfig, Schedule, Tracking

if TYPE_CHECKING:
    from geounlearn.training.loop import Trained

logger = logging.getLogger(__name__)


class TrainingConfig(Tracking, Schedule, ParallelConfig, CheckpointConfig, SavingConfig):
    passage_tokens: int | None = Field(default=None, ge=8)
    """Texts are cut into passages of at most this. By default 512, and a row of up to 4,096 stays whole."""
    bf16: bool | None = None
    """Compute in bfloat16. By default where the device has it, unless that is a CPU and the model is narrow."""
    out: str | Path | None = None
    """A new or empty folder; by default a new one under outputs/. The same command resumes an unfinished run."""


def _digests(examples: Sequence[Sequence[Any]]) -> str | list[str]:
    digests = [digest(part) for part in examples]
    return digests if len(digests) > 1 else digests[0]


class TrainingRun:
    """Making one loads the model and encodes each set of rows. Nothing is written before `finish`."""

    def __init__(self, config: TrainingConfig, schedule: Schedule, *rows: Sequence[Row]) -> None:
        from geounlearn.distributed.processes import Processes
        from geounlearn.models import check_unquantised, context_length, load_model
        from geounlearn.training.precision import computes_in_bf16, training_dtype

        self.config, self.schedule, self.processes = config, schedule, Processes.launched()
        schedule.split(self.processes.count)
        self.template = replace(config.prompts(), passage_tokens=config.passage_tokens)
        check_unquantised(config.model)
        self.bf16 = computes_in_bf16(config.model, config.bf16)
        self.model = load_model(config.model, training_dtype(self.bf16))
        self.examples = [self.template.examples(part, context_length(self.model)) for part in rows]
        if self.processes.is_first:
            show_first(self.template, self.examples[0])

    def _keep_stored_labels(self) -> None:
        """Format 1 also has runs that did not label a lone space before an answer. They go on so."""
        stored = self.processes.first(lambda: unfinished_settings(self.config.out)).get("rows")
        if stored is not None:
            bare = [[one.without_lone_space() for one in part] for part in self.examples]
            if stored == _digests(bare):
                self.examples[:] = bare

    def finish(
        self, name: str, title: str, method: Mapping[str, Any], make_trainer: Callable[[Path], Any]
    ) -> "Trained":
        from geounlearn.training.loop import save, train
        from geounlearn.training.tracking import tracked

        self._keep_stored_labels()
        config = self.config
        used = config.model_dump(
            include={
                "template",
                "system_prompt",
                "template_options",
                "passage_tokens",
                "plugins",
                *ParallelConfig.model_fields,
            }
        )
        used |= {**method, **dict(self.schedule)}
        identity = used | {"model": self.model.name_or_path, "rows": _digests(self.examples)}
        with run_folder(config.out, name, identity, self.processes) as folder:
            with tracked(trainer := make_trainer(folder), config.report_to, folder.name):
                train(trainer, title, config)
            result = save(trainer, used | trainer.schedule(), config.save_dtype)
        if self.processes.is_first:
            logger.info("Saved the model in %s after %d steps", result.out, trainer.state.global_step)
        return result
