"""Everything about a study that can be checked before the long work begins."""

import copy
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.errors import InputError
from geounlearn.models import context_length, fingerprint, keep_first_blocks, load_model, load_tokenizer
from geounlearn.outputs import whole_folder
from geounlearn.plugins.checkout import Checkout
from geounlearn.plugins.jobs import metric_configs
from geounlearn.prompts import Template
from geounlearn.rows import Row
from geounlearn.studies.metrics import SETS, TOFU, benchmark_metrics
from geounlearn.studies.preset import Preset
from geounlearn.studies.splits import Splits, make_splits, write_splits
from geounlearn.studies.trials import Trial, searches
from geounlearn.trainer_ext.settings import Method, geometry_class
from geounlearn.training import Schedule


@dataclass(frozen=True)
class Plan:
    preset: Preset
    searches: dict[str, list[Trial]]
    splits: dict[str, Splits]
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    identity: dict[str, Any]
    """All that the results depend on. A folder resumes only under the same."""

    def write_inputs(self, out: Path) -> None:
        """The rows and the untaught model, from which all the rest is made."""
        if not (out / "data").exists():
            with whole_folder(out / "data") as folder:
                write_splits(folder, self.splits)
        if not (out / "base").exists():
            with whole_folder(out / "base") as folder:
                self.model.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
        self.model.to("meta")  # Its memory is needed.


def make_plan(
    preset: Preset,
    model: PreTrainedModel | None,
    tokenizer: str | Path | PreTrainedTokenizerBase | None,
    checkout: Checkout | None,
) -> Plan:
    """`model` is a loaded one, which is left as it is; otherwise the preset's is loaded."""
    candidates, names = searches(preset), benchmark_metrics(preset)
    Schedule(1, preset.epochs, preset.batch_size, preset.micro_batch_size, preset.seed + preset.seeds)
    if checkout:
        metric_configs(checkout, names)
    splits = make_splits(
        preset, TOFU.roles(names), tuned=any(len(trials) > 1 for trials in candidates.values())
    )
    source = preset.model if model is None else model
    template = Template.named(load_tokenizer(source, tokenizer), preset.template, preset.system_prompt)
    base = load_model(preset.model, torch.float32) if model is None else copy.deepcopy(model).float()
    if preset.blocks:
        keep_first_blocks(base, preset.blocks)
    for role, question, _ in SETS.values():
        rows = [
            Row(row[question], row["answer"], f"{role} row {n}")
            for n, row in enumerate(splits["reported"][role], 1)
        ]
        template.examples(rows, context_length(base))
    for trials in candidates.values():
        method = Method.of(**{key: value for key, value in trials[0].settings.items() if key != "lr"})
        geometry_class(method.geometry)(base, method.geometry)
        if method.loss.forget.needs_alternates:
            raise InputError(
                f"A study has no answers to prefer, which {method.loss.objective} needs; leave it out."
            )
    identity = preset.model_dump(mode="json") | {
        "harness": checkout is not None,
        "rows": hashlib.sha256(json.dumps(splits, default=str).encode()).hexdigest(),
        "weights": fingerprint(base),
    }
    return Plan(preset, candidates, splits, base, template.tokenizer, identity)
