"""Telling what the user typed from what a harness experiment set for the harness's own methods."""

import copy
import re
from typing import Any

import torch
from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import OmegaConf
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from geounlearn.errors import InputError
from geounlearn.trainer_ext.method import default_geometry, geometry_class

_STOCK_EXPERIMENT = re.compile(r"unlearn/(tofu|muse|wmdp)/(default|idk|scalability|sustainabil\w+)(\.yaml)?")
_SET_FOR_RMU = (
    "gamma",
    "alpha",
    "retain_loss_type",
    "steering_coeff",
    "module_regex",
    "trainable_params_regex",
)
_OUR_EXPERIMENT = re.compile(r"geounlearn/(tofu|muse_news|muse_books|wmdp)(\.yaml)?")
_TOFU_TARGET = re.compile(r"open-unlearning/tofu_(Llama-[\w.-]+)_full")
_MUSE_TARGETS = ("muse-bench/MUSE-News_target", "muse-bench/MUSE-Books_target")
_TRAINING_BYTES = 30
"""For each parameter, with AdamW, a geometry and activations."""
KEY_NAMES = {
    "micro_batch_size": "trainer.args.per_device_train_batch_size",
    **{key: f"trainer.args.{key}" for key in ("gradient_checkpointing", "optim")},
    **{key: f"trainer.method_args.{key}" for key in ("covariance_gb", "parallel", "lora_rank", "memory_gb")},
}
"""What the harness calls the keys that decide memory."""


def typed_words() -> list[str]:
    """The overrides on the command line."""
    return list(HydraConfig.get().overrides.task) if HydraConfig.initialized() else []


def is_typed(key: str) -> bool:
    """Whether the command line sets `key`, alone or inside a dictionary."""
    for word in typed_words():
        name, _, value = word.lstrip("+").partition("=")
        if name == key or (
            key.startswith(f"{name}.") and re.search(rf"\b{key.rpartition('.')[2]}\s*:", value)
        ):
            return True
    return False


def _experiment() -> str:
    return (HydraConfig.initialized() and HydraConfig.get().runtime.choices.get("experiment")) or ""


def benchmark_of_experiment() -> str | None:
    """Of an experiment in the harness's folders, or in ours."""
    match = re.match(r"(?:unlearn|eval|finetune|geounlearn)/(tofu|muse|wmdp)(?![^\W_])", _experiment())
    return match[1] if match else None


def is_stock(key: str) -> bool:
    """Whether its value is that of an experiment which the harness ships, or we do."""
    name = _experiment()
    return bool(_STOCK_EXPERIMENT.fullmatch(name) or _OUR_EXPERIMENT.fullmatch(name)) and not is_typed(key)


def pretrained_of(target: str) -> str | None:
    """The model that a benchmark's published target was fine-tuned from."""
    if match := _TOFU_TARGET.fullmatch(target):
        return f"meta-llama/{match[1]}"
    return "meta-llama/Llama-2-7b-hf" if target in _MUSE_TARGETS else None


def with_defaults(
    target: str, args: TrainingArguments, method_args: dict[str, Any]
) -> tuple[TrainingArguments, dict[str, Any]]:
    """Choose the geometry where it is `default`, and give it the pretrained model and the epochs that it wants."""
    if method_args.get("geometry") == "default":
        method_args = method_args | {"geometry": default_geometry(method_args | {"lr": args.learning_rate})}
    kind = geometry_class(name := method_args.get("geometry", "paper"))
    if "pretrained" in kind.Settings.model_fields and not is_typed("trainer.method_args.pretrained"):
        method_args = {"pretrained": pretrained_of(target)} | method_args
    if kind.ends_itself and args.learning_rate is not None:
        raise InputError(f"geometry={name} has no learning rate; set trainer.args.learning_rate=null.")
    if kind.ends_itself and is_stock("trainer.args.num_train_epochs"):
        args = copy.copy(args)
        args.num_train_epochs = kind.epochs
    return args, method_args


def is_large(args: TrainingArguments, parameters: int) -> bool:
    """Whether a model's GPUs have no memory to spare when all of it trains."""
    if args.device.type != "cuda":
        return False
    memory = args.world_size * torch.cuda.get_device_properties(args.device).total_memory
    return _TRAINING_BYTES * parameters > memory


def with_optimiser(args: TrainingArguments, parameters: int) -> TrainingArguments:
    """The harness's paged AdamW in place of our configs' fused one, for a large model."""
    is_ours = args.optim == OptimizerNames.ADAMW_TORCH_FUSED and not is_typed("trainer.args.optim")
    if is_ours and is_large(args, parameters):
        args = copy.copy(args)
        args.optim = OptimizerNames.PAGED_ADAMW
    return args


def without_stock_settings(
    args: TrainingArguments, method_args: dict[str, Any]
) -> tuple[TrainingArguments, dict[str, Any]]:
    """Undo the learning rate, and WMDP's RMU settings, of the harness's own experiments. Typed values stay.

    Hydra merges an experiment after the trainer's config, so that config cannot do it.
    """
    stock = _STOCK_EXPERIMENT.fullmatch(_experiment())
    if not stock:
        return args, method_args
    wrapped, geometry = method_args.get("trainer"), method_args.get("geometry", "paper")
    if stock[1] == "wmdp" and wrapped != "RMU":
        foreign = [key for key in _SET_FOR_RMU if not is_typed(f"trainer.method_args.{key}")]
        method_args = {key: value for key, value in method_args.items() if key not in foreign}
    if not is_typed("trainer.args.learning_rate") and (geometry in ("activation", "default") or not wrapped):
        args = copy.copy(args)
        args.learning_rate = None
    return args, method_args


def stock_method_args(trainer: str, given: dict[str, Any]) -> dict[str, Any]:
    """The `method_args` of the harness's config for a trainer, if it has one, under those given."""
    if not HydraConfig.initialized():
        return given
    try:
        defaults = compose(f"trainer/{trainer}").trainer.get("method_args")
    except MissingConfigException:
        return given
    if not defaults:
        return given
    if missing := sorted(OmegaConf.missing_keys(defaults) - {f"trainer.method_args.{key}" for key in given}):
        raise InputError(f"{trainer} has no default for a setting; add +{missing[0]}=VALUE.")
    return {key: defaults[key] for key in defaults if key not in given} | given
