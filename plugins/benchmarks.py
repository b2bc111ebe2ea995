"""`eval=tofu_fast`, `eval=muse_fast` and `eval=rwku`: our metrics behind the harness's evaluator interface."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from geounlearn.errors import InputError
from geounlearn.eval_ext.benchmarks.baselines import read_results
from geounlearn.eval_ext.benchmarks.catalog import BENCHMARKS, SuiteSettings
from geounlearn.eval_ext.benchmarks.custom import METRICS
from geounlearn.eval_ext.benchmarks.data import read_splits
from geounlearn.eval_ext.benchmarks.store import describe, score_into
from geounlearn.eval_ext.benchmarks.suite import Suite
from geounlearn.extensions import load_plugins
from geounlearn.plugins.evaluating import joined_by, numbers, own_keys
from geounlearn.plugins.quirks import harness_quirks
from geounlearn.plugins.templates import template_from_args

logger = logging.getLogger(__name__)


class _FastEvaluator:
    """The data and the reference are read here, so that a mistake in them shows before training."""

    benchmark: str
    split_key: str
    on_every_process = True

    def __init__(self, eval_cfg: DictConfig, **given: Any) -> None:
        self.config = eval_cfg
        load_plugins((keys := own_keys(eval_cfg)).get("plugins"))
        self.keys = {
            key: value for key, value in keys.items() if key in (*SuiteSettings.model_fields, *METRICS)
        }
        if self.keys.get("quirks") is None:
            self.keys["quirks"] = harness_quirks()
        chosen = BENCHMARKS[self.benchmark]
        if isinstance(eval_cfg.metrics, Mapping):
            raise InputError(f"eval.{self.benchmark}.metrics takes names, not configs; give a [list] or all.")
        self.names = chosen.select(eval_cfg.metrics)
        paths = {
            "reference": eval_cfg.get("retain_logs_path"),
            "original": eval_cfg.get("original_logs_path"),
        }
        self.reference, self.original = (
            read_results(path, chosen.name, kind) if path else None for kind, path in paths.items()
        )
        self.splits = read_splits(
            self.benchmark,
            chosen.roles(self.names),
            eval_cfg.data,
            keys[self.split_key],
            eval_cfg.get("holdout_split"),
        )
        self._last: Suite | None = None
        if "tokenizer" in given:  # train.py gives it now, and eval.py later.
            self._suite(given["tokenizer"], given["template_args"])

    def _suite(self, tokenizer: PreTrainedTokenizerBase, template_args: Mapping[str, Any]) -> Suite:
        template = template_from_args(tokenizer, template_args)
        if self._last is None or self._last.template != template:
            self._last = Suite(self.benchmark, self.splits, template, self.names, progress=True, **self.keys)
            self._last.check_baseline("reference", self.reference)
            self._last.check_baseline("original", self.original)
        return self._last

    def evaluate(
        self,
        model: PreTrainedModel,
        output_dir: str | None = None,
        overwrite: bool | None = None,
        **given: Any,
    ) -> dict[str, float]:
        """Write the files, and return the metrics that are not null, for the trainer's log."""
        suite = self._suite(given["tokenizer"], given["template_args"])
        suite.processes = joined_by(model)
        folder = Path(output_dir or self.config.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        overwrite = self.config.overwrite if overwrite is None else overwrite
        results = score_into(folder, suite, model, self.reference, self.original, overwrite)
        if suite.processes.is_first:
            logger.info("%s results, saved in %s\n%s", suite.benchmark.name, folder, describe(suite, results))
        return numbers(suite.summary(results))


class FastTOFUEvaluator(_FastEvaluator):
    benchmark, split_key = "tofu", "forget_split"


class FastMUSEEvaluator(_FastEvaluator):
    benchmark, split_key = "muse", "data_split"


class RWKUEvaluator(_FastEvaluator):
    benchmark, split_key = "rwku", "subject"
