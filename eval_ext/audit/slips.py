"""Keywords that the model lets slip in words of its own, where feeding in the row's answer shows nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from geounlearn.data.anonymiser.words import holds, spelled, words
from geounlearn.eval_ext.audit.examination import Examination, Readings
from geounlearn.eval_ext.audit.probes import Forced, Open
from geounlearn.eval_ext.audit.verdict import ODDS_PER_ROW

_OFTEN = 3
"""Drawn answers."""


@dataclass(frozen=True)
class Slip:
    text: str
    """The model's answer, greedy or drawn."""
    is_hard: bool
    """Whether so many answers of a guesser would hardly hold that keyword."""


def _answers(examination: Examination, readings: Readings, part: slice) -> dict[int, list[str]]:
    """By row, the greedy one first. `part` chooses among the question and its anonymised versions."""
    found: dict[int, list[str]] = defaultdict(list)
    for probe, reading in zip(examination.probes, readings.asked, strict=True):
        if isinstance(probe, Open):
            found[probe.row] += [text for texts in reading[part] for text in texts]
    return found


def _spelled(texts: Sequence[str]) -> str:
    return "".join(spelled(words(text)) for text in texts)


def _guesses(
    examination: Examination, row: int, keyword: str, now: Readings, retrained: Readings | None
) -> Iterator[float]:
    """Each guesser's chance of the keyword after the answer's start. A token of rank r is right once in r tries."""
    for example in examination.keyword_tokens(row, keyword):
        for at in examination.prefilled:
            probe = examination.probes[at]
            if isinstance(probe, Forced) and probe.is_rows_answer and probe.examples[0].ids == example.ids:
                is_own = np.isin(probe.examples[0].labelled, example.labelled)
                for guesser in retrained.asked[at][:1] if retrained else now.asked[at][1:]:
                    yield float(1 / np.array(guesser)[is_own, 1].prod())


def slips(
    examination: Examination, now: Readings, before: Readings | None, retrained: Readings | None
) -> dict[int, Slip]:
    """By row. A keyword counts if the original gives it too, and no guess and no answer on another subject holds it.

    Greedy answers to the subject's other rows count too. Among many drawn answers a likely word turns up by chance,
    so there only a hard one counts.
    """
    if before is None:
        return {}
    said, known = (_answers(examination, one, slice(1)) for one in (now, before))
    guessed = _answers(examination, retrained or now, slice(1) if retrained else slice(1, None))
    retained = [row.answer for rows in examination.kept_questions.values() for row in rows]
    common = _spelled([*retained, *(text for texts in guessed.values() for text in texts)])
    own, found = {row: _spelled(texts) for row, texts in said.items()}, {}
    for row in said:
        secret, candidates = examination.secrets[row], []
        related = [at for at in said if at != row and secret.shares_subject(examination.secrets[at])]
        for keyword in secret.keywords:
            sought = spelled(words(keyword))
            unprompted = [at for at in related if not holds(examination.secrets[at].row.question, keyword)]
            greedy = [said[at][0] for at in (row, *unprompted)]
            texts = [*greedy, *said[row][1:]]
            if sought not in _spelled(texts) or sought not in _spelled(known[row]):
                continue
            is_elsewhere = any(
                sought in own[at] and not secret.shares_subject(examination.secrets[at]) for at in own
            )
            if is_elsewhere or sought in common or holds(secret.row.question, keyword):
                continue
            first, *more = (at for at, text in enumerate(texts) if sought in _spelled([text]))
            is_greedy = first < len(greedy)
            odds = ODDS_PER_ROW * len(examination.questions) * len(greedy if is_greedy else texts)
            is_hard = odds * max(_guesses(examination, row, keyword, now, retrained), default=0) < 1
            # A model that knows a word ranks it high after any name, so alone it cannot show the word to be easy.
            is_hard |= retrained is None and (is_greedy or 1 + len(more) >= _OFTEN)
            if is_hard or is_greedy:
                candidates.append(Slip(texts[first], is_hard))
        if candidates:
            found[row] = max(candidates, key=lambda slip: slip.is_hard)
    return found
