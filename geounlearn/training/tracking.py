"""Sending a run's logs to Weights & Biases or TensorBoard, through transformers' own callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from transformers import Trainer
from transformers.integrations import get_reporting_integration_callbacks


@contextmanager
def tracked(trainer: Trainer, report_to: Sequence[str], name: str) -> Iterator[None]:
    """Each training is a W&B run of its own, unless the caller has one open."""
    wandb = import_module("wandb") if "wandb" in report_to else None
    is_ours = wandb is not None and wandb.run is None
    if report_to:
        trainer.args.run_name = name
    for callback in get_reporting_integration_callbacks(list(report_to)):
        trainer.add_callback(callback)
    failed = True
    try:
        yield
        failed = False
    finally:
        if wandb and is_ours:
            wandb.finish(exit_code=int(failed))
