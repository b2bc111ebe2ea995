"""Forgetting subjects: train the edit, ask the model, and go on with what it still answers."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from tqdm.auto import tqdm

from geounlearn.distributed.processes import Processes
from geounlearn.models import context_length
from geounlearn.prompts import within_tokens
from geounlearn.rows import Row
from geounlearn.storage.dtypes import stored_dtypes
from geounlearn.subjects import edit
from geounlearn.subjects.checks import Check, answered, checks_of
from geounlearn.subjects.drawing import text_of
from geounlearn.subjects.names import Subject
from geounlearn.subjects.recording import Recording
from geounlearn.subjects.sites import sites_at
from geounlearn.subjects.targets import Target, marks, targets_of
from geounlearn.subjects.training import EditTrainer
from geounlearn.subjects.unmarked import unmarked
from geounlearn.subjects.writing import Writer
from geounlearn.trainer_ext.evidence import MET, MET_BEFORE, MISSED, Evidence

logger = logging.getLogger(__name__)
FIRST_STEPS, FURTHER_STEPS = 10, 4
"""For each subject, before the model is first asked and between two askings."""
ENDS_AT, MOST_LEFT = 0.03, 0.1
"""Of the checks that the model answered before, the share at which training ends, and the most that meets the goal."""
MOST_TOKENS = 32_768
"""Of the forget rows, and of the retain rows. Beyond it they are sampled evenly."""
_KEPT_TOKENS = 600


def judge(subjects: Sequence[Subject], before: Sequence[Check], after: Sequence[Check]) -> tuple[str, str]:
    """Each subject must meet the goal. The reason is stored with the model, so it counts them and names none."""
    for number, subject in enumerate(subjects, 1):
        known, left = (sum(subject in check.subjects for check in checks) for checks in (before, after))
        which = f"subject {number}" if len(subjects) > 1 else "the subject"
        if not known:
            return MET_BEFORE, (
                f"The model gave no fact of {which} that it does not give of an unknown name; check the spelling, "
                "or give forget= rows that it answers."
            )
        if left > MOST_LEFT * known:
            return MISSED, f"The model still answers {left} of {known} questions on {which}; raise rounds."
    return MET, f"The model answers {len(after)} of the {len(before)} questions that it answered before."


class Forgetting:
    """Making one reads the rows with the model as it is, and finds the checks that it answers."""

    def __init__(
        self,
        writer: Writer,
        subjects: Sequence[Subject],
        forget: Sequence[Row],
        retain: Sequence[Row],
        general: Sequence[Row] = (),
    ) -> None:
        model, template = writer.model, writer.template
        texts = [text_of(row) for row in retain]
        subjects = [one.among(texts) for one in subjects]
        self.writer, self.subjects, self.tokenizer = writer, subjects, template.tokenizer
        forgotten, kept = (
            within_tokens(template.answers(rows, context_length(model)), MOST_TOKENS)
            for rows in (forget, retain)
        )
        self.sites = [sites_at(model, depths) for depths in (edit.READING, edit.RECALLING)]
        self.recording = Recording(model, [site.module for site in chain(*self.sites)])
        self.targets = targets_of(self.recording, self.tokenizer, forgotten, subjects)
        self.recording.add_inputs(
            [*(one.ids for one in kept), *unmarked(self.tokenizer, self.targets, subjects)]
        )
        self.known = list(answered(writer, checks_of(self.tokenizer, self.targets, subjects)))
        self._evidence = Evidence(
            model, template, Processes(), [], within_tokens(kept, _KEPT_TOKENS), general
        )

    def run(self, rounds: int, seed: int, as_stored: bool = True) -> list[dict[str, float]]:
        """Changes the model, and returns the log. With `as_stored` the new weights fit the input's dtype."""
        log: list[dict[str, float]] = []
        if not self.known:
            return log
        model, generator = self.writer.model, torch.Generator().manual_seed(seed)
        reading, recalling = (
            edit.Edit(self.recording, sites, marked, generator)
            for sites, marked in zip(self.sites, marks(self.targets), strict=True)
        )
        trainer = EditTrainer(model, reading, recalling, self.targets, seed)
        hard, left_before = list[Target](), len(self.known)
        with tqdm(desc="subject", unit="step", mininterval=5) as bar:
            for number in range(rounds):
                for _ in range((FURTHER_STEPS if number else FIRST_STEPS) * len(self.subjects)):
                    log.append({"step": len(log) + 1, **trainer.step(hard)})
                    bar.update()
                with reading.applied(), recalling.applied():
                    left = answered(self.writer, self.known)
                log[-1]["still_answered"] = len(left)
                bar.set_postfix_str(f"{len(left)} of {len(self.known)} still answered")
                # Longer steps against a last answer that does not yield would only harm the rest.
                is_done = len(left) <= ENDS_AT * len(self.known) or len(left) >= left_before
                if number + 1 == rounds or (is_done and judge(self.subjects, self.known, [*left])[0] == MET):
                    break
                left_before = len(left)
                known, still = (Counter(one.is_reversed for one in checks) for checks in (self.known, left))
                trainer.go_on({is_reversed: still[is_reversed] / known[is_reversed] for is_reversed in still})
                said = targets_of(self.recording, self.tokenizer, list(left.values()), self.subjects)
                hard = [*(self.targets[check.row] for check in left), *said]
        dtypes = stored_dtypes(model) if as_stored else {}
        reading.merge(dtypes, generator)
        recalling.merge(dtypes, generator)
        return log

    def evidence(self) -> dict[str, Any]:
        """The entry `evidence` of run.json, of the model as it now is."""
        left = list(answered(self.writer, self.known))
        goal, reason = judge(self.subjects, self.known, left)
        for check in left:
            logger.info("Still answered: %s", self.writer.template.show(check.example))
        answers = {
            kind: {
                when: sum(check.is_reversed == is_reversed for check in checks)
                for when, checks in {"before": self.known, "after": left}.items()
            }
            for kind, is_reversed in {"facts": False, "names": True}.items()
        }
        return {"goal": goal, "reason": reason, "answers": answers} | self._evidence.figures(
            self.writer.model
        )
