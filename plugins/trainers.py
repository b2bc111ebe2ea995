"""The entry `GeometricUnlearning` of the harness's trainer registry."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from geounlearn.compat import tokenizer_of
from geounlearn.errors import InputError, choose
from geounlearn.plugins.experiments import stock_method_args, without_stock_settings
from geounlearn.trainer_ext import trainer
from geounlearn.trainer_ext.geometry.base import GeometrySettings
from geounlearn.trainer_ext.settings import Stopping, take
from geounlearn.trainer_ext.wrapping import with_geometry


class _WithEvaluators(trainer.GeometricUnlearning):
    """Runs the harness's evaluators into `checkpoint-N/evals`, where its own trainers put them."""

    def __init__(
        self, evaluators: Mapping[str, Any] | None = None, template_args: Any = None, **keywords: Any
    ) -> None:
        self.evaluators, self.template_args = evaluators or {}, template_args
        super().__init__(**keywords)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if not self.evaluators:
            return {} if eval_dataset is None else super().evaluate(eval_dataset, *args, **kwargs)
        folder = Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", "evals")
        folder.mkdir(parents=True, exist_ok=True)
        given = {"model": self.model, "tokenizer": tokenizer_of(self), "template_args": self.template_args}
        metrics: dict[str, float] = {}
        for evaluator in self.evaluators.values():
            metrics |= evaluator.evaluate(output_dir=str(folder), **given)
        self.log(metrics)
        return metrics


def GeometricUnlearning(args: TrainingArguments, **keywords: Any) -> Trainer:
    """Our trainer, or with `trainer=NAME` that trainer of the registry under the geometry."""
    host: dict[str, Any] = {
        key: keywords.pop(key) for key in ("evaluators", "template_args") if key in keywords
    }
    host |= trainer.trainer_keywords(keywords)
    plain = {
        key: OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
        for key, value in keywords.items()
        if value is not None
    }
    args, method_args = without_stock_settings(args, plain)
    name = method_args.pop("trainer", None)
    if name is None:
        return _WithEvaluators(args=args, **host, **method_args)
    if "objective" in method_args:
        raise InputError(f"method_args names both an objective and the trainer {name}; keep one.")
    registry = sys.modules["trainer"].TRAINER_REGISTRY
    base = choose("trainer", name, {key: entry for key, entry in registry.items() if isinstance(entry, type)})
    geometry, stopping = (
        GeometrySettings(**take(GeometrySettings, method_args)),
        Stopping(**take(Stopping, method_args)),
    )
    return with_geometry(base, geometry, stopping, args=args, **host, **stock_method_args(name, method_args))
