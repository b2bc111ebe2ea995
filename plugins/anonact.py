"""`eval=anonact`: the audit as an evaluator of the harness."""

import logging
import random
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from pydantic import PositiveInt
from transformers import PreTrainedModel

from geounlearn.data.tables import Record, read_hub, read_table
from geounlearn.data.tofu import HUB_NAME, read_split
from geounlearn.eval_ext.anonact.auditor import Auditor
from geounlearn.eval_ext.anonact.settings import AuditSettings
from geounlearn.extensions import Plugins, load_plugins
from geounlearn.plugins.evaluating import joined_by, numbers, own_keys
from geounlearn.plugins.selection import check_rows_are_tofus
from geounlearn.plugins.templates import template_from_args

logger = logging.getLogger(__name__)


class _Keys(AuditSettings, Plugins):
    output_dir: str | None = None
    questions: str | None = None
    data: str | None = None
    forget_split: str | None = None
    max_questions: PositiveInt | None = None
    retain: str | None = None
    report: bool = True


class AnonActEvaluator:
    """Results are never taken from an earlier evaluation. During training the controls are measured once."""

    on_every_process = True

    def __init__(self, eval_cfg: DictConfig, **_: Any) -> None:
        self.keys = keys = _Keys(**own_keys(eval_cfg))
        load_plugins(keys.plugins)
        if not keys.questions:
            check_rows_are_tofus(eval_cfg, "questions")
        self._questions = self._rows(keys.questions or str(keys.forget_split), "questions")
        self._retain = self._rows(keys.retain, "retain") if keys.retain else None
        self._auditor: Auditor | None = None

    def _rows(self, source: str, name: str) -> list[Record]:
        """A plain word that names nothing on disk is a TOFU split."""
        if not source.isidentifier() or Path(source).exists():
            records = read_table(source, name)
        else:  # `load_dataset`, as in the harness, also finds a local folder of the hub's name.
            records = (
                read_split(self.keys.data, source) if self.keys.data else read_hub(HUB_NAME, source, "train")
            )
        most = self.keys.max_questions or len(records)
        if most < len(records):
            logger.info("AnonAct takes %d of the %d rows of %s (max_questions).", most, len(records), source)
        kept = random.Random(self.keys.seed).sample(range(len(records)), min(most, len(records)))
        return [records[index] for index in sorted(kept)]

    def evaluate(
        self, model: PreTrainedModel, output_dir: str | None = None, **given: Any
    ) -> dict[str, float]:
        """Write the results, and return the numbers among them for the trainer's log."""
        (out := Path(output_dir or str(self.keys.output_dir))).mkdir(parents=True, exist_ok=True)
        template, processes = template_from_args(given["tokenizer"], given["template_args"]), joined_by(model)
        with torch.random.fork_rng(devices=[]):  # Loading a model must not change the course of training.
            self._auditor = self._auditor or Auditor.of(
                self.keys, self._questions, self._retain, template, processes
            )
            result = self._auditor.audit(model, out, self.keys.report)
        if processes.is_first:
            logger.info("Audit verdict: %s. %s", result.verdict, result.reason)
        return numbers(result.summary, "anonact_")
