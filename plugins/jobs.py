"""Writing the harness's configs for a job on files of ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from geounlearn.compat import checkpointing_key
from geounlearn.plugins.checkout import Checkout, quoted
from geounlearn.plugins.templates import args_from_template
from geounlearn.prompts import Template
from geounlearn.trainer_ext.objectives import OBJECTIVES
from geounlearn.training.settings import Schedule

STOCK_TRAINERS = {
    "grad_diff": "GradDiff",
    "wga": "WGA",
    "grad_ascent": "GradAscent",
    "npo": "NPO",
    "simnpo": "SimNPO",
    "dpo": "DPO",
    "undial": "UNDIAL",
    "ceu": "CEU",
    "satimp": "SatImp",
}
_WITHOUT_WEIGHTS = ("grad_ascent", "ceu")
OURS = "GeometricUnlearning"


def model_config(model: str | Path, tokenizer: Path, template: Template) -> dict[str, Any]:
    """In float32, so that the stock trainers have the dtype that ours have."""
    source = {"pretrained_model_name_or_path": str(model)}
    return {
        "model_args": source | {"attn_implementation": "sdpa", "torch_dtype": "float32"},
        "tokenizer_args": {"pretrained_model_name_or_path": str(tokenizer)},
        "template_args": args_from_template(template),
    }


def _data_config(handler: str, files: Sequence[Path], **args: Any) -> dict[str, Any]:
    source = {"path": "json", "data_files": [str(file) for file in files], "split": "train"}
    return {"rows": {"handler": handler, "args": {"hf_args": source, **args}}}


def rows_config(files: Sequence[Path]) -> dict[str, Any]:
    return _data_config("QADataset", files)


def text_config(files: Sequence[Path], tokens: int) -> dict[str, Any]:
    """Each passage is a row. It may gain a few tokens as it is encoded again, and none is to be cut off."""
    return _data_config("CompletionDataset", files, text_key="text", max_length=2 * tokens)


def with_alternates(config: dict[str, Any]) -> dict[str, Any]:
    """A `rows_config` whose rows come paired with their column `alternate`."""
    return {
        "rows": {
            "handler": "QAwithAlternateDataset",
            "args": config["rows"]["args"] | {"alternate_key": "alternate"},
        }
    }


def stock_arguments(name: str) -> dict[str, Any]:
    """Our defaults, so that a baseline differs from its geometries by the geometry alone. The harness's change."""
    objective = OBJECTIVES[name]
    weights = {} if name in _WITHOUT_WEIGHTS else {"gamma": objective.gamma, "alpha": objective.alpha}
    return dict(objective.Settings()) | weights


def trainer_config(
    method: Mapping[str, Any] | None,
    schedule: Schedule,
    more: Mapping[str, Any],
    theirs: Mapping[str, Any] | None = None,
    processes: int = 1,
) -> tuple[str, dict[str, Any]]:
    """The trainer's config name and settings: fine-tuning without a method, and a stock trainer wherever there is one.

    `theirs` is the survey's entry for a method that names a `trainer`.
    """
    micro, accumulation = schedule.split(processes)
    args = {
        "learning_rate": schedule.lr,
        "optim": schedule.optim,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": schedule.epochs,
        "seed": schedule.seed,
        "warmup_epochs": 0,
        checkpointing_key(): schedule.gradient_checkpointing,
        **{"report_to": "none", "do_eval": False, "eval_on_start": False, "eval_strategy": "no"},
        **({"use_cpu": True} if processes > 1 and not torch.cuda.is_available() else {}),
        **more,
    }
    if method is None:
        return "finetune", {"args": args}
    is_plain = method["geometry"] == "none" and not method.get("train_scope") and processes == 1
    if not is_plain or not (theirs or method["objective"] in STOCK_TRAINERS):
        wrapped = {**theirs["method_args"], **method, "trainer": theirs["handler"]} if theirs else method
        return OURS, {"args": args, "method_args": dict(wrapped)}
    if schedule.lr is None:  # Only our trainer reads null as its default.
        del args["learning_rate"]
    own = {key: value for key, value in method.items() if key not in ("objective", "trainer", "geometry")}
    if theirs:
        return theirs["config"], {"handler": theirs["handler"], "args": args, "method_args": own}
    if (momentum := own.pop("momentum", None)) is not None:
        args["adam_beta1"] = momentum
    own = stock_arguments(method["objective"]) | {
        key: value for key, value in own.items() if value is not None
    }
    return STOCK_TRAINERS[method["objective"]], {"args": args, "method_args": own}


def evaluator_config(reference_logs: Path | None) -> dict[str, Any]:
    """The harness's TOFU evaluator, on a stand-in data set whose splits are named for their roles."""
    splits = {"forget_split": "forget", "holdout_split": "holdout", "question_key": "question"}
    settings = {"handler": "TOFUEvaluator", "overwrite": True, "batch_size": 16, "output_dir": None}
    return {"tofu": settings | splits | {"retain_logs_path": reference_logs and str(reference_logs)}}


def metric_configs(checkout: Checkout, names: Sequence[str]) -> list[str]:
    """Entries of a defaults list that bring in the harness's own configs of these TOFU metrics, where it has them."""
    files = {file.stem.lower(): file.stem for file in checkout.home.glob("configs/eval/tofu_metrics/*.yaml")}
    return [f"/eval/tofu_metrics/{files[name.lower()]}" for name in names if name.lower() in files]


def _literal(value: Any) -> Any:
    """Keep OmegaConf from reading `${` in a path or a prompt as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_literal(inner) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def write_experiment(folder: Path, name: str, config: dict[str, Any], defaults: Sequence[Any]) -> list[str]:
    """Write an experiment that brings its own model and evaluator, and return the words that select it."""
    config = _literal(config)
    for evaluator in config.get("eval", {}).values():
        evaluator["output_dir"] = "${paths.output_dir}"
    includes = [entry for entry in defaults if isinstance(entry, str)]
    overrides = [entry for entry in defaults if not isinstance(entry, str)]
    listed = [*includes, "_self_", *overrides, {"override /model": None}, {"override /eval": None}]
    (folder / "experiment").mkdir(parents=True, exist_ok=True)
    text = "# @package _global_\n" + yaml.safe_dump({"defaults": listed, **config}, sort_keys=False)
    (folder / "experiment" / f"{name}.yaml").write_text(text, encoding="utf-8")
    return [f"--config-dir={folder}", f"experiment={quoted(name)}"]
