"""What fine-tuning and unlearning share: the schedule, the progress bar and the saved result."""

import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from geounlearn.compat import checkpointing_key, revision_of, tokenizer_of
from geounlearn.errors import InputError, check_range
from geounlearn.outputs import write_json


@dataclass(frozen=True)
class Schedule:
    """`batch_size` rows make one optimiser step; `micro_batch_size` of them are in memory at once."""

    lr: float
    epochs: int
    batch_size: int = 8
    micro_batch_size: int | None = None
    seed: int = 0
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        check_range("lr", self.lr, 0, above=True)
        check_range("epochs", self.epochs, 1)
        check_range("batch_size", self.batch_size, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if self.micro_batch_size is not None:
            check_range("micro_batch_size", self.micro_batch_size, 1)
            if self.batch_size % self.micro_batch_size:
                raise InputError(
                    f"micro_batch_size={self.micro_batch_size} does not divide batch_size={self.batch_size}; "
                    "choose one that does."
                )

    def arguments(self, out: Path, **more: Any) -> TrainingArguments:
        """Fused AdamW on float32 weights, computing in bfloat16 on a GPU that has it."""
        micro = self.micro_batch_size or self.batch_size
        on_gpu = torch.cuda.is_available()
        return TrainingArguments(
            output_dir=str(out),
            learning_rate=self.lr,
            num_train_epochs=self.epochs,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=self.batch_size // micro,
            seed=self.seed,
            optim="adamw_torch_fused",
            use_cpu=not on_gpu,
            bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
            logging_strategy="epoch",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **{checkpointing_key(): self.gradient_checkpointing},
            **more,
        )


@dataclass(frozen=True)
class Trained:
    """What `finetune` and `unlearn` return."""

    model: PreTrainedModel
    out: Path
    log: list[dict[str, float]]


class _Progress(TrainerCallback):
    def __init__(self, title: str) -> None:
        self.bar = tqdm(
            desc=title, unit="step", dynamic_ncols=True, mininterval=1 if sys.stderr.isatty() else 30
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.reset(total=state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=logs["loss"], refresh=False)


def train(trainer: Trainer, title: str) -> None:
    """Train under one progress bar, and leave the model ready for inference."""
    progress = _Progress(title)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(progress)
    with progress.bar:
        trainer.train()
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()


def write_record(trainer: Trainer, settings: dict[str, Any]) -> None:
    """`run.json`: what was trained, how, and on what."""
    model, args = trainer.model, trainer.args
    on_gpu = args.device.type == "cuda"
    record = {
        "format": 1,
        "model": model.name_or_path,
        "revision": revision_of(model),
        "settings": settings,
        "steps": trainer.state.global_step,
        "device": torch.cuda.get_device_name(args.device) if on_gpu else "CPU",
        "dtype": {"weights": str(model.dtype), "compute": str(torch.bfloat16 if args.bf16 else model.dtype)},
        "versions": {name: version(name) for name in ("geounlearn", "torch", "transformers")},
        "log": trainer.state.log_history,
    }
    write_json(Path(args.output_dir, "run.json"), record)


def save(trainer: Trainer, settings: dict[str, Any]) -> Trained:
    """Write a folder that plain `from_pretrained` loads."""
    out = Path(trainer.args.output_dir)
    trainer.model.save_pretrained(out)
    tokenizer_of(trainer).save_pretrained(out, save_jinja_files=False)
    write_record(trainer, settings)
    return Trained(trainer.model, out, trainer.state.log_history)
