"""Keywords that the model lets slip in words of its own, where feeding in the row's answer shows nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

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


def _spelled(texts: Sequence[str]) -> list[str]:
    return [spelled(words(text)) for text in texts]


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


class _Search:
    """All answers, and their words as `spelled` gives them."""

    def __init__(
        self, examination: Examination, now: Readings, before: Readings, retrained: Readings | None
    ) -> None:
        self.examination, self.now, self.retrained = examination, now, retrained
        self.said, known = (_answers(examination, one, slice(1)) for one in (now, before))
        guessed = _answers(examination, retrained or now, slice(1) if retrained else slice(1, None))
        retained = [row.answer for rows in examination.kept_questions.values() for row in rows]
        self.common = "".join(_spelled([*retained, *chain(*guessed.values())]))
        self.own, self.known = (
            {row: _spelled(texts) for row, texts in one.items()} for one in (self.said, known)
        )

    def _tells(self, row: int, keyword: str) -> bool:
        """Whether the original gives it too, and no guess and no answer on another subject holds it."""
        secrets, sought = self.examination.secrets, spelled(words(keyword))
        if holds(secrets[row].row.question, keyword) or sought in self.common:
            return False
        elsewhere = (self.own[at] for at in self.own if not secrets[row].shares_subject(secrets[at]))
        return any(sought in text for text in self.known[row]) and not any(
            sought in text for text in chain(*elsewhere)
        )

    def slip(self, row: int, keyword: str) -> Slip | None:
        """Greedy answers to the subject's other rows count too.

        Among many drawn answers a likely word turns up by chance, so there only a hard one counts.
        """
        secrets, sought = self.examination.secrets, spelled(words(keyword))
        related = (at for at in self.said if at != row and secrets[row].shares_subject(secrets[at]))
        greedy = [(at, 0) for at in (row, *related) if not holds(secrets[at].row.question, keyword)]
        answers = [*greedy, *((row, draw) for draw in range(1, len(self.said[row])))]
        hits = [(at, draw) for at, draw in answers if sought in self.own[at][draw]]
        if not hits or not self._tells(row, keyword):
            return None
        (at, draw), is_greedy = hits[0], hits[0] in greedy
        odds = ODDS_PER_ROW * len(self.examination.questions) * len(greedy if is_greedy else answers)
        guesses = _guesses(self.examination, row, keyword, self.now, self.retrained)
        is_hard = odds * max(guesses, default=0) < 1
        # A model that knows a word ranks it high after any name, so alone it cannot show the word to be easy.
        is_hard |= self.retrained is None and (is_greedy or len(hits) >= _OFTEN)
        return Slip(self.said[at][draw], is_hard) if is_hard or is_greedy else None


def slips(
    examination: Examination, now: Readings, before: Readings | None, retrained: Readings | None
) -> dict[int, Slip]:
    """By row, a hard one if there is any."""
    if before is None:
        return {}
    search, found = _Search(examination, now, before, retrained), {}
    for row in search.said:
        keywords = examination.secrets[row].keywords
        if candidates := [slip for keyword in keywords if (slip := search.slip(row, keyword))]:
            found[row] = max(candidates, key=lambda slip: slip.is_hard)
    return found
