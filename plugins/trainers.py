"""The entry `GeometricUnlearning` of the harness's trainer registry."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments

from geounlearn.compat import tokenizer_of
from geounlearn.distributed.settings import ParallelConfig
from geounlearn.errors import InputError, choose
from geounlearn.extensions import load_plugins
from geounlearn.plugins.evaluating import WithEvaluators, own_keys
from geounlearn.plugins.experiments import (
    KEY_NAMES,
    is_large,
    is_stock,
    stock_method_args,
    with_defaults,
    with_optimiser,
    without_stock_settings,
)
from geounlearn.plugins.survey import constructor_keys
from geounlearn.prompts import Template
from geounlearn.trainer_ext import trainer
from geounlearn.trainer_ext.evidence import MET, MOST_LEFT, MOST_LEFT_OF_TEXT, Evidence, record
from geounlearn.trainer_ext.method import refuse_unused, take_geometry
from geounlearn.trainer_ext.settings import Stopping
from geounlearn.trainer_ext.wrapping import with_geometry
from geounlearn.training.loop import write_record

logger = logging.getLogger(__name__)


class HostedTrainer(WithEvaluators, trainer.GeometricUnlearning):
    """Takes the harness's evaluators, as its own trainers do."""

    def __init__(
        self, evaluators: Mapping[str, Any] | None = None, template_args: Any = None, **keywords: Any
    ) -> None:
        self.evaluators, self.template_args = evaluators or {}, template_args
        if self.evaluators and keywords.get("eval_dataset") is None:
            keywords["eval_dataset"] = ()  # From 4.46 on, `Trainer` refuses to evaluate without one.
        super().__init__(**keywords)


def _beside_the_harness(scores: Mapping[str, Any]) -> str:
    """Why the evaluation that follows shows other figures."""
    told = "These figures are of the answers' own tokens, in the training data. The harness's metrics"
    if (strength := scores.get("extraction_with_endings")) is None:
        return f"{told} have rows and conventions of their own, so they can differ."
    return (
        f"{told} count the template's end tokens too, which makes the forget rows' extraction {strength:.3f}."
    )


class WriteRecord(TrainerCallback):
    """Leaves `run.json` beside the model, with the settings as they took effect."""

    def __init__(self, recorded: Trainer, method: dict[str, Any]) -> None:
        self.trainer, self.method = recorded, method
        self.evidence: Evidence | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self.trainer.first_step:
            self._measure_original()

    def before_resuming(self) -> None:
        self._measure_original()

    def _measure_original(self) -> None:
        trainer = self.trainer
        if (tokenizer := tokenizer_of(trainer)) is not None:
            with trainer.evaluating():
                forget, template = trainer.examples("forget"), Template(tokenizer)
                retain = trainer.examples("retain") if "retain" in trainer.first_item() else []
                stop_at = self.method.get("stop_at")
                self.evidence = Evidence(
                    trainer.model, template, trainer.processes, forget, retain, (), stop_at
                )

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """A missed goal is no failure here: the harness has yet to save and evaluate the model."""
        schedule = {"epochs": args.num_train_epochs} | self.trainer.schedule()
        more = {"weight_decay": args.weight_decay, "seed": args.seed} | dict(self.trainer.parallel_config)
        if self.trainer.processes.is_first:
            write_record(self.trainer, self.method | schedule | more)
        if self.evidence is not None:
            left = MOST_LEFT_OF_TEXT if self.method.get("method") == "whp" else MOST_LEFT
            with self.trainer.evaluating():
                found = self.evidence.conclude(self.trainer.model, state.log_history, left)
                found["forget"]["after"] |= self.evidence.with_endings(self.trainer.model)
            if self.trainer.processes.is_first:
                record(found, Path(args.output_dir))
                logger.info("%s", _beside_the_harness(found["forget"]["after"]))
                if found["goal"] != MET:
                    logger.warning("Warning: %s", found["reason"])


class _LogLearningRate(TrainerCallback):
    def __init__(self, geometry: str) -> None:
        self.geometry = geometry

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        advice = "type trainer.args.learning_rate to change it"
        logger.info("learning_rate=%g suits %s; %s.", args.learning_rate, self.geometry, advice)


def host_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Remove and return what the harness gives to every trainer."""
    own = {key: given.pop(key) for key in ("evaluators", "template_args") if key in given}
    return own | trainer.trainer_keywords(given)


def _wrapped(name: str, method_args: dict[str, Any], **keywords: Any) -> tuple[Trainer, dict[str, Any]]:
    if "objective" in method_args:
        raise InputError(f"method_args names both an objective and the trainer {name}; keep one.")
    registry = sys.modules["trainer"].TRAINER_REGISTRY
    base = choose("trainer", name, {key: entry for key, entry in registry.items() if isinstance(entry, type)})
    geometry, stopping = take_geometry(method_args), Stopping.take(method_args)
    parallel = ParallelConfig.take(method_args)
    refuse_unused(
        method_args.keys() - constructor_keys(base).keys(), f"trainer={name} or geometry={geometry.geometry}"
    )
    own = stock_method_args(name, method_args)
    mixins = [WithEvaluators] if keywords.get("evaluators") and keywords["args"].world_size > 1 else []
    made = with_geometry(base, geometry, stopping, *mixins, parallel_config=parallel, **keywords, **own)
    return made, {"trainer": name, **own, **dict(geometry), **dict(stopping)}


def GeometricUnlearning(args: TrainingArguments, **keywords: Any) -> Trainer:
    """Our trainer, or with `trainer=NAME` that trainer of the registry under the geometry."""
    host = host_keywords(keywords)
    plain = {key: value for key, value in own_keys(keywords).items() if value is not None}
    load_plugins(plain.pop("plugins", None))
    args, method_args = with_defaults(host["model"].name_or_path, *without_stock_settings(args, plain))
    args = with_optimiser(args, host["model"].num_parameters())
    if name := method_args.pop("trainer", None):
        made, settings = _wrapped(name, method_args, args=args, **host)
    else:
        made = HostedTrainer(args=args, **host, **method_args)
        settings = made.method.flat()
    if args.learning_rate is None and not made.geometry.ends_itself:
        made.add_callback(_LogLearningRate(settings["geometry"]))
    has_room = made.geometry.ends_itself or not is_large(args, host["model"].num_parameters())
    if not name and has_room and is_stock("trainer.args.per_device_train_batch_size"):
        made.fill_micro_batches()
    made.key_names = KEY_NAMES
    made.add_callback(WriteRecord(made, settings))
    return made
