"""What fine-tuning and unlearning share: the arguments, the progress bar and the saved result."""

import logging
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from geounlearn.compat import checkpointing_key, revision_of, tokenizer_of
from geounlearn.distributed.processes import Processes
from geounlearn.errors import InputError
from geounlearn.storage.card import write_card
from geounlearn.storage.commit import commit
from geounlearn.storage.dtypes import round_as_stored
from geounlearn.storage.files import FORMAT, write_json
from geounlearn.storage.saving import write_model
from geounlearn.training.interruptions import KeepProgress
from geounlearn.training.precision import computes_in_bf16
from geounlearn.training.settings import CheckpointConfig, Schedule

logger = logging.getLogger(__name__)


def training_arguments(
    schedule: Schedule, out: Path, bf16: bool | None = None, **more: Any
) -> TrainingArguments:
    """AdamW, by default computing in bfloat16 on a GPU that has it."""
    micro, accumulation = schedule.split(Processes.launched().count)
    return TrainingArguments(
        output_dir=str(out),
        learning_rate=schedule.lr,
        num_train_epochs=schedule.epochs,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=accumulation,
        seed=schedule.seed,
        optim=schedule.optim,
        use_cpu=not torch.cuda.is_available(),
        bf16=computes_in_bf16(asked=bf16),
        logging_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **{checkpointing_key(): schedule.gradient_checkpointing},
        **more,
    )


@dataclass(frozen=True)
class Trained:
    """What `finetune` and `unlearn` return."""

    model: PreTrainedModel
    out: Path
    log: list[dict[str, float]]
    evidence: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """Of unlearning: the entry of that name in `run.json`."""


class _Progress(TrainerCallback):
    def __init__(self, title: str, shown: bool, ends_itself: bool) -> None:
        self.ends_itself = ends_itself
        seconds = 1 if sys.stderr.isatty() else 30
        self.bar = tqdm(desc=title, unit="step", dynamic_ncols=True, mininterval=seconds, disable=not shown)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.reset(total=None if self.ends_itself else max(state.max_steps, state.global_step))
        self.bar.initial = self.bar.n = self.bar.last_print_n = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "level" in logs:
            self.bar.set_postfix_str(f"forget loss {logs['forget_token_loss']:.2f} of {logs['level']:.2f}")
        elif "loss" in logs and not self.ends_itself:
            self.bar.set_postfix(loss=logs["loss"], refresh=False)


def _check_disk(trainer: Trainer) -> None:
    out, size = trainer.args.output_dir, 4 * trainer.model.num_parameters()
    if (free := shutil.disk_usage(out).free) < size:
        raise InputError(
            f"The trained model needs {size / 1e9:.1f} GB and {out} has {free / 1e9:.1f}; "
            "free some space, or give another out=."
        )


def train(trainer: Trainer, title: str, checkpointing: CheckpointConfig | None = None) -> None:
    """Train under one progress bar, and leave the model ready for inference.

    With `checkpointing`, go on from the last checkpoint in the output folder.
    """
    progress = _Progress(title, trainer.is_world_process_zero(), trainer.ends_itself)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(progress)
    with progress.bar, ExitStack() as stack:
        if checkpointing is not None:
            trainer.processes.first(lambda: _check_disk(trainer))
            keeper, trainer.keeps_progress = KeepProgress(trainer, checkpointing.save_every), True
            trainer.add_callback(keeper)
            stack.enter_context(keeper.listening())
        trainer.train(checkpointing is not None)
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()


def record_of(model: PreTrainedModel, settings: dict[str, Any]) -> dict[str, Any]:
    """What every `run.json` begins with."""
    return {
        "format": FORMAT,
        "model": model.name_or_path,
        "revision": revision_of(model),
        "settings": settings,
        "versions": {name: version(name) for name in ("geounlearn", "torch", "transformers")},
    }


def write_record(trainer: Trainer, settings: dict[str, Any], folder: Path | None = None) -> None:
    """`run.json`: what was trained, how, and on what."""
    model, args = trainer.model, trainer.args
    on_gpu = args.device.type == "cuda"
    weights = torch.promote_types(model.dtype, torch.float32)
    record = record_of(model, settings) | {
        "steps": trainer.state.global_step,
        "device": torch.cuda.get_device_name(args.device) if on_gpu else "CPU",
        "parallel": trainer.launch.backend,
        "processes": trainer.processes.count,
        "dtype": {"weights": str(model.dtype), "compute": str(torch.bfloat16 if args.bf16 else weights)},
        "log": trainer.state.log_history,
    }
    write_json((folder or Path(args.output_dir)) / "run.json", record)


def _round(model: PreTrainedModel, dtype: str, is_first: bool = True) -> None:
    if dtype == "input" and (narrower := round_as_stored(model)) and is_first:
        logger.info(
            "The weights are rounded to the input's %s; save_dtype=trained keeps them exact.", narrower
        )


def save_without_trainer(
    model: PreTrainedModel,
    tokenizer: Any,
    settings: dict[str, Any],
    log: list[dict[str, float]],
    out: Path,
    dtype: str,
) -> Trained:
    """As `save`, for a method that has a loop of its own, in one process."""
    _round(model, dtype)
    dtypes = dict.fromkeys(("weights", "compute"), str(model.dtype))

    def write(folder: Path) -> None:
        write_model(model, tokenizer, folder)
        write_card(model, settings, folder)
        write_json(
            folder / "run.json", record_of(model, settings) | {"steps": len(log), "dtype": dtypes, "log": log}
        )

    commit(out, write, "run.json", Processes())
    return Trained(model, out, log)


def save(trainer: Trainer, settings: dict[str, Any], dtype: str = "trained") -> Trained:
    """Write a folder that plain `from_pretrained` loads. It is whole once it has `run.json`.

    With `dtype="input"`, wider weights are first rounded in the model itself, so that what is measured is what is saved.
    """
    _round(trainer.model, dtype, trainer.processes.is_first)

    def write(folder: Path) -> None:
        if trainer.processes.is_first:
            write_model(trainer.model, tokenizer_of(trainer), folder)
            write_card(trainer.model, settings, folder)
            write_record(trainer, settings, folder)

    out = Path(trainer.args.output_dir)
    commit(out, write, "run.json", trainer.processes)
    return Trained(trainer.model, out, trainer.state.log_history)
