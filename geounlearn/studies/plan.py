"""Everything about a study that can be checked before the long work begins."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.data.tables import read_table
from geounlearn.errors import InputError
from geounlearn.eval_ext.attacks import ATTACKS
from geounlearn.eval_ext.attacks.auditing import Auditing
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS
from geounlearn.models import (
    context_length,
    fingerprint,
    keep_first_blocks,
    load_config,
    load_model,
    load_shape,
    load_tokenizer,
)
from geounlearn.plugins.checkout import Checkout
from geounlearn.plugins.survey import check_arguments, survey
from geounlearn.prompts import Template
from geounlearn.storage.files import whole_folder
from geounlearn.storage.identity import text_digest
from geounlearn.storage.saving import write_model, write_tokenizer
from geounlearn.studies.attacks import make_attacks
from geounlearn.studies.metrics import SETS, benchmark_metrics
from geounlearn.studies.preset import Preset
from geounlearn.studies.splits import Splits, make_splits, rows_of, write_splits
from geounlearn.studies.trials import Trial, searches, tuning_trials
from geounlearn.training.settings import Schedule

_LINES = (
    "{% for message in messages %}{% if message.role == 'user' %}Question: {{ message.content }}\nAnswer:\n"
    "{% elif message.role == 'system' %}{{ message.content }}\n{% else %}{{ message.content + eos_token }}{% endif %}"
    "{% endfor %}"
)


def _for_the_harness(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """With a chat template that starts the answer on a line of its own.

    After the plain template's `Answer: `, the harness takes the space for a token of the prompt. It then leaves the answer's
    first word out of training, and generates from a prompt that the model has never seen.
    """
    tokenizer = copy.deepcopy(tokenizer)
    starts = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    tokenizer.chat_template = "{{ bos_token }}" * starts + _LINES
    return tokenizer


def _prompting(tokenizer: PreTrainedTokenizerBase) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer.chat_template


@dataclass(frozen=True)
class StudyPlan:
    preset: Preset
    searches: dict[str, list[Trial]]
    splits: dict[str, Splits]
    model: PreTrainedModel
    """Without weights in a dry run."""
    tokenizer: PreTrainedTokenizerBase
    stores_model: bool
    """Whether the study keeps its own copy, because it cannot load this very model by name."""
    survey: dict[str, Any]
    """Of the harness, if the study runs in one."""

    def inputs(self, hosted: bool) -> dict[str, Any]:
        """What the results depend on, besides the preset. A folder resumes only under the same."""
        rows = text_digest(json.dumps(self.splits, default=str))
        # The harness's evaluator once scored a study in it, and its definitions must not be mixed with ours.
        evaluator = {"evaluator": self.survey["quirks"]} if hosted else {}
        return {"harness": hosted, "rows": rows, "weights": fingerprint(self.model), **evaluator}

    def write_inputs(self, out: Path) -> None:
        """The rows, the plugins, the tokenizer and the given model, from which all the rest is made."""
        if not (out / "data").exists():
            with whole_folder(out / "data") as folder:
                write_splits(folder, self.splits)
        if self.preset.plugins and not (out / "plugins").exists():
            with whole_folder(out / "plugins") as folder:
                for file in self.preset.plugins:
                    shutil.copy(file, folder)
        if not (out / "base").exists():
            with whole_folder(out / "base") as folder:
                if self.stores_model:
                    write_model(self.model, self.tokenizer, folder)
                else:
                    write_tokenizer(self.tokenizer, folder)
        elif _prompting(load_tokenizer(out / "base")) != _prompting(self.tokenizer):
            raise InputError(
                f"{out} holds a study with another tokenizer; repeat its command, or give another out=."
            )
        self.model.to("meta")  # Its memory is needed.


def _check_combination(preset: Preset, names: list[str]) -> None:
    benchmark = BENCHMARKS[preset.benchmark]
    Schedule.of(preset, seed=preset.seed + preset.seeds).split()
    if preset.teach and preset.never_knew:
        raise InputError(
            "A study that fine-tunes makes its own retrained model; remove never_knew, or set teach=null."
        )
    if preset.teach and preset.pretrained:
        raise InputError(
            "In a study that fine-tunes, model is the pretrained one; remove pretrained, or set teach=null."
        )
    if preset.pretrained:
        load_config(preset.pretrained)
    if not (preset.teach or preset.never_knew):
        if preset.stop_at == "never_knew":
            raise InputError("stop_at=never_knew needs that model; give never_knew=, or a number.")
        if benchmark.wanted_of("reference", [name for name in preset.axes.values() if name in names]):
            raise InputError("An axis compares with the retrained model; give never_knew=, or another axis.")
    elif preset.never_knew:
        load_config(preset.never_knew)
    if preset.goal is not None and any(name not in names for name in preset.axes.values()):
        raise InputError("goal= needs benchmark metrics on both axes; otherwise use stop_at.")
    audits = [kind for name in preset.attacks if issubclass(kind := ATTACKS[name], Auditing)]
    if preset.benchmark != "tofu" and audits:
        raise InputError("The audit needs TOFU's questions; leave it out for a study on text.")


def _surveyed(checkout: Checkout | None, candidates: dict[str, list[Trial]], dry_run: bool) -> dict[str, Any]:
    """The harness's trainers that the study names, once their arguments have been checked."""
    trials = [trial for search in candidates.values() for trial in search if "trainer" in trial.settings]
    if trials and not checkout:
        raise InputError(f"{trials[0].method} names a trainer of the harness; give harness=DIR.")
    if not checkout or (dry_run and not trials):
        return {}
    found = survey(checkout, dict.fromkeys(trial.settings["trainer"] for trial in trials))
    for trial in trials:
        name = trial.settings["trainer"]
        check_arguments(name, found["trainers"][name], trial.trainer_arguments[1])
    return found


