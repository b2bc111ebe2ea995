"""What every method of `unlearn` ends with: its evidence, and a failure if its goal is not met."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from geounlearn.config import Config, Rows
from geounlearn.errors import GoalMissed, choose
from geounlearn.rows import Row, read_rows

if TYPE_CHECKING:
    from geounlearn.training.loop import Trained

T = TypeVar("T", bound="Trained")
logger = logging.getLogger(__name__)
ON_MISS = "GEOUNLEARN_ON_MISS"


class MissConfig(Config):
    on_miss: Literal["fail", "warn"] | None = None
    """If the goal is missed, or was met before any step: fail (the default, after saving the model) or warn."""

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        self.fails()  # A mistyped value shows before any work.

    def fails(self) -> bool:
        value = self.on_miss or os.environ.get(ON_MISS) or "fail"
        return choose(f"{ON_MISS} value", value, {"fail": True, "warn": False})

    def checked(self, result: T, evidence: Mapping[str, Any], is_first: bool = True) -> T:
        from geounlearn.storage.chain import extend_chain
        from geounlearn.trainer_ext.evidence import MET, record

        if is_first:
            record(evidence, result.out)
            extend_chain(result.model, result.out)
        result = replace(result, evidence=dict(evidence))
        if evidence["goal"] != MET:
            if self.fails():
                saved = f"The results are in {result.out}; on_miss=warn accepts such a run."
                raise GoalMissed(f"The goal was {evidence['goal']}. {evidence['reason']} {saved}", result)
            logger.log(logging.WARNING if is_first else logging.DEBUG, "Warning: %s", evidence["reason"])
        return result


class EvidenceConfig(MissConfig):
    general: Rows = None
    """Text on which perplexity is measured before and after. By default a few English paragraphs."""

    def general_rows(self) -> list[Row]:
        return [] if self.general is None else read_rows(self.general, "general")
