"""A command of the harness, in this process, with the configs of `host/` and a tiny model in place of a checkout."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from transformers import TrainingArguments

from geounlearn.compat import tokenizer_argument
from geounlearn.models import load_model, load_tokenizer
from geounlearn.prompts import Template
from geounlearn.rows import read_rows
from geounlearn.trainer_ext.batches import ForgetRetainRows, collate
from tests.trainer_ext.test_wrapping import Difference

HOST = Path(__file__).parent / "host"
_GENERATING = [
    "forget_Q_A_ROUGE",
    *(f"model_utility.pre_compute.{rows}_Q_A_ROUGE" for rows in ("retain", "ra", "wf")),
]
BRIEF_ANSWERS = [f"eval.tofu.metrics.{name}.generation_args.max_new_tokens=8" for name in _GENERATING]
"""For the real harness's `eval=tofu`, in which a random model writes 200 tokens to every question."""


class Rmu(Difference):
    def __init__(self, steering_coeff, evaluators, template_args, **keywords):
        super().__init__(**keywords)


def hosted(script, words, model, monkeypatch):
    """What the evaluators returned. `script` is train or eval, and training reads forget.jsonl and retain.jsonl."""
    trainers = {"RMU": Rmu}
    handlers = {"Stamp": lambda _: SimpleNamespace(evaluate=lambda **_: {})}
    monkeypatch.setitem(sys.modules, "trainer", SimpleNamespace(TRAINER_REGISTRY=trainers))
    monkeypatch.setitem(sys.modules, "evals", SimpleNamespace(EVALUATOR_REGISTRY=handlers))
    for name in ("data.collators", "evals.metrics.memorization"):
        module = runpy.run_path(str(HOST / "src" / f"{name.replace('.', '/')}.py"))
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**module))
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    tokenizer, model = load_tokenizer(model), load_model(model)
    overrides = [word for word in words if not word.startswith("--")]
    with initialize_config_dir(str(HOST / "configs"), version_base=None):
        config = compose("eval" if script == "eval" else "unlearn", overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)
        evaluators = {name: handlers[own.handler](own) for name, own in config.get("eval", {}).items()}
        given = {"model": model, "template_args": {"apply_chat_template": True}}
        if (
            script == "eval" or config.trainer.handler not in trainers
        ):  # A stock trainer only calls the evaluators.
            return {
                k: v
                for one in evaluators.values()
                for k, v in one.evaluate(tokenizer=tokenizer, **given).items()
            }
        rows = [
            Template.named(tokenizer).examples(read_rows(f"{role}.jsonl", role))
            for role in ("forget", "retain")
        ]
        given |= {
            "train_dataset": ForgetRetainRows(*rows),
            "data_collator": collate,
            "evaluators": evaluators,
        }
        make = trainers[config.trainer.handler]
        trainer = make(
            args=TrainingArguments(**config.trainer.args),
            **given | tokenizer_argument(tokenizer),
            **config.trainer.get("method_args", {}),
        )
    trainer.train()
    return trainer.evaluate() if evaluators else {}