def make_plan(
    preset: Preset,
    model: PreTrainedModel | None,
    tokenizer: str | Path | PreTrainedTokenizerBase | None,
    checkout: Checkout | None,
    dry_run: bool,
) -> StudyPlan:
    """`model` is a loaded one, which is left as it is; otherwise the preset's is loaded."""
    candidates, names = searches(preset), benchmark_metrics(preset)
    _check_combination(preset, names)
    found = _surveyed(checkout, candidates, dry_run)
    source = preset.model if model is None else model
    loaded = load_tokenizer(source, tokenizer or preset.tokenizer)
    is_free = preset.teach and preset.benchmark == "tofu" and not (preset.template or loaded.chat_template)
    if is_free and (checkout or (preset.authors and preset.authors.facts)):
        loaded = _for_the_harness(loaded)
    template = Template.named(loaded, preset.template, preset.system_prompt)
    # Under `goal`, tuning takes rows from the reported ones. `trials` keeps them apart for a repeat without it.
    tuned = bool(tuning_trials(candidates) or (preset.trials and preset.goal is not None))
    splits = make_splits(preset, template.tokenizer, BENCHMARKS[preset.benchmark].roles(names), tuned)
    if model is not None:
        base = copy.deepcopy(model).float()
    else:
        base = load_shape(preset.model) if dry_run else load_model(preset.model, torch.float32)
    if preset.blocks:
        keep_first_blocks(base, preset.blocks)
    for role, question, _ in SETS.values():
        template.examples(rows_of(splits["reported"], role, question), context_length(base))
    records = {role: read_table(splits["reported"][role], role) for role in ("forget", "unseen")}
    # They check their input. The models that they compare with are made later, if `teach` is set.
    make_attacks(
        preset, records, target=preset.model, retrained=preset.model if preset.teach else preset.never_knew
    )
    for trials in candidates.values():
        if "trainer" in trials[0].settings:
            trials[0].kind(base, trials[0].trainer_arguments[0])
            continue
        method = trials[0].unlearning
        method.kind(base, method.geometry)
        if method.loss.forget.needs_alternates and preset.benchmark != "tofu":
            raise InputError(
                f"{method.loss.objective} prefers another answer, and text has none; leave it out."
            )
    stores_model = bool(model is not None or preset.teach or preset.blocks)
    return StudyPlan(preset, candidates, splits, base, template.tokenizer, stores_model, found)
